"""Writing a plan with `recommend`, and running it with `load_plan`."""

import contextlib
import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml

import benchmark
from benchmark import PlanWarning
from benchmark.deploy.plan import deployment, measurement, writer

pytestmark = pytest.mark.filterwarnings("error::benchmark.PlanWarning")


@pytest.fixture(autouse=True)
def _share_workers(monkeypatch, workers):
    for module in (writer, deployment):
        monkeypatch.setattr(module, "WorkerManager", lambda: contextlib.nullcontext(workers))


def write_plan(frame, onnx_dir):
    """Write plan.yaml for the results in frame, and return its parsed content."""
    benchmark.recommend(frame, plan="plan.yaml", onnx_dir=onnx_dir)
    return yaml.safe_load(Path("plan.yaml").read_text())


def make_token_ids(*shape, seed=0):
    return np.random.default_rng(seed).integers(4, 100, shape)


def assert_matches_transformers(model_directory, outputs, **inputs):
    import torch
    from transformers import AutoModel

    tensors = {name: torch.tensor(array) for name, array in inputs.items()}
    with torch.no_grad():
        expected = AutoModel.from_pretrained(model_directory)(**tensors)
    np.testing.assert_allclose(outputs["last_hidden_state"], expected.last_hidden_state, atol=1e-4)


def get_torch_global_state():
    import torch
    import torch._inductor.config

    return {
        "grad_enabled": torch.is_grad_enabled(),
        "cudnn_benchmark": torch.backends.cudnn.benchmark,
        "cudnn_allow_tf32": torch.backends.cudnn.allow_tf32,
        "inductor_freezing": torch._inductor.config.freezing,
        "dynamo_stance": torch._dynamo.eval_frame._stance.stance,
        "thread_count": torch.get_num_threads(),
        "rng_state": torch.get_rng_state().tolist(),
        "inductor_cache_directory": os.getenv("TORCHINDUCTOR_CACHE_DIR"),
    }


def test_load_plan_runs_user_inputs_and_validates_inputs_target_and_outputs(run_benchmark, get_tiny_model, onnx_dir):
    model_directory = get_tiny_model("bert")
    plan = write_plan(run_benchmark([model_directory], sequence_lengths=[8, 16]), onnx_dir)
    deployed_model = benchmark.load_plan("plan.yaml")
    for route, entry in zip(deployed_model.routes, plan["choices"], strict=True):
        assert route.relative_error == pytest.approx(entry["whole"]["evidence"]["relative_error"], rel=1e-3)
    input_ids = make_token_ids(1, 8)
    first_outputs = deployed_model({"input_ids": input_ids.tolist(), "attention_mask": np.ones_like(input_ids)})
    deployed_model(input_ids=make_token_ids(1, 8, seed=1))
    assert_matches_transformers(model_directory, first_outputs, input_ids=input_ids)
    with pytest.warns(PlanWarning, match="choice for 1x16"):
        outputs = deployed_model(input_ids=make_token_ids(2, 21))
    assert_matches_transformers(model_directory, outputs, input_ids=make_token_ids(2, 21))
    for inputs, message in [
        ({}, "input_ids is missing"),
        ({"input_ids": input_ids, "attention_mask": np.zeros_like(input_ids)}, "-i 2"),
        ({"input_ids": input_ids / 2}, "must be int64"),
        ({"input_ids": input_ids[0]}, "2 axes"),
        (input_ids, "by name"),
    ]:
        with pytest.raises(benchmark.UsageError, match=message):
            deployed_model(inputs)

    target = plan["choices"][0]["target"]
    target |= {"cpu": "Abacus", "checkpoint": "other", "versions": target["versions"] | {"onnxruntime": "0.1"}}
    Path("plan.yaml").write_text(yaml.safe_dump(plan))
    with pytest.warns(PlanWarning, match=r"not Abacus.*not 0\.1.*files have changed"):
        benchmark.load_plan("plan.yaml", sequence_length=8)

    plan["choices"][1]["whole"]["evidence"]["tolerance"] = 1e-12
    Path("plan.yaml").write_text(yaml.safe_dump(plan))
    with pytest.raises(benchmark.UsageError, match="wrong outputs"):
        benchmark.load_plan("plan.yaml", sequence_length=16)


