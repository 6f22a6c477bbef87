"""The packing and first-token passes, on a hand-written encoder. Expected values are from its unmodified graph."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnxruntime as ort
import pytest

from benchmark.core.config import PROBLEM_FIELDS, PROBLEM_KEY, Config, format_label
from benchmark.engines.onnxruntime.session import add_packing_inputs, get_packing_input_names
from benchmark.engines.openvino.session import OpenVinoSession, compile_graph
from exporters.cache.store import Artifact
from exporters.data import examples
from exporters.onnx import build
from exporters.spec import GraphSpec, Precision, Unsupported
from tests.support.packed_attention import load_with_reference

ENCODER = """
<ir_version: 10, opset_import: ["": 21]>
encoder (int64[batch_size, sequence_length] input_ids, int64[batch_size, sequence_length] attention_mask)
    => (float[{output_shape}] output)
<int64[4] heads = {{0, 0, 2, 32}}, int64[3] merged = {{0, 0, 64}}, int64[2] axes = {{1, 2}}, int64[1] axis = {{1}},
 int64 zero = {{0}}, int64 one = {{1}}, float[2] fill = {{-10000, 0}}, float scale = {{0.2}}, float slope = {{0.3}}>
{{
    input_shape = Shape(input_ids)
    length = Gather(input_shape, one)
    positions = Range(zero, length, one)
    words = Gather(word_table, input_ids)
    offsets = Gather(position_table, positions)
    embedded = Add(words, offsets)
    query_product = MatMul(embedded, query_weight)
    key_product = MatMul(embedded, key_weight)
    value_product = MatMul(embedded, value_weight)
    query = Add(query_product, query_bias)
    key = Add(key_product, key_bias)
    value = Add(value_product, value_bias)
    query_heads = Reshape(query, heads)
    key_heads = Reshape(key, heads)
    value_heads = Reshape(value, heads)
    queries = Transpose <perm = [0, 2, 1, 3]> (query_heads)
    keys = Transpose <perm = [0, 2, 3, 1]> (key_heads)
    values = Transpose <perm = [0, 2, 1, 3]> (value_heads)
    products = MatMul(queries, keys)
    scaled = Mul(products, scale)
    padding = Gather(fill, attention_mask)
    padding_bias = Unsqueeze(padding, axes)
    query_positions = Unsqueeze(positions, axis)
    signed_distances = Sub(positions, query_positions)
    distances = Cast <to = 1> (signed_distances)
    {scores}
    weights = Softmax <axis = -1> (scores)
    attended_heads = MatMul(weights, values)
    attended_tokens = Transpose <perm = [0, 2, 1, 3]> (attended_heads)
    attended = Reshape(attended_tokens, merged)
    residual = Add(attended, embedded)
    normalized = LayerNormalization(residual, norm_scale, norm_bias)
    expanded = MatMul(normalized, output_weight)
    hidden = Relu(expanded)
    {head}
}}
"""
SCORES = {
    "plain": "scores = Add(scaled, padding_bias)",
    "relative": "position_bias = Mul(distances, slope) biased = Add(scaled, position_bias) "
    "scores = Add(biased, padding_bias)",
    "causal": "is_later = Greater(signed_distances, zero) future = Gather(fill, zero) "
    "masked = Add(scaled, padding_bias) scores = Where(is_later, future, masked)",
    "unfused": "masked = Add(scaled, padding_bias) scores = Sub(masked, distances)",
}
HEADS = {
    "tokens": ("batch_size, sequence_length, 64", "output = Tanh(hidden)"),
    "first": ("batch_size, 64", "output = Gather <axis = 1> (hidden, zero)"),
    "unmasked_mean": ("batch_size, 64", "output = ReduceMean <keepdims = 0> (hidden, axis)"),
    "einsum": (
        "batch_size, sequence_length, 64",
        'output = Einsum <equation = "bsi,io->bso"> (hidden, output_weight)',
    ),
}
WEIGHT_SHAPES = {
    **dict.fromkeys(["word_table", "position_table"], (80, 64)),
    **dict.fromkeys(["query_weight", "key_weight", "value_weight", "output_weight"], (64, 64)),
    **dict.fromkeys(["query_bias", "key_bias", "value_bias", "norm_scale", "norm_bias"], (64,)),
}
TARGETS = ["cpu", "standard", "cuda"]


def make_inputs(lengths, padding_side="right"):
    mask = (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype(np.int64)
    mask = mask if padding_side == "right" else mask[:, ::-1].copy()
    return {"input_ids": np.random.default_rng(0).integers(0, 80, mask.shape), "attention_mask": mask}


def save_encoder(directory, scores="plain", head="tokens"):
    output_shape, head_text = HEADS[head]
    text = ENCODER.format(output_shape=output_shape, scores=SCORES[scores], head=head_text)
    model = onnx.parser.parse_model(text)
    rng = np.random.default_rng(0)
    for name, shape in WEIGHT_SHAPES.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(rng.normal(0, 0.3, shape).astype(np.float32), name))
    onnx.save(onnx.shape_inference.infer_shapes(model), directory / "model.onnx")
    examples.save_examples(directory, [examples.Example(make_inputs(lengths)) for lengths in ([5, 5], [8, 8, 8])])
    metadata = {"file": "model.onnx", "max_length": 80, "own_experts": [], "columns": {}, "head_width": 0}
    return Artifact(directory, metadata)


def run_builder(builder, source, *arguments):
    output_directory = source.directory / builder.__name__
    output_directory.mkdir()
    return Artifact(output_directory, builder(output_directory, source, *arguments))


def pack_encoder(encoder, target, precision=Precision.FP32):
    spec = GraphSpec(target=target, precision=precision, recipe="per_token", is_packed=True)
    graph = fused = encoder if target == "standard" else run_builder(build.build_fused_graph, encoder, spec)
    if precision in (Precision.INT8, Precision.INT4):
        graph = run_builder(build.build_quantized_graph, fused, encoder, spec)
    calibrations = [encoder] if precision == Precision.FP16 else []
    return run_builder(build.build_packed_graph, graph, fused, *calibrations, spec)


def open_graph(graph_path, target="cpu"):
    """Return a function from inputs to the graph's output."""
    if target == "standard":
        session = OpenVinoSession(compile_graph(graph_path, {"compute_type": "f32", "threads": 1}), ["output"])
        return lambda inputs: session.run_inference(inputs)["output"]
    session = ort.InferenceSession(load_with_reference(graph_path) if target == "cuda" else graph_path)
    return lambda inputs: session.run(None, add_packing_inputs(inputs, get_packing_input_names(session)))[0]


