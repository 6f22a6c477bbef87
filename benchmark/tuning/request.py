"""TuneRequest: the arguments of `tune`, and their storage in the run directory for `--resume`."""

import itertools
import json
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any

from benchmark.analysis.limits import LIMIT_NAMES, THROUGHPUT, Limits
from benchmark.core.errors import UsageError, format_suggestion
from benchmark.core.sweep import SEARCH, Sweep
from benchmark.deploy.bundle.replacement import require_replaceable
from benchmark.deploy.bundle.writer import get_unsupported_reason
from benchmark.grid.datasets import load_datasets
from benchmark.grid.options import build_sweep
from benchmark.results.file_io import require_writable
from benchmark.results.row import PERCENTILE_COLUMNS
from benchmark.results.statistics import get_required_sample_count
from benchmark.tuning.options import DEFAULT_BUDGET, DEFAULT_SEQUENCE_LENGTH, SEARCH_AXES, SHARED_OPTIONS
from exporters.data.batching import SORTED
from exporters.spec import Precision

REQUEST_FILE_NAME = "tune.json"


@dataclass(frozen=True)
class TuneRequest:
    options: dict[str, Any]
    """The validated Sweep options that the user specified."""
    limits: Limits
    budget: float
    bundle: str

    def __post_init__(self) -> None:
        if not isinstance(self.budget, int | float) or not 0 < self.budget < math.inf:
            raise UsageError(f"--budget takes a number of seconds above 0, not {self.budget!r}")

    @classmethod
    def from_options(cls, options: dict[str, Any], limits: Limits, budget: float, bundle: str) -> "TuneRequest":
        """Create a validated request. Raise UsageError now for options that would otherwise fail during the search."""
        specified = {name: value for name, value in options.items() if value is not None}
        for name in specified.keys() - {*SEARCH_AXES, *SHARED_OPTIONS}:
            raise UsageError(f"tune has no option {name}{format_suggestion(name, (*SEARCH_AXES, *SHARED_OPTIONS))}")
        if "data" not in specified:
            specified.setdefault("sequence_lengths", DEFAULT_SEQUENCE_LENGTH)
        if limits.max_p99_ms and "data" not in specified:
            raise UsageError("--max_p99_ms needs --data: the capacity depends on the lengths of your requests")
        if not limits.max_p99_ms and "max_batch_tokens" in specified:
            raise UsageError("--max_batch_tokens needs --max_p99_ms")
        if limits.metric and limits.metric.name in PERCENTILE_COLUMNS:
            specified.setdefault("test_times", get_required_sample_count(PERCENTILE_COLUMNS[limits.metric.name]))
        # These values make every search axis applicable.
        is_under_load = "max_batch_tokens" in specified
        sweep = build_sweep({"precision": Precision.MIXED, "request_rate": 1 if is_under_load else None} | specified)
        values = {name: value for group in sweep.groups for name, value in vars(group).items()} | sweep.to_stored_dict()
        request = cls({name: values[name] for name in specified}, limits, budget, bundle)
        request._validate_options(sweep)
        return request

    def _validate_options(self, sweep: Sweep) -> None:
        if "models" not in self.options:
            raise UsageError("tune needs a model: name it with -m")
        single_value_options = ["models", "sequence_lengths", "generate"]
        if SORTED in sweep.dataset.batching:
            single_value_options.append("batching")  # Sorted batches are another problem than those in arrival order.
        if self.limits.max_p99_ms:
            self._validate_load_options(sweep)
        elif not self.limits.is_throughput_objective:
            single_value_options.append("batch_sizes")
        for name in single_value_options:
            if len(self.options.get(name, ())) > 1:
                exception_note = ", unless the --objective is throughput" if name == "batch_sizes" else ""
                raise UsageError(f"tune optimizes one problem, so --{name} takes one value{exception_note}")
        if min(sweep.grid.speculative_tokens) and sweep.grid.batch_sizes != (1,):
            raise UsageError("--speculative_tokens needs -b 1: to also try larger batches, add the draft length 0")
        if 0 in sweep.grid.batch_sizes:
            raise UsageError("tune times every candidate, so -b cannot be 0")
        sweep.model.check_models()
        if sweep.dataset.data:
            load_datasets(replace(sweep, dataset=replace(sweep.dataset, data_part=SEARCH)))
        if self.bundle:
            require_replaceable(self.bundle)

    def _validate_load_options(self, sweep: Sweep) -> None:
        if SORTED in sweep.dataset.batching:
            raise UsageError("--max_p99_ms serves requests as they arrive, so it cannot take --batching sorted")
        min_request_count = get_required_sample_count(99)
        if (sweep.timing.test_times or math.inf) < min_request_count:
            raise UsageError(f"with --max_p99_ms, -t is the request count, and a p99 needs {min_request_count} or more")

    @property
    def shared_options(self) -> dict[str, Any]:
        return {name: value for name, value in self.options.items() if name in SHARED_OPTIONS}

    @property
    def effective_limits(self) -> Limits:
        """`limits`, plus the requirement that the selected Config can be bundled if `bundle` is set."""
        return replace(self.limits, get_unsupported_reason=get_unsupported_reason) if self.bundle else self.limits

    @property
    def closed_loop_limits(self) -> Limits:
        """The limits that rank rows without load: `effective_limits`, with throughput in place of `max_p99_ms`."""
        limits = self.effective_limits
        return replace(limits, max_p99_ms=None, objective=THROUGHPUT) if limits.max_p99_ms else limits

    def save_request(self) -> Path:
        """Write the request to a new directory under `--output_dir`, and return that directory."""
        base_path = Path(build_sweep(self.shared_options).output.output_dir, f"tune_{datetime.now():%Y%m%d-%H%M%S}")
        require_writable(base_path, "--output_dir")
        candidate_paths = itertools.chain([base_path], (Path(f"{base_path}-{number}") for number in itertools.count(2)))
        run_directory = next(path for path in candidate_paths if not path.exists())
        run_directory.mkdir()
        limits = {name: getattr(self.limits, name) for name in LIMIT_NAMES}
        (run_directory / REQUEST_FILE_NAME).write_text(json.dumps(vars(self) | {"limits": limits}, indent=1))
        return run_directory

    @classmethod
    def load_request(cls, run_directory: Path) -> "TuneRequest":
        try:
            stored = json.loads((run_directory / REQUEST_FILE_NAME).read_bytes())
            return cls.from_options(stored["options"], Limits(**stored["limits"]), stored["budget"], stored["bundle"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UsageError(
                f"{run_directory} is not a tune directory: it has no readable {REQUEST_FILE_NAME}"
            ) from error


def open_request(arguments: Mapping[str, Any]) -> tuple[TuneRequest, Path]:
    """Return the request and its run directory: the one stored in `resume`, or else a new one.

    `arguments` has the flags or keywords of `tune` by name. None means that one was not specified.
    """
    options = {name: value for name, value in arguments.items() if value is not None}
    if resume := options.pop("resume", None):
        if rejected_names := sorted(options.keys() - {"budget"}):
            raise UsageError(
                f"--resume takes its options from the directory, so omit --{rejected_names[0]}: "
                "only --budget can change"
            )
        run_directory = Path(resume).expanduser()
        return replace(TuneRequest.load_request(run_directory), **options), run_directory
    limits = Limits(**{name: options.pop(name) for name in LIMIT_NAMES if name in options})
    budget, bundle = options.pop("budget", DEFAULT_BUDGET), os.fspath(options.pop("bundle", ""))
    request = TuneRequest.from_options(options, limits, budget, bundle)
    return request, request.save_request()