@pytest.mark.slow
def test_load_plan_rebuilds_missing_artifact(run_benchmark, get_tiny_model, onnx_dir):
    plan = write_plan(run_benchmark([get_tiny_model("bert")]), onnx_dir)
    artifact_path = Path(plan["choices"][0]["whole"]["evidence"]["artifact"])
    shutil.rmtree(artifact_path.parent)
    assert benchmark.load_plan("plan.yaml").routes[0].relative_error < 1e-4
    assert artifact_path.is_file()


@pytest.mark.parametrize("engine", ["torch", pytest.param("torch2", marks=pytest.mark.slow)])
def test_load_plan_preserves_torch_global_state(run_benchmark, get_tiny_model, onnx_dir, engine):
    import torch

    write_plan(run_benchmark([get_tiny_model("bert")], engines=[engine]), onnx_dir)
    torch.set_num_threads(2)  # The plan uses 1.
    initial_state = get_torch_global_state()
    deployed_model = benchmark.load_plan("plan.yaml")
    first_outputs = deployed_model(input_ids=make_token_ids(1, 8))
    deployed_model(input_ids=make_token_ids(1, 8, seed=1))
    assert get_torch_global_state() == initial_state
    assert_matches_transformers(get_tiny_model("bert"), first_outputs, input_ids=make_token_ids(1, 8))


def test_plan_measures_validates_and_runs_parts_on_different_engines(
    run_benchmark, get_tiny_model, onnx_dir, monkeypatch
):
    monkeypatch.setattr(measurement, "ROUND_COUNT", 2)
    frame = run_benchmark([get_tiny_model("t5")], engines=["onnxruntime", "torch"], components=[], input_counts=[2])
    assert set(frame["status"]) == {"ok"}
    assert set(frame["component"]) == {"", "encoder", "decoder"}
    # One candidate per component makes the choice independent of timings: ONNX Runtime for the decoder, else eager.
    candidates = frame[(frame["engine"] == "onnxruntime") == (frame["component"] == "decoder")]
    [entry] = write_plan(candidates, onnx_dir)["choices"]
    parts = entry["parts"]
    engines = {name: part["config"]["engine"] for name, part in parts["components"].items()}
    assert engines == {"encoder": "torch", "decoder": "onnxruntime"}
    assert parts["status"] == "ok"
    assert parts["evidence"]["rounds"] == 2
    assert parts["timed_with"]["eager"]["evidence"]["rounds"] == 2
    assert "CPUExecutionProvider" in parts["evidence"]["providers"]

    deployed_model = benchmark.load_plan("plan.yaml", use="parts")
    assert deployed_model.routes[0].relative_error == pytest.approx(parts["evidence"]["relative_error"], rel=1e-3)
    mask = (np.arange(11) < np.array([[11], [6]])).astype(np.int64)
    inputs = {"input_ids": make_token_ids(2, 11), "attention_mask": mask, "decoder_input_ids": make_token_ids(2, 4)}
    with pytest.warns(PlanWarning, match="not measured"):
        outputs = deployed_model(inputs)
    assert_matches_transformers(get_tiny_model("t5"), outputs, **inputs)


@pytest.mark.slow
def test_plan_runs_compiled_and_quantized_parts_in_one_process(run_benchmark, get_tiny_model, onnx_dir, monkeypatch):
    monkeypatch.setattr(measurement, "ROUND_COUNT", 2)
    model_directory = get_tiny_model("t5", "AutoModelForSeq2SeqLM")
    options = {"components": [], "model_class": "AutoModelForSeq2SeqLM"}
    quantized = run_benchmark([model_directory], precision=["int8"], **options)
    compiled = run_benchmark([model_directory], engines=["torch2"], **options | {"components": ["encoder"]})
    assert set(quantized["status"]) == {"ok"}
    assert set(compiled["status"]) == {"ok"}
    frame = pd.concat([quantized[quantized["component"] != "encoder"], compiled[compiled["component"] == "encoder"]])
    [entry] = write_plan(frame, onnx_dir)["choices"]
    assert entry["parts"]["status"] == "ok", entry["reason"]
    [route] = benchmark.load_plan("plan.yaml", use="parts").routes
    assert [part.engine for part in route.choice.setup.parts] == ["onnxruntime", "torch2"]
    assert route.relative_error == pytest.approx(entry["parts"]["evidence"]["relative_error"], rel=1e-3)
