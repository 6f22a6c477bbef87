"""StageRunner: runs or resumes each stage of `tune` as an ordinary recorded run, within the time budget."""

import contextlib
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from benchmark.core.config import MIXED_TOLERANCE_FACTOR
from benchmark.core.events import Activity, Listener, RoundCount, RoundEnded
from benchmark.core.status import Status
from benchmark.core.sweep import Sweep
from benchmark.execution.build.artifacts import ArtifactResolver
from benchmark.execution.runner import NO_INTERVAL_NOTE, execute_run
from benchmark.execution.workers.manager import WorkerManager
from benchmark.grid.expand import expand_tasks
from benchmark.grid.options import build_sweep
from benchmark.results.record import read_run_state
from benchmark.results.row import Row
from benchmark.tuning.candidates import Candidate
from benchmark.tuning.queue_model import RequestSample
from benchmark.tuning.request import TuneRequest
from exporters.data import batching, predictions

STAGES = ("precisions", "mixes", "threads", "batching", "rates", "confirmation")
"""In the order in which they run. Further confirmations are numbered."""
PRECISIONS, MIXES, LAYOUTS, BATCHING, RATES, CONFIRMATION = STAGES


class BudgetExceededError(TimeoutError):
    pass


@dataclass(frozen=True)
class StageResult:
    rows: list[Row] = field(default_factory=list)
    samples_ms: dict[Candidate, list[float]] = field(default_factory=dict)

    @property
    def search_rows(self) -> list[Row]:
        """The rows to select the next stage's candidates by. On a busy host, a disturbed figure is the best one."""
        return list(map(ignore_contention, self.rows))


def ignore_contention(row: Row) -> Row:
    """Return `row`, or if it is disturbed a copy that counts as timed. Never deploy on such a copy."""
    return replace(row, status=Status.OK, reason="", contention=None) if row.status is Status.DISTURBED else row


class StageRunner:
    def __init__(self, request: TuneRequest, run_directory: Path, workers: WorkerManager, notify: Listener) -> None:
        self.request, self.run_directory, self.workers, self.notify = request, run_directory, workers, notify
        self.start_time = time.monotonic()
        self.timeout_seconds = math.inf
        """A stage is interrupted once `elapsed_seconds` exceeds this."""
        self.reported_notes: set[str] = set()
        self.disturbed_stages: list[str] = []
        """The names of the stages before the confirmation that have a disturbed cell."""

    @property
    def elapsed_seconds(self) -> float:
        return time.monotonic() - self.start_time

    def get_record_path(self, stage: str) -> Path:
        return self.run_directory / f"benchmark_run_{stage}.jsonl"

    def has_record(self, stage: str) -> bool:
        return self.get_record_path(stage).exists()

    def run_stage(self, name: str, candidates: Sequence[Candidate], data_part: str, **options: Any) -> StageResult:
        """Run or resume the stage `name`. `options` replace those of the request.

        Return no rows if the budget interrupts the stage, because its partial results may omit the best candidate.
        """
        record_path = self.get_record_path(name)
        # A stage that a later one did not wait for stays as it is, so that a resumed search makes the same choices.
        is_closed = name in STAGES and any(map(self.has_record, STAGES[STAGES.index(name) + 1 :]))
        has_ended = record_path.exists() and read_run_state(record_path).has_ended
        handle_event = partial(self._handle_event, timeout_seconds=math.inf if has_ended else self.timeout_seconds)
        if has_ended or (record_path.exists() and not is_closed):
            sweeps = [build_sweep({"resume": record_path})]
        elif is_closed or not candidates:
            return StageResult()
        else:
            options |= {"record": record_path, "output_dir": self.run_directory}
            sweeps = [self._build_sweep(candidate, data_part, options) for candidate in dict.fromkeys(candidates)]
        try:
            handle_event(Activity(f"tune: the {name.replace('_', ' ')}"))
            outcome = execute_run(sweeps, handle_event, self.workers)
            if outcome.stop_error:
                raise outcome.stop_error
        except BudgetExceededError:
            self.notify(Activity(f"note: --budget leaves no time to compare {name}"))
            return StageResult()
        samples_ms = {
            Candidate.from_config(cell.config, cell.shape): [
                sample / 1e6 for cell_round in cell.rounds for sample in cell_round.samples_ns
            ]
            for cell in outcome.run_state.cells.values()
        }
        rows = [row.normalize_status() for row in outcome.rows]
        if not name.startswith(CONFIRMATION) and any(row.status is Status.DISTURBED for row in rows):
            self.disturbed_stages.append(name)
        return StageResult(rows, samples_ms)

    def read_requests(self, row: Row, data_part: str) -> RequestSample:
        """Return the requests of `data_part`, from the reference that `row`, of batch size 1, would have on them."""
        [task, *_] = expand_tasks([self._build_sweep(Candidate.from_row(row), data_part, {})])
        resolver = ArtifactResolver(self.workers, lambda message: self.notify(Activity(message)))
        with contextlib.closing(resolver):
            task = resolver.resolve_defaults(task)
            directory = resolver.get_reference(task, resolver.get_model_spec(task), row.shape).directory
        lengths = [size.length for size in batching.load_sizes(directory)]
        return RequestSample(lengths, predictions.open_pipeline(directory).settings)

    def _build_sweep(self, candidate: Candidate, data_part: str, options: dict[str, Any]) -> Sweep:
        data_options = {"data_part": data_part} if "data" in self.request.options else {}
        if candidate.target_error and "target_error" not in self.request.options:
            # The search chose this target, so the limits decide whether a mix that misses it is accurate enough.
            options = options | {"tolerance": candidate.target_error * MIXED_TOLERANCE_FACTOR}
        if self.request.limits.max_p99_ms and self.request.options.get("use_gpu"):
            options = options | {"disable_cuda_graph": True}  # The batcher's calls do not replay one.
        return build_sweep(self.request.shared_options | data_options | options | candidate.to_sweep_options())

    def _handle_event(self, event: Activity | RoundCount, timeout_seconds: float) -> None:
        if self.elapsed_seconds > timeout_seconds and not isinstance(event, RoundCount | RoundEnded):
            raise BudgetExceededError
        if isinstance(event, Activity) and event.message.startswith("note: "):
            is_search_remark = event.message == NO_INTERVAL_NOTE and self.request.limits.max_p99_ms
            if is_search_remark or event.message in self.reported_notes:
                return
            self.reported_notes.add(event.message)
        self.notify(event)
