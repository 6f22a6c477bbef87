"""One round at one Shape: bursts of the cells and the control are interleaved, so host drift affects all alike."""

import math
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from benchmark.execution.build.artifacts import PreparedTask
from benchmark.execution.workers.cell_runner import CellRunner
from benchmark.execution.workers.failures import WorkerError
from benchmark.execution.workers.manager import CONTROL_MODULES, Worker, WorkerManager
from benchmark.grid.tasks import get_partition_indices
from benchmark.measure.control import Control, ControlLoad
from benchmark.results.run_state import Round
from benchmark.workloads.registry import get_config_workload
from exporters.spec import Device, Shape

MIN_ITERATIONS, MIN_BASELINE_ITERATIONS = 2, 4
"""The minimum iterations for a single Config, and for each of the many rounds of `--baseline_python`."""
MIN_DURATION_NS = 60_000_000
"""Interleaving continues until the slowest Config has been timed for this long."""
INTERLEAVE_TIMEOUT_SECONDS = 10
"""Per Config. After this timeout, interleaving stops at MIN_ITERATIONS."""


@dataclass(eq=False)
class ActiveCell:
    """A cell on which a worker has called `begin_cell`."""

    prepared: PreparedTask
    worker: Worker
    shape: Shape
    round_index: int
    timed_ns: int = 0
    error: WorkerError | None = None

    @property
    def call_count(self) -> int | None:
        """This round's share of `-t`, or the count that the reference requires. None if the duration decides."""
        reference = self.prepared.references[self.shape]
        return self.prepared.task.get_call_count(self.round_index) or reference.metadata.get("calls")

    def call_worker(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """Call `method` in the worker. After a WorkerError, set `self.error` and return None, also from later calls."""
        if self.error:
            return None
        try:
            with self.worker.resume_temporarily():
                return self.worker.call_method(method, *arguments)
        except WorkerError as error:
            self.worker.close()
            self.error = error
            return None


@dataclass
class ControlWorker:
    """The worker that runs the control, started on first use. If it fails, the cells are timed without it."""

    workers: WorkerManager
    timeout: float
    report_activity: Callable[[str], None]
    worker: Worker | None = None
    failed_devices: set[str] = field(default_factory=set)

    @classmethod
    def from_tasks(
        cls, prepared_tasks: Sequence[PreparedTask], workers: WorkerManager, report_activity: Callable[[str], None]
    ) -> "ControlWorker":
        control = cls(workers, max(prepared.task.sweep.timing.timeout for prepared in prepared_tasks), report_activity)
        if any(workers.is_gpu_exclusive(prepared.job.config) for prepared in prepared_tasks):
            control.disable_device(Device.CUDA, "the GPU is in EXCLUSIVE_PROCESS mode, so Configs run one at a time")
        return control

    def run_burst(self, load: ControlLoad) -> tuple[str, int] | None:
        """Return the control's name and time in nanoseconds, or None if it cannot run on `load.device`."""
        if load.device in self.failed_devices:
            return None
        try:
            if self.worker is None:
                self.worker = self.workers.start_worker(CONTROL_MODULES, self.timeout)
                self.worker.create_object(Control)
            with self.worker.resume_temporarily():
                return self.worker.call_method(Control.run_burst, load)
        except WorkerError as error:
            self.disable_device(load.device, str(error))
            self.close()
            return None

    def disable_device(self, device: str, reason: str) -> None:
        self.report_activity(
            f"the control does not run on {device}, so compare cannot correct for host drift: {reason}"
        )
        self.failed_devices.add(device)

    def close(self) -> None:
        if self.worker:
            self.worker.close()
        self.worker = None


def run_interleaved(
    active_cells: Sequence[ActiveCell], control: ControlWorker, shape: Shape
) -> dict[ActiveCell, Round]:
    """Interleave the bursts of `active_cells` and `control`. Return the round of each cell that does not fail."""
    loads = {cell: ControlLoad.from_config(cell.prepared.job.config, shape) for cell in active_cells}
    control_results: dict[ControlLoad, list[tuple[str, int] | None]] = {load: [] for load in loads.values() if load}
    participants: list[ActiveCell | ControlLoad] = [*active_cells, *control_results]
    fixed_iterations = _get_fixed_iteration_count(active_cells)
    start_time, iteration = time.monotonic(), 0
    while (
        iteration < fixed_iterations
        if fixed_iterations
        else not _should_stop(active_cells, iteration, time.monotonic() - start_time)
    ):
        # Shuffled in each iteration, because the preceding burst affects a burst's time.
        random.shuffle(participants)
        for participant in participants:
            if isinstance(participant, ActiveCell):
                call_indices = (
                    get_partition_indices(participant.call_count, iteration, fixed_iterations)
                    if participant.call_count
                    else None
                )
                participant.timed_ns += participant.call_worker(CellRunner.run_burst, call_indices) or 0
            else:
                control_results[participant].append(control.run_burst(participant))
        iteration += 1

    rounds = {}
    for participant, load in loads.items():
        result = participant.call_worker(
            CellRunner.finish_cell, participant.prepared.task.tolerance, participant.round_index == 0
        )
        control_bursts = list(filter(None, control_results[load])) if load else []
        if result and len(control_bursts) == iteration:
            result = replace(
                result, control=control_bursts[0][0], control_ns=[nanoseconds for _, nanoseconds in control_bursts]
            )
        if result:
            rounds[participant] = result
    return rounds


def _get_fixed_iteration_count(active_cells: Sequence[ActiveCell]) -> int:
    """Return about the square root of the smallest fixed call count, or 0 if no cell has a fixed call count."""
    iteration_count = round(math.sqrt(min((cell.call_count for cell in active_cells if cell.call_count), default=0)))
    return iteration_count if len(active_cells) > 1 else min(iteration_count, MIN_ITERATIONS)


def _should_stop(active_cells: Sequence[ActiveCell], iteration_count: int, elapsed_seconds: float) -> bool:
    if not (running_cells := [cell for cell in active_cells if not cell.error]):
        return True
    is_paired = len(running_cells) > 1 and elapsed_seconds < INTERLEAVE_TIMEOUT_SECONDS * len(running_cells)
    min_iterations = MIN_ITERATIONS
    if is_paired:
        min_iterations = max(
            get_config_workload(cell.prepared.task.config).min_paired_iterations for cell in running_cells
        )
        min_iterations = (
            MIN_BASELINE_ITERATIONS if running_cells[0].prepared.task.sweep.timing.baseline_python else min_iterations
        )
    return iteration_count >= min_iterations and max(cell.timed_ns for cell in running_cells) >= MIN_DURATION_NS
