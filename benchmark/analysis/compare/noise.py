"""The variance of each observation, from the differences between consecutive runs and between each run's rounds."""

from dataclasses import dataclass

import numpy as np

from benchmark.analysis.compare.series import (
    Observations,
    SeriesLayout,
    compute_averaging_factor,
    compute_median,
    divide,
)
from benchmark.results.ratios import PROCESS_STDEV

NOISE_RUN_COUNT = 40
"""The noise is estimated from this many of the latest runs."""
MIN_HISTORY_LENGTH = 5
"""From this many runs, the differences between them show the noise."""
MEDIAN_DIFFERENCE = 0.954
"""The median absolute difference between two normal values, in standard deviations."""
DEGREES_PER_DIFFERENCE = 2 / 3
"""Consecutive differences share a run, so each gives less than one degree of freedom."""
POOL_DEGREES_OF_FREEDOM = 6
"""The weight of the pooled variance in that of a series which is noisier than the pool."""
DISTINCT_STEP_RATIO = 6
"""A difference this many times the median one, or four standard deviations, is not noise."""
OUTLIER_RATIO = 4
"""An observation's variance is at least that of its own rounds divided by this ratio."""


@dataclass(frozen=True)
class Noise:
    variances: np.ndarray
    """For each observation. NaN in a series whose noise cannot be estimated."""
    degrees_of_freedom: np.ndarray
    host_variances: np.ndarray
    """The usual variance of each series' `host_values`, whose effect `variances` includes."""


def estimate_noise(series: Observations, layout: SeriesLayout, is_step: np.ndarray | None = None) -> Noise:
    """Return the noise of the compacted `series`. The distinct steps among `is_step` are excluded from it.

    Without `is_step`, median differences are used, which a few steps do not affect.
    """
    counts = (~np.isnan(series.values)).sum(axis=0)
    ages = counts - 1 - np.arange(len(series.values))[:, None]
    is_recent = (ages >= 0) & (ages < NOISE_RUN_COUNT)
    is_short = counts < MIN_HISTORY_LENGTH
    differences = np.where(is_recent[1:] & (counts > 2), np.diff(series.values - series.host_values, axis=0), np.nan)
    if is_step is None:
        run_variances, run_degrees = _estimate_from_medians(differences, layout)
    else:  # The latest difference is the one under test.
        squares = np.where(_select_steps(differences, is_step[1:]) | (ages[1:] == 0), np.nan, differences**2 / 2)
        run_variances, run_degrees = _pool_variances(squares, np.full(squares.shape, DEGREES_PER_DIFFERENCE), layout)
    round_variances, round_degrees = _estimate_from_rounds(series, is_recent, is_short, layout)
    variances = np.maximum(np.fmax(run_variances, round_variances), PROCESS_STDEV**2)
    degrees_of_freedom = sum(
        degrees * np.nan_to_num(np.maximum(component, PROCESS_STDEV**2) / variances) ** 2
        for component, degrees in ((run_variances, run_degrees), (round_variances, round_degrees))
    )
    min_variances = np.where(is_short, np.nan_to_num(compute_median(series.min_variances)), 0)
    degrees_of_freedom *= np.maximum(1, min_variances / variances) ** 2  # Welch's formula, with a known variance.
    # Cells differ in noise more than their Configs do, so the pool says less about any one of them.
    own_degrees = POOL_DEGREES_OF_FREEDOM + (~np.isnan(differences)).sum(axis=0) * DEGREES_PER_DIFFERENCE
    degrees_of_freedom = np.fmin(
        degrees_of_freedom, np.where(~is_short & (layout.cluster_sizes > 1), own_degrees, np.nan)
    )
    round_factors = np.maximum(1, compute_median(series.round_counts) / series.round_counts)
    own_variances = np.nan_to_num(series.round_variances) * compute_averaging_factor(layout.cell_counts) / OUTLIER_RATIO
    host_differences = np.where(is_recent[1:], np.abs(np.diff(series.host_values, axis=0)), np.nan)
    return Noise(
        np.maximum(np.maximum(variances, min_variances) * round_factors, own_variances),
        np.fmax(degrees_of_freedom, 1),
        np.where(is_short, 0, (compute_median(host_differences) / MEDIAN_DIFFERENCE) ** 2),
    )


def _select_steps(differences: np.ndarray, is_step: np.ndarray) -> np.ndarray:
    """Return the largest step of each series, and any other that is far beyond its usual difference.

    A noisy series has many small spurious steps, and would appear quiet without them.
    """
    sizes = np.nan_to_num(np.abs(differences)) * is_step
    usual_sizes = compute_median(np.abs(differences), is_low=True)
    return is_step & ((sizes == sizes.max(axis=0)) | (sizes > DISTINCT_STEP_RATIO * usual_sizes))


def _estimate_from_medians(differences: np.ndarray, layout: SeriesLayout) -> tuple[np.ndarray, np.ndarray]:
    own_variances = (compute_median(np.abs(differences), is_low=True) / MEDIAN_DIFFERENCE) ** 2
    degrees = (~np.isnan(differences)).sum(axis=0) * DEGREES_PER_DIFFERENCE
    pooled = np.full(len(degrees), np.nan)
    for pool_id in np.unique(layout.pool_ids):
        pooled[layout.pool_ids == pool_id] = compute_median(own_variances[layout.pool_ids == pool_id])
    return _shrink_variances(own_variances, degrees, pooled), degrees


def _estimate_from_rounds(
    series: Observations, is_recent: np.ndarray, is_short: np.ndarray, layout: SeriesLayout
) -> tuple[np.ndarray, np.ndarray]:
    """Return the variance that the rounds show. A short series with one process a run takes that of a single round."""
    variances = np.where(is_recent, series.round_variances, np.nan)
    pooled, degrees = _pool_variances(variances, series.round_counts - 1, layout)
    process_variances, _ = _pool_variances(variances * series.round_counts, series.round_counts - 1, layout)
    is_single_process = np.isnan(variances).all(axis=0)
    # Without a control, the host's noise is shared by a Config's cells, so their mean does not reduce it.
    pooled = pooled * (compute_averaging_factor(layout.cell_counts) if layout.has_control else 1)
    return np.where(is_single_process, np.where(is_short, process_variances, np.nan), pooled), degrees


def _pool_variances(variances: np.ndarray, degrees: np.ndarray, layout: SeriesLayout) -> tuple[np.ndarray, np.ndarray]:
    """Return each series' variance from the estimates in `variances`, and the degrees of freedom of its pool."""
    own_degrees = np.where(np.isnan(variances), 0, degrees).sum(axis=0)
    sums = np.nansum(variances * degrees, axis=0)

    def sum_by_pool(values: np.ndarray) -> np.ndarray:
        return np.bincount(layout.pool_ids, values)[layout.pool_ids]

    pooled = divide(sum_by_pool(sums), sum_by_pool(own_degrees))
    shrunk = _shrink_variances(divide(sums, own_degrees), own_degrees, pooled)
    return shrunk, sum_by_pool(own_degrees / layout.cluster_sizes)


def _shrink_variances(variances: np.ndarray, degrees: np.ndarray, pooled: np.ndarray) -> np.ndarray:
    """Return `pooled`, or a weighted mean with `variances` where those are larger."""
    return np.fmax(
        pooled, (variances * degrees + pooled * POOL_DEGREES_OF_FREEDOM) / (degrees + POOL_DEGREES_OF_FREEDOM)
    )
