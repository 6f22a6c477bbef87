"""CPU partitioning and round merging for `--instances`."""

import os

import pytest

from benchmark.execution.workers.multi_instance import merge_rounds
from benchmark.measure import host
from benchmark.results.run_state import Round


@pytest.mark.skipif(host.get_max_threads() < 2 or not hasattr(os, "sched_getaffinity"), reason="needs two CPUs")
def test_partition_cpus_returns_disjoint_subsets_of_affinity():
    first_cpus, second_cpus = host.partition_cpus(2, 1)
    assert first_cpus
    assert second_cpus
    assert not first_cpus & second_cpus
    assert first_cpus | second_cpus <= os.sched_getaffinity(0)


def test_merge_rounds_reports_mismatch_of_any_instance():
    ok_round = Round([1, 2, 3], "", {"items_per_s": 10}, contention=0.0, bursts=[2, 1])
    mismatch_round = Round([4, 5], "outputs differ", {"items_per_s": 5}, contention=0.3, bursts=[1, 1])
    merged_round = merge_rounds([ok_round, mismatch_round])
    assert merged_round.get_burst_samples() == [[1, 2, 4], [3, 5]]
    assert merged_round.mismatch == "outputs differ"
    assert merged_round.observed["items_per_s"] == 15
    assert merged_round.contention == 0.3
