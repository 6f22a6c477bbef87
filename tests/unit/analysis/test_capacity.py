"""`recommend` on rows that were measured under load."""

import json

import pytest

import benchmark
from benchmark.analysis.limits import Limits
from benchmark.analysis.recommend import make_decisions
from benchmark.cli import recommend as recommend_command
from benchmark.deploy.plan.writer import get_evidence
from tests.support.factories import make_row, save_rows

ORT, OPENVINO = "onnxruntime", "openvino"


def make_load_row(rate, p99_ms, engine=ORT, **overrides):
    """Return a row at `rate` with the p99 `p99_ms`, or an overloaded row if that is None."""
    columns = {"data": "d", "batching": "arrival", "request_rate": float(rate), "test_times": 1000, "QPS": None}
    if p99_ms is None:
        return make_row(engine, **columns | {"status": "overloaded", "median_latency_ms": None} | overrides)
    return make_row(engine, p99_ms / 4, **columns | {"latency_99_percentile": p99_ms} | overrides)


def make_single_decision(rows, max_p99_ms=100, **limits):
    [decision] = make_decisions(rows, Limits(max_p99_ms=max_p99_ms, **limits))
    return decision


@pytest.mark.parametrize(
    ("rows", "expected_rate", "message"),
    [
        ([make_load_row(10, 50), make_load_row(20, 100), make_load_row(30, 101)], 20, "at 30/s its p99 of 101 ms"),
        ([make_load_row(10, 50), make_load_row(20, 80)], 20, "lower bound"),
        ([make_load_row(10, 50), make_load_row(20, 120), make_load_row(30, 90)], 10, "at 20/s"),
        ([make_load_row(10, 50), make_load_row(20, None), make_load_row(30, 90)], 10, "overloaded"),
        ([make_load_row(10, 50), make_load_row(20, 60, test_times=100)], 10, "lower bound"),
        ([make_load_row(10, 50), make_load_row(20, 600, test_times=20), make_load_row(30, 90)], 10, "its p50 of 150"),
        ([make_load_row(10, 50), make_load_row(20, 60, status="disturbed")], 10, "lower bound"),
        ([make_load_row(10, 50), make_load_row(40, 60, batching="packed", batch_size=8)], 40, "lower bound"),
        ([make_load_row(10, 50), make_load_row(40, 60, OPENVINO, relative_error=0.2)], 10, "but its error 0.2"),
        ([make_load_row(10, 50), make_load_row(10, 40, OPENVINO)], 10, "p99 of 40 ms over 1,000 requests"),
        ([make_load_row(10, 50), make_row(OPENVINO, 1)], 10, "lower bound"),
        ([make_load_row(10, 50), make_load_row(20, 60, OPENVINO, status="disturbed")], None, "measure again"),
        ([make_load_row(10, 150), make_load_row(5, 120)], None, "the lowest p99 is 120 ms"),
        ([make_load_row(10, 50, test_times=100)], None, "100 requests are too few for a p99"),
        ([make_load_row(10, 50, relative_error=0.2)], None, "its error 0.2 is over"),
        ([make_load_row(10, 50, random_weights=True)], None, "random weights"),
        ([make_load_row(10, None)], None, "no rate was held (overloaded)"),
        ([make_row(), make_row(sequence_length=16)], None, "needs rows measured under load"),
    ],
)
def test_max_request_rate_is_highest_passed_rate_below_first_failure(rows, expected_rate, message):
    decision = make_single_decision(rows)
    assert (decision.choice and decision.choice["max_request_rate"]) == expected_rate
    assert message in decision.reason


def test_median_limit_selects_lower_rate_of_same_config():
    decision = make_single_decision([make_load_row(10, 40), make_load_row(20, 80)], max_latency_ms=15)
    assert decision.choice["max_request_rate"] == 10


@pytest.mark.parametrize("objective", ["latency", "throughput"])
def test_load_rows_without_p99_limit_get_one_decision_at_highest_held_rate(objective):
    rows = [make_load_row(10, 20), make_load_row(20, 90), make_load_row(20, 50, batch_size=8), make_load_row(30, None)]
    decision = make_single_decision(rows, None, objective=objective)
    assert decision.choice is rows[2]
    assert "add --max_p99_ms" in decision.reason


def test_max_request_rate_is_in_frame_json_table_and_evidence(tmp_path, capsys):
    rows = [make_load_row(10, 50), make_load_row(25, 80), make_load_row(40, None), make_load_row(10, 90, "torch")]
    path = str(save_rows(rows, tmp_path / "detail.csv"))
    frame = benchmark.recommend(path, max_p99_ms=100)
    assert frame.max_request_rate.tolist() == [25]
    assert frame.speedup.tolist() == [2.5]
    assert recommend_command.main([path, "--max_p99_ms", "100", "--format", "json"]) == 0
    assert json.loads(capsys.readouterr().out)[0]["max_request_rate"] == 25
    assert recommend_command.main([path, "--max_p99_ms", "100"]) == 0
    assert "max_request_rate" in capsys.readouterr().out
    assert recommend_command.main([path, "--max_p99_ms", "10"]) == 1
    evidence = get_evidence(make_single_decision(rows).choice)
    assert evidence["max_request_rate"] == 25
    assert evidence["p99_ms"] == 80


@pytest.mark.parametrize(
    ("limits", "message"), [({"max_p99_ms": 0}, "above 0"), ({"max_p99_ms": 9, "objective": "size_mb"}, "omit")]
)
def test_limits_reject_invalid_p99_limit(limits, message):
    with pytest.raises(benchmark.UsageError, match=message):
        Limits(**limits)


def test_percentile_objective_makes_no_choice_when_an_eligible_row_has_too_few_calls():
    rows = [make_row(test_times=1000), make_row(ORT, 5, latency_99_percentile=None)]
    decision = make_single_decision(rows, None, objective="latency_99_percentile")
    assert decision.choice is None
    assert "-t 300" in decision.reason
