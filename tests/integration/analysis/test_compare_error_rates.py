"""False positive and false negative rates of `benchmark.compare`, over many synthetic runs."""

import pytest

import benchmark
from tests.support.comparison import get_regressed_configs
from tests.support.history_factory import CONFIGS, make_night, make_slowdown


@pytest.mark.slow
def test_compare_has_low_error_rates_when_noise_is_correlated_within_config():
    runs = [make_night(day, noise=0.07, rounds=9) for day in range(61)]
    false_positive_count = sum(
        bool(get_regressed_configs(benchmark.compare(runs[day], runs[day + 1]))) for day in range(60)
    )
    slower_runs = [make_night(day + 1, make_slowdown(CONFIGS[day % 4], 1.3), noise=0.07, rounds=9) for day in range(30)]
    true_positive_count = sum(
        CONFIGS[day % 4] in get_regressed_configs(benchmark.compare(runs[day], slower_runs[day])) for day in range(30)
    )
    assert false_positive_count <= 3
    assert true_positive_count >= 27


@pytest.mark.parametrize("noise", [0.02, 0.1, 0.2, 0.4])
def test_compare_reports_50_percent_slowdown_as_regression_or_inconclusive(noise):
    false_negative_count = 0
    for day in range(0, 40, 2):
        baseline = make_night(day, noise=noise, rounds=3)
        candidate = make_night(day + 1, make_slowdown(CONFIGS[0], 1.5), noise=noise, rounds=3)
        comparison = benchmark.compare(baseline, candidate)
        false_negative_count += not (comparison.regression | comparison.inconclusive).any()
    assert false_negative_count <= 1
