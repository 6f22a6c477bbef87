"""`benchmark.compare` on synthetic nightly runs."""

import numpy as np
import pandas as pd
import pytest

import benchmark
from benchmark.analysis.compare.levels import compute_fastest_levels
from benchmark.results.columns import UPSTREAM_COLUMNS
from tests.support.comparison import get_regressed_configs, save_history
from tests.support.history_factory import CONFIGS, add_control, make_night, make_nights, make_slowdown


def find_regressions(baseline, candidate, **options):
    return get_regressed_configs(benchmark.compare(baseline, candidate, **options))


def test_compare_gives_verdict_same_for_equivalent_runs():
    comparison = benchmark.compare(make_night(0), make_night(1))
    assert len(comparison) == 24
    assert set(comparison.verdict) == {"same"}
    assert set(comparison.config_verdict) == {"same"}
    assert not comparison.regression.any()


@pytest.mark.parametrize(("factor", "verdict"), [(1.3, "slower"), (1.04, "same"), (0.7, "faster")])
def test_compare_reports_verdict_ratio_and_interval_of_changed_config(factor, verdict):
    comparison = benchmark.compare(make_night(0), make_night(1, make_slowdown(CONFIGS[0], factor)))
    changed_cells = comparison[:6]
    assert set(changed_cells.verdict) == {verdict}
    assert set(changed_cells.config_verdict) == {verdict}
    assert (changed_cells.low < factor).all()
    assert (changed_cells.high > factor).all()
    assert list(changed_cells.ratio) == pytest.approx(list(changed_cells.new_ms / changed_cells.baseline_ms))
    assert get_regressed_configs(comparison) == ({CONFIGS[0]} if verdict == "slower" else set())


def test_compare_applies_and_validates_threshold():
    baseline, candidate = make_night(0), make_night(1, make_slowdown(CONFIGS[0], 1.3))
    assert not find_regressions(baseline, candidate, threshold=0.5)
    with pytest.raises(benchmark.UsageError, match="fraction"):
        benchmark.compare(baseline, candidate, threshold=10)


def test_compare_detects_slowdown_of_single_shape():
    candidate = make_night(1, lambda config, length: 1.3 if (config, length) == (CONFIGS[0], 8) else 1)
    comparison = benchmark.compare(make_night(0), candidate)
    assert list(comparison[comparison.regression].sequence_length) == [8]


def test_compare_gives_verdict_too_noisy_when_noise_is_high():
    comparison = benchmark.compare(make_night(0, noise=0.3), make_night(1, make_slowdown(CONFIGS[0], 1.15), noise=0.3))
    assert set(comparison.verdict) == {"too noisy"}


def test_compare_includes_variance_between_baseline_runs():
    candidate = make_night(9, make_slowdown(CONFIGS[0], 1.2))
    assert find_regressions(make_nights(range(6)), candidate) == {CONFIGS[0]}
    assert not find_regressions(make_nights(range(6), drift=0.15), candidate)


def test_compare_detects_regression_when_one_baseline_run_is_an_outlier():
    baseline = pd.concat([make_nights(range(6)), make_night(6, lambda *_: 2)])
    assert find_regressions(baseline, make_night(7, make_slowdown(CONFIGS[0], 1.2))) == {CONFIGS[0]}


def test_compare_limits_baseline_to_its_first_runs():
    comparison = benchmark.compare(make_nights(range(6)), make_night(6), nights=2)
    assert set(comparison.nights) == {2}


def test_compare_truncates_baseline_to_candidate_round_count():
    """The fastest of more baseline rounds would make the candidate appear slower."""
    baseline = make_night(0, noise=0.2, rounds=60)
    comparison = benchmark.compare(baseline, make_night(1, noise=0.2, rounds=1, configs=CONFIGS))
    first_round_ms = float(baseline.round_medians_ms[0].split()[0])
    assert comparison.baseline_ms[0] == pytest.approx(first_round_ms)


def test_compare_distinguishes_host_slowdown_from_engine_slowdown():
    slowdown = make_slowdown(CONFIGS[1], 1.3)
    assert not find_regressions(make_night(0), make_night(1, load=1.4))
    assert find_regressions(make_night(0), make_night(1, lambda *_: 1.4)) == set(CONFIGS)
    assert find_regressions(make_night(0), make_night(1, slowdown, load=1.4)) == {CONFIGS[1]}
    assert find_regressions(make_night(0), make_night(1, slowdown, probe_ms=1.4)) == {CONFIGS[1]}


