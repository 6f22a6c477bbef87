"""Scheduling of the cells of `--request_rate`. A burst lasts seconds, so workers run one at a time."""

import statistics
import time
from dataclasses import replace

from benchmark.core.config import format_label
from benchmark.core.events import RoundStarted
from benchmark.core.status import Status
from benchmark.execution.build.artifacts import PreparedTask
from benchmark.execution.recorder import Recorder
from benchmark.execution.scheduling.interleaving import ControlWorker
from benchmark.execution.scheduling.pending_cells import RETRY_DELAY_SECONDS, get_pending_cells
from benchmark.execution.workers.failures import WorkerError
from benchmark.execution.workers.load_runner import LoadResult, LoadRunner
from benchmark.execution.workers.manager import Worker, WorkerManager
from benchmark.measure import gpu
from benchmark.measure.control import ControlLoad
from benchmark.results.grouping import group_values
from benchmark.results.row import DISTURBED_REASON, RATE_COLUMNS, is_contended
from benchmark.results.run_state import Round
from exporters.spec import Shape

MAX_ATTEMPTS = 2
"""A burst that is disturbed this many times in a row gives its cell the status `disturbed`."""


class LoadScheduler:
    """Runs rounds until no cell needs another. In a round, one worker serves all rates of a Config at a Shape."""

    def __init__(self, prepared_tasks: list[PreparedTask], workers: WorkerManager, recorder: Recorder) -> None:
        self.prepared_tasks, self.workers, self.recorder = prepared_tasks, workers, recorder
        self.control = ControlWorker.from_tasks(prepared_tasks, workers, recorder.report_activity)

    def run_rounds(self) -> None:
        self.workers.wait_for_imports()
        is_reversed = False
        while pending_cells := get_pending_cells(self.prepared_tasks, self.recorder):
            groups = group_values(
                ((prepared.task.config.reset_request_rate(), shape, prepared.task.tolerance), prepared)
                for prepared in self.prepared_tasks
                for shape in prepared.references
                if (prepared.task.config, shape) in pending_cells
            )
            # The order alternates, so that a steady drift of the host's speed affects all Configs alike.
            for (_, shape, _), tasks in reversed(groups.items()) if is_reversed else groups.items():
                self._run_rates(sorted(tasks, key=lambda prepared: prepared.task.config.request_rate), shape)
            is_reversed = not is_reversed

    def _run_rates(self, tasks: list[PreparedTask], shape: Shape) -> None:
        """Run one round of each of `tasks`, in ascending order of rate, up to the first that fails or is overloaded."""
        first, config = tasks[0], tasks[0].job.config
        assert first.task.dataset
        external_gpu_pids = list(gpu.get_memory_by_pid()) if config.is_on_local_gpu else None
        timeout = max(prepared.task.sweep.timing.timeout for prepared in tasks)
        remaining_tasks = list(tasks)
        try:
            with self.workers.get_for_config(config).open_worker(first.entry.preload, timeout) as worker:
                with worker.resume_temporarily():
                    worker.create_object(
                        LoadRunner, first.job, first.references[shape], shape, first.task.dataset, external_gpu_pids
                    )
                while remaining_tasks:
                    load_result = self._measure_round(worker, remaining_tasks[0], shape)
                    if self._record_round(remaining_tasks.pop(0), shape, load_result):
                        self._skip_rates(remaining_tasks, shape, load_result)
                        break
        except WorkerError as error:
            for prepared in remaining_tasks:
                self.recorder.finalize_cells(prepared.task.config, [shape], error.status, str(error))
        finally:
            self.control.close()

    def _measure_round(self, worker: Worker, prepared: PreparedTask, shape: Shape) -> LoadResult:
        """Run and check one burst, between two bursts of the control. Repeat it if it is disturbed."""
        task, config = prepared.task, prepared.task.config
        round_index = len(self.recorder.get_cell(config, shape).rounds)
        label = f"{config.model_name}: {format_label(config)}, {shape}"
        control_load = ControlLoad.from_config(config, shape)
        self.recorder.notify(RoundStarted(f"{label}, round {round_index + 1}"))
        for attempt in range(1, MAX_ATTEMPTS + 1):
            control_before = control_load and self.control.run_burst(control_load)
            with worker.resume_temporarily():
                result, is_overloaded = worker.call_method(
                    LoadRunner.run_burst, config.request_rate, task.get_request_count(round_index), round_index
                )
            control_after = control_load and self.control.run_burst(control_load)
            with worker.resume_temporarily():
                result = worker.call_method(LoadRunner.check_outputs, result, task.tolerance, round_index == 0)
            if result.mismatch or not is_contended(result.contention) or attempt == MAX_ATTEMPTS:
                break
            self.recorder.report_activity(f"{label} was disturbed and is timed again")
            time.sleep(RETRY_DELAY_SECONDS)
        if control_before and control_after and not is_overloaded:
            control_ns = round(statistics.geometric_mean((control_before[1], control_after[1])))
            result = replace(result, control=control_before[0], control_ns=[control_ns])
        # No other round shares the group, since none was interleaved with this one.
        group = self.recorder.run_state.get_last_group() + 1
        return LoadResult(replace(result, group=group, variables=worker.fork_server.recorded_variables), is_overloaded)

    def _record_round(self, prepared: PreparedTask, shape: Shape, load_result: LoadResult) -> bool:
        """Record the round and any final status. Return whether it also decides the higher rates."""
        config, (result, is_overloaded) = prepared.task.config, load_result
        is_disturbed = is_contended(result.contention)
        status, reason = None, ""
        if result.mismatch:
            status, reason = Status.MISMATCH, result.mismatch
        elif is_disturbed:
            status, reason = Status.DISTURBED, DISTURBED_REASON
        elif is_overloaded:
            rate = result.observed["achieved_rate"]
            status, reason = Status.OVERLOADED, f"it serves at most {float(f'{rate:.3g}'):g} requests per second"
        self.recorder.record_round(config, shape, result)
        if status:
            self.recorder.finalize_cells(config, [shape], status, reason)
        return status in (Status.MISMATCH, Status.OVERLOADED)

    def _skip_rates(self, tasks: list[PreparedTask], shape: Shape, load_result: LoadResult) -> None:
        """Give `tasks` the status of the lower rate of `load_result`, and none of its latency."""
        result, is_overloaded = load_result
        observed = {name: value for name, value in result.observed.items() if is_overloaded or name not in RATE_COLUMNS}
        for prepared in tasks:
            self._record_round(prepared, shape, LoadResult(Round([], result.mismatch, observed), is_overloaded))
