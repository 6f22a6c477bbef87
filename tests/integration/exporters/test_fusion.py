"""Fused ONNX graphs: the operators that they contain, and their agreement with PyTorch."""

import gc
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pandas as pd
import pytest

from benchmark.core.config import Config
from benchmark.engines.base import Job
from benchmark.engines.onnxruntime.providers import CPU
from benchmark.engines.onnxruntime.runtime import OnnxRuntime
from exporters.models import loading
from exporters.spec import ModelSpec, Shape
from tests.support.export_checks import assert_all_ok, count_operators, load_graph

CUDA_BUILD_ONLY = {"use_gpu": True, "batch_sizes": 0}
MASK_AND_BIAS_INDICES = {"Attention": (3, 5), "MultiHeadAttention": (4, 5)}


def get_first_artifact(frame):
    """Assert that every row is ok, and return the artifact path of the first."""
    assert_all_ok(frame)
    return frame.artifact[0]


def count_graph_operators(frame):
    return count_operators(get_first_artifact(frame))


def get_attention_inputs(frame):
    """Return the set of (has_padding_mask, has_bias) over the attention nodes."""
    return {
        tuple(any(node.input[index : index + 1]) for index in MASK_AND_BIAS_INDICES[node.op_type])
        for node in load_graph(get_first_artifact(frame)).node
        if node.op_type in MASK_AND_BIAS_INDICES
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "input_count", "attention_count", "embedding_count"),
    [
        ("bert", 1, 2, 1),
        ("bert", 3, 2, 1),
        ("gpt2", 1, 2, 0),
        ("gpt2", 2, 2, 0),
        ("bart", 1, 6, 2),
        ("bart", 2, 6, 2),
        ("vit", 1, 2, 0),
    ],
)
def test_cuda_graph_is_fully_fused(
    run_benchmark, get_tiny_model, architecture, input_count, attention_count, embedding_count
):
    frame = run_benchmark(get_tiny_model(architecture), input_counts=input_count, precision="fp16", **CUDA_BUILD_ONLY)
    operator_counts = count_graph_operators(frame)
    assert frame.attention_fused[0] == attention_count
    assert frame.attention_expected[0] == attention_count
    assert operator_counts["EmbedLayerNormalization"] >= embedding_count
    assert operator_counts["SkipLayerNormalization"] >= 4
    assert operator_counts["BiasGelu"] + operator_counts["FastGelu"] >= 2
    assert not {"Softmax", "Erf", "Pow"} & set(operator_counts)
    assert operator_counts["Transpose"] == (architecture == "vit")  # ViT transposes its patch embeddings.
    assert max(get_attention_inputs(frame)) == (False, input_count > 1)
    assert frame.median_latency_ms.isna().all()


@pytest.mark.parametrize("architecture", ["bert", "gpt2"])
def test_cpu_graph_keeps_padding_mask_and_has_no_transpose(run_benchmark, get_tiny_model, architecture):
    frame = run_benchmark(get_tiny_model(architecture), input_counts=[1, 2])
    for input_count in (1, 2):
        rows = frame[frame.inputs == input_count].reset_index()
        assert not {"Transpose", "Where"} & set(count_graph_operators(rows))
        assert get_attention_inputs(rows) == {(input_count > 1, False)}


