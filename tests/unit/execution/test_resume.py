"""The compatibility check for a host that joins a resumed cluster run."""

import pytest

import benchmark
from benchmark.execution.resume import require_same_cluster_host


def test_resumed_cluster_run_accepts_new_host_and_rejects_changed_hardware_or_versions():
    recorded_hosts = [{"details": {"name": "a", "cores": 2}, "versions": {"torch": "1"}}]
    require_same_cluster_host(recorded_hosts, {"name": "b", "cores": 8}, {"torch": "1"})
    for details, torch_version in (({"name": "a", "cores": 8}, "1"), ({"name": "b", "cores": 2}, "2")):
        with pytest.raises(benchmark.UsageError, match="incomparable measurements"):
            require_same_cluster_host(recorded_hosts, details, {"torch": torch_version})
