"""The search of `tune` on a simulated host, whose true capacity is known."""

import pytest

from benchmark.analysis.limits import Limits
from benchmark.report.tuning import print_tuning_results
from benchmark.tuning import candidates
from benchmark.tuning.candidates import Candidate, ServingLayout
from benchmark.tuning.capacity_search import limit_mix_candidates
from benchmark.tuning.request import TuneRequest
from benchmark.tuning.search import describe_host_drift, run_stages
from benchmark.tuning.stages import StageResult
from tests.support.factories import make_row
from tests.support.simulated_host import SimulatedHost

BUDGET = 300
NARROW_SEARCH = {"num_threads": (2,), "instances": (1,), "batch_sizes": (1,)}


@pytest.fixture(autouse=True)
def _mock_2_cores(monkeypatch):
    monkeypatch.setattr(candidates, "count_usable_cores", lambda: 2)


def search_capacity(host, max_p99_ms, budget=BUDGET, **options):
    options |= {"models": ("m",), "data": "d", "engines": ("onnxruntime",)}
    return run_stages(TuneRequest(options, Limits(max_p99_ms=max_p99_ms), budget, "bundle"), host)


def assert_near_true_capacity(host, choice, max_p99_ms):
    candidate, rate = Candidate.from_row(choice), choice["max_request_rate"]
    assert host.compute_true_p99(candidate, 0.9 * rate) <= max_p99_ms
    assert host.compute_true_p99(candidate, 1.25 * rate) > max_p99_ms


@pytest.mark.parametrize(
    ("host_options", "max_p99_ms", "expected_instances", "expected_batching"),
    [({"call_ms": 12}, 100, 2, "packed"), ({"median_length": 100}, 85, 1, "arrival")],
    ids=["short rows", "long rows"],
)
def test_search_confirms_true_capacity_within_budget(host_options, max_p99_ms, expected_instances, expected_batching):
    host = SimulatedHost(**host_options)
    choice = search_capacity(host, max_p99_ms).decision.choice
    assert choice.config.precision == "int8"
    assert choice.config.instances == expected_instances
    assert choice.config.batching == expected_batching
    assert choice.data_rows == len(host.lengths["held_out"])
    assert choice["max_request_rate"] == choice.config.request_rate
    assert choice.latency_99_percentile <= max_p99_ms
    assert host.elapsed_seconds < BUDGET
    assert_near_true_capacity(host, choice, max_p99_ms)


def test_search_corrects_model_that_lacks_pipeline_time_when_budget_skips_stages():
    host = SimulatedHost(pipeline_ms=6)
    result = search_capacity(host, 100, budget=1)
    assert [name for name in host.stages if "confirmation" not in name] == ["precisions"]
    assert result.decision.rows[0].latency_99_percentile > 100
    assert_near_true_capacity(host, result.decision.choice, 100)


def test_search_reports_lowest_p99_when_no_rate_meets_limit():
    decision = search_capacity(SimulatedHost(), 5, **NARROW_SEARCH).decision
    [row] = decision.rows
    assert decision.choice is None
    assert f"the lowest p99 is {row.latency_99_percentile:.4g} ms" in decision.reason


def test_search_stops_within_budget_when_confirmation_shows_that_no_rate_meets_limit():
    host = SimulatedHost(call_ms=60, pipeline_ms=300)
    decision = search_capacity(host, 250, budget=200, **NARROW_SEARCH).decision
    assert decision.choice is None
    assert host.elapsed_seconds < 200


def test_search_confirms_next_precision_when_winner_is_inaccurate_on_held_out_rows():
    host = SimulatedHost(held_out_errors={"int8": 0.06})
    decision = search_capacity(host, 100, test_times=600, **NARROW_SEARCH).decision
    assert decision.rows[0].config.precision == "int8"
    assert decision.choice.config.precision == "bf16"
    assert {row.test_times for row in decision.rows} == {600}


def test_search_on_busy_host_shows_provisional_figures_and_resume_confirms_again(capsys):
    host = SimulatedHost(disturbed_prefixes=("precisions", "rates", "confirmation"))
    result = search_capacity(host, 100, test_times=600, **NARROW_SEARCH)
    print_tuning_results(result.decision, result.provisional, result.rejected_rows, Limits(max_p99_ms=100))
    output = " ".join(capsys.readouterr().out.split())
    assert result.decision.choice is None
    assert "Provisional, from timings that other programs disturbed: onnxruntime int8" in output
    assert "Deploy nothing: other programs slowed" in output

    host.disturbed_prefixes = ()
    resumed = search_capacity(host, 100, test_times=600, **NARROW_SEARCH)
    assert resumed.decision.choice.status == "ok"
    assert resumed.provisional is None


def test_latency_search_on_busy_host_keeps_best_candidate_and_chooses_nothing(capsys):
    request = TuneRequest({"models": ("m",), "data": "d", "engines": ("onnxruntime",)}, Limits(), BUDGET, "")
    result = run_stages(request, SimulatedHost(disturbed_prefixes=("",)))
    print_tuning_results(result.decision, result.provisional, result.rejected_rows, Limits())
    assert result.decision.choice is None
    assert result.provisional.choice.config.precision == "int8"
    assert "the best so far" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(("budget", "expected_targets"), [(200, []), (300, [0.02, 0]), (600, [0.02, 0.01, 0])])
def test_mixes_are_limited_to_those_that_fit_in_budget(budget, expected_targets):
    layout = ServingLayout(2, 1, 1)
    mix_candidates = [Candidate("e", "mixed", 0.02, layout), Candidate("e", "mixed", 0.01, layout)]
    fp32_candidate = Candidate("e", "fp32", 0, layout)
    first_stage, host = StageResult([], {fp32_candidate: [10.0]}), SimulatedHost(elapsed_seconds=70)
    selected = limit_mix_candidates([*mix_candidates, fp32_candidate], first_stage, budget, host)
    assert [candidate.target_error for candidate in selected] == expected_targets


def test_host_drift_is_reported_only_above_a_quarter():
    steady_row = make_row(control_bursts_ms="#0 10 #1 12")
    assert describe_host_drift([steady_row]) == ""
    assert "a factor of 1.8" in describe_host_drift([steady_row, make_row(control_bursts_ms="#0 18")])
