"""The PyTorch and TensorFlow engines, and generation, on a real GPU."""

import pytest

from tests.support import tiny_models
from tests.support.engine_assertions import assert_all_ok

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("cuda_graph", [True, False])
def test_torch_engines_run_on_cuda(run_benchmark, get_tiny_model, cuda_graph):
    options = {"precision": ["fp32", "fp16", "bf16"], "disable_cuda_graph": not cuda_graph, "input_counts": [2]}
    frame = run_benchmark([get_tiny_model("bert")], engines=["torch", "torchscript", "torch2"], use_gpu=True, **options)
    assert_all_ok(frame)
    assert set(frame.providers) == {"cuda"}
    assert set(frame[frame.engine == "torch2"].cuda_graph_used) == {cuda_graph}


def test_tensorflow_engines_run_on_cuda(run_benchmark, run_command, get_tiny_model):
    if "cuda      available" not in run_command("doctor", "-e", "tensorflow")[1]:
        pytest.skip("needs TensorFlow with its CUDA libraries")
    options = {"engines": ["tensorflow", "tensorflow_xla"], "use_gpu": True, "precision": ["fp32", "fp16"]}
    frame = run_benchmark([get_tiny_model("bert")], **options)
    assert_all_ok(frame)
    assert set(frame.providers) == {"GPU", "XLA_GPU"}


@pytest.mark.parametrize("engine", ["onnxruntime", "torch", "torch2"])
def test_generation_matches_reference(run_benchmark, get_tiny_model, engine):
    model_directory = get_tiny_model("gpt2", "AutoModelForCausalLM", **tiny_models.WIDE["gpt2"])
    options = {"precision": ["fp32", "fp16"], "generate": 4, "batch_sizes": 2}
    frame = run_benchmark(model_directory, use_gpu=True, engines=engine, **options)
    assert set(frame.reason) == {""}
