"""The measurements that a bundle states, and their repetition through the bundle's own session."""

import re
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmark.analysis.capacity import MAX_REQUEST_RATE, get_load_failure, get_p99_ms
from benchmark.analysis.limits import Limits
from benchmark.analysis.rows import get_config_label
from benchmark.core.config import Config, format_label
from benchmark.core.errors import UsageError
from benchmark.core.events import Listener
from benchmark.core.status import Status
from benchmark.deploy.plan.measurement import measure_setups
from benchmark.deploy.plan.reader import resolve_local_model_name
from benchmark.deploy.plan.setups import ModelSetup
from benchmark.deploy.plan.writer import get_evidence
from benchmark.execution.build.artifacts import PreparedTask
from benchmark.execution.workers.manager import WorkerManager
from benchmark.results.row import Row
from exporters.data.dataset import Dataset

LOAD_FIELDS = ("data", "data_id", "batching", "request_rate", "max_batch_tokens")


def get_measured_config(row: Row) -> Config:
    return resolve_local_model_name(row.config, row.checkpoint).reset_data_fields()


def is_as_measured(prepared: PreparedTask, row: Row) -> bool:
    """Return whether the bundle of `prepared` runs the Config, the artifact and the session that `row` timed."""
    entry, job = prepared.entry, prepared.job
    assert entry.bundler
    was_rebuilt = row.artifact and Path(row.artifact).parent.name != Path(str(job.artifact)).parent.name
    had_session_per_shape = entry.needs_reload_per_shape(row.config) and not row.config.is_generation
    return job.config == get_measured_config(row) and not (
        was_rebuilt or had_session_per_shape or entry.bundler.converts_model
    )


def measure_bundle(
    bundle_directory: Path,
    prepared: PreparedTask,
    row: Row,
    limits: Limits,
    dataset: Dataset | None,
    workers: WorkerManager,
    notify: Listener,
) -> Row:
    """Time and check the bundle's own runtime and model. Raise UsageError if it fails or violates `limits`.

    If `row` is under load and `dataset` has its requests, repeat that load. Otherwise use synthetic inputs.
    """
    config, shapes, sweep = prepared.job.config, prepared.task.shapes, prepared.task.sweep
    if dataset and row.config.request_rate and dataset.fingerprint == row.config.data_id:
        config, shapes = replace(config, **row.config.to_dict(LOAD_FIELDS)), (row.shape,)
        sweep = replace(sweep, timing=replace(sweep.timing, rounds=row.rounds, test_times=row.test_times))
    else:
        dataset = None
    shapes_by_setup = {ModelSetup(config): shapes}
    [bundle_row] = measure_setups(shapes_by_setup, sweep, workers, notify, bundle_directory, dataset).values()
    failure_reason = bundle_row.reason if bundle_row.status is not Status.OK else ""
    if not failure_reason and (dataset or not row.config.data):
        failure_reason = limits.get_violation(bundle_row)
    if not failure_reason and dataset and limits.max_p99_ms:
        failure_reason = get_load_failure(bundle_row, limits.max_p99_ms)
    if failure_reason:
        raise UsageError(
            f"as a bundle runs it ({format_label(config)}), {failure_reason}: "
            f"measure that Config{'' if row.config.data else ', preferably with --data'}"
        )
    return bundle_row


def describe_load(served_row: Row, chosen_row: Row) -> dict[str, Any] | None:
    """Return the rate and latency of `served_row`, which timed the bundle's session, or None if it had no load."""
    if not served_row.config.request_rate:
        return None
    values = {
        "request_rate": served_row.config.request_rate,
        MAX_REQUEST_RATE: chosen_row[MAX_REQUEST_RATE],
        "median_ms": served_row.median_latency_ms,
        "p99_ms": get_p99_ms(served_row),
        "request_count": served_row.test_times,
    }
    return {name: float(f"{value:.5g}") if name.endswith("_ms") else value for name, value in values.items() if value}


def describe_row(row: Row) -> dict[str, Any]:
    metrics = {key: value for key, value in get_evidence(row).items() if key != "artifact"}
    description = {"config": get_config_label(row), "data": row.config.data, "shape": str(row.shape), **metrics}
    # A value such as that of LD_PRELOAD keeps its file names, without this machine's directories.
    variables = [re.sub(r"/[^:=\s]*/", "", assignment) for assignment in shlex.split(row.variables)]
    return description | ({"variables": variables} if variables else {})
