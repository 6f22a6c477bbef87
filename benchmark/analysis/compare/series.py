"""The logarithm of one latency statistic over the runs, for many cells or Configs."""

from dataclasses import dataclass, fields, replace
from typing import NamedTuple

import numpy as np

SHARED_VARIANCE_FRACTION = 0.25
"""The fraction of a cell's variance that the other cells of its Config share."""


@dataclass(frozen=True)
class Observations:
    """Arrays with one row for each run and one column for each series."""

    values: np.ndarray
    """The log latency as measured, or NaN."""
    host_values: np.ndarray
    """The log of the host's time for a fixed computation, up to a constant."""
    round_variances: np.ndarray
    """The variance of `values - host_values` that the run's rounds show. NaN if they shared one process."""
    round_counts: np.ndarray
    min_variances: np.ndarray
    """The variance that the run's iterations predict. It applies until the history is long enough to replace it."""

    def get_arrays(self) -> list[np.ndarray]:
        return [getattr(self, field.name) for field in fields(self)]

    def compact(self) -> tuple["Observations", np.ndarray]:
        """Move each series' observations to its first rows. Also return the run index of each."""
        run_indices = np.argsort(np.isnan(self.values), axis=0, kind="stable")
        is_missing = np.isnan(np.take_along_axis(self.values, run_indices, axis=0))
        arrays = (np.take_along_axis(array, run_indices, axis=0) for array in self.get_arrays())
        return Observations(*(np.where(is_missing, np.nan, array) for array in arrays)), run_indices

    def average_groups(self, group_ids: np.ndarray) -> "Observations":
        """Return the mean of the series in each group, in the runs that have more than half of them."""
        membership = (group_ids[:, None] == np.arange(group_ids.max() + 1)).astype(float)
        is_observed = ~np.isnan(self.values)
        is_covered = 2 * (is_observed @ membership) > is_observed.any(axis=0) @ membership

        def average(array: np.ndarray) -> np.ndarray:
            is_known = is_observed & ~np.isnan(array)
            counts = is_known @ membership
            return divide(np.where(is_known, array, 0) @ membership, np.where(is_covered, counts, 0))

        hosts = self.host_values - compute_median(np.where(is_observed, self.host_values, np.nan))
        adjusted = self.values - hosts
        centered = replace(self, values=self.values - compute_median(adjusted), host_values=hosts)
        means = Observations(*map(average, centered.get_arrays()))
        return replace(means, min_variances=means.min_variances * compute_averaging_factor(membership.sum(axis=0)))


class SeriesLayout(NamedTuple):
    """Arrays with one element for each series."""

    pool_ids: np.ndarray
    """Series with the same id, those of one device, pool their noise."""
    cluster_sizes: np.ndarray
    """The number of series that share this one's processes."""
    cell_counts: np.ndarray
    """The number of cells that this series averages."""
    has_control: bool


def compute_averaging_factor(cell_counts: np.ndarray) -> np.ndarray:
    """Return the variance of the mean of a Config's cells, relative to that of one cell."""
    return SHARED_VARIANCE_FRACTION + (1 - SHARED_VARIANCE_FRACTION) / cell_counts


def compute_median(values: np.ndarray, is_low: bool = False) -> np.ndarray:
    """Return the median along axis 0, ignoring NaN. With `is_low`, take the lower of two middle values."""
    counts = (~np.isnan(values)).sum(axis=0, keepdims=True)
    ordered = np.sort(values, axis=0)
    low, high = (np.take_along_axis(ordered, index, axis=0)[0] for index in ((counts - 1) // 2, counts // 2))
    return low if is_low else (low + high) / 2


def divide(numerators: np.ndarray, denominators: np.ndarray) -> np.ndarray:
    """Divide, with NaN where the denominator is 0."""
    return numerators / np.where(denominators == 0, np.nan, denominators)
