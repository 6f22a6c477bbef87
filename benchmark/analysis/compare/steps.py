"""Step detection in many series at once. Each array has one row for each observation and one column for each series.

As in asv, a series is fitted with a piecewise constant function, with a fixed penalty for each step (the Potts model).
asv and ruptures fit one series at a time, with a penalty from that series alone. Here the weights carry a noise that is
pooled over a grid's cells, and thousands of series share each NumPy operation.
"""

import numpy as np

STEP_PENALTY = 9
"""A step must reduce the weighted squared error by this much, as a difference of three standard errors does."""


def find_segment_starts(values: np.ndarray, weights: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return a mask of the observations that begin a segment, by optimal partitioning.

    `weights` are inverse variances. Only the first `counts` observations of each series are used.
    """
    length, series_count = values.shape
    columns = np.arange(series_count)
    is_observed = np.arange(length)[:, None] < counts
    weights = np.where(is_observed, weights, 1)
    weight_sums = compute_prefix_sums(weights)
    value_sums = compute_prefix_sums(np.where(is_observed, values - values[0], 0) * weights)
    min_costs = np.zeros((length + 1, series_count))
    last_starts = np.zeros((length + 1, series_count), int)
    for end in range(1, length + 1):  # The sum of squared values is the same for every partition, so it is omitted.
        costs = min_costs[:end] - (value_sums[end] - value_sums[:end]) ** 2 / (weight_sums[end] - weight_sums[:end])
        last_starts[end] = costs.argmin(axis=0)
        min_costs[end] = costs[last_starts[end], columns] + STEP_PENALTY
    is_start, indices = np.zeros(values.shape, bool), counts
    while indices.any():
        indices = last_starts[indices, columns]
        is_start[indices, columns] = True
    return is_start


def find_segment_ends(is_start: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return, for each observation, the index after the last observation of its segment."""
    starts = np.where(is_start, np.arange(len(is_start))[:, None], counts)
    return np.minimum.accumulate(np.vstack([starts[1:], counts])[::-1])[::-1]


def compute_prefix_sums(values: np.ndarray) -> np.ndarray:
    """Return an array whose row `index` is the sum of `values[:index]`."""
    return np.vstack([np.zeros(values.shape[1]), values.cumsum(axis=0)])
