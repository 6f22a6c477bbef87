"""The load generator: open-loop bursts of requests, and the saturation throughput."""

import bisect
import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from exporters.pipeline.request import Response
from exporters.pipeline.request_queue import QueueFullError, RequestTiming, ResponseFuture

MAX_WAIT_SECONDS = 1.0
"""A burst is aborted only after a request has waited for this long, or once the queue is full."""
BACKLOG_DEVIATIONS = 4
"""At any rate up to the capacity, the backlog after N arrivals stays within this many times sqrt(N)."""
POLL_SECONDS = 0.1

Submit = Callable[[int], ResponseFuture]
"""Queues the request at an index."""


class ServedResponse(NamedTuple):
    request_index: int
    response: Response


@dataclass
class Burst:
    """The completed requests of one burst, in order of arrival. The times are those of `time.perf_counter`."""

    duration: float
    """The length of the schedule, in seconds."""
    start_time: float
    arrival_times: list[float] = field(default_factory=list)
    """The scheduled times, which a late generator does not change."""
    timings: list[RequestTiming] = field(default_factory=list)
    responses: list[ServedResponse] = field(default_factory=list)
    """An evenly spaced sample."""
    is_aborted: bool = False

    @property
    def latencies(self) -> list[float]:
        return [timing.completion_time - arrival for arrival, timing in zip(self.arrival_times, self.timings)]

    @property
    def service_times(self) -> list[float]:
        return [
            timing.preprocess_seconds + timing.model_seconds + timing.postprocess_seconds for timing in self.timings
        ]

    @property
    def achieved_rate(self) -> float:
        """Responses per second, until the end of the schedule or the last response, whichever is later."""
        elapsed = max((timing.completion_time - self.start_time for timing in self.timings), default=math.inf)
        return len(self.timings) / (elapsed if self.is_aborted else max(elapsed, self.duration))

    @property
    def busy_seconds(self) -> float:
        """The time during which at least one request had arrived and had no response."""
        total, busy_until = 0.0, -math.inf
        for arrival, timing in zip(self.arrival_times, self.timings):
            total += max(0.0, timing.completion_time - max(arrival, busy_until))
            busy_until = max(busy_until, timing.completion_time)
        return total


class _PendingRequests:
    """The submitted requests whose results are not yet in `burst`, oldest first."""

    def __init__(self, submit: Submit, burst: Burst, response_stride: int) -> None:
        self.submit, self.burst, self.response_stride = submit, burst, response_stride
        self.requests: deque[tuple[int, float, ResponseFuture]] = deque()

    def add_request(self, request_index: int, arrival_time: float) -> None:
        self.requests.append((request_index, arrival_time, self.submit(request_index)))

    def collect_results(self) -> None:
        """Move the oldest requests to the burst, up to the first that is not done. Raise the error of any of them."""
        while self.requests and self.requests[0][2].done():
            request_index, arrival_time, future = self.requests.popleft()
            response = future.result()
            if len(self.burst.timings) % self.response_stride == 0:
                self.burst.responses.append(ServedResponse(request_index, response))
            self.burst.arrival_times.append(arrival_time)
            self.burst.timings.append(future.timing)

    def wait_for_request(self, index: int, timeout: float | None) -> None:
        try:
            self.requests[index][2].exception(timeout)
        except TimeoutError:
            return

    def cancel_requests(self) -> None:
        """Cancel the queued requests, and wait for those that have started."""
        self.requests = deque(reversed([entry for entry in reversed(self.requests) if not entry[2].cancel()]))
        for index in range(len(self.requests)):
            self.wait_for_request(index, None)
        self.collect_results()


def run_burst(
    submit: Submit,
    schedule: Sequence[float],
    duration: float,
    request_indices: Iterator[int],
    concurrency: int,
    max_response_count: int,
) -> Burst:
    """Submit a request at each offset in `schedule`, in seconds, however slow the responses are.

    `concurrency` is the number of requests that can be in service at once. The burst is aborted once the queue is
    full, or has a backlog that random arrivals cannot explain.
    """
    burst = Burst(duration, time.perf_counter())
    pending = _PendingRequests(submit, burst, math.ceil(len(schedule) / max_response_count))
    submitted_count = 0
    while (completed_count := len(burst.timings)) < len(schedule):
        elapsed = time.perf_counter() - burst.start_time
        if elapsed - schedule[completed_count] > MAX_WAIT_SECONDS:
            arrived_count = bisect.bisect(schedule, elapsed)
            if arrived_count - completed_count > 2 * concurrency + BACKLOG_DEVIATIONS * math.sqrt(arrived_count):
                break
        if submitted_count == len(schedule):
            pending.wait_for_request(-1 if not pending.requests[-1][2].done() else 0, POLL_SECONDS)
        elif (delay := schedule[submitted_count] - elapsed) > 0:
            time.sleep(delay)
        else:
            try:
                pending.add_request(next(request_indices), burst.start_time + schedule[submitted_count])
            except QueueFullError:
                break
            submitted_count += 1
        pending.collect_results()
    burst.is_aborted = len(burst.timings) < len(schedule)
    pending.cancel_requests()
    return burst


def run_saturated(
    submit: Submit, request_indices: Iterator[int], queue_size: int, seconds: float, max_response_count: int
) -> Burst:
    """Keep between half of `queue_size` and `queue_size` requests outstanding for `seconds`.

    The result's `achieved_rate` is the saturation throughput. It has at least one response.
    """
    burst = Burst(seconds, time.perf_counter(), is_aborted=True)
    pending = _PendingRequests(submit, burst, 1)
    while (remaining_seconds := burst.start_time + seconds - time.perf_counter()) > 0 or not burst.timings:
        while len(pending.requests) < queue_size:
            pending.add_request(next(request_indices), time.perf_counter())
        if remaining_seconds > 0:
            pending.wait_for_request(queue_size // 2, remaining_seconds)
        pending.wait_for_request(0, None if remaining_seconds <= 0 else 0)
        pending.collect_results()
        del burst.responses[max_response_count:]
    pending.cancel_requests()
    del burst.responses[max_response_count:]
    return burst