def compute_error(actual, expected, mask):
    """Return the relative error over the real tokens, or over the rows that have any."""
    selection = mask > 0 if expected.ndim == 3 else mask.any(1)
    return np.linalg.norm((actual - expected)[selection]) / np.linalg.norm(expected[selection])


def get_linear_input_shapes(artifact, inputs, trace_directory):
    """Return the shape of the input of each linear layer, from ONNX Runtime's profiler."""
    options = ort.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(trace_directory / "trace")
    session = ort.InferenceSession(artifact.path, options)
    session.run(None, inputs)
    events = json.loads(Path(session.end_profiling()).read_bytes())
    operators = [event["args"] for event in events if "MatMul" in event["args"].get("op_name", "")]
    return sorted(tuple(*operator["input_type_shape"][0].values()) for operator in operators)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("scores", "head"), [*((scores, "tokens") for scores in SCORES), ("plain", "first"), ("relative", "first")]
)
def test_packed_graph_matches_original(tmp_path, target, scores, head):
    encoder = save_encoder(tmp_path, scores, head)
    run_original, run_packed = open_graph(encoder.path), open_graph(pack_encoder(encoder, target).path, target)
    batches = [make_inputs(lengths) for lengths in ([3, 70, 1, 17, 9], [6], [4, 0, 3], [2, 9] * 6 + [5], [8])]
    if head == "tokens":
        batches.append(make_inputs([3, 12, 7], "left"))
    for inputs in batches:
        assert compute_error(run_packed(inputs), run_original(inputs), inputs["attention_mask"]) < 1e-5


