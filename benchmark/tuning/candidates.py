"""Selection of the candidates for each search stage, from the results of the previous stages."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from benchmark.analysis.limits import Limits
from benchmark.analysis.recommend import sort_by_objective
from benchmark.core.config import EAGER, TARGET_ERROR, Config
from benchmark.engines import registry
from benchmark.measure.host import count_usable_cores
from benchmark.results.row import Row
from benchmark.tuning.options import DEFAULT_DRAFT_LENGTH
from benchmark.tuning.request import TuneRequest
from exporters.data.batching import ARRIVAL, PACKED
from exporters.spec import Device, Precision, Shape

DEFAULT_THROUGHPUT_BATCH_SIZE, THROUGHPUT_BATCH_SIZES = 8, (1, 8, 32)
MAX_RUNNER_UP_RATIO = 1.15
"""A runner-up within this factor of the best candidate may be faster in another layout."""
MAX_FINALISTS = 3
MAX_FINALIST_ERROR_RATIO = 0.5
"""Maximum ratio of a slower finalist's error to the preceding finalist's."""


class ServingLayout(NamedTuple):
    """The thread count, instance count and batch size of a candidate."""

    threads: int
    instances: int
    batch_size: int


class Candidate(NamedTuple):
    engine: str
    precision: str
    target_error: float
    layout: ServingLayout
    batching: str = ""
    """Empty for the default of a run."""
    max_batch_tokens: int = 0
    request_rate: float = 0.0
    speculative_tokens: int = 0

    @classmethod
    def from_config(cls, config: Config, shape: Shape) -> "Candidate":
        layout = ServingLayout(config.threads, config.instances, shape.batch_size)
        load_options = config.batching, config.max_batch_tokens, config.request_rate
        return cls(
            config.engine, config.precision, config.target_error, layout, *load_options, config.speculative_tokens
        )

    @classmethod
    def from_row(cls, row: Row) -> "Candidate":
        return cls.from_config(row.config, row.shape)

    def replace_batch_size(self, batch_size: int) -> "Candidate":
        return self._replace(layout=self.layout._replace(batch_size=batch_size))

    def to_sweep_options(self) -> dict[str, Any]:
        options = {"engines": self.engine, "precision": self.precision}
        names = ("target_error", "batching", "max_batch_tokens", "request_rate", "speculative_tokens")
        optional_values = {name: getattr(self, name) or None for name in names}
        return options | optional_values | dict(zip(("num_threads", "instances", "batch_sizes"), self.layout))


def rank_within_limits(rows: Sequence[Row], limits: Limits) -> list[Row]:
    """Return the `rows` that satisfy `limits`, best first."""
    return [row for row in sort_by_objective(rows, limits) if not limits.get_violation(row)]


class CandidateGenerator:
    """Generates the candidates of each search stage."""

    def __init__(self, request: TuneRequest) -> None:
        self.options, self.limits = request.options, request.closed_loop_limits
        self.on_gpu = bool(self.options.get("use_gpu"))
        self.layouts = self._build_layouts()
        unsorted_batchings = (ARRIVAL,) if "generate" in self.options else (ARRIVAL, PACKED)
        self.batchings: tuple[str, ...] = self.options.get("batching") or (
            unsorted_batchings if request.limits.has_latency_limit and "data" in self.options else ("",)
        )
        """Precisions are compared with the first of these. A latency limit means that rows cannot wait to be sorted."""
        if request.limits.max_p99_ms:  # The batch size is selected later, by simulation.
            self.layouts = list(dict.fromkeys(layout._replace(batch_size=1) for layout in self.layouts))
        default_draft_lengths = (0, DEFAULT_DRAFT_LENGTH) if "generate" in self.options else (0,)
        self.draft_lengths: list[int] = sorted(self.options.get("speculative_tokens") or default_draft_lengths)
        """Precisions and layouts are compared with the first of these."""
        if self.draft_lengths[0]:
            self.layouts = list(dict.fromkeys(layout._replace(batch_size=1) for layout in self.layouts))

    def expand_draft_lengths(self, candidates: Iterable[Candidate]) -> list[Candidate]:
        """Return `candidates`, with every draft length for those at batch size 1. No other can speculate."""
        return [
            candidate._replace(speculative_tokens=length)
            for candidate in candidates
            for length in self.draft_lengths
            if not length or candidate.layout.batch_size == 1
        ]

    def _build_layouts(self) -> list[ServingLayout]:
        """Return the layouts to search. Precisions are compared in the first layout."""
        core_count, optimizes_throughput = count_usable_cores(), self.limits.is_throughput_objective
        divisors = (
            [1]
            if self.on_gpu
            else sorted({1, min(2, core_count), min(4, core_count), core_count if optimizes_throughput else 1})
        )
        thread_instance_pairs = []
        for instances in self.options.get("instances") or (divisors if optimizes_throughput else [1]):
            cores_per_instance = core_count // instances
            thread_counts = self.options.get("num_threads") or (
                [cores_per_instance]
                if optimizes_throughput
                else [cores_per_instance // divisor for divisor in divisors]
            )
            thread_instance_pairs += [
                (thread_count or max(1, cores_per_instance), instances) for thread_count in thread_counts
            ]
        batch_sizes = self.options.get("batch_sizes") or (
            (DEFAULT_THROUGHPUT_BATCH_SIZE, *THROUGHPUT_BATCH_SIZES) if optimizes_throughput else [1]
        )
        return list(
            dict.fromkeys(
                ServingLayout(*pair, batch_size) for batch_size in batch_sizes for pair in thread_instance_pairs
            )
        )

    def get_engines(self) -> list[str]:
        """Return the requested engines, or by default the installed engines that run ONNX files and can be bundled."""
        if "engines" in self.options:
            return registry.EngineSelection(self.options["engines"]).get_engine_names()
        return [name for name, missing_reason in self.get_default_engines().items() if not missing_reason]

    def get_default_engines(self) -> dict[str, str]:
        """Map each default engine to the reason why it is unavailable on this host, or to "" if it is available."""
        missing_reasons = {}
        for name, entry in registry.get_entries().items():
            config = Config("", name, Device.CUDA if self.on_gpu else Device.CPU)
            if entry.bundler and entry.supports_onnx_files and not entry.cannot_run(config):
                missing_reasons[name] = entry.get_missing_requirement(config)
        return missing_reasons

    def get_precision_candidates(self) -> list[Candidate]:
        """Return the first stage's candidates.

        A mix needs a separate search, so unless it is requested it is deferred until int8 has failed.
        """
        default_precisions = [Precision.FP32, Precision.BF16, Precision.FP16 if self.on_gpu else Precision.INT8]
        if "generate" in self.options:
            default_precisions.append(Precision.INT4)
        target_errors = self.options.get("target_error")
        precision_targets: list[tuple[str, float]] = []
        for precision in self.options.get("precision") or (
            [*default_precisions, Precision.MIXED] if target_errors else default_precisions
        ):
            mixed_targets = target_errors or [self.limits.max_error or TARGET_ERROR]
            precision_targets += [
                (precision, target) for target in (mixed_targets if precision == Precision.MIXED else [0.0])
            ]
        return [
            Candidate(
                engine, *precision_target, self.layouts[0], self.batchings[0], speculative_tokens=self.draft_lengths[0]
            )
            for engine in self.get_engines()
            for precision_target in precision_targets
        ]

    def get_mix_candidates(self, rows: Sequence[Row]) -> list[Candidate]:
        """Return mixes on the fastest int8 engine and the current Pareto front, if int8 exceeds the accuracy limits."""
        int8_rows = [row for row in rows if row.config.precision == Precision.INT8 and row.median_latency_ms]
        is_restricted = self.options.keys() & {"precision", "target_error", "generate"}
        if is_restricted or not int8_rows or rank_within_limits(int8_rows, self.limits.to_accuracy_limits()):
            return []
        fastest = min(int8_rows, key=lambda row: row.latency)
        eligible_rows = rank_within_limits(rows, self.limits.to_accuracy_limits())
        if not self.limits.metric and eligible_rows and eligible_rows[0].latency <= fastest.latency:
            return []  # A mix is no faster than int8.
        error = min(fastest.relative_error or 1, fastest.config.tolerance)
        has_error_limit = self.limits.max_error is not None or not self.limits.uses_task_score(fastest)
        target_errors = [float(f"{error / divisor:.1g}") for divisor in (2, 4)]
        if has_error_limit and error > self.limits.error_limit:
            target_errors = [self.limits.error_limit]
        mixes = [
            Candidate(fastest.config.engine, Precision.MIXED, max(target, 1e-4), self.layouts[0], self.batchings[0])
            for target in target_errors
        ]
        return mixes + _to_candidates(self.get_pareto_front(rows))

    def get_competitive_rows(self, rows: Sequence[Row]) -> list[Row]:
        """Return the best row within the accuracy limits, and the runner-up if it is within MAX_RUNNER_UP_RATIO."""
        top_rows = rank_within_limits(rows, self.limits.to_accuracy_limits())[:2]
        return [row for row in top_rows if self.limits.compute_speedup(top_rows[0], row).value <= MAX_RUNNER_UP_RATIO]

    def get_layout_candidates(self, rows: Sequence[Row]) -> list[Candidate]:
        """Return the competitive candidates in every layout, and with every batching where a batch has several rows."""
        variants = [
            (layout, batching)
            for layout in self.layouts
            for batching in (self.batchings if layout.batch_size > 1 else self.batchings[:1])
        ]
        candidates = _to_candidates(self.get_competitive_rows(rows)) if len(variants) > 1 else []
        return [
            candidate._replace(layout=layout, batching=batching)
            for candidate in candidates
            for layout, batching in variants
        ]

    def get_pareto_front(self, rows: Sequence[Row]) -> list[Row]:
        """Return the best row within the accuracy limits, followed by slower rows with a much lower error."""
        front: list[Row] = []
        for row in rank_within_limits(rows, self.limits.to_accuracy_limits()):
            has_fp32 = bool(front) and front[-1].config.precision == Precision.FP32
            if not front or (
                not has_fp32 and (row.relative_error or 0) <= MAX_FINALIST_ERROR_RATIO * (front[-1].relative_error or 0)
            ):
                front.append(row)
        return front[:MAX_FINALISTS]

    def get_finalists(self, precision_rows: Sequence[Row], layout_rows: Sequence[Row]) -> list[Candidate]:
        """Return the best candidate, more accurate fallbacks in case it fails on held-out rows, and PyTorch eager.

        PyTorch eager is the baseline for the speedups.
        """
        front = _to_candidates(self.get_pareto_front(precision_rows))
        front[:1] = _to_candidates(rank_within_limits(layout_rows, self.limits)[:1]) or front[:1]
        layout = front[0].layout if front else self.layouts[0]
        default_layout = self.layouts[0]._replace(batch_size=layout.batch_size)
        batching = ARRIVAL if self.batchings[0] == PACKED else self.batchings[0]
        eager = [
            Candidate(EAGER, Precision.FP32, 0.0, eager_layout, batching) for eager_layout in (layout, default_layout)
        ]
        return self.expand_draft_lengths(finalist._replace(layout=layout) for finalist in front) + eager


def _to_candidates(rows: Iterable[Row]) -> list[Candidate]:
    return [Candidate.from_row(row) for row in rows]
