"""`benchmark.compare` with the metric argument."""

import pandas as pd
import pytest

import benchmark
from tests.support.history_factory import CONFIGS, make_night, make_nights


def test_compare_reports_decrease_as_worse_when_higher_is_better():
    baseline, candidate = make_night(0, top1_agreement=1.0), make_night(1, top1_agreement=0.8)
    assert set(benchmark.compare(baseline, candidate, metric="top1_agreement").metric_verdict) == {"worse"}


def test_compare_needs_low_variance_baseline_runs_for_timing_metric():
    candidate = make_night(9, load_s=2.0, configs=CONFIGS[:1])
    comparison = benchmark.compare(make_night(0, load_s=1.0, configs=CONFIGS[:1]), candidate, metric="load_s")
    assert not comparison.regression.any()
    assert comparison.inconclusive.all()
    for load_times, is_regression in (([1.0, 1.02, 0.99, 1.01, 1.0], True), ([1.0, 1.6, 0.7, 1.3, 0.9], False)):
        baseline = pd.concat(make_night(day, load_s=value, configs=CONFIGS[:1]) for day, value in enumerate(load_times))
        comparison = benchmark.compare(baseline, candidate, metric="load_s")
        assert comparison.regression.all() == is_regression
        assert comparison.inconclusive.all() == (not is_regression)


def test_compare_does_not_pass_when_metric_is_missing():
    with pytest.raises(benchmark.UsageError, match="no cell of the baseline has load_s"):
        benchmark.compare(make_nights(range(3)), make_night(4, load_s=1.0), metric="load_s")
    assert benchmark.compare(make_nights(range(3), load_s=1.0), make_night(4), metric="load_s").inconclusive.all()
