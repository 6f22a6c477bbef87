"""The fraction of a timing that is lost to other processes."""

import pytest

from benchmark.measure.contention import CpuCounters, compute_contention


@pytest.mark.parametrize(
    ("cpu_time", "wait_time", "busy_time", "expected"),
    [(5, 5, 10, 0.5), (20, 60, 20, 0), (10, 0, 300, 0), (7.5, 2.5, 400, 0.25), (0, 0, 0, 0), (155, 5, 160, 0.5)],
    ids=["shared core", "oversubscribed", "load on other cores", "busy host", "idle", "one of 16 threads waits"],
)
def test_contention_counts_only_wait_time_caused_by_other_processes(cpu_time, wait_time, busy_time, expected):
    end = CpuCounters(15, 5 + cpu_time, 5 + wait_time, 5 + busy_time)
    assert compute_contention(CpuCounters(5, 5, 5, 5), end, end) == pytest.approx(expected, abs=0.002)


@pytest.mark.parametrize(("busy_time", "expected"), [(0.01, 0), (0.2, 0.5)], ids=["one tick", "competing process"])
def test_contention_of_short_timing_uses_longer_observation_interval(busy_time, expected):
    end = CpuCounters(0.004, 0.002, 0.002, 0.01)
    observation_end = CpuCounters(0.2, 0.002, 0.002, busy_time)
    assert compute_contention(CpuCounters(0, 0, 0, 0), end, observation_end) == expected
