"""Timing and checking of one model's setups against each other, with the same scheduler as a run."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from benchmark.core.events import Listener
from benchmark.core.sweep import Sweep
from benchmark.deploy.plan.setups import ModelSetup, prepare_setup
from benchmark.execution.build.artifacts import ArtifactResolver
from benchmark.execution.core_locks import lock_cores
from benchmark.execution.recorder import Recorder
from benchmark.execution.scheduling.scheduler import measure_tasks
from benchmark.execution.workers.failures import WorkerError
from benchmark.execution.workers.manager import WorkerManager
from benchmark.measure import host
from benchmark.results.aggregation import build_detail_rows
from benchmark.results.row import Row
from benchmark.results.run_state import RunState
from exporters.data.dataset import Dataset
from exporters.spec import Shape

ROUND_COUNT = 5
"""More than a run's default, because there are few cells here to pool the variance over."""


def measure_setups(
    shapes_by_setup: Mapping[ModelSetup, Sequence[Shape]],
    sweep: Sweep,
    workers: WorkerManager,
    notify: Listener,
    bundle_directory: Path | None = None,
    dataset: Dataset | None = None,
) -> dict[tuple[ModelSetup, Shape], Row]:
    """Return a detail row for each setup at each of its shapes. With `bundle_directory`, time that bundle."""
    sweep = replace(sweep, timing=replace(sweep.timing, rounds=sweep.timing.rounds or ROUND_COUNT))
    recorder = Recorder(RunState(), [], notify)
    recorder.add_event({"type": "run", "run_id": "plan"})
    recorder.record_host(host.describe_host(), host.get_versions())
    prepared_tasks = []
    with lock_cores(recorder.report_activity, sweep.timing.timeout):
        with contextlib.closing(ArtifactResolver(workers, recorder.report_activity)) as resolver:
            for setup, shapes in shapes_by_setup.items():
                tolerance = setup.max_tolerance_config.deployment_tolerance
                recorder.add_cells(setup.row_config, shapes, {"tolerance": tolerance})
                try:
                    prepared = prepare_setup(setup, shapes, resolver, sweep, dataset)
                    prepared_tasks.append(replace(prepared, job=replace(prepared.job, bundle=bundle_directory)))
                except WorkerError as error:
                    recorder.finalize_cells(setup.row_config, shapes, error.status, str(error))
        measure_tasks(prepared_tasks, workers, recorder)
    setups_by_config = {setup.row_config: setup for setup in shapes_by_setup}
    return {(setups_by_config[row.config], row.shape): row for row in build_detail_rows(recorder.run_state)}
