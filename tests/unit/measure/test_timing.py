"""The timing loop."""

import pytest

from benchmark.measure import timing

NS_PER_MS = 1_000_000


def run_simulated_burst(launch_ms, synchronize_ms=0, call_count=None):
    """Return the samples of one burst, timed on a clock that only the fake engine advances."""
    clock_ns = pending_ns = 0

    def launch():
        nonlocal clock_ns, pending_ns
        clock_ns += launch_ms * NS_PER_MS
        pending_ns = synchronize_ms * NS_PER_MS

    def synchronize():
        nonlocal clock_ns, pending_ns
        clock_ns += pending_ns
        pending_ns = 0

    return timing.BurstTimer(launch, synchronize, False, lambda: clock_ns).run_burst(call_count)


@pytest.mark.parametrize(("call_ms", "expected_count"), [(1, 15), (10, 2), (60_000, 1)])
def test_default_burst_call_count_depends_on_latency(call_ms, expected_count):
    assert run_simulated_burst(call_ms) == [call_ms * NS_PER_MS] * expected_count


@pytest.mark.parametrize(
    ("call_ms", "on_cpu", "first_warmup_count", "second_warmup_count"),
    [(0.25, True, 32, 4), (1, False, 50, 50), (30, True, 2, 1), (50, True, 1, 0)],
)
def test_warmup_calls_precede_each_burst(call_ms, on_cpu, first_warmup_count, second_warmup_count):
    calls = []
    timer = timing.BurstTimer(lambda: calls.append(1), lambda: None, on_cpu, lambda: len(calls) * call_ms * NS_PER_MS)
    timer.run_burst(3)
    assert len(calls) == first_warmup_count + 3
    timer.run_burst(3)
    assert len(calls) == first_warmup_count + second_warmup_count + 6


def test_sample_includes_synchronization_time():
    assert run_simulated_burst(0, synchronize_ms=20, call_count=3) == [20 * NS_PER_MS] * 3
