"""Parsing of plan files."""

import pytest

import benchmark
from benchmark.deploy.plan.reader import read_plan, select_choices
from tests.support.paths import FIXTURES


@pytest.mark.parametrize(
    "text", ["", "a: [", "format: 9\nchoices: []", "format: 1\nchoices: [{use: whole, whole: {}}]"]
)
def test_load_plan_raises_when_file_is_malformed(tmp_path, text):
    (tmp_path / "plan.yaml").write_text(text)
    with pytest.raises(benchmark.UsageError, match=r"plan"):
        benchmark.load_plan(tmp_path / "plan.yaml")


def test_read_plan_accepts_format_1():
    [choice] = select_choices(read_plan(FIXTURES / "plan_v1.yaml"), None, {"sequence_length": 16})
    assert choice.setup.config.precision == "int8"
    assert choice.evidence["median_latency_ms"] == 7.6758
