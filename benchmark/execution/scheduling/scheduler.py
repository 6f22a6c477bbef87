"""Scheduling of one model's rounds: which cells are interleaved, and in which workers."""

import time
from collections import Counter, defaultdict
from dataclasses import replace

from benchmark.core.config import PROBLEM_KEY, Config, format_label
from benchmark.core.events import RoundStarted
from benchmark.core.status import Status
from benchmark.execution.build.artifacts import PreparedTask
from benchmark.execution.build.availability import AvailabilityChecker
from benchmark.execution.build.preparation import TaskPreparer
from benchmark.execution.recorder import Recorder
from benchmark.execution.scheduling import worker_pool
from benchmark.execution.scheduling.interleaving import ActiveCell, ControlWorker, run_interleaved
from benchmark.execution.scheduling.load_scheduler import LoadScheduler
from benchmark.execution.scheduling.pending_cells import RETRY_DELAY_SECONDS, clear_environment, get_pending_cells
from benchmark.execution.scheduling.profiling import profile_task
from benchmark.execution.workers.cell_runner import CellRunner
from benchmark.execution.workers.failures import FailureType, WorkerError
from benchmark.execution.workers.manager import WorkerManager
from benchmark.grid.tasks import Task, get_shape_sort_key
from benchmark.results.row import DISTURBED_REASON, is_contended
from benchmark.results.run_state import Cell, Round
from exporters.spec import Device, Shape

MAX_ROUND_RETRIES = 3
"""How many times a disturbed round is retried before its cell gets the status `disturbed`."""

PendingShapes = dict[PreparedTask, list[Shape]]
"""The Shapes that each Task has yet to run in the current round, smallest first."""


def measure_model(
    tasks: list[Task], workers: WorkerManager, availability: AvailabilityChecker, recorder: Recorder
) -> None:
    """Prepare, time and profile one model's `tasks`, skipping the results that `recorder` already has."""
    prepared_tasks = []
    for environment in dict.fromkeys(task.config.environment for task in tasks):
        environment_tasks = [task for task in tasks if task.config.environment == environment]
        environment_workers = workers.get_for_config(environment_tasks[0].config)
        prepared_tasks += TaskPreparer(environment_workers, availability, recorder).prepare_tasks(environment_tasks)
    measure_tasks(prepared_tasks, workers, recorder)
    for prepared in prepared_tasks:
        if prepared.task.sweep.timing.profile:
            profile_task(prepared, workers, recorder)


def measure_tasks(prepared_tasks: list[PreparedTask], workers: WorkerManager, recorder: Recorder) -> None:
    """Run the rounds that the cells of `prepared_tasks` need."""
    if batch_tasks := [prepared for prepared in prepared_tasks if not prepared.task.config.request_rate]:
        RoundScheduler(batch_tasks, workers, recorder).run_rounds()
    if load_tasks := [prepared for prepared in prepared_tasks if prepared.task.config.request_rate]:
        LoadScheduler(load_tasks, workers, recorder).run_rounds()


