"""Assignment of each model to one host of a Dask cluster, and recording of the events that the hosts send back."""

import contextlib
import json
import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from benchmark.core.errors import UsageError, format_one_line
from benchmark.core.events import Activity, RoundStarted
from benchmark.core.redaction import REDACTED, get_unredacted, redact_secrets
from benchmark.core.status import Status
from benchmark.core.sweep import Sweep
from benchmark.execution.cluster.authentication import require_authentication
from benchmark.execution.recorder import Recorder
from benchmark.execution.resumed_results import ResumedResults
from benchmark.grid.expand import expand_tasks_by_model
from benchmark.results.run_state import RunState

try:
    import dask
    import distributed
except ImportError:
    raise UsageError('--cluster needs Dask: run pip install ".[cluster]" in a clone of this project') from None

from benchmark.execution.cluster.hosts import HostRegistry
from benchmark.execution.cluster.worker import Assignment, ClusterWorker, run_assignment

CONNECT_TIMEOUT_SECONDS = 10
POLL_INTERVAL_SECONDS = 0.5
MAX_ATTEMPTS = 3


@contextlib.contextmanager
def connect_cluster(address: str) -> Iterator[Callable[[Sequence[Sweep], Recorder], None]]:
    """Yield a function that measures sweeps on the cluster, skipping the results that its recorder already has."""
    if REDACTED in address and not address.startswith(("ws://", "wss://")):  # Dask would read credentials as a host.
        raise UsageError(f"--cluster {address}: Dask accepts credentials only in a ws:// or wss:// address")
    require_authentication(address, dask.config.get("distributed.comm.require-encryption", None))
    try:
        client = distributed.Client(get_unredacted(address), timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except Exception as error:
        cause = format_one_line(redact_secrets(str(error), address))
        raise UsageError(f"no Dask scheduler responds at {address}: {cause}") from None
    with contextlib.closing(client):  # Closing the client also cancels the running attempts.
        yield partial(_measure_sweeps, client)


def _measure_sweeps(client: Any, sweeps: Sequence[Sweep], recorder: Recorder) -> None:
    try:
        ClusterDispatcher(client, sweeps, recorder).dispatch_models()
    except Exception as error:
        if client.status == "running" and not isinstance(error, distributed.comm.CommClosedError):
            raise
        raise ConnectionError("the Dask scheduler was lost") from None  # Dask's error may contain credentials.


class ClusterDispatcher:
    def __init__(self, client: Any, sweeps: Sequence[Sweep], recorder: Recorder) -> None:
        self.client, self.sweeps, self.recorder = client, sweeps, recorder
        self.hosts = HostRegistry(client, recorder.run_state)
        self.queue = distributed.Queue(f"benchmark-{secrets.token_hex(8)}", client)
        self.pending_models: list[str] = []
        self.pinned_models: set[str] = set()
        """Ended models with results that a restart would discard. They are retried only on their original host."""
        ended_models = {event["model"] for event in recorder.run_state.other_events if event["type"] == "model_end"}
        for model, tasks in expand_tasks_by_model(sweeps).items():
            resumed = ResumedResults(tasks, recorder)
            final_cells = [cell for cell in resumed.cells if resumed.is_final(cell)]
            if model not in ended_models or len(final_cells) < len(resumed.cells):
                self.pending_models.append(model)
            if model in ended_models and any(cell.rounds for cell in final_cells):
                self.pinned_models.add(model)
        self.running_attempts: dict[str, tuple[Assignment, Any]] = {}
        """Each attempt and its future, keyed by Dask task key."""
        self.failure_counts: Counter[str] = Counter()

    def dispatch_models(self) -> None:
        while self.pending_models or self.running_attempts:
            self._wait_for_hosts()
            self._assign_models()
            time.sleep(POLL_INTERVAL_SECONDS)
            self.hosts.refresh_workers()
            # Collect the ended attempts before receiving, so that all their events are received before they finish.
            ended_keys = [
                key
                for key, (attempt, future) in self.running_attempts.items()
                if future.done() or self._is_worker_lost(attempt)
            ]
            self._receive_events()
            for key in ended_keys:
                self._finish_attempt(*self.running_attempts.pop(key))
        self.queue.close()

    def _wait_for_hosts(self) -> None:
        timeout = self.sweeps[0].timing.timeout
        deadline = time.monotonic() + timeout
        if not self.running_attempts:
            self.hosts.refresh_workers()
        if not self.running_attempts and not self.hosts.get_usable_workers():
            self.recorder.report_activity(f"waiting up to {timeout:g} s for a Dask worker")
        while not self.running_attempts and not self.hosts.get_usable_workers():
            if time.monotonic() > deadline:
                raise TimeoutError(f"the cluster had no worker for {timeout:g} s: start one, or raise --timeout")
            time.sleep(POLL_INTERVAL_SECONDS)
            self.hosts.refresh_workers()

    def _assign_models(self) -> None:
        """Assign one model to each idle host. A partly measured model waits for its original host, if usable."""
        usable_workers = self.hosts.get_usable_workers()
        for model in self.pinned_models.intersection(self.pending_models):
            if _extract_model_state(self.recorder.run_state, model)[1] not in usable_workers:
                self.recorder.report_activity(f"{model}: its host is unavailable, so its failed cells are not retried")
                self.pending_models.remove(model)
        busy_machines = {attempt.worker.machine_id for attempt, _ in self.running_attempts.values()}
        for host_name, worker in usable_workers.items():
            if worker.machine_id in busy_machines:
                continue
            original_hosts = {
                model: _extract_model_state(self.recorder.run_state, model)[1] for model in self.pending_models
            }
            started_models = [model for model, original_host in original_hosts.items() if original_host == host_name]
            if candidates := started_models or [
                model for model, original_host in original_hosts.items() if original_host not in usable_workers
            ]:
                if original_hosts[candidates[0]] not in (host_name, None):
                    self.recorder.add_event({"type": "restart", "model": candidates[0]})
                self._start_attempt(candidates[0], worker)

    def _start_attempt(self, model: str, worker: ClusterWorker) -> None:
        key = f"benchmark-{secrets.token_hex(8)}"
        attempt = Assignment(
            key, self.queue.name, model, self.sweeps, worker, _extract_model_state(self.recorder.run_state, model)[0]
        )
        self.pending_models.remove(model)
        self.running_attempts[key] = (
            attempt,
            self.client.submit(run_assignment, attempt, key=key, workers=[worker.address]),
        )

    def _is_worker_lost(self, attempt: Assignment) -> bool:
        return attempt.worker.address not in self.hosts.workers

    def _receive_events(self) -> None:
        for key, event in map(json.loads, self.queue.get(batch=True)):
            if key not in self.running_attempts:
                continue
            if event["type"] == "activity":
                event_class = RoundStarted if event["starts_round"] else Activity
                self.recorder.notify(
                    event_class(f"{self.running_attempts[key][0].worker.details['name']}: {event['text']}")
                )
            else:
                self.recorder.add_event(event)

    def _finish_attempt(self, attempt: Assignment, future: Any) -> None:
        try:
            if self._is_worker_lost(attempt):
                raise ConnectionError("its Dask worker was lost")
            exclusion_reason = future.result(CONNECT_TIMEOUT_SECONDS)
        except UsageError:
            raise
        except Exception as error:
            self._retry_model(attempt, format_one_line(error) or type(error).__name__)
        else:
            if exclusion_reason:
                self.recorder.report_activity(f"excluding {self.hosts.exclude_host(attempt.worker, exclusion_reason)}")
                self.pending_models.insert(0, attempt.model)
            else:
                self.recorder.add_event({"type": "model_end", "model": attempt.model})
        future.cancel()

    def _retry_model(self, attempt: Assignment, reason: str) -> None:
        """Restart the model from its first round, because rounds from two hosts cannot be combined."""
        model = attempt.model
        self.hosts.remove_worker(attempt.worker)
        self.failure_counts[model] += 1
        if model in self.pinned_models:
            ResumedResults(expand_tasks_by_model(self.sweeps)[model], self.recorder).fail_unfinished_cells(reason)
        elif self.failure_counts[model] < MAX_ATTEMPTS:
            self.recorder.report_activity(f"{model}: restarting, because {reason}")
            self.recorder.add_event({"type": "restart", "model": model})
            self.pending_models.insert(0, model)
        else:
            self._fail_model(attempt, f"failed after {MAX_ATTEMPTS} attempts on the cluster: {reason}")

    def _fail_model(self, attempt: Assignment, reason: str) -> None:
        self.recorder.add_event({"type": "restart", "model": attempt.model})
        self.recorder.record_host(attempt.worker.details, attempt.worker.versions)
        for task in expand_tasks_by_model(self.sweeps)[attempt.model]:
            self.recorder.add_cells(task.config, task.shapes, {})
            self.recorder.finalize_cells(task.config, task.shapes, Status.FAILED, reason)
        self.recorder.add_event({"type": "model_end", "model": attempt.model})


def _extract_model_state(run_state: RunState, model: str) -> tuple[RunState, str | None]:
    """Return the subset of `run_state` for `model`, and the name of the host that measured it."""
    model_state = RunState()
    model_state.metadata = {
        key: metadata for key, metadata in run_state.metadata.items() if run_state.configs[key].model == model
    }
    if model_state.metadata:
        model_state.configs = {key: run_state.configs[key] for key in model_state.metadata}
        model_state.cells = {key: cell for key, cell in run_state.cells.items() if key[0] in model_state.metadata}
        model_state.other_events = [
            event for event in run_state.other_events if event.get("config") in model_state.metadata
        ]
    return model_state, next((metadata["host"] for metadata in model_state.metadata.values()), None)
