"""The arguments of `tune`, and their storage for `--resume`."""

import pytest

import benchmark
from benchmark.cli import tune as tune_command
from benchmark.core.errors import UsageError
from benchmark.tuning import search
from benchmark.tuning.request import open_request


@pytest.fixture
def tune_directory(tmp_path):
    return open_request({"models": "m", "budget": 20, "output_dir": tmp_path})[1]


@pytest.fixture
def searched_budgets(monkeypatch):
    """Replace the search with one that records its budget and is interrupted."""
    budgets = []

    def record_budget(request, *_):
        budgets.append(request.budget)
        raise KeyboardInterrupt

    monkeypatch.setattr(search, "run_search", record_budget)
    return budgets


@pytest.mark.parametrize(("budget", "expected"), [(None, 20), (300, 300), (45, 45)])
def test_resume_uses_specified_budget_or_else_stored_budget(tune_directory, searched_budgets, budget, expected):
    tune_command.main(["--resume", str(tune_directory), *(["--budget", str(budget)] if budget else [])])
    with pytest.raises(KeyboardInterrupt):
        benchmark.tune(resume=tune_directory, budget=budget)
    assert searched_budgets == [expected, expected]


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("budget", -1, "above 0"),
        ("budget", 0, "above 0"),
        ("objective", "latency", "omit --objective"),
        ("min_score", 0.99, "omit --min_score"),
        ("num_threads", 2, "omit --num_threads"),
        ("bundle", "out", "omit --bundle"),
    ],
)
def test_resume_rejects_invalid_budget_and_every_other_argument(tune_directory, name, value, message):
    with pytest.raises(UsageError, match=message):
        tune_command.main(["--resume", str(tune_directory), f"--{name}", str(value)])
    with pytest.raises(UsageError, match=message):
        benchmark.tune(resume=tune_directory, **{name: value})
