"""The shift of each series from its baseline level to its current level.

The baseline is the series' first segment since the last acceptance, or a later one that is lastingly faster.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import stdtr

from benchmark.analysis.compare.noise import Noise, estimate_noise
from benchmark.analysis.compare.series import Observations, SeriesLayout, compute_median, divide
from benchmark.analysis.compare.settings import MIN_LASTING_RUNS
from benchmark.analysis.compare.steps import compute_prefix_sums, find_segment_ends, find_segment_starts

CONTROL_MISMATCH_FACTOR = 0.35
"""Host state slows a model and the control unequally. They differ by about this fraction of the control's change."""
USUAL_DEVIATION = 2
"""A difference within this many standard errors is ordinary noise."""


class ShiftCriteria(NamedTuple):
    log_threshold: float
    alpha: float
    """The significance level for one series."""
    degrees_per_run: float
    """Limits the degrees of freedom for each run in a level. Single runs have outliers, which a mean dilutes."""
    max_baseline_runs: int
    accepted_run_index: int
    """The baseline begins with the observation that was the latest in this run. Earlier ones show only the noise."""


class Estimate(NamedTuple):
    """The difference between two windows of each series. `error` is NaN where the noise is unknown."""

    log_ratio: np.ndarray
    host_log_ratio: np.ndarray
    error: np.ndarray
    degrees_of_freedom: np.ndarray

    @property
    def adjusted(self) -> np.ndarray:
        return self.log_ratio - self.host_log_ratio


@dataclass(frozen=True)
class Shifts:
    """Arrays with one element for each series."""

    estimate: Estimate
    is_compared: np.ndarray
    is_slower: np.ndarray
    is_faster: np.ndarray
    baseline_levels: np.ndarray
    baseline_counts: np.ndarray
    baseline_run_indices: np.ndarray
    """Two rows: the first and the last run of the baseline."""
    onset_run_indices: np.ndarray
    """Two rows: the run in which a slowdown began, and that in which it last grew by a step, or the same run again."""
    latest_run_indices: np.ndarray


