"""Execution of one run: validation, measurement, recording, and writing the CSVs even after an interruption."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmark.core.errors import UsageError
from benchmark.core.events import Activity, Listener
from benchmark.core.sweep import Sweep
from benchmark.execution.build.availability import AvailabilityChecker
from benchmark.execution.build.cache_limit import enforce_cache_limits
from benchmark.execution.core_locks import lock_cores
from benchmark.execution.recorder import Recorder
from benchmark.execution.resume import require_same_data
from benchmark.execution.round_counter import RoundCounter
from benchmark.execution.run_start import INVALID_INPUT, UNAVAILABLE, UNWRITABLE_OUTPUT, open_record, record_refusal
from benchmark.execution.signals import StopSignalHandler
from benchmark.execution.workers.manager import WorkerManager
from benchmark.grid.expand import expand_tasks_by_model
from benchmark.grid.tasks import Task
from benchmark.measure import host, thermal
from benchmark.results import tables
from benchmark.results.aggregation import build_detail_rows
from benchmark.results.output_files import OutputFiles
from benchmark.results.record import Record
from benchmark.results.row import Row
from benchmark.results.run_state import RunState

NO_INTERVAL_NOTE = (
    "note: one round gives no confidence interval to separate a difference from noise: use --rounds 3, or -t 30"
)


@dataclass(frozen=True)
class RunOutcome:
    sweep: Sweep
    files: OutputFiles
    run_state: RunState
    rows: list[Row]
    written_paths: list[Path]
    stop_error: BaseException | None
    """The cause of an early stop: Ctrl-C, a signal or a write failure. Completed rounds are in the record."""


def execute_run(sweeps: Sequence[Sweep], notify: Listener, workers: WorkerManager | None = None) -> RunOutcome:
    """Run `sweeps`. Run-level options, such as the output paths, come from `sweeps[0]`.

    Pass `workers` if the run is part of a longer job, which imports each framework once and enforces the cache limit.
    """
    record, sweeps = open_record(sweeps)
    with record:
        return measure_run(record, sweeps, notify, workers)


def measure_run(
    record: Record, sweeps: Sequence[Sweep], notify: Listener, workers: WorkerManager | None = None
) -> RunOutcome:
    """Validate and measure `sweeps`, and write their results. `record` and `sweeps` come from `open_record`."""
    sweep, is_nested = sweeps[0], workers is not None
    with contextlib.ExitStack() as stack:
        with record_refusal(record, INVALID_INPUT):
            if not record.run_state.configs:
                for requested_sweep in sweeps:
                    requested_sweep.model.check_models()
            model_tasks = expand_tasks_by_model(sweeps)
            all_tasks = [task for tasks in model_tasks.values() for task in tasks]
            require_same_data(record.run_state, all_tasks)
        with record_refusal(record, UNWRITABLE_OUTPUT):
            record.files.validate_paths()
            record.files.validate_existing_csvs()
        workers = workers or stack.enter_context(WorkerManager(sweep.output.verbose))
        availability = AvailabilityChecker(workers)
        measure_on_cluster = None
        with record_refusal(record, UNAVAILABLE):
            if sweep.run.cluster:
                from benchmark.execution.cluster.dispatch import connect_cluster

                measure_on_cluster = stack.enter_context(connect_cluster(sweep.run.cluster))
            else:
                stack.enter_context(lock_cores(lambda message: notify(Activity(message)), sweep.timing.timeout))
                availability.start_fork_servers(all_tasks)
                # Imported while the fork servers start.
                from benchmark.execution.scheduling.scheduler import measure_model

                availability.require_available(all_tasks)
                if not is_nested:
                    stack.enter_context(enforce_cache_limits([requested.run for requested in sweeps], notify))
        if any(task.is_timed and task.rounds < 2 and not task.sweep.timing.target_ci for task in all_tasks):
            notify(Activity(NO_INTERVAL_NOTE))
        for note in _format_dataset_notes(all_tasks):
            notify(Activity(note))

        stop_error: BaseException | None = None
        signal_handler = stack.enter_context(StopSignalHandler())
        try:
            with signal_handler.allow_interrupt():
                counter = RoundCounter(all_tasks, record.run_state, notify)
                recorder = Recorder(record.run_state, [record.append_event, counter.count_event], notify)
                if measure_on_cluster:
                    measure_on_cluster(sweeps, recorder)
                else:
                    recorder.record_host(host.describe_host(), host.get_versions())
                    recorder.add_event({"type": "thermal", "when": "start", "state": thermal.read_thermal_state()})
                    for tasks in model_tasks.values():
                        measure_model(tasks, workers, availability, recorder)
                    recorder.add_event({"type": "thermal", "when": "end", "state": thermal.read_thermal_state()})
                recorder.add_event({"type": "end"})
        except (KeyboardInterrupt, OSError, UsageError) as error:
            stop_error = error
        rows = build_detail_rows(record.run_state)
        try:
            record.append_table(rows)
        except OSError as error:
            stop_error = stop_error or error
        csv_paths, write_error = tables.write_tables(record.files, record.run_state, rows)
        written_paths = [record.files.record, *csv_paths]
        return RunOutcome(sweep, record.files, record.run_state, rows, written_paths, stop_error or write_error)


def _format_dataset_notes(tasks: Sequence[Task]) -> list[str]:
    """Return one line for each distinct dataset of `tasks`, which names the columns that it was read from."""
    notes = (
        f"note: {flag} {dataset.name}: {dataset.column_summary}"
        for task in tasks
        for flag, dataset in (("--data", task.dataset), ("--calibration_data", task.calibration))
        if dataset and dataset.column_summary
    )
    return list(dict.fromkeys(notes))