@pytest.mark.parametrize(
    ("precision", "tolerance"),
    [(Precision.FP32, 1e-5), (Precision.FP16, 0.02), (Precision.INT8, 0.15), (Precision.INT4, 0.35)],
)
def test_linear_layers_see_real_tokens_only(tmp_path, precision, tolerance):
    encoder, inputs = save_encoder(tmp_path), make_inputs([3, 20, 1])
    packed = pack_encoder(encoder, "cpu", precision)
    actual, expected = open_graph(packed.path)(inputs), open_graph(encoder.path)(inputs)
    assert get_linear_input_shapes(packed, inputs, tmp_path) == [(1, 24, 64)] * 4
    assert compute_error(actual, expected, inputs["attention_mask"]) < tolerance


@pytest.mark.parametrize("target", ["cpu", "standard"])
def test_one_session_matches_original_over_many_masks_and_shapes(tmp_path, target):
    encoder, rng = save_encoder(tmp_path), np.random.default_rng(0)
    run_original, run_packed = open_graph(encoder.path), open_graph(pack_encoder(encoder, target).path, target)
    for row_count, length in rng.choice([1, 3, 7], (60, 2)) * [1, 5]:
        mask = np.arange(length) < rng.integers(1, length + 1, (row_count, 1))
        inputs = {"input_ids": rng.integers(0, 80, mask.shape), "attention_mask": mask.astype(np.int64)}
        assert compute_error(run_packed(inputs), run_original(inputs), mask) < 1e-5


def test_padded_positions_of_output_repeat_token_of_same_row(tmp_path):
    output = open_graph(pack_encoder(save_encoder(tmp_path), "cpu").path)(make_inputs([4, 2], "left"))
    assert (output[1, :2] == output[1, 2]).all()


def test_cuda_graph_uses_packed_attention_and_no_data_dependent_shape(tmp_path):
    operator_counts = pack_encoder(save_encoder(tmp_path), "cuda").metadata["columns"]["operators"]
    assert operator_counts["PackedMultiHeadAttention"] == 1
    assert not {"NonZero", "Loop", "MultiHeadAttention"} & set(operator_counts)


def test_host_offsets_match_example_in_operator_specification():
    inputs = add_packing_inputs(make_inputs([1, 2, 4]), ["packed_token_offsets", "packed_row_offsets"])
    assert inputs["packed_token_offsets"].ravel().tolist() == [0, 4, 5, 8, 9, 10, 11, 1, 2, 3, 6, 7]
    assert inputs["packed_row_offsets"].tolist() == [0, 1, 3, 7]


@pytest.mark.parametrize(
    ("head", "reason"),
    [("unmasked_mean", "output depends on the tokens at padded positions"), ("einsum", "Einsum operators needs")],
)
def test_model_that_cannot_be_packed_is_unsupported(tmp_path, head, reason):
    with pytest.raises(Unsupported, match=reason):
        pack_encoder(save_encoder(tmp_path, head=head), "cpu")


@pytest.mark.parametrize("scores", ["plain", "relative"])
def test_last_layer_computes_only_keys_and_values_for_other_tokens(tmp_path, scores):
    encoder, inputs = save_encoder(tmp_path, scores, "first"), make_inputs([3, 20, 1])
    fused = run_builder(build.build_fused_graph, encoder, GraphSpec())
    actual, expected = open_graph(fused.path)(inputs), open_graph(encoder.path)(inputs)
    assert get_linear_input_shapes(fused, inputs, tmp_path) == [(3, 1, 64)] * 2 + [(3, 20, 64)] * 2
    assert compute_error(actual, expected, inputs["attention_mask"]) < 1e-5


def test_packed_config_solves_problem_of_arrival_config():
    sorted_config, arrival, packed = (
        Config("model", "onnxruntime", data="rows.csv", batching=batching)
        for batching in ("sorted", "arrival", "packed")
    )
    assert packed.to_dict(PROBLEM_KEY) == arrival.to_dict(PROBLEM_KEY) != sorted_config.to_dict(PROBLEM_KEY)
    assert format_label(packed, PROBLEM_FIELDS) == f"{format_label(arrival, PROBLEM_FIELDS)} packed"
    assert packed.reset_data_fields().is_packed