class WindowComparator:
    """Compares weighted means of windows. A window is an array of two rows: each series' start and end index."""

    def __init__(self, series: Observations, noise: Noise, layout: SeriesLayout, criteria: ShiftCriteria) -> None:
        self.noise, self.layout, self.criteria = noise, layout, criteria
        self.columns = np.arange(series.values.shape[1])
        weights = np.where(np.isnan(series.values), 0, 1 / np.nan_to_num(noise.variances, nan=1))
        self.sums = [
            compute_prefix_sums(np.nan_to_num(values) * weights)
            for values in (weights > 0, series.values, series.host_values)
        ]

    def compute_means(self, window: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the mean of `values`, the mean of `host_values`, and the variance of their difference."""
        weight, value, host = (sums[window[1], self.columns] - sums[window[0], self.columns] for sums in self.sums)
        variance = divide(np.where(np.isnan(self.noise.variances[0]), np.nan, 1), weight)
        return divide(value, weight), divide(host, weight), variance

    def compare_windows(self, baseline: np.ndarray, window: np.ndarray) -> Estimate:
        old_value, old_host, old_variance = self.compute_means(baseline)
        value, host, variance = self.compute_means(window)
        old_count, count = (np.maximum(1, bounds[1] - bounds[0]) for bounds in (baseline, window))
        usual_drift = USUAL_DEVIATION**2 * self.noise.host_variances * (1 / old_count + 1 / count)
        unusual_drift = np.maximum(0, (host - old_host) ** 2 - usual_drift) * self.layout.has_control
        noise_variance = old_variance + variance
        total_variance = noise_variance + CONTROL_MISMATCH_FACTOR**2 * unusual_drift
        degrees = self.noise.degrees_of_freedom * (total_variance / noise_variance) ** 2
        degrees = np.minimum(degrees, self.criteria.degrees_per_run * count)
        return Estimate(value - old_value, host - old_host, np.sqrt(total_variance), degrees)

    def get_direction(self, estimate: Estimate) -> np.ndarray:
        """Return 1 where `estimate` is slower, -1 where it is faster, and 0 where neither is shown.

        Without a control, the estimated host change can explain a change, but not establish one.
        """
        size = np.abs(estimate.adjusted)
        is_shown = (
            (size > self.criteria.log_threshold)
            & (stdtr(estimate.degrees_of_freedom, -size / estimate.error) < self.criteria.alpha)
            & (self.layout.has_control | (estimate.log_ratio * estimate.adjusted > 0))
        )
        return np.where(is_shown, np.sign(estimate.adjusted), 0)


def estimate_shifts(observations: Observations, layout: SeriesLayout, criteria: ShiftCriteria) -> Shifts:
    series, run_indices = observations.compact()
    is_observed = ~np.isnan(series.values)
    counts, columns = is_observed.sum(axis=0), np.arange(is_observed.shape[1])
    latest = np.maximum(counts - 1, 0)
    first = np.maximum((is_observed & (run_indices <= criteria.accepted_run_index)).sum(axis=0) - 1, 0)
    weights = 1 / np.nan_to_num(estimate_noise(series, layout).variances, nan=1)
    is_start = find_segment_starts(series.values - series.host_values, weights, counts)
    comparator = WindowComparator(series, estimate_noise(series, layout, is_start), layout, criteria)
    is_start[first, columns] = True
    baseline, window, onsets, is_slower = _scan_segments(comparator, find_segment_ends(is_start, counts), first, latest)
    estimate = comparator.compare_windows(baseline, window)
    direction = comparator.get_direction(estimate)
    # Report the baseline at its median host speed, which one busy run does not affect. The adjusted shift is the same.
    mean_value, mean_host, _ = comparator.compute_means(baseline)
    indices = np.arange(len(is_observed))[:, None]
    is_baseline = (indices >= baseline[0]) & (indices < baseline[1])
    host_excess = mean_host - compute_median(np.where(is_baseline, series.host_values, np.nan))
    return Shifts(
        estimate=estimate._replace(
            log_ratio=estimate.log_ratio + host_excess, host_log_ratio=estimate.host_log_ratio + host_excess
        ),
        is_compared=first < latest,
        is_slower=is_slower | (direction > 0),
        is_faster=direction < 0,
        baseline_levels=mean_value - host_excess,
        baseline_counts=baseline[1] - baseline[0],
        baseline_run_indices=run_indices[[baseline[0], baseline[1] - 1], columns],
        onset_run_indices=run_indices[onsets, columns],
        latest_run_indices=run_indices[latest, columns],
    )


def _scan_segments(
    comparator: WindowComparator, ends: np.ndarray, first: np.ndarray, latest: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Visit each series' segments in order. Return its baseline, its current window, its onsets and if it is slower.

    The current window of a series that is not slower is its latest observation.
    """
    columns, threshold = comparator.columns, comparator.criteria.log_threshold

    def get_baseline_window(start: np.ndarray) -> np.ndarray:
        limit = np.minimum(start + comparator.criteria.max_baseline_runs, latest)
        return np.array([start, np.maximum(start, np.minimum(ends[start, columns], limit))])

    baseline, window = get_baseline_window(first), np.array([latest, latest + 1])
    slow_window, onsets = window, np.array([latest, latest])
    is_slower = np.zeros(len(columns), bool)
    previous_shift = slow_shift = onset_shift = np.zeros(len(columns))
    start = ends[first, columns]
    rise_start = start
    while (is_active := (start <= latest) & (first < latest)).any():
        start = np.minimum(start, latest)
        end = ends[start, columns]
        estimate = comparator.compare_windows(baseline, np.array([start, end]))
        shift, direction = estimate.adjusted, comparator.get_direction(estimate)
        is_shown = is_active & ((direction > 0) | (is_slower & (shift > threshold)))
        # A brief segment that is nearer to the slowdown than to the baseline does not undo the slowdown.
        is_unresolved = is_slower & (end - start < MIN_LASTING_RUNS) & (shift > slow_shift / 2)
        is_step = shift - previous_shift > threshold
        rise_start = np.where(~is_slower & (is_step | (previous_shift < threshold / 4)), start, rise_start)
        has_begun = is_shown & ~is_slower
        onset_shift = np.where(has_begun, shift, onset_shift)
        has_grown = shift - onset_shift > threshold
        onsets[0] = np.where(has_begun, rise_start, onsets[0])
        onsets[1] = np.where(is_shown & ~has_grown, onsets[0], np.where(is_shown & is_step, start, onsets[1]))
        slow_window, slow_shift = np.where(is_shown, [start, end], slow_window), np.where(is_shown, shift, slow_shift)
        is_slower = np.where(is_active, is_shown | is_unresolved, is_slower)

        candidate = get_baseline_window(start)
        is_improvement = (direction < 0) & (np.minimum(end, latest) - start >= MIN_LASTING_RUNS)
        is_better_sample = (
            (direction == 0)
            & (shift < np.minimum(USUAL_DEVIATION * estimate.error, threshold / 2))
            & (candidate[1] - candidate[0] > np.maximum(baseline[1] - baseline[0], MIN_LASTING_RUNS - 1))
        )
        is_new_baseline = is_active & ~is_slower & (is_improvement | is_better_sample)
        baseline, previous_shift = np.where(is_new_baseline, candidate, baseline), np.where(is_new_baseline, 0, shift)
        start = np.where(is_active, end, latest + 1)
    return baseline, np.where(is_slower, slow_window, window), np.where(is_slower, onsets, latest), is_slower