@pytest.mark.parametrize(
    ("architecture", "model_class", "aligns_length"),
    [
        ("bert", "AutoModel", True),
        ("roberta", "AutoModelForMaskedLM", True),
        pytest.param("gpt2", "AutoModelForCausalLM", True, marks=pytest.mark.slow),
        ("gpt2", "AutoModelForSequenceClassification", True),
        ("xlnet", "AutoModelForSequenceClassification", False),  # It reads the last position, padding or not.
        ("bart", "AutoModel", True),
        pytest.param("t5", "AutoModel", True, marks=pytest.mark.slow),
    ],
)
def test_cuda_graph_matches_pytorch_for_any_padding_and_length(
    run_benchmark, get_tiny_model, architecture, model_class, aligns_length
):
    """Covers left, right and interior padding, and a decoder length that differs from the encoder length."""
    config_overrides = {"max_position_embeddings": 66} if architecture == "roberta" else {}
    model_directory = get_tiny_model(architecture, model_class, **config_overrides)
    frame = run_benchmark(model_directory, model_class=model_class, input_counts=2, **CUDA_BUILD_ONLY)
    assert ("Mod" in count_graph_operators(frame)) == aligns_length
    session = ort.InferenceSession(frame.artifact[0], providers=[CPU])
    reference = loading.load_model(ModelSpec("m", model_directory, "", model_class=model_class, input_count=2))
    rng = np.random.default_rng(0)
    for length in (1, 3, 8, 13, 24, 61):
        inputs = reference.make_inputs(Shape(4, length))
        mask = inputs["attention_mask"]
        mask[1, : length // 2] = 0
        mask[2, length // 2 + 1 :] = 0
        mask[3, :-1] = rng.integers(0, 2, length - 1)
        if "decoder_input_ids" in inputs:
            inputs["decoder_input_ids"] = rng.integers(3, 100, (4, rng.integers(1, 20)))
        for actual, expected in zip(session.run(None, inputs), reference.compute_outputs(inputs).values(), strict=True):
            assert actual.shape == expected.shape
            unpadded = mask > 0 if actual.ndim == 3 and actual.shape[1] == length else ...
            np.testing.assert_allclose(actual[unpadded], expected[unpadded], atol=2e-5)


def test_command_reports_unfused_attentions(run_command, get_tiny_model, onnx_dir):
    exit_code, stdout, _ = run_command("-m", get_tiny_model("deberta-v2"), "-s", 8, "-t", 2, "--onnx_dir", onnx_dir)
    assert exit_code == 0
    assert "0 of 2 attentions fused" in stdout


def test_sliding_window_wider_than_probe_shapes_is_not_fused_as_causal(run_benchmark, get_tiny_model):
    model_directory = get_tiny_model("mistral", sliding_window=100, max_position_embeddings=256)
    frame = run_benchmark(model_directory, sequence_lengths=[8, 200], fuse_all=True)
    operator_counts = count_graph_operators(frame)
    assert get_attention_inputs(frame) == {(False, True)}
    assert operator_counts["RotaryEmbedding"] == 4
    assert operator_counts["SkipSimplifiedLayerNormalization"] == 4


@pytest.mark.parametrize(
    ("switch", "absent_operator", "present_operator"),
    [
        ("disable_attention", "Attention", "Softmax"),
        ("use_multi_head_attention", "Attention", "MultiHeadAttention"),
        ("disable_skip_layer_norm", "SkipLayerNormalization", "LayerNormalization"),
        ("disable_embed_layer_norm", "EmbedLayerNormalization", "Gather"),
        ("disable_layer_norm", "LayerNormalization", "ReduceMean"),
        ("disable_gelu", "Gelu", "Erf"),
        ("disable_bias_gelu", "BiasGelu", "Gelu"),
        ("enable_gelu_approximation", "BiasGelu", "FastGelu"),
        ("use_mask_index", "Softmax", "ReduceSum"),
    ],
)
def test_fusion_switch_replaces_operator(run_benchmark, get_tiny_model, switch, absent_operator, present_operator):
    operator_counts = count_graph_operators(run_benchmark(get_tiny_model("bert"), input_counts=3, **{switch: True}))
    assert absent_operator not in operator_counts
    assert [name for name in operator_counts if name.endswith(absent_operator) and "Attention" not in name] == []
    assert operator_counts[present_operator]


def test_bias_mask_and_rotary_switches_disable_their_fusions(run_benchmark, get_tiny_model):
    frame = run_benchmark(get_tiny_model("bert"), input_counts=3, disable_bias_skip_layer_norm=True, fuse_all=True)
    graph = load_graph(get_first_artifact(frame))
    assert {len(node.input) for node in graph.node if node.op_type == "SkipLayerNormalization"} == {4}

    frame = run_benchmark(get_tiny_model("bert"), input_counts=3, no_attention_mask=True)
    assert get_attention_inputs(frame) == {(False, False)}

    rotary_model = get_tiny_model("mistral", sliding_window=100, max_position_embeddings=256)
    frame = run_benchmark(rotary_model, disable_rotary_embeddings=True)
    assert count_graph_operators(frame)["RotaryEmbedding"] == 0


def test_onnxruntime_does_not_apply_disabled_fusions_at_load(run_benchmark, get_tiny_model, working_directory):
    run_benchmark(get_tiny_model("bert"), disable_skip_layer_norm=True, disable_bias_gelu=True, profile=True)
    executed_operators = set(pd.read_csv(next(working_directory.glob("csv/*profile*.csv"))).operator)
    assert {"LayerNormalization", "Gelu"} <= executed_operators
    assert not {"SkipLayerNormalization", "BiasGelu"} & executed_operators


def test_every_optimizer_builds_distinct_graph_in_every_precision(run_benchmark, get_tiny_model):
    frame = run_benchmark(
        get_tiny_model("bert"), optimizer_info=["by_script", "by_ort", "no_opt"], precision=["fp32", "fp16", "int8"]
    )
    assert count_graph_operators(frame)
    assert frame.artifact.nunique() == 9
    for artifact_path in frame[frame.precision == "fp16"].artifact:
        matrix_types = {tensor.data_type for tensor in load_graph(artifact_path).initializer if len(tensor.dims) == 2}
        assert matrix_types <= {onnx.TensorProto.FLOAT16, onnx.TensorProto.INT64}
    assert frame[frame.optimizer == "no_opt"].attention_fused.tolist() == [0, 0, 0]
    has_rounding_error = frame.groupby("precision", observed=True).relative_error.min().gt(1e-5)
    assert has_rounding_error.to_dict() == {"fp32": False, "fp16": True, "int8": True}


def test_io_binding_outputs_match_session_run(run_benchmark, get_tiny_model, working_directory):
    artifact_path = Path(run_benchmark(get_tiny_model("bert"), input_counts=3).artifact[0])
    output_names = ("last_hidden_state", "pooler_output")
    config = Config("m", "onnxruntime", provider=CPU, io_binding=True, inputs=3)
    engine = OnnxRuntime(Job(config, None, artifact_path, output_names, (), working_directory))
    session = ort.InferenceSession(artifact_path, providers=[CPU])
    rng = np.random.default_rng(0)
    for batch_size, length in (Shape(2, 16), Shape(1, 8), Shape(3, 32), Shape(3, 32)):
        inputs = {
            "input_ids": rng.integers(0, 100, (batch_size, 2 * length))[:, ::2],
            "attention_mask": np.ones((length, batch_size), np.int64).T,
            "token_type_ids": rng.integers(0, 2, (batch_size, length)),
        }
        expected_outputs = session.run(output_names, {name: value.copy() for name, value in inputs.items()})
        engine.bind(inputs)
        del inputs
        gc.collect()
        # Overwrite freed memory, so that a dangling input pointer changes the outputs.
        allocations = [np.full((batch_size, length), 7) for _ in range(50)]
        engine.run()
        for actual, expected in zip(engine.outputs(), expected_outputs, strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-6)
        del allocations


def test_graph_accepts_different_encoder_and_decoder_lengths(run_benchmark, get_tiny_model):
    session = ort.InferenceSession(run_benchmark(get_tiny_model("bart"), input_counts=2).artifact[0], providers=[CPU])
    input_ids = np.full((2, 9), 5)
    inputs = {
        "input_ids": input_ids,
        "attention_mask": np.ones_like(input_ids),
        "decoder_input_ids": input_ids[:, :4].copy(),
    }
    assert [output.shape[1] for output in session.run(None, inputs)] == [4, 9]


@pytest.mark.slow
def test_model_larger_than_2_gib_is_exported_and_fused(run_benchmark, get_tiny_model):
    model_directory = get_tiny_model("bert", hidden_size=1024, intermediate_size=1024, vocab_size=540_000)
    frame = run_benchmark(
        model_directory, precision=["fp32", "fp16", "int8"], optimizer_info=["by_script", "by_ort"], input_counts=2
    )
    assert count_graph_operators(frame)["Attention"] == 2
    assert frame.size_mb[0] > 2**31 / 1e6