class RoundScheduler:
    """Runs rounds until no cell needs another. Each round is split into worker groups that fit in memory."""

    def __init__(self, prepared_tasks: list[PreparedTask], workers: WorkerManager, recorder: Recorder) -> None:
        self.prepared_tasks = _order_by_problem(prepared_tasks)
        self.workers = workers
        self.recorder = recorder
        self.pool = worker_pool.WorkerPool(workers)
        self.control = ControlWorker.from_tasks(prepared_tasks, workers, recorder.report_activity)
        self.retry_counts: Counter[tuple[Config, Shape]] = Counter()
        """How many times each cell's next round has been disturbed."""
        self.isolated_tasks = {task for task in prepared_tasks if workers.is_gpu_exclusive(task.job.config)}
        """Tasks that run alone: their GPU admits only one process, or they ran out of memory alongside others."""
        self.has_fresh_workers = any(
            prepared.job.config.device == Device.CPU and not prepared.entry.slow_start for prepared in prepared_tasks
        )
        self.group_id = recorder.run_state.get_last_group()

    def run_rounds(self) -> None:
        self.workers.wait_for_imports()
        try:
            round_index = 0
            while pending_cells := get_pending_cells(self.prepared_tasks, self.recorder):
                if any(self.retry_counts[cell] for cell in pending_cells):
                    time.sleep(RETRY_DELAY_SECONDS)
                # The load order alternates: it determines a worker's memory pages, which shift latency a few percent.
                load_order = reversed(self.prepared_tasks) if round_index % 2 else self.prepared_tasks
                pending_shapes = {
                    prepared: self._get_pending_shapes(prepared, round_index, pending_cells) for prepared in load_order
                }
                while any(pending_shapes.values()):
                    self._run_worker_group(pending_shapes)
                round_index += 1
        finally:
            self._close_worker_group()
            self.pool.release_idle_workers()

    def _get_pending_shapes(
        self, prepared: PreparedTask, round_index: int, pending_cells: set[tuple[Config, Shape]]
    ) -> list[Shape]:
        """Return the Shapes for round `round_index`. In a resumed run, a cell that is ahead waits for the others."""
        shapes = [shape for shape in prepared.references if (prepared.task.config, shape) in pending_cells]
        return sorted(
            (shape for shape in shapes if len(self._get_cell(prepared, shape).rounds) <= round_index),
            key=get_shape_sort_key,
        )

    def _run_worker_group(self, pending_shapes: PendingShapes) -> None:
        """Run the Shapes with as many workers as fit in memory, and remove those that ran from `pending_shapes`."""
        group_tasks = {prepared for prepared in pending_shapes if pending_shapes[prepared]}
        isolated_tasks = group_tasks & self.isolated_tasks
        if isolated_task := next((prepared for prepared in pending_shapes if prepared in isolated_tasks), None):
            group_tasks = {isolated_task}
        group_shapes = {shape for prepared in group_tasks for shape in pending_shapes[prepared]}
        for shape in sorted(group_shapes, key=get_shape_sort_key):
            active_cells: list[ActiveCell] = []
            shape_tasks = [task for task, shapes in pending_shapes.items() if task in group_tasks and shape in shapes]
            for prepared in shape_tasks:
                if not self._can_join_group(prepared, active_cells):
                    group_tasks.remove(prepared)
                    self.pool.release_worker(prepared)
                elif active_cell := self._begin_cell(prepared, shape, pending_shapes):
                    active_cells.append(active_cell)
            self._record_rounds(run_interleaved(active_cells, self.control, shape), shape)
            for active_cell in active_cells:
                self._end_cell(active_cell, shape, pending_shapes)
            if not isolated_task:
                group_tasks -= self.isolated_tasks
        self._close_worker_group()

    def _close_worker_group(self) -> None:
        self.pool.release_active_workers()
        self.control.close()

    def _can_join_group(self, prepared: PreparedTask, active_cells: list[ActiveCell]) -> bool:
        """Return whether `prepared` may be loaded alongside `active_cells`.

        The first task always may. So may the other half of a baseline pair, which is only comparable if interleaved.
        """
        pair_key = clear_environment(prepared.task.config)
        if not active_cells or any(clear_environment(cell.prepared.task.config) == pair_key for cell in active_cells):
            return True
        return self.pool.has_memory_for(prepared)

    def _begin_cell(self, prepared: PreparedTask, shape: Shape, pending_shapes: PendingShapes) -> ActiveCell | None:
        config, round_index = prepared.task.config, len(self._get_cell(prepared, shape).rounds)
        self.recorder.notify(
            RoundStarted(f"{config.model_name}: {format_label(config)}, {shape}, round {round_index + 1}")
        )
        affected_shapes = list(pending_shapes[prepared])  # A load failure fails all of the task's pending cells.
        try:
            worker = self.pool.acquire_worker(prepared, shape)
            affected_shapes = [shape]
            # Listing child processes takes milliseconds, and only compilers start them after the first cell.
            with worker.resume_temporarily(may_spawn_children=prepared.entry.needs_shape_bucketing(config)):
                worker.call_method(CellRunner.begin_cell, prepared.references[shape], shape)
        except WorkerError as error:
            self._handle_failure(prepared, affected_shapes, error, pending_shapes)
            return None
        return ActiveCell(prepared, worker, shape, round_index)

    def _end_cell(self, active_cell: ActiveCell, shape: Shape, pending_shapes: PendingShapes) -> None:
        """Keep the cell's worker active for the next Shape, make it idle until the next round, or release it."""
        prepared = active_cell.prepared
        if active_cell.error:
            self._handle_failure(prepared, [shape], active_cell.error, pending_shapes)
            return
        pending_shapes[prepared].remove(shape)
        headroom_mb = worker_pool.get_headroom_megabytes(worker_pool.MIN_FREE_FRACTION)
        can_reuse = self._can_reuse_worker(prepared)
        # If the engine accumulates memory per Shape, round 0 uses one worker per Shape, to measure each Shape's peak.
        isolates_shapes = active_cell.round_index == 0 or can_reuse or prepared.job.config.device != Device.CPU
        needs_new_worker = prepared.entry.keeps_shapes and (
            isolates_shapes or headroom_mb < active_cell.worker.get_rss_megabytes()
        )
        if pending_shapes[prepared] and not needs_new_worker:
            return
        # A cell's first round needs a new worker, to measure the load time and the first call.
        shapes = [shape] if prepared.entry.keeps_shapes else prepared.references
        round_count = min(len(self._get_cell(prepared, worker_shape).rounds) for worker_shape in shapes)
        if can_reuse and 0 < round_count < prepared.task.rounds and headroom_mb > 0:
            self.pool.mark_idle(prepared, shape)
        else:
            self.pool.release_worker(prepared)

    def _handle_failure(
        self, prepared: PreparedTask, shapes: list[Shape], error: WorkerError, pending_shapes: PendingShapes
    ) -> None:
        """Release the worker and finalize `shapes`. An out-of-memory error is final only once the task ran alone."""
        self.pool.release_worker(prepared)
        if (
            error.failure_type is FailureType.OUT_OF_MEMORY
            and len(self.prepared_tasks) > 1
            and prepared not in self.isolated_tasks
        ):
            self.isolated_tasks.add(prepared)
            self.pool.release_idle_workers()
            return
        self.recorder.finalize_cells(prepared.task.config, shapes, error.status, str(error))
        pending_shapes[prepared] = [shape for shape in pending_shapes[prepared] if shape not in shapes]

    def _record_rounds(self, rounds: dict[ActiveCell, Round], shape: Shape) -> None:
        """Record `rounds`, or discard them all if one is disturbed, so that they are retried together.

        A round with an output mismatch is always recorded.
        """
        disturbed_cells = [
            cell for cell, result in rounds.items() if is_contended(result.contention) and not result.mismatch
        ]
        retried_cells = [
            cell for cell in disturbed_cells if self.retry_counts[cell.prepared.task.config, shape] < MAX_ROUND_RETRIES
        ]
        self.group_id += 1
        for cell, result in rounds.items():
            config = cell.prepared.task.config
            if cell in retried_cells:
                self.retry_counts[config, shape] += 1
                self.recorder.report_activity(
                    f"{config.model_name}: {format_label(config)}, {shape} was disturbed and is timed again"
                )
            elif not retried_cells or result.mismatch or cell in disturbed_cells:
                del self.retry_counts[config, shape]
                reused, recorded_variables = cell.worker in self.pool.reused, cell.worker.fork_server.recorded_variables
                self.recorder.record_round(
                    config, shape, replace(result, group=self.group_id, reused=reused, variables=recorded_variables)
                )
                if cell in disturbed_cells:
                    self.recorder.finalize_cells(config, [shape], Status.DISTURBED, DISTURBED_REASON)

    def _can_reuse_worker(self, prepared: PreparedTask) -> bool:
        """Allow reuse across rounds only if other Configs provide an estimate of the between-process variance."""
        is_cpu = prepared.job.config.device == Device.CPU
        needs_fresh_worker = prepared.task.sweep.timing.target_ci or prepared.task.sweep.timing.baseline_python
        return prepared.entry.slow_start and is_cpu and self.has_fresh_workers and not needs_fresh_worker

    def _get_cell(self, prepared: PreparedTask, shape: Shape) -> Cell:
        return self.recorder.get_cell(prepared.task.config, shape)


def _order_by_problem(prepared_tasks: list[PreparedTask]) -> list[PreparedTask]:
    """Make tasks with the same problem and thread count adjacent, and put each next to its baseline.

    If not all tasks fit in memory, adjacent ones share a worker group.
    """
    groups: dict[tuple[object, ...], dict[Config, list[PreparedTask]]] = defaultdict(lambda: defaultdict(list))
    for prepared in prepared_tasks:
        config = prepared.task.config
        group_key = tuple(config.to_dict((*PROBLEM_KEY, "threads")).values())
        groups[group_key][clear_environment(config)].append(prepared)
    return [prepared for group in groups.values() for pair in group.values() for prepared in pair]
