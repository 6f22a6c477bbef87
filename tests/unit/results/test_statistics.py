"""The confidence interval of a cell's median latency."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmark.results.statistics import RoundVariance, compute_median_interval


def compute_pooled_interval(cells):
    """Return the interval of `cells[0]` with the variance pooled over `cells`. A cell is a list of round medians."""
    return compute_median_interval(list(cells[0]), RoundVariance.pool_estimates(map(RoundVariance.from_medians, cells)))


@pytest.mark.parametrize(("round_count", "cell_count"), list(itertools.product([2, 3, 9], [1, 7])))
def test_median_interval_has_about_95_percent_coverage(round_count, cell_count):
    trials = np.exp(np.random.default_rng(0).normal(0, 0.1, (600, cell_count, round_count)))
    intervals = [compute_pooled_interval(trial) for trial in trials]
    assert 0.92 < np.mean([low < 1 < high for low, high in intervals]) < 0.99


def test_pooling_with_low_variance_cells_does_not_narrow_high_variance_interval():
    cells = [[8, 10, 12.5], *[[10, 10.01, 10.02]] * 3]
    low, high = compute_pooled_interval(cells)
    assert (low, high) == pytest.approx(compute_median_interval(cells[0], RoundVariance.from_medians(cells[0])))
    assert low < 8
    assert high > 12.5


@settings(derandomize=True, deadline=None)
@given(st.lists(st.lists(st.floats(1, 100), min_size=2, max_size=5), min_size=1, max_size=8))
def test_interval_of_up_to_five_rounds_contains_all_round_medians(cells):
    low, high = compute_pooled_interval(cells)
    assert low <= min(cells[0])
    assert high >= max(cells[0])


def test_interval_is_none_with_one_round_or_unknown_process_variance():
    assert compute_median_interval([5.0], RoundVariance(0.01, 10)) is None
    assert compute_median_interval([5.0, 5.1], RoundVariance(0.01, 10), process_variance=RoundVariance()) is None


def test_interval_of_reused_worker_includes_variance_between_processes():
    medians = [5.0, 5.0, 5.0]
    interval = compute_median_interval(medians, RoundVariance(1e-8, 20), process_variance=RoundVariance(0.1**2, 20))
    assert interval == pytest.approx((5 / 1.232, 5 * 1.232), rel=0.01)
