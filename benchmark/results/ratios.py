"""Latency ratios between two cells, from their interleaved bursts. All arithmetic is on logarithms."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from benchmark.results.latency_series import BurstMedians
from benchmark.results.row import Row
from benchmark.results.statistics import get_t_critical_value

PROCESS_STDEV = 0.007
"""The standard deviation between two processes that run the same graph. More iterations do not reduce it."""
PRIOR_DEGREES_OF_FREEDOM = 6
"""The weight of the variance predicted from the iterations, relative to the variance observed between rounds."""
DISSIMILAR_WORK_FACTOR = 0.3
"""Host state slows dissimilar workloads unequally. Their ratio varies by about this fraction of either's variation."""
MAD_TO_STDEV = 1.4826


class Ratio(NamedTuple):
    value: float
    interval: tuple[float, float] | None
    """The 95% confidence interval."""

    @property
    def is_above_one(self) -> bool:
        return self.interval is not None and self.interval[0] > 1


def get_speedup(row: Row) -> Ratio | None:
    """Return the speed-up that the run stored in `row`, or None."""
    interval = (row.speedup_low, row.speedup_high) if row.speedup_low and row.speedup_high else None
    return Ratio(row.speedup, interval) if row.speedup else None


def compute_log_ratios(numerators: BurstMedians, denominators: BurstMedians) -> list[list[float]]:
    """Return the log ratio in each iteration of each round that `numerators` and `denominators` share."""
    shared_rounds = (zip(numerators[group], denominators[group]) for group in numerators if group in denominators)
    return [[math.log(numerator / denominator) for numerator, denominator in pairs] for pairs in shared_rounds]


def compute_control_log_ratios(row: Row) -> list[list[float]]:
    """Return the log ratios of `row` over its control by round. Empty if it has no control."""
    return compute_log_ratios(row.latency_series.bursts_ms, row.latency_series.control_bursts_ms)


def compute_paired_log_ratios(row: Row, other: Row) -> list[list[float]]:
    """Return the log ratios of `row` over `other` by round. Empty unless both are of the same run and model."""
    is_same_run = (row.run_id, row.config.model) == (other.run_id, other.config.model)
    return compute_log_ratios(row.latency_series.bursts_ms, other.latency_series.bursts_ms) if is_same_run else []


def compute_latency_ratio(row: Row, other: Row) -> Ratio:
    """Return the latency of `row` divided by that of `other`, which is the speed-up of `other`. Both must be timed."""
    rounds = compute_paired_log_ratios(row, other)
    if not rounds or len(rounds) < min(2, row.rounds or 0, other.rounds or 0):
        return _compute_unpaired_ratio(row, other)
    log_ratio = compute_mean_of_medians(rounds)
    if len(rounds) < 2:
        return _build_ratio(log_ratio, None)
    error, degrees_of_freedom = estimate_standard_error(rounds)
    half_width = get_t_critical_value(degrees_of_freedom) * error
    if not _is_similar_work(row, other):
        burst_stdev = max(_compute_burst_stdev(row), _compute_burst_stdev(other))
        half_width = math.hypot(half_width, get_t_critical_value(math.inf) * DISSIMILAR_WORK_FACTOR * burst_stdev)
    return _build_ratio(log_ratio, half_width)


def compute_throughput_ratio(row: Row, other: Row) -> Ratio:
    """Return the throughput of `row` divided by that of `other`, with the relative interval of their latency ratio."""
    latency_ratio, interval = compute_latency_ratio(other, row)
    half_width = math.log(interval[1] / latency_ratio) if interval else None
    return _build_ratio(math.log(row.throughput / other.throughput), half_width)


def compute_mean_of_medians(rounds: Sequence[Sequence[float]]) -> float:
    """Return the mean of the medians of `rounds`.

    The median ignores iterations in which the host changed state. The mean averages over the processes.
    """
    return statistics.fmean(map(statistics.median, rounds))


def estimate_standard_error(rounds: Sequence[Sequence[float]]) -> tuple[float, int]:
    """Return the standard error of `compute_mean_of_medians(rounds)` and its degrees of freedom.

    `rounds` must have at least two elements. A few rounds estimate their variance poorly, so the variance predicted
    from their iterations is included as a prior, to the extent that the two agree.
    """
    medians = list(map(statistics.median, rounds))
    deviations = [
        abs(log_ratio - median)
        for log_ratios, median in zip(rounds, medians)
        for log_ratio in log_ratios
        if log_ratio != median
    ]
    observed_degrees, observed_variance = len(rounds) - 1, statistics.variance(medians)
    if not deviations:
        return math.sqrt(max(observed_variance, PROCESS_STDEV**2) / len(rounds)), observed_degrees
    iteration_variance = (MAD_TO_STDEV * statistics.median(deviations)) ** 2
    expected_variance = PROCESS_STDEV**2 + math.pi / 2 * iteration_variance / statistics.fmean(map(len, rounds))
    weighted_sum = observed_degrees * observed_variance + PRIOR_DEGREES_OF_FREEDOM * expected_variance
    variance = max(observed_variance, weighted_sum / (observed_degrees + PRIOR_DEGREES_OF_FREEDOM))
    agreement = min(1, expected_variance / variance)
    return math.sqrt(variance / len(rounds)), observed_degrees + round(PRIOR_DEGREES_OF_FREEDOM * agreement)


def _compute_unpaired_ratio(row: Row, other: Row) -> Ratio:
    """Return the latency ratio from the two rows' separate intervals, whose errors add in quadrature."""
    half_widths = [math.log(high / low) / 2 for low, high in filter(None, (row.interval, other.interval))]
    return _build_ratio(
        math.log(row.latency / other.latency), math.hypot(*half_widths) if len(half_widths) == 2 else None
    )


def _build_ratio(log_ratio: float, half_width: float | None) -> Ratio:
    interval = None if half_width is None else (math.exp(log_ratio - half_width), math.exp(log_ratio + half_width))
    return Ratio(math.exp(log_ratio), interval)


def _is_similar_work(row: Row, other: Row) -> bool:
    names = ("engine", "precision", "device", "provider", "threads", "instances")
    return row.config.to_dict(names) == other.config.to_dict(names)


def _compute_burst_stdev(row: Row) -> float:
    """Return the standard deviation of the log burst medians of `row` over the run."""
    return statistics.pstdev(math.log(ms) for values in row.latency_series.bursts_ms.values() for ms in values)
