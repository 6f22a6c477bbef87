"""The selection rule of `recommend`, on synthetic rows."""

import math
import random

import pandas as pd
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import benchmark
from benchmark.analysis.limits import Limits
from benchmark.analysis.recommend import make_decisions
from benchmark.core.columns import Better
from benchmark.results.columns import get_metrics
from tests.support.comparison import LOAD_FAILURE_COLUMNS, make_interleaved_rows, make_scored_row
from tests.support.factories import make_row

ORT = "onnxruntime"
LATER_RUN = {"run_id": "run2", "datetime": "2027-01-02 10:00:00+00:00"}
METRICS_WITH_INTERVALS = ("median_latency_ms", "items_per_s")
DIRECTIONAL_METRICS = [
    name for name, metric in get_metrics().items() if metric.better and name not in METRICS_WITH_INTERVALS
]
# Latency in ms, interval, relative error and status.
CANDIDATE_STRATEGY = st.tuples(
    st.floats(1, 20), st.none() | st.floats(0, 0.5), st.floats(0, 0.1), st.sampled_from(["ok", "mismatch", "unchecked"])
)


def make_single_decision(rows, **limits):
    [decision] = make_decisions(rows, Limits(**limits))
    return decision


def get_selected_engine(decision):
    return decision.choice and decision.choice["engine"]


@pytest.mark.parametrize(
    ("rows", "expected_engine", "message"),
    [
        ([make_row(), make_row(ORT, 5)], ORT, "2.00x faster"),
        ([make_row(), make_row(ORT, 9.2)], "torch", "under the 1.10x"),
        ([make_row(), make_row(ORT, 8, interval=0.3)], "torch", "within the noise"),
        (
            [make_row(), make_row(ORT, 6, interval=0.9), make_row("torch2", 7)],
            "torch2",
            "onnxruntime fp32 threads=1 is faster, but",
        ),
        ([make_row(interval=None), make_row(ORT, 5, interval=None)], "torch", "--rounds 3"),
        ([make_row(ORT, 5), make_row("torch2", 7)], ORT, "-e torch -p fp32"),
        ([make_row(), make_row(ORT, 5), make_row("torch2", 5.05)], ORT, "torch2 fp32 threads=1 is as fast"),
        ([make_row(), make_row(ORT, 5, relative_error=0.06)], "torch", "error 0.06 is over 0.05"),
        ([make_row(), make_row(ORT, 5, relative_error=None)], "torch", "not measured"),
        ([make_row(), make_row(ORT, 5, status="mismatch")], "torch", "nothing else was timed"),
        ([make_row(status="unchecked")], None, "unchecked"),
        ([make_row(random_weights=True), make_row(ORT, 5, random_weights=True)], None, "random weights"),
        ([make_row(), make_row(ms=5, threads=2), make_row(ORT, 6)], "torch", "nothing within the limits is faster"),
        ([make_row(), make_row(ORT, 5), make_row(ORT, 5, status="failed", **LATER_RUN)], "torch", "stay on eager"),
        ([make_row(), make_row(ORT, 5, **LATER_RUN)], ORT, "another run"),
        ([make_row(ORT, 5), make_row(checkpoint="retrained", **LATER_RUN)], "torch", "nothing else was timed"),
    ],
)
def test_decision_has_expected_engine_and_reason(rows, expected_engine, message):
    decision = make_single_decision(rows)
    assert get_selected_engine(decision) == expected_engine
    assert message in decision.reason


def test_decision_excludes_rows_over_memory_limit_including_eager():
    rows = [make_row(), make_row(ORT, 12, peak_memory_mb=200.0)]
    assert get_selected_engine(make_single_decision(rows, max_memory_mb=300)) == ORT
    assert make_single_decision(rows, max_memory_mb=100).choice is None
    cuda_row = make_row(ORT, device="cuda", peak_gpu_memory_mb=900.0)
    assert make_single_decision([cuda_row], max_memory_mb=600).choice is None


@pytest.mark.parametrize(
    "overrides",
    [{"host": "b"}, {"cpu": "b"}, {"inputs": 2}, {"custom_layer_num": 2}, {"component": "b"}, {"batch_size": 2}],
)
def test_decisions_are_separate_when_host_or_problem_differs(overrides):
    decisions = make_decisions([make_row(), make_row(ORT, 1, **overrides)], Limits())
    assert [len(decision.rows) for decision in decisions] == [1, 1]


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(CANDIDATE_STRATEGY, max_size=6))
@example([(6.625, 0.5, 0.0, "ok")])  # The latency intervals overlap, but the speed-up's interval excludes 1.
def test_decision_selects_fastest_eligible_row(candidates):
    """The log half-width of the speed-up's interval is the quadrature sum of the row's and eager's (2%)."""
    rows = [
        make_row(ORT, ms, interval, relative_error=error, status=status, threads=index)
        for index, (ms, interval, error, status) in enumerate(candidates)
    ]
    decision = make_single_decision([*rows, make_row()])
    eligible_latencies = [
        ms
        for ms, interval, error, status in candidates
        if status == "ok" and error <= 0.05 and 10 / ms >= 1.1
        if interval is not None and math.log(10 / ms) > math.hypot(math.log(1 + interval), math.log(1.02))
    ]
    assert decision.choice["median_latency_ms"] == min(eligible_latencies, default=10)


