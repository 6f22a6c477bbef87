"""Between-round variance, and the confidence interval of a cell's median latency."""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

MEDIAN_ERROR_FACTOR = 1.16
"""The standard error of the median of three values divided by that of their mean. The asymptotic value is 1.25."""
F_TEST_ALPHA = 0.01
"""The probability that a cell is wrongly classified as noisier than similar cells."""
MAX_ROUNDS_TO_SPAN = 5
"""Up to this round count, the interval spans all rounds: their range misses the true median with probability > 5%."""
NOISY_THRESHOLD = 0.1
"""A cell is labelled noisy if its interval extends further than this fraction from its median."""
MAX_LOG_HALF_WIDTH = 20.0
"""Caps the half-width of an interval of logarithms, so that its exponential is finite."""
CONTENTION_THRESHOLD = 0.1
"""A round is disturbed if it waited for other programs for more than this fraction of its time."""
MIN_TAIL_SAMPLES = 3
"""A percentile is written or ranked only if at least this many samples lie above it."""


@dataclass(frozen=True)
class RoundVariance:
    """The variance of log latency between rounds, with its degrees of freedom."""

    variance: float = 0.0
    degrees_of_freedom: int = 0

    @classmethod
    def from_medians(cls, medians: Sequence[float]) -> "RoundVariance":
        return cls.from_logs([math.log(median) for median in medians])

    @classmethod
    def from_logs(cls, logs: Sequence[float]) -> "RoundVariance":
        if len(logs) < 2:
            return cls()
        mean = sum(logs) / len(logs)
        return cls(sum((value - mean) ** 2 for value in logs) / (len(logs) - 1), len(logs) - 1)

    @classmethod
    def pool_estimates(cls, estimates: Iterable["RoundVariance"]) -> "RoundVariance":
        estimates = list(estimates)
        degrees_of_freedom = sum(estimate.degrees_of_freedom for estimate in estimates)
        sum_of_squares = sum(estimate.sum_of_squares for estimate in estimates)
        return cls(sum_of_squares / degrees_of_freedom, degrees_of_freedom) if degrees_of_freedom else cls()

    @property
    def sum_of_squares(self) -> float:
        return self.variance * self.degrees_of_freedom

    def exclude_estimate(self, estimate: "RoundVariance") -> "RoundVariance":
        """Return this pooled variance without `estimate`, which must be one of those pooled."""
        degrees_of_freedom = self.degrees_of_freedom - estimate.degrees_of_freedom
        if degrees_of_freedom <= 0:
            return RoundVariance()
        sum_of_squares = max(0, self.sum_of_squares - estimate.sum_of_squares)
        return RoundVariance(sum_of_squares / degrees_of_freedom, degrees_of_freedom)


def compute_median_interval(
    medians: Sequence[float], pooled_variance: RoundVariance, process_variance: RoundVariance | None = None
) -> tuple[float, float] | None:
    """Return the 95% confidence interval of the median of `medians`, or None if it cannot be estimated.

    `pooled_variance` is pooled over similar cells, including this one. Rounds that shared one process do not show the
    variance between processes, so pass it as `process_variance`; more rounds do not reduce it.
    """
    if len(medians) < 2 or (process_variance is not None and not process_variance.degrees_of_freedom):
        return None
    cell_variance = RoundVariance.from_medians(medians)
    if _is_noisier(cell_variance, pooled_variance.exclude_estimate(cell_variance)):
        pooled_variance = cell_variance
    error_factor = 1 if len(medians) == 2 else MEDIAN_ERROR_FACTOR if len(medians) < 7 else 1.25
    median_variance = pooled_variance.variance * error_factor**2 / len(medians)
    standard_error = math.sqrt(median_variance + (process_variance.variance if process_variance else 0))
    degrees_of_freedom = min(part.degrees_of_freedom for part in (pooled_variance, process_variance) if part)
    margin_factor = math.exp(min(MAX_LOG_HALF_WIDTH, get_t_critical_value(degrees_of_freedom) * standard_error))
    median = statistics.median(medians)
    if len(medians) <= MAX_ROUNDS_TO_SPAN:
        return min(median / margin_factor, *medians), max(median * margin_factor, *medians)
    return median / margin_factor, median * margin_factor


def _is_noisier(cell_variance: RoundVariance, other_variance: RoundVariance) -> bool:
    """Return whether an F-test shows that `cell_variance` is too large for `other_variance` to represent it."""
    from scipy.special import fdtri

    critical_ratio = fdtri(cell_variance.degrees_of_freedom, other_variance.degrees_of_freedom, 1 - F_TEST_ALPHA)
    return other_variance.degrees_of_freedom > 0 and cell_variance.variance > critical_ratio * other_variance.variance


@cache
def get_t_critical_value(degrees_of_freedom: float) -> float:
    """Return the two-sided 95% critical value of Student's t distribution."""
    from scipy.special import stdtrit

    return float(stdtrit(degrees_of_freedom, 0.975))


def get_required_sample_count(percent: float) -> int:
    """Return the sample count at which MIN_TAIL_SAMPLES lie above the percentile `percent`."""
    return math.ceil(MIN_TAIL_SAMPLES * 100 / (100 - percent))


def supports_percentile(sample_count: Any, percent: float) -> Any:
    """Return whether `sample_count`, an integer or a NumPy array of them, is enough for the percentile `percent`."""
    return sample_count >= get_required_sample_count(percent)
