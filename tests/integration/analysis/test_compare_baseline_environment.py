"""`benchmark.compare` on a run that was interleaved with a baseline environment."""

import pandas as pd

import benchmark
from tests.support.comparison import make_interleaved_rows


def make_environment_frame(seed, ratio, **baseline_overrides):
    """Return a candidate row and its baseline row. ratio is candidate latency over baseline latency."""
    rows = make_interleaved_rows(seed, 1 / ratio, 8, 7, environment="baseline", **baseline_overrides)
    return pd.DataFrame([row.to_dict() for row in rows])


def count_detections(ratio):
    frames = (make_environment_frame(seed, ratio) for seed in range(30))
    return sum(benchmark.compare(frame, frame, threshold=0.025).regression.any() for frame in frames)


def test_compare_detects_5_percent_slowdown_without_false_positives():
    assert count_detections(1) == 0
    assert count_detections(1.05) >= 27


def test_compare_detects_fusion_and_status_regressions_and_is_inconclusive_without_baseline_timings():
    frame = make_environment_frame(0, 1, relative_error=1e-9).assign(fused_operators=[40, 48])
    assert benchmark.compare(frame, frame).reason[0] == "fused operators fell from 48 to 40"
    for frame in (make_environment_frame(0, 1, status="failed"), make_environment_frame(0, 1).assign(bursts_ms="")):
        [result] = benchmark.compare(frame, frame).itertuples()
        assert not result.regression
        assert result.inconclusive
    frame = make_environment_frame(0, 1).assign(status=["failed", "ok"])
    assert benchmark.compare(frame, frame).regression[0]
