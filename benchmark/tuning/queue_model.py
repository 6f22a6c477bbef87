"""A simulation of the dynamic batcher under Poisson load. It selects the rates to measure, and reports no figure."""

import heapq
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from benchmark.core.status import Status
from benchmark.grid.tasks import get_partition_indices
from benchmark.measure.arrivals import generate_arrival_times, iter_shuffled_indices
from benchmark.results.row import Row
from exporters.pipeline.batch_limits import BatchBudget, BatchLimits
from exporters.pipeline.settings import PipelineOptions, PipelineSettings

MIN_UTILIZATION, MAX_UTILIZATION = 0.1, 0.97
"""The range of the estimated capacity, as fractions of the saturation throughput."""
MIN_MARGINAL_COST = 0.01
MAX_CALIBRATION_FACTOR = 16
SATURATION_REQUEST_COUNT = 500
ESTIMATE_ROUND_INDEX = -1
"""Seeds an arrival schedule that no measured round has."""


class RequestSample(NamedTuple):
    """The requests of one split of the dataset, as the batcher sees them."""

    lengths: Sequence[int]
    """Of each window, in the order of the rows."""
    settings: PipelineSettings


@dataclass(frozen=True)
class ServiceCost:
    """The time that one instance takes for a batch."""

    row_ms: float
    token_ms: float
    """A row alone takes `row_ms + token_ms * length`."""
    marginal_cost: float = 1.0
    """The fraction of that time which each further row of a batch adds."""

    @classmethod
    def from_single_rows(cls, samples_ms: Sequence[float], lengths: Sequence[int]) -> "ServiceCost":
        """Fit the times of calls at batch size 1. The calls cover `lengths` evenly, so they are paired by rank."""
        sorted_ms = np.sort(samples_ms)
        quantiles = (np.arange(len(sorted_ms)) + 0.5) / len(sorted_ms)
        paired_lengths = np.quantile(lengths, quantiles, method="inverted_cdf")
        if not np.ptp(paired_lengths):
            return cls(float(sorted_ms.mean()), 0.0)
        token_ms = min(np.polyfit(paired_lengths, sorted_ms, 1)[0], sorted_ms.mean() / paired_lengths.mean())
        return cls(float(sorted_ms.mean() - token_ms * paired_lengths.mean()), float(token_ms))

    def fit_batches(self, row: Row, lengths: Sequence[int], control_ms: float | None = None) -> "ServiceCost":
        """Return a copy with the `marginal_cost` that explains `row`, a closed-loop row of batches in arrival order.

        `control_ms` is the control's time beside the single rows. They are not interleaved with `row`, so the host's
        drift between the two would otherwise count as a gain or a loss from batching.
        """
        size = row.shape.batch_size
        batches = [lengths[start : start + size] for start in range(0, len(lengths), size)]
        token_counts = [sum(batch) if row.config.is_packed else len(batch) * max(batch) for batch in batches]
        low_ms, high_ms = (
            sum(map(replace(self, marginal_cost=cost).get_batch_ms, map(len, batches), token_counts)) for cost in (0, 1)
        )
        if high_ms <= low_ms:
            return self
        measured_ms = len(lengths) * row.config.instances * 1000 / row.throughput
        if control_ms and row.control_ms:
            measured_ms *= control_ms / row.control_ms
        return replace(self, marginal_cost=max(MIN_MARGINAL_COST, (measured_ms - low_ms) / (high_ms - low_ms)))

    def get_batch_ms(self, row_count: int, token_count: int) -> float:
        unbatched_ms = row_count * self.row_ms + token_count * self.token_ms
        return unbatched_ms * (1 + (row_count - 1) * self.marginal_cost) / row_count

    def scale_times(self, factor: float) -> "ServiceCost":
        return replace(self, row_ms=self.row_ms * factor, token_ms=self.token_ms * factor)


