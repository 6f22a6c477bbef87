"""`compare` on runs that other processes slowed."""

import pandas as pd
import pytest

import benchmark
from tests.support.history_factory import CONFIGS, make_night, make_nights, make_slowdown


@pytest.mark.parametrize("stored_status", ["ok", "disturbed"])
def test_contended_run_neither_causes_nor_masks_regression(stored_status):
    slowdown = make_slowdown(CONFIGS[0], 1.5)
    contended_columns = {"status": stored_status, "contention": 0.4}
    for baseline, candidate in (
        (make_nights(range(5)), make_night(9, slowdown, **contended_columns)),
        (make_night(0, **contended_columns), make_night(9)),
    ):
        findings = benchmark.compare(baseline, candidate)
        assert set(findings.verdict) == {"too noisy"}
        assert findings.inconclusive.all()
        assert not findings.regression.any()
    baseline = pd.concat([make_nights(range(2)), make_nights(range(2, 6), slower=slowdown, **contended_columns)])
    assert benchmark.compare(baseline, make_night(9, slowdown)).regression.sum() == 6


def test_disturbed_cell_still_reports_fusion_and_status_regressions():
    assert benchmark.compare(make_night(0), make_night(1, status="disturbed", attention_fused=0)).regression.all()
    assert benchmark.compare(make_night(0, status="disturbed"), make_night(1, status="failed")).regression.all()
