"""The cause and remedy that the terminal report prints for a noisy row."""

import random

import pytest

from benchmark.core.config import Config
from benchmark.execution.recorder import Recorder
from benchmark.measure import host
from benchmark.report import terminal
from benchmark.results.aggregation import build_detail_rows
from benchmark.results.run_state import Round, RunState
from exporters.spec import Shape


@pytest.mark.parametrize(
    ("is_control_correlated", "message"), [(True, "the host's speed drifted"), (False, "add --rounds")]
)
def test_print_results_gives_cause_and_remedy_for_noisy_row(capsys, is_control_correlated, message):
    recorder, config, shape = Recorder(RunState(), [], print), Config("m", "torch"), Shape(1, 8)
    recorder.add_event({"type": "run", "run_id": "run"})
    recorder.record_host(host.describe_host(), {})
    recorder.add_cells(config, [shape], {})
    for group, latency_ns in enumerate(random.Random(0).sample(range(1000, 2000), 4)):
        control = {"control": "numpy", "control_ns": [latency_ns if is_control_correlated else 1000]}
        recorder.record_round(config, shape, Round([latency_ns], "", {}, group=group, bursts=[1], **control))
    [row] = build_detail_rows(recorder.run_state)
    terminal.print_results([row])
    assert row.noisy
    assert message in row.noisy_reason
    assert row.noisy_reason in capsys.readouterr().out
