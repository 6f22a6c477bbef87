"""The test of whether a burst's request rate exceeds the capacity."""

import statistics
from collections.abc import Callable

from benchmark.measure.load import Burst

MIN_PROBE_SECONDS, MAX_PROBE_SECONDS = 1.0, 3.0
MAX_WORK_RATIO = 1.05
"""One instance is overloaded if it is busy for more than this multiple of the schedule's duration."""
MAX_PROBE_ERROR = 1.5
"""If the saturation throughput exceeds the rate by this factor, a stall and not the load caused the excess."""
FINAL_BATCH_COUNT = 2
"""At a rate that is held, the running batch and the next can outlast the schedule."""


def detect_overload(
    burst: Burst, request_rate: float, instance_count: int, measure_saturation: Callable[[float], float]
) -> float | None:
    """Return the saturation throughput if `request_rate` cannot be held, or else None.

    Slightly above the capacity, the queue grows by less than it fluctuates, so its length shows nothing. The busy time
    does not fluctuate: it exceeds the schedule's duration only if there was no spare time. Batches that grow with the
    load, or several instances, can also leave none below the capacity. `measure_saturation` then decides: it takes a
    duration in seconds, and returns the throughput with a queue that never empties.
    """
    busy_seconds = burst.busy_seconds
    if not burst.is_aborted and busy_seconds <= burst.duration:
        return None
    probe_seconds = 0 if burst.is_aborted else min(burst.duration, MAX_PROBE_SECONDS)
    if (saturation_rate := measure_saturation(max(probe_seconds, MIN_PROBE_SECONDS))) < request_rate:
        return saturation_rate
    if burst.is_aborted:
        return burst.achieved_rate
    final_seconds = FINAL_BATCH_COUNT * statistics.median(burst.service_times)
    has_excess_work = instance_count == 1 and busy_seconds > MAX_WORK_RATIO * burst.duration + final_seconds
    return burst.achieved_rate if has_excess_work and saturation_rate < MAX_PROBE_ERROR * request_rate else None
