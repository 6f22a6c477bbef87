"""The Configs and request counts of `--request_rate`."""

import math

import pytest

from benchmark.core.errors import UsageError
from benchmark.grid.expand import expand_tasks
from benchmark.grid.options import build_sweep


@pytest.fixture
def expand_options(tmp_path):
    (data_path := tmp_path / "rows.txt").write_text("first row\nsecond row\n")
    return lambda **options: expand_tasks([build_sweep({"models": "m", "data": str(data_path)} | options)])


def test_rates_ascend_and_default_to_arrival_order(expand_options):
    configs = [task.config for task in expand_options(request_rate=[20, 2.5], max_batch_tokens=64)]
    assert [config.request_rate for config in configs] == [2.5, 20]
    assert {config.batching for config in configs} == {"arrival"}
    assert {config.max_batch_tokens for config in configs} == {64}
    assert [task.config.batching for task in expand_options()] == ["sorted"]


@pytest.mark.parametrize(
    ("request_rate", "test_times", "expected_count"),
    [(0.1, None, 10), (10, None, 300), (100, None, 1000), (5000, None, 20_000), (1e6, None, 100_000), (10, 77, 77)],
)
def test_request_count_follows_rate_or_test_times(expand_options, request_rate, test_times, expected_count):
    [task] = expand_options(request_rate=request_rate, test_times=test_times)
    assert sum(map(task.get_request_count, range(task.rounds))) == expected_count


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"request_rate": rate}, "--request_rate must be between") for rate in (0, -1, math.nan, math.inf)),
        ({"request_rate": 0.001}, "10 requests at --request_rate 0.001 would take 10,000 s"),
        ({"request_rate": 1, "test_times": 50_000}, "would take 50,000 s"),
        ({"request_rate": 1, "data": None}, "--request_rate needs --data"),
        ({"request_rate": 1, "batching": "sorted"}, "cannot take --batching sorted"),
        ({"request_rate": 1, "batch_sizes": 0}, "-b is the largest batch"),
        ({"max_batch_tokens": 64}, "--max_batch_tokens needs --request_rate"),
    ],
)
def test_invalid_options_raise_usage_error(expand_options, options, message):
    with pytest.raises(UsageError, match=message):
        expand_options(**options)
