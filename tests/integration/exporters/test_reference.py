"""Reference outputs come from a newly loaded model, and an artifact matches the checkpoint in its cache key."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import benchmark
from benchmark.execution.build.artifacts import ArtifactResolver
from exporters import reference, steps
from exporters.cache.store import ArtifactCache
from exporters.data import examples
from exporters.data.built_in import CHECK
from exporters.models import checkpoint, loading
from exporters.spec import ModelError, ModelSpec, Shape
from tests.support.tiny_models import BERT, LLAMA

STATEFUL_CONFIGS = {
    "big_bird": BERT
    | {"block_size": 4, "num_random_blocks": 2, "initializer_range": 0.2, "max_position_embeddings": 128},
    "llama": LLAMA | {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}, "max_position_embeddings": 16},
    "rwkv": {"hidden_size": 16, "num_hidden_layers": 2, "vocab_size": 120, "rescale_every": 1},
}
"""A forward pass mutates these models: big_bird switches its attention type, llama keeps the rotary frequencies of
its longest input, and rwkv rescales its weights."""


def save_stateful_model(architecture, output_directory):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(architecture, **STATEFUL_CONFIGS[architecture])
    transformers.AutoModel.from_config(config).save_pretrained(output_directory)
    return str(output_directory)


def run_new_model(model_directory, input_ids):
    """Return last_hidden_state from a newly loaded model."""
    with torch.no_grad():
        return transformers.AutoModel.from_pretrained(model_directory)(input_ids).last_hidden_state


@pytest.mark.parametrize("architecture", STATEFUL_CONFIGS)
def test_build_reference_is_independent_of_previous_shapes(tmp_path, architecture):
    spec = ModelSpec("m", save_stateful_model(architecture, tmp_path / "model"), "")
    for length in (8, 100, 40, 100):
        reference.build_reference(tmp_path, spec, CHECK, Shape(1, length), 1)
        example = examples.load_examples(tmp_path)[0]
        expected = run_new_model(spec.directory, torch.tensor(example.inputs["input_ids"]))
        stored_output = example.outputs["last_hidden_state"]
        np.testing.assert_allclose(stored_output.values, stored_output.select_rows(expected.numpy()), atol=1e-5)


def test_eager_engine_restores_model_state_for_every_shape(run_benchmark, working_directory):
    model_directory = save_stateful_model("big_bird", working_directory / "model")
    frame = run_benchmark(model_directory, engines="torch", input_counts=2, sequence_lengths=[8, 100])
    assert frame.status.tolist() == ["ok", "ok"], list(frame.reason)


@pytest.mark.slow
def test_block_sparse_model_has_one_correct_graph_per_shape_in_run_and_plan(run_benchmark, working_directory):
    model_directory = save_stateful_model("big_bird", working_directory / "model")
    frame = run_benchmark(model_directory, input_counts=2, sequence_lengths=[8, 100])
    assert frame.status.tolist() == ["ok", "ok"], list(frame.reason)
    assert frame.artifact.nunique() == 2, list(frame.reason)
    benchmark.recommend(frame, plan="plan.yaml")
    plan = benchmark.load_plan("plan.yaml")
    for length in (8, 100):
        input_ids = torch.arange(3, 3 + length)[None]
        expected = run_new_model(model_directory, input_ids)
        actual = plan(input_ids=input_ids, attention_mask=torch.ones_like(input_ids))["last_hidden_state"]
        np.testing.assert_allclose(actual, expected, atol=1e-4)
    with pytest.raises(benchmark.UsageError, match="one of 1x8, 1x100"):
        plan(input_ids=input_ids[:, :50], attention_mask=torch.ones_like(input_ids[:, :50]))


def test_checkpoint_overwritten_during_run_leaves_no_artifact_under_old_hash(
    run_benchmark, get_tiny_model, working_directory, monkeypatch
):
    model_directory = Path(shutil.copytree(get_tiny_model("bert"), working_directory / "model"))
    options = {"onnx_dir": working_directory / "cache", "input_counts": 1}
    original_prepare_task = ArtifactResolver.prepare_task

    def overwrite_and_prepare_task(*arguments):
        shutil.copytree(get_tiny_model("bert", num_hidden_layers=3), model_directory, dirs_exist_ok=True)
        return original_prepare_task(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(ArtifactResolver, "prepare_task", overwrite_and_prepare_task)
        [row] = run_benchmark(model_directory, **options).itertuples()
    assert row.status == "failed"
    assert "changed while it was being read" in row.reason

    shutil.copytree(get_tiny_model("bert"), model_directory, dirs_exist_ok=True)
    [row] = run_benchmark(model_directory, **options).itertuples()
    assert row.status == "ok"
    assert row.attention_fused == 2


def test_checkpoint_write_after_loading_is_detected_even_with_identical_contents(get_tiny_model, tmp_path):
    """Weights are memory-mapped, so their file is read for as long as the model is in use."""
    model_directory = shutil.copytree(get_tiny_model("bert"), tmp_path / "model")
    location = checkpoint.locate_checkpoint(str(model_directory), checkpoint.HubOptions(), True, tmp_path)
    spec = ModelSpec("m", **vars(location))
    loading.load_shared_model(spec)
    shutil.copytree(get_tiny_model("bert"), model_directory, dirs_exist_ok=True)
    cache, step = ArtifactCache(tmp_path / "cache"), steps.make_reference_step(spec, CHECK, Shape(1, 8), "fp32")
    with pytest.raises(ModelError, match="changed while"):
        cache.build_artifact(step, [])
    assert cache.find_artifact(step) is None
    with pytest.raises(ModelError, match="changed while"):
        loading.load_model(spec)