def test_decision_is_within_noise_only_when_speedup_interval_contains_1():
    """In every case, the latency intervals of the two rows overlap."""
    decision = make_single_decision(make_interleaved_rows(0, 1.7, engine="torch"))
    assert decision.choice.config.engine == ORT
    assert decision.speedup.interval[0] > 1
    unpaired_rows = [make_row(ORT, 102, interval=0.3), make_row("torch", 170, interval=0.3, run_id="other")]
    assert make_decisions(unpaired_rows, Limits())[0].choice is unpaired_rows[0]
    decision = make_single_decision(make_interleaved_rows(0, 1.12, drift=0.3, engine="torch"))
    assert decision.choice.config.engine == "torch"
    assert "within the noise" in decision.reason


@pytest.mark.parametrize("name", DIRECTIONAL_METRICS)
def test_decision_selects_best_value_of_objective_metric(name):
    metric = get_metrics()[name]
    values = random.Random(name).sample([0.01, 0.02, 0.03, 0.04], 4)
    rows = [make_row("torch2", threads=thread_count, **{name: value}) for thread_count, value in enumerate(values, 1)]
    decision = make_single_decision(rows, objective=name, min_score=0, max_error=0.05)
    assert decision.choice[name] == (min if metric.better is Better.LOWER else max)(values)
    assert ("may be noise" in decision.reason) != metric.steady


@pytest.mark.parametrize(
    ("faster_row", "limits", "expected_engine", "message"),
    [
        (make_scored_row(ORT, 3, 0.995, relative_error=0.06), {}, ORT, "keeps 0.995 of fp32's accuracy on 872 rows"),
        (
            make_scored_row(ORT, 3, 0.9899, relative_error=0.01),
            {},
            "torch",
            "keeps 0.989 of fp32's accuracy, and --min_score",
        ),
        (make_scored_row(ORT, 3, 0.98), {"min_score": 0.98}, ORT, "keeps 0.980"),
        (make_scored_row(ORT, 3, relative_error=0.06), {"max_error": 0.05}, "torch", "its error 0.06 is over 0.05"),
        (make_scored_row(ORT, 3, data_rows=40, relative_error=0.06), {}, "torch", "its error 0.06 is over 0.05"),
        (make_scored_row(ORT, 3, data_rows=40), {}, ORT, "40 rows, too few to decide by (that takes 300)"),
        (make_scored_row(ORT, 9.5), {"max_latency_ms": 9.9}, ORT, "its 10 ms is over 9.9 ms"),
    ],
)
def test_decision_uses_task_score_instead_of_relative_error(faster_row, limits, expected_engine, message):
    decision = make_single_decision([make_scored_row(), faster_row], **limits)
    assert decision.choice.config.engine == expected_engine, decision.reason
    assert message in decision.reason


@pytest.mark.parametrize(
    ("divergence", "limits", "expected_engine"),
    [(0.005, {}, "x"), (0.02, {}, "torch"), (0.02, {"max_error": 0.1}, "x")],
)
def test_decision_uses_kl_divergence_instead_of_relative_error(divergence, limits, expected_engine):
    rows = [make_row(kl_divergence=0.0), make_row("x", 2, kl_divergence=divergence, relative_error=0.07)]
    assert make_decisions(rows, Limits(**limits))[0].choice.config.engine == expected_engine


def test_throughput_objective_also_selects_batch_size_and_instance_count():
    rows = [
        make_row(ms=10, items_per_s=100),
        make_row(ORT, 4, threads=2, items_per_s=250),
        make_row(ORT, 6, instances=2, items_per_s=333),
        make_row(ORT, 40, instances=2, batch_size=16, items_per_s=800),
    ]
    assert make_decisions(rows, Limits())[0].choice is rows[1]
    decision = make_single_decision(rows, objective="throughput")
    assert decision.choice == rows[3]
    assert decision.shape.batch_size == 16
    assert decision.speedup.value == pytest.approx(8)
    assert make_decisions(rows, Limits(objective="throughput", max_latency_ms=20))[0].choice is rows[2]


def test_recommend_uses_later_of_measurement_and_load_failure():
    def get_has_config_flags(*overrides_by_run):
        """Return whether each recommendation has a Config, for two consecutive runs of one row."""
        runs = [{"run_id": f"run{day}", "datetime": f"2027-01-0{day} 10:00:00+00:00"} for day in (1, 2)]
        rows = [make_row(**run | overrides) for run, overrides in zip(runs, overrides_by_run)]
        return benchmark.recommend(pd.DataFrame(row.to_dict() for row in rows)).config.astype(bool).tolist()

    success, failure = {"model_class": "AutoModelForImageClassification", "sequence_length": 0}, LOAD_FAILURE_COLUMNS
    assert get_has_config_flags(success, failure) == [False]
    assert get_has_config_flags(failure, success) == [True]
    assert sorted(get_has_config_flags(success, failure | {"model_class": "AutoModelForCTC"})) == [False, True]
    assert sorted(get_has_config_flags(success, failure | {"host": "another"})) == [False, True]
