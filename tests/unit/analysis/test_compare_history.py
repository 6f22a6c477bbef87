"""`compare` on a history: regressions persist until they are undone or accepted."""

import itertools
import json
import shutil
from datetime import UTC, datetime, timedelta

import numpy as np
import pandas as pd
import pytest

import benchmark
from benchmark.analysis.compare.comparison import Comparison
from benchmark.analysis.compare.history import Run
from benchmark.analysis.compare.schedule import get_overdue_reason
from benchmark.analysis.compare.steps import STEP_PENALTY, find_segment_starts
from benchmark.report.comparison import format_headline, format_json
from tests.support.comparison import OTHER_MODEL_CONFIGS
from tests.support.history_factory import CONFIGS
from tests.support.nightly_history import GRID, from_day, make_history, save_nights, slow_first_config


def compare_nights(nights, metric=None):
    frame = pd.concat(nights)
    return Comparison.from_results(frame, frame, 0.1, 10, metric)


def test_find_segment_starts_equals_exhaustive_search():
    values = np.random.default_rng(0).normal(0, 3, (6, 10))

    def compute_cost(series, starts):
        return sum(part.var() * len(part) + STEP_PENALTY for part in np.split(series, starts))

    is_start = find_segment_starts(values, np.ones(values.shape), np.full(10, 6))
    partitions = [list(starts) for count in range(6) for starts in itertools.combinations(range(1, 6), count)]
    for series, mask in zip(values.T, is_start.T):
        assert list(np.flatnonzero(mask)[1:]) == min(partitions, key=lambda starts: compute_cost(series, starts))


@pytest.mark.parametrize(
    ("factors", "exit_code"),
    [
        ([1, 1.3, 1.3], 1),
        ([1, *[1.15] * 11], 1),
        ([1, 1, 1, 1.3, 1.3, 1.3, 1], 0),
        ([1, 1, 1, 0.7, 0.7, 0.7, 1], 1),
        ([1, 1, 1, 0.7, 1, 1], 0),
    ],
    ids=["second night", "lasting", "undone", "improvement lost", "one fast night"],
)
def test_compare_judges_latest_run_against_best_lasting_level(factors, exit_code):
    nights = make_history(lambda day: {"slower": slow_first_config(factors[day])}, len(factors))
    assert compare_nights(nights).exit_code == exit_code


def test_compare_names_onset_of_regression_and_keeps_other_cells_precise():
    changes = {"slower": slow_first_config(1.3), "versions": "torch=2.13.0 onnxruntime=1.33.0"}
    rows = compare_nights(make_history(from_day(5, **changes), 9)).to_rows()
    assert rows[0]["since_run"] == "night-5"
    assert rows[0]["since_tags"] == "commit=c5"
    assert rows[0]["since_changed"] == "onnxruntime: 1.32.0 -> 1.33.0"
    assert [row["verdict"] for row in rows] == ["slower"] * 3 + ["same"] * 3


def test_compare_keeps_column_regressions_after_one_good_night():
    faults = {"relative_error": 5e-5, "attention_fused": 0, "peak_memory_mb": 900.0}
    nights = make_history(lambda day: faults if day else {"peak_memory_mb": 500.0}, 6)
    assert compare_nights(nights, "peak_memory_mb").findings[0].regression_reasons == [
        "relative error rose from 1e-06 to 5e-05",
        "fused attentions fell from 12 to 0",
        "peak_memory_mb went from 500 MB to 900 MB",
    ]


def test_compare_keeps_slowdown_after_control_changes():
    nights = make_history(from_day(4, slower=slow_first_config(1.3)), 9)
    assert compare_nights([*nights[:6], *(night.assign(control="numpy 3") for night in nights[6:])]).exit_code == 1


def test_compare_reports_percentile_only_if_samples_support_it():
    nights = make_history(lambda day: {"latency_99_percentile": 200.0 if day > 4 else 20.0}, 7)
    assert compare_nights(night.assign(test_times=100) for night in nights).exit_code == 0
    [reason] = compare_nights(night.assign(test_times=1000) for night in nights).findings[0].regression_reasons
    assert "slower in the p99" in reason


def test_compare_reports_overload_only_of_rate_that_was_held():
    assert compare_nights(make_history(from_day(1, status="overloaded"), 4)).exit_code == 1
    assert compare_nights(make_history(lambda day: {} if day == 1 else {"status": "overloaded"}, 4)).exit_code == 0


def test_compare_passes_growing_grid_after_manual_run_of_other_cells():
    grids = [GRID, GRID, OTHER_MODEL_CONFIGS, CONFIGS, CONFIGS]
    assert compare_nights(make_history(lambda day: {"configs": grids[day]}, 5)).exit_code == 0


def test_accept_sets_baseline_that_survives_copy_and_deletion_of_old_runs(tmp_path):
    nights = make_history(from_day(13, configs=GRID[:1], slower=slow_first_config(1.3)))[10:]
    directory = save_nights(nights[:4], tmp_path / "nightly")
    findings = benchmark.compare(directory, directory, accept="worth it")
    assert not (findings.regression | findings.inconclusive).any()
    copy = save_nights([*nights[:2], *nights[4:]], shutil.copytree(directory, tmp_path / "copy"))
    comparison = Comparison.from_results(copy, copy, 0.1, 10)
    assert format_headline(comparison).startswith("No regression")
    assert json.loads(format_json(comparison))["accepted"]["reason"] == "worth it"
    save_nights([*nights[:5], nights[5].assign(status="failed")], directory)
    with pytest.raises(benchmark.UsageError, match="nothing was accepted"):
        benchmark.compare(directory, directory, accept=True)
    assert benchmark.compare(directory, directory).regression.all()
    with (directory / "accepted_runs.ndjson").open("a") as stream:
        stream.write('{"run_')
    with pytest.raises(benchmark.UsageError, match="damaged at line 2"):
        benchmark.compare(directory, directory)


@pytest.mark.parametrize(("age_days", "is_overdue"), [(3.4, False), (5, True)])
def test_get_overdue_reason_allows_for_weekends(age_days, is_overdue):
    times = [datetime(2027, 1, 4, tzinfo=UTC) + timedelta(day) for day in range(19) if day % 7 < 5]
    runs = [Run("run", time, "", pd.DataFrame()) for time in times]
    assert bool(get_overdue_reason(runs, times[-1] + timedelta(age_days))) == is_overdue
