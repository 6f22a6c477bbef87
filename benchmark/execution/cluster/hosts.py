"""Tracking of a cluster's hosts as Dask workers join and leave."""

from dataclasses import replace
from typing import Any

from benchmark.core.errors import UsageError, format_one_line
from benchmark.execution.cluster.worker import ClusterWorker, describe_worker
from benchmark.execution.resume import require_same_cluster_host
from benchmark.results.run_state import RunState


class HostRegistry:
    def __init__(self, client: Any, run_state: RunState) -> None:
        self.client = client
        self.resumed_host_events = list(run_state.hosts.values())
        """The host events of the run that is being resumed."""
        self.workers: dict[str, ClusterWorker] = {}
        """The live workers, keyed by address."""
        self.host_names: dict[str, str] = {}
        """Keyed by machine ID."""
        self.exclusion_reasons: dict[str, str] = {}
        """Keyed by machine ID or worker address."""

    def refresh_workers(self) -> None:
        """Drop dead workers and register new ones. Raise UsageError if every live worker is excluded."""
        live_addresses = self.client.nthreads()
        self.workers = {address: worker for address, worker in self.workers.items() if address in live_addresses}
        if new_addresses := [
            address
            for address in live_addresses
            if address not in self.workers and address not in self.exclusion_reasons
        ]:
            for address, response in self.client.run(describe_worker, workers=new_addresses, on_error="return").items():
                if isinstance(response, ClusterWorker):
                    self._register_worker(response)
                elif not isinstance(response, OSError):  # An OSError comes from a worker that is shutting down.
                    self.exclusion_reasons[address] = (
                        f"{address} needs this release of the benchmark: {format_one_line(response)}"
                    )
        if (
            live_addresses
            and not self.get_usable_workers()
            and (reasons := self._get_exclusion_reasons(live_addresses))
        ):
            raise UsageError(f"no worker can run this sweep: {'; '.join(reasons)}")

    def get_usable_workers(self) -> dict[str, ClusterWorker]:
        """Return one worker for each host that is not excluded, keyed by host name."""
        return {
            self.host_names[worker.machine_id]: worker
            for worker in self.workers.values()
            if worker.machine_id not in self.exclusion_reasons
        }

    def exclude_host(self, worker: ClusterWorker, reason: str) -> str:
        """Exclude the host of `worker`, and return `reason` prefixed with the host name."""
        self.exclusion_reasons[worker.machine_id] = f"{self.host_names[worker.machine_id]}: {reason}"
        return self.exclusion_reasons[worker.machine_id]

    def remove_worker(self, worker: ClusterWorker) -> None:
        """Drop `worker`, because another worker may now have its address."""
        self.workers.pop(worker.address, None)

    def _register_worker(self, worker: ClusterWorker) -> None:
        if worker.machine_id not in self.host_names:
            name = worker.details["name"]  # Clones of one machine image often have the same host name.
            self.host_names[worker.machine_id] = (
                f"{name}-{len(self.host_names) + 1}" if name in self.host_names.values() else name
            )
        worker = replace(worker, details=worker.details | {"name": self.host_names[worker.machine_id]})
        self.workers[worker.address] = worker
        try:
            require_same_cluster_host(self.resumed_host_events, worker.details, worker.versions)
        except UsageError as error:
            self.exclude_host(worker, str(error))

    def _get_exclusion_reasons(self, addresses: list[str]) -> list[str]:
        keys = (self.workers[address].machine_id if address in self.workers else address for address in addresses)
        return [self.exclusion_reasons[key] for key in dict.fromkeys(keys) if key in self.exclusion_reasons]
