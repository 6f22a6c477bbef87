"""The OpenVINO engine."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import benchmark
from benchmark.engines.openvino.entry import BUNDLER
from benchmark.measure.host import supports_precision
from tests.support import tiny_models

TELEMETRY_CONSENT_SCRIPT = """
import runpy, sys
runpy.run_path(sys.argv[1])
import openvino_telemetry
print(openvino_telemetry.Telemetry().consent)
"""


def test_rows_run_in_requested_precision_or_are_unsupported(run_benchmark, get_tiny_model):
    options = {"precision": ["fp32", "bf16", "int8", "fp16", "int4"], "input_counts": 3, "sequence_lengths": [8, 12]}
    frame = run_benchmark(get_tiny_model("bert"), engines="openvino", **options)
    rows = frame[frame.sequence_length == 12].set_index("precision")
    bf16_status = "ok" if supports_precision("bf16") else "unsupported"
    assert rows.status.tolist() == ["ok", bf16_status, "ok", "unsupported", "ok"]
    assert rows.relative_error["fp32"] < 1e-5
    assert rows.relative_error.drop("fp32").min() > 1e-3
    assert set(frame[frame.status == "ok"].providers) == {"OpenVINO:CPU"}
    assert run_benchmark(get_tiny_model("bert"), engines="openvino", use_gpu=True).status.tolist() == ["unsupported"]


def test_onnx_file_supports_profiling_and_plans(run_benchmark, get_tiny_model):
    model_directory = get_tiny_model("bert")
    onnx_path = run_benchmark(model_directory, optimizer_info="no_opt", input_counts=2).artifact[0]
    options = {"engines": "openvino", "precision": ["fp32", "int8"], "profile": True}
    frame = run_benchmark(onnx_path, reference=model_directory, **options)
    assert frame.reason.tolist() == ["", ""]
    assert "FullyConnected" in next(Path("csv").glob("benchmark_profile_*.csv")).read_text()
    benchmark.recommend(frame[frame.precision == "fp32"], plan="plan.yaml")
    deployment = benchmark.load_plan("plan.yaml")
    inputs = {name: np.ones((2, 5), int) for name in deployment.input_names}
    with pytest.warns(benchmark.PlanWarning):
        assert deployment(inputs)["last_hidden_state"].shape == (2, 5, 32)


def test_bundle_runtime_disables_telemetry(tmp_path):
    environment = {name: value for name, value in os.environ.items() if "TELEMETRY" not in name and name != "CI"}
    command = [sys.executable, "-c", TELEMETRY_CONSENT_SCRIPT, BUNDLER.runtime]
    stdout = subprocess.check_output(command, env=environment | {"HOME": str(tmp_path)})
    assert stdout.strip() == b"False"
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
@pytest.mark.parametrize("architecture", tiny_models.ARCHITECTURES)
def test_every_architecture_is_ok_or_unsupported(run_benchmark, get_tiny_model, architecture):
    [row] = run_benchmark(get_tiny_model(architecture), engines="openvino").itertuples()
    assert row.status in ("ok", "unsupported"), row.reason
