"""A plan refuses what it would compute wrongly."""

import numpy as np
import pytest

from benchmark.analysis.limits import Limits
from benchmark.analysis.recommend import make_decisions
from benchmark.core.config import Config
from benchmark.core.errors import UsageError
from benchmark.deploy.plan import setups
from benchmark.deploy.plan.input_validation import validate_inputs
from benchmark.deploy.plan.reader import PlanChoice
from benchmark.deploy.plan.writer import write_plan
from benchmark.workloads.forward import Forward
from exporters.spec import ModelInfo, Shape
from tests.support.factories import make_row


class RepeatedForward(Forward):
    def step(self):
        self.engine.run()
        self.engine.run()


class BeamSearch(Forward):
    def check(self, tolerance, thorough):
        raise NotImplementedError


def test_plugin_workload_has_plan_only_if_it_checks_forward_pass(tmp_path, monkeypatch):
    monkeypatch.setattr(setups, "get_workloads", lambda: {"repeated": RepeatedForward, "beam": BeamSearch})
    repeated_row, beam_row = (make_row("onnxruntime", workload=name) for name in ("repeated", "beam"))
    plan_path, limits = tmp_path / "plan.yaml", Limits()
    with pytest.raises(UsageError, match="the workload beam is not a forward pass"):
        write_plan(plan_path, make_decisions([beam_row], limits), limits, onnx_dir=tmp_path)
    assert not plan_path.exists()
    plan = write_plan(plan_path, make_decisions([repeated_row, beam_row], limits), limits, onnx_dir=tmp_path)
    assert {entry["model"]["workload"]: entry["use"] for entry in plan["choices"]} == {
        "repeated": "whole",
        "beam": None,
    }


def test_right_padding_is_rejected_for_head_that_reads_last_position():
    info = ModelInfo("text", True, 0, 2, [], padding_side="left")
    left_padded = {"input_ids": np.array([[0, 5]]), "attention_mask": np.array([[0, 1]])}
    assert validate_inputs(left_padded, {}, left_padded, info).keys() == left_padded.keys()
    with pytest.raises(UsageError, match="padding must be on the left"):
        validate_inputs(left_padded, {"attention_mask": [[1, 0]]}, left_padded, info)


@pytest.mark.parametrize(("data", "expected"), [("", 0.02), ("rows.csv", 0.04)])
def test_mix_must_meet_its_target_on_the_inputs_that_it_was_measured_on(data, expected):
    config = Config("m", "onnxruntime", precision="mixed", target_error=0.02)
    assert config.tolerance == 0.02
    assert PlanChoice(setups.ModelSetup(config), Shape(1, 8), {"tolerance": 0.02}, {}, data).tolerance == expected
