"""The output check of the forward-pass workload."""

from types import SimpleNamespace

import numpy as np

from benchmark.core.config import Config
from benchmark.workloads.forward import Forward
from exporters.cache.store import Artifact
from exporters.data import examples
from exporters.data.examples import Example, ExpectedOutput


class OffByOneEngine:
    job = SimpleNamespace(has_switch=lambda _: False, output_names=["logits"], config=Config("m", "e"), model=None)

    def run_inference(self, inputs):
        return {"logits": np.full((1, 2), inputs["x"] + 1)}

    def get_named_outputs(self):
        return self.run_inference({"x": 1.0})


def make_example(value):
    expected_output = ExpectedOutput((1, 2), 2, np.array([0]), np.full((1, 2), value))
    return Example({"x": np.array([value])}, {"logits": expected_output})


def test_check_confirms_single_batch_mismatch_on_all_examples(tmp_path):
    """Rounds after the first pass thorough=False, and one batch of a small output is too small a sample."""
    examples.save_examples(tmp_path, [make_example(1.0), make_example(100.0)])
    reference = Artifact(tmp_path, {"vocabulary": []})
    _, reason = Forward(OffByOneEngine(), reference).check(0.1, thorough=False)
    assert reason == ""
    _, reason = Forward(OffByOneEngine(), reference).check(0.01, thorough=False)
    assert "differs" in reason