def test_compare_needs_several_baseline_runs_with_one_round_or_one_process():
    for options in ({"rounds": 1}, {"reused_worker": True}):
        comparison = benchmark.compare(make_night(0, **options), make_night(1, lambda *_: 1.3, **options))
        assert set(comparison.verdict) == {"too noisy"}
        assert comparison.low.isna().all()
        assert find_regressions(make_nights(range(4), **options), make_night(5, lambda *_: 1.3, **options))


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ({"status": "failed", "reason": "crashed"}, "was ok, is failed: crashed"),
        ({"status": "mismatch", "reason": "wrong"}, "was ok, is mismatch: wrong"),
        ({"relative_error": 5e-5}, "relative error rose from 1e-06 to 5e-05"),
        ({"relative_error": 3e-6}, ""),
        ({"attention_fused": 0}, "fused attentions fell from 12 to 0"),
        ({"fused_operators": 47}, "fused operators fell from 48 to 47"),
        ({"fused_operators": 60}, ""),
    ],
)
def test_compare_detects_status_accuracy_and_fusion_regressions(overrides, reason):
    comparison = benchmark.compare(make_night(0), make_night(1, **overrides))
    assert set(comparison.reason) == {reason}
    assert set(comparison.regression) == {bool(reason)}
    assert comparison.ratio.isna().all() == ("status" in overrides)


def test_compare_reports_no_regression_when_cell_failed_in_both_runs():
    assert not find_regressions(make_night(0, status="failed"), make_night(1, status="failed"))


def test_compare_reports_removed_cells_added_cells_and_changed_metadata():
    metadata = {"versions": "torch=2.14.0 onnxruntime=1.32.0", "checkpoint": "def", "host": "two"}
    comparison = benchmark.compare(make_night(0, configs=CONFIGS[:3]), make_night(1, configs=CONFIGS[1:], **metadata))
    assert comparison.verdict.value_counts().to_dict() == {"same": 12, "new": 6, "vanished": 6}
    assert comparison.changed[0] == "torch: 2.13.0 -> 2.14.0; checkpoint: abc -> def; host: one -> two"
    assert not get_regressed_configs(comparison)


def test_compare_raises_when_runs_have_no_common_cell():
    with pytest.raises(benchmark.UsageError, match="threads was 1, and is 2"):
        benchmark.compare(make_night(0, configs=CONFIGS[:1]), make_night(1, configs=CONFIGS[1:2]))


def test_compare_uses_mean_latency_with_upstream_baseline(tmp_path):
    baseline_path = save_history(make_night(0, configs=CONFIGS[2:]), tmp_path / "upstream.csv", UPSTREAM_COLUMNS)
    candidate = make_night(1, make_slowdown(CONFIGS[2], 1.3), configs=CONFIGS[2:])
    comparison = benchmark.compare(baseline_path, candidate)
    assert list(comparison.new_ms) == pytest.approx(list(candidate.average_latency_ms))
    assert get_regressed_configs(comparison) == {CONFIGS[2]}


def test_compare_matches_cells_of_oldest_upstream_format(tmp_path):
    options = {"configs": CONFIGS[1:2], "provider": "CPUExecutionProvider", "optimizer": "by_script"}
    baseline, candidate = make_night(0, **options | {"optimizer": "True"}), make_night(1, lambda *_: 2, **options)
    assert benchmark.compare(save_history(baseline, tmp_path / "a.csv", UPSTREAM_COLUMNS), candidate).regression.all()
    columns_without_threads = [name for name in UPSTREAM_COLUMNS if name != "threads"]
    comparison = benchmark.compare(save_history(baseline, tmp_path / "b.csv", columns_without_threads), candidate)
    assert list(comparison.ratio) == pytest.approx([2] * 6, rel=0.05)
    assert comparison.doubt.str.contains("how many threads").all()


def test_compare_corrects_latency_by_control():
    baseline = add_control(make_night(0))
    slow_host_comparison = benchmark.compare(baseline, add_control(make_night(1), host=1.3))
    assert not get_regressed_configs(slow_host_comparison)
    assert not slow_host_comparison.inconclusive.any()
    candidate = add_control(make_night(1, make_slowdown(CONFIGS[0], 1.25)), host=0.8)
    fast_host_comparison = benchmark.compare(baseline, candidate)
    assert get_regressed_configs(fast_host_comparison) == {CONFIGS[0]}
    assert "slower across its shapes, allowing for the host" in fast_host_comparison.reason[0]
    assert fast_host_comparison.host_ratio[0] == pytest.approx(0.8)


@pytest.mark.parametrize(("host_factor", "exponent"), [(1.3, 1.5), (0.75, 0.5), (1.5, 1.6)])
def test_compare_reports_no_regression_when_model_and_control_differ_in_host_sensitivity(host_factor, exponent):
    assert not find_regressions(add_control(make_night(0)), add_control(make_night(1), host_factor, exponent))


@pytest.mark.parametrize(("round_count", "expected"), [(1, 1), (3, 1), (6, 1.5), (9, 2), (18, 2)])
def test_compute_fastest_level_uses_fastest_third_up_to_three_rounds(round_count, expected):
    assert compute_fastest_levels(np.arange(round_count, 0, -1.0)[None])[0] == expected
