"""The queue simulation, against the closed-form results of queueing theory."""

import pytest

from benchmark.tuning.queue_model import QueueModel, RequestSample, ServiceCost
from exporters.pipeline.batch_limits import BatchLimits
from tests.support.factories import make_row
from tests.support.simulated_host import SETTINGS

REQUESTS = RequestSample([10, 20, 30, 60], SETTINGS)


def test_simulated_mean_latency_matches_pollaczek_khinchine_formula():
    model = QueueModel(ServiceCost(row_ms=2, token_ms=0.2), 1, BatchLimits())
    service_ms, rate_per_ms = [4, 6, 8, 14], 0.07
    mean_ms, second_moment = sum(service_ms) / 4, sum(ms**2 for ms in service_ms) / 4
    expected = mean_ms + rate_per_ms * second_moment / (2 * (1 - rate_per_ms * mean_ms))
    assert model.simulate_round(REQUESTS, 70, 20_000, 0).mean() == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize(("instances", "max_rows", "expected"), [(1, 1, 100), (3, 1, 300), (1, 4, 4000 / 25)])
def test_saturation_rate_follows_instances_and_batch_cost(instances, max_rows, expected):
    model = QueueModel(ServiceCost(10, 0, marginal_cost=0.5), instances, BatchLimits(max_rows))
    assert model.estimate_saturation_rate(REQUESTS) == pytest.approx(expected, rel=0.01)


def test_service_cost_recovers_line_from_unordered_samples():
    cost = ServiceCost.from_single_rows([14, 4, 8, 6], REQUESTS.lengths)
    assert cost.row_ms == pytest.approx(2)
    assert cost.token_ms == pytest.approx(0.2)


@pytest.mark.parametrize(("batching", "token_count"), [("packed", 120), ("arrival", 240)])
def test_fitted_batch_cost_reproduces_measured_batch(batching, token_count):
    row = make_row(batch_size=4, batching=batching, items_per_s=4000 / 25)
    cost = ServiceCost(2, 0.2).fit_batches(row, REQUESTS.lengths)
    assert cost.get_batch_ms(4, token_count) == pytest.approx(25)
    assert cost.get_batch_ms(1, 10) == pytest.approx(4)


def test_fitted_batch_cost_excludes_host_drift():
    row = make_row(batch_size=4, batching="packed", items_per_s=4000 / 50, control_ms=20.0)
    cost = ServiceCost(2, 0.2).fit_batches(row, REQUESTS.lengths, control_ms=10.0)
    assert cost.get_batch_ms(4, 120) == pytest.approx(25)


def test_time_factor_of_overloaded_row_matches_its_saturation_throughput():
    row = make_row(status="overloaded", request_rate=90.0, achieved_rate=50.0)
    assert QueueModel(ServiceCost(10, 0), 1, BatchLimits()).fit_time_factor(row, REQUESTS) == pytest.approx(2)
