"""The arrival schedule, the load generator and the detection of overload."""

import itertools
import random
import statistics
import time
from concurrent.futures import Future

import pytest
from scipy.stats import expon, kstest

from benchmark.measure import arrivals, load
from benchmark.measure.overload import detect_overload
from exporters.pipeline.request_queue import QueueFullError, RequestTiming


def test_arrivals_have_exponential_intervals_and_the_nominal_rate():
    times = arrivals.generate_arrival_times(50, 2000, round_index=0)
    intervals = [end - start for start, end in itertools.pairwise([0, *times])]
    assert kstest(intervals, expon(scale=1 / 50).cdf).pvalue > 0.01
    assert 39.9 < times[-1] <= 40


def test_schedule_and_row_order_depend_only_on_round_index():
    assert arrivals.generate_arrival_times(5, 9, 0) == arrivals.generate_arrival_times(5, 9, 0)
    assert arrivals.generate_arrival_times(5, 9, 0) != arrivals.generate_arrival_times(5, 9, 1)
    first, repeated, second = (list(itertools.islice(arrivals.iter_shuffled_indices(9, i), 18)) for i in (0, 0, 1))
    assert first == repeated
    assert first != second
    assert sorted(first[:9]) == sorted(first[9:]) == list(range(9))


def test_stratified_indices_have_the_mean_size_within_one_block():
    sizes = random.Random(0).sample(range(1000), 1000)
    indices = itertools.islice(arrivals.iter_stratified_indices(sizes), arrivals.STRATUM_COUNT)
    assert statistics.fmean(sizes[index] for index in indices) == pytest.approx(499.5, rel=0.02)


class FakeClock:
    def __init__(self):
        self.now = 0.0

    def perf_counter(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds + 1e-9


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(load, "time", fake_clock := FakeClock())
    return fake_clock


def create_future(now, is_done=True):
    future = Future()
    future.timing = RequestTiming(now, completion_time=now)
    if is_done:
        future.set_result({})
    return future


def test_latency_includes_lateness_of_generator(clock):
    def submit_slowly(_):
        clock.now += 0.25
        return create_future(clock.now)

    burst = load.run_burst(submit_slowly, [0.1, 0.2, 0.9], 1.0, itertools.count(), 1, 10)
    assert burst.latencies == pytest.approx([0.25, 0.4, 0.25])
    assert burst.achieved_rate == pytest.approx(3 / 1.15)
    assert not burst.is_aborted


def test_burst_is_open_loop_and_aborts_when_backlog_grows(clock):
    futures, schedule = [], [index / 100 for index in range(10_000)]

    def submit_without_response(_):
        futures.append(create_future(clock.now, is_done=False))
        return futures[-1]

    burst = load.run_burst(submit_without_response, schedule, 100, itertools.count(), 1, 10)
    assert burst.is_aborted
    assert [future.timing.submit_time for future in futures] == pytest.approx(schedule[:100], abs=1e-6)
    assert all(future.cancelled() for future in futures)


def test_burst_aborts_when_queue_is_full(clock):
    def submit_three(index):
        if index == 3:
            raise QueueFullError
        return create_future(clock.now, is_done=False)

    assert load.run_burst(submit_three, [0.0] * 50, 1, itertools.count(), 1, 10).is_aborted


def test_burst_keeps_bounded_sample_of_responses(clock):
    burst = load.run_burst(lambda _: create_future(clock.now), [0.0] * 100, 1, itertools.count(), 1, 4)
    assert [response.request_index for response in burst.responses] == [0, 25, 50, 75]


def test_saturated_run_returns_a_response_even_with_no_time():
    burst = load.run_saturated(lambda _: create_future(time.perf_counter()), itertools.count(), 4, 0, 2)
    assert len(burst.timings) == 4
    assert len(burst.responses) == 2


def simulate_burst(request_rate, request_count, seed, max_rows, instance_count, call_seconds):
    """Simulate a FIFO queue. A batch takes `call_seconds`, plus 2 to 18 ms, or 10 ms on average, for each row."""
    times, generator = arrivals.generate_arrival_times(request_rate, request_count, seed), random.Random(seed)
    burst, free_times = load.Burst(request_count / request_rate, 0.0, times), [0.0] * instance_count
    while (first := len(burst.timings)) < request_count:
        start_time = max(times[first], free_times.pop(free_times.index(min(free_times))))
        batch = [arrival for arrival in times[first : first + max_rows] if arrival <= start_time]
        seconds = call_seconds + sum(generator.uniform(0.002, 0.018) for _ in batch)
        burst.timings += [RequestTiming(arrival, start_time + seconds, model_seconds=seconds) for arrival in batch]
        free_times.append(start_time + seconds)
    return burst


@pytest.mark.parametrize(
    ("max_rows", "instance_count", "call_seconds"), [(1, 1, 0), (1, 4, 0), (32, 1, 0.005), (16, 1, 0.5), (8, 2, 0.05)]
)
@pytest.mark.parametrize(("utilization", "expected"), [(0.5, False), (0.9, False), (1.1, True), (2, True)])
def test_overload_is_detected_exactly_above_capacity(max_rows, instance_count, call_seconds, utilization, expected):
    capacity = instance_count * max_rows / (call_seconds + max_rows * 0.01)
    for seed in range(20):
        burst = simulate_burst(utilization * capacity, 500, seed, max_rows, instance_count, call_seconds)
        saturation_rate = detect_overload(burst, utilization * capacity, instance_count, lambda _: capacity)
        assert saturation_rate == (capacity if expected else None)


def test_one_instance_is_overloaded_even_when_saturation_is_overestimated():
    for seed in range(20):
        burst = simulate_burst(110, 1000, seed, 1, 1, 0)
        assert detect_overload(burst, 110, 1, lambda _: 120) == pytest.approx(100, rel=0.06)


def test_stall_at_end_of_burst_is_not_overload():
    burst = simulate_burst(10, 10, 0, 1, 1, 0)
    burst.timings[-1].completion_time += 2
    assert detect_overload(burst, 10, 1, lambda _: 100) is None
