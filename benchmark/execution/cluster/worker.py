"""The code that `--cluster` runs on a Dask worker: it measures one model and streams the events to the dispatcher."""

import contextlib
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import dask
import distributed

from benchmark.core.errors import UsageError
from benchmark.core.events import Activity, RoundCount, RoundStarted
from benchmark.core.sweep import Sweep
from benchmark.execution.build.availability import AvailabilityChecker
from benchmark.execution.build.cache_limit import open_caches
from benchmark.execution.core_locks import lock_cores
from benchmark.execution.recorder import Recorder
from benchmark.execution.scheduling.scheduler import measure_model
from benchmark.execution.workers.manager import WorkerManager
from benchmark.grid.expand import expand_tasks_by_model
from benchmark.measure import host
from benchmark.results.run_state import Event, RunState

BOOT_ID_PATH = Path("/proc/sys/kernel/random/boot_id")


@dataclass(frozen=True)
class ClusterWorker:
    """A Dask worker and a description of its host."""

    address: str
    worker_id: str
    machine_id: str
    """Equal for all containers on one kernel, regardless of their host names."""
    details: dict[str, Any]
    versions: dict[str, str]


@dataclass(frozen=True)
class Assignment:
    """One attempt to measure one model on one worker."""

    key: str
    queue_name: str
    model: str
    sweeps: Sequence[Sweep]
    worker: ClusterWorker
    run_state: RunState
    """The model's results that this host has already measured."""


class AttemptAbandonedError(Exception):
    """The dispatcher no longer tracks this attempt."""


def describe_worker(dask_worker: Any) -> ClusterWorker:
    """Describe the current worker. Dask injects the argument by the parameter name `dask_worker`."""
    details = host.describe_host()
    machine_id = BOOT_ID_PATH.read_text().strip() if BOOT_ID_PATH.exists() else details["name"]
    return ClusterWorker(dask_worker.address, dask_worker.id, machine_id, details, host.get_versions())


def run_assignment(assignment: Assignment) -> str:
    """Measure `assignment.model`. Return an empty string, or the reason why this host must be excluded from the run."""
    if distributed.get_worker().id != assignment.worker.worker_id:  # Dask reruns a task after a worker restart.
        raise AttemptAbandonedError("its worker was restarted")
    channel = _EventChannel(assignment)
    # Expanded on the worker, so that `-n 0` counts this host's cores.
    model_tasks = expand_tasks_by_model(assignment.sweeps)
    sweep = assignment.sweeps[0]
    with (
        lock_cores(channel.report_activity, sweep.timing.timeout),
        _remove_dask_variables(),
        open_caches({Path(requested.run.onnx_dir) for requested in assignment.sweeps}),
        WorkerManager(sweep.output.verbose) as workers,
    ):
        availability = AvailabilityChecker(workers)
        try:
            availability.require_available([task for tasks in model_tasks.values() for task in tasks])
        except UsageError as error:
            return str(error)
        recorder = Recorder(assignment.run_state, [channel.send_event], channel.send_progress)
        recorder.record_host(assignment.worker.details, assignment.worker.versions)
        measure_model(model_tasks[assignment.model], workers, availability, recorder)
    return ""


class _EventChannel:
    """Sends events to the dispatcher. A send blocks until the scheduler responds, so it never overlaps a timed call."""

    def __init__(self, assignment: Assignment) -> None:
        self.key, self.address = assignment.key, assignment.worker.address
        self.client = distributed.get_client()
        self.queue = distributed.Queue(assignment.queue_name, self.client)

    def send_event(self, event: Event) -> None:
        if self.key not in self.client.processing([self.address]).get(self.address, ()):
            raise AttemptAbandonedError("the run has ended")
        self.queue.put(json.dumps([self.key, event]))

    def report_activity(self, activity: str) -> None:
        self.send_progress(Activity(activity))

    def send_progress(self, event: Activity | RoundCount) -> None:
        if isinstance(event, Activity):
            self.send_event(
                {"type": "activity", "text": event.message, "starts_round": isinstance(event, RoundStarted)}
            )


@contextlib.contextmanager
def _remove_dask_variables() -> Iterator[None]:
    """Temporarily unset the thread limits and malloc tuning of Dask's launcher, which would change every latency."""
    dask_variables = dask.config.get("distributed.nanny.pre-spawn-environ", {})
    removed_variables = {
        name: os.environ.pop(name) for name, value in dask_variables.items() if os.environ.get(name) == str(value)
    }
    try:
        yield
    finally:
        os.environ.update(removed_variables)