@dataclass(frozen=True)
class QueueModel:
    cost: ServiceCost
    instances: int
    batch_limits: BatchLimits

    def scale_times(self, factor: float) -> "QueueModel":
        return replace(self, cost=self.cost.scale_times(factor))

    def simulate_round(self, requests: RequestSample, rate: float, request_count: int, round_index: int) -> np.ndarray:
        """Return each request's latency in ms, for the arrivals and rows that a measured round `round_index` has."""
        unit_times, row_indices = _get_schedule(request_count, len(requests.lengths), round_index)
        arrivals_ms = unit_times * (1000 / rate)
        arrival_list, lengths = arrivals_ms.tolist(), [requests.lengths[index] for index in row_indices]
        idle_times, options = [0.0] * self.instances, PipelineOptions()
        completions_ms: list[float] = []
        while (first := len(completions_ms)) < request_count:
            start_ms, budget = (
                max(idle_times[0], arrival_list[first]),
                BatchBudget(requests.settings, options, self.batch_limits),
            )
            for index in range(first, request_count):
                if arrival_list[index] > start_ms or not budget.try_add(lengths[index]):
                    break
            token_count = budget.length_sum if budget.is_packed else budget.row_count * budget.max_length
            end_ms = start_ms + self.cost.get_batch_ms(budget.row_count, token_count)
            heapq.heapreplace(idle_times, end_ms)
            completions_ms += [end_ms] * budget.row_count
        return np.array(completions_ms) - arrivals_ms

    def estimate_saturation_rate(self, requests: RequestSample) -> float:
        """Return the requests per second with a queue that is never empty."""
        request_count = max(SATURATION_REQUEST_COUNT, 8 * self.instances * self.batch_limits.max_rows)
        request_count += -request_count % len(requests.lengths)  # Every row occurs equally often.
        return request_count * 1000 / self.simulate_round(requests, math.inf, request_count, ESTIMATE_ROUND_INDEX).max()

    def compute_p99(self, requests: RequestSample, rate: float, request_count: int) -> float:
        return float(np.percentile(self.simulate_round(requests, rate, request_count, ESTIMATE_ROUND_INDEX), 99))

    def estimate_capacity(self, requests: RequestSample, max_p99_ms: float, request_count: int) -> "CapacityEstimate":
        compute_p99 = partial(self.compute_p99, requests, request_count=request_count)
        saturation_rate = self.estimate_saturation_rate(requests)
        min_rate, max_rate = MIN_UTILIZATION * saturation_rate, MAX_UTILIZATION * saturation_rate
        if (p99_ms := compute_p99(min_rate)) > max_p99_ms:
            return CapacityEstimate(min_rate, p99_ms - max_p99_ms)
        return CapacityEstimate(_find_crossing(compute_p99, max_p99_ms, min_rate, max_rate), 0.0)

    def fit_time_factor(self, row: Row, requests: RequestSample) -> float:
        """Return the factor on all times with which the model reproduces `row`, measured under load on `requests`.

        The mean is the less noisy statistic, and the p99 includes stalls that the model lacks, so both are fitted.
        """
        if row.status is Status.OVERLOADED:
            rate = min(row.achieved_rate or math.inf, row.config.request_rate)
            return self.estimate_saturation_rate(requests) / rate
        request_count, round_count = row.test_times or 0, row.rounds or 1
        counts = [len(get_partition_indices(request_count, index, round_count)) for index in range(round_count)]

        def fit_statistic(statistic: Callable[[np.ndarray], float], measured_ms: float) -> float:
            def compute_statistic(factor: float) -> float:
                model, rate = self.scale_times(factor), row.config.request_rate
                rounds = [model.simulate_round(requests, rate, count, index) for index, count in enumerate(counts)]
                return statistic(np.concatenate(rounds))

            return _find_crossing(compute_statistic, measured_ms, 1 / MAX_CALIBRATION_FACTOR, MAX_CALIBRATION_FACTOR)

        mean_factor = fit_statistic(np.mean, row.average_latency_ms or row.latency)
        if not (p99_ms := row.get_percentile(99)):
            return mean_factor
        return math.sqrt(mean_factor * fit_statistic(lambda latencies: np.percentile(latencies, 99), p99_ms))


class CapacityEstimate(NamedTuple):
    rate: float
    excess_ms: float
    """If above 0, the p99 exceeds the limit by this much even at `rate`, which is then the lowest one considered."""

    @property
    def sort_key(self) -> tuple[float, float]:
        return self.excess_ms, -self.rate


@lru_cache(maxsize=16)
def _get_schedule(request_count: int, row_count: int, round_index: int) -> tuple[np.ndarray, list[int]]:
    """Return the arrival times at one request per second, and each request's row index."""
    row_indices = itertools.islice(iter_shuffled_indices(row_count, round_index), request_count)
    return np.array(generate_arrival_times(1.0, request_count, round_index)), list(row_indices)


def _find_crossing(function: Callable[[float], float], target: float, low: float, high: float) -> float:
    """Return the largest x in [`low`, `high`], within 0.5%, at which the increasing `function` is <= `target`."""
    while high > low * 1.005:
        middle = math.sqrt(low * high)
        low, high = (middle, high) if function(middle) <= target else (low, middle)
    return low
