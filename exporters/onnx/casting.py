"""Casting of a graph to fp16 or bf16. Nodes that would overflow or lose necessary precision stay in fp32.

Inputs keep their types. Outputs are fp16 in an fp16 graph, and fp32 in a bf16 one, since NumPy has no bf16.
"""

import re
from functools import cache

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper

from exporters.onnx import multi_head_attention
from exporters.onnx.fusions.context import RewriteContext
from exporters.onnx.graph import get_const_array, get_const_tensor, iter_nodes
from exporters.onnx.graph_runner import find_ancestors, find_transposed_weights, make_constant_node
from exporters.precision.policy import FP16_HEADROOM, FP16_MAX, Layer, Policy
from exporters.spec import (
    CONVOLUTION_STATE,
    CROSS_PREFIX,
    PAST_PREFIX,
    PRESENT_PREFIX,
    RECURRENT_STATE,
    Arrays,
    Precision,
)

FLOAT, BFLOAT16 = ir.DataType.FLOAT, ir.DataType.BFLOAT16
HALF_DTYPES = {Precision.FP16: ir.DataType.FLOAT16, Precision.BF16: BFLOAT16}
SENTINEL_THRESHOLD = 1e8
"""A larger magnitude represents infinity in a mask, and may be clipped."""
FP32_ONLY_OPS = {"Range", "Resize", "CumSum", "ConstantOfShape", "Constant", "GroupNormalization"}
KV_CACHE_PATTERN = re.compile(rf"({PAST_PREFIX}|{PRESENT_PREFIX}|{CROSS_PREFIX})(key|value)_\d+")
STATE_PATTERN = re.compile(rf"({PAST_PREFIX}|{PRESENT_PREFIX})({CONVOLUTION_STATE}|{RECURRENT_STATE})_\d+")
POSITION_INPUTS = ("attention_mask", "bbox", "position_ids", "logit_indices")
"""The graph inputs that encode token positions."""
# fmt: off
CUDA_BF16_OPS = {
    "Abs", "Add", "ArgMax", "ArgMin", "Attention", "BiasGelu", "Cast", "Compress", "Concat", "Div", "Erf", "Exp",
    "Expand", "FastGelu", "Flatten", "FusedMatMul", "Gather", "GatherElements", "GatherND", "Gelu", "Gemm", "Identity",
    "IsInf", "IsNaN", "LayerNormalization", "MatMul", "Max", "Min", "Mul", "MultiHeadAttention", "Neg", "Pad", "Pow",
    "QuickGelu", "ReduceMean", "ReduceSum", "Relu", "Reshape", "RotaryEmbedding", "ScatterElements", "ScatterND",
    "Shape", "Sigmoid", "Sign", "SimplifiedLayerNormalization", "Size", "SkipLayerNormalization",
    "SkipSimplifiedLayerNormalization", "Slice", "Softmax", "Split", "Sqrt", "Squeeze", "Sub", "Sum", "Tanh", "Tile",
    "Transpose", "Trilu", "Unsqueeze", "Where",
}
"""The operators that the CUDA provider implements in bf16. The others, such as Conv and Einsum, stay in fp32."""
# fmt: on


def cast_graph(context: RewriteContext, feeds: list[Arrays], policy: Policy) -> None:
    graph, half_dtype = context.graph, HALF_DTYPES[policy.default]
    if half_dtype == BFLOAT16 and context.spec.optimizer == "by_script":
        multi_head_attention.split_attentions(context)
    peaks = _measure_peaks(context, feeds) if half_dtype == ir.DataType.FLOAT16 else {}
    position_nodes = _find_position_nodes(graph)
    float_input_indices = {
        node: [index for index, value in enumerate(node.inputs) if value is not None and value.dtype == FLOAT]
        for node in graph
        if any(value is not None and value.dtype == FLOAT for value in [*node.inputs, *node.outputs])
    }
    for value in filter(_is_kv_cache, graph.inputs):
        value.dtype = half_dtype
    node_dtypes = {}
    for node in float_input_indices:
        has_kernel = node.op_type in CUDA_BF16_OPS if half_dtype == BFLOAT16 else node.op_type not in FP32_ONLY_OPS
        peak = max(peaks.get(value, 0) for value in (*node.inputs, *node.outputs))
        is_safe = node not in position_nodes and not _accesses_state(node) and policy.should_lower(Layer(max_abs=peak))
        node_dtypes[node] = half_dtype if (has_kernel and is_safe) or node.op_type == "GroupQueryAttention" else FLOAT
        for value in (value for value in node.outputs if value.dtype == FLOAT):
            value.dtype = node_dtypes[node]
            if node.op_type == "Cast":
                node.attributes["to"] = ir.AttrInt64("to", int(node_dtypes[node]))

    @cache
    def convert_value(value: ir.Value, dtype: ir.DataType) -> ir.Value:
        if value.dtype == dtype:
            return value
        if (tensor := get_const_tensor(value)) is not None:
            return context.add_lazy_weight(lambda: _clip_and_cast(get_const_array(value), dtype), tensor.shape, dtype)
        if dtype != FLOAT and value.producer() in position_nodes:  # A mask's fill value must not overflow to -inf.
            value = context.add_op("Max", value, np.float32(-FP16_MAX))
        return context.add_cast(value, dtype)

    for node, indices in float_input_indices.items():
        for index in indices:
            node.replace_input_with(index, convert_value(node.inputs[index], node_dtypes[node]))
    for index, value in enumerate(graph.outputs):
        output_dtype = half_dtype if _is_kv_cache(value) else FLOAT if value.dtype == BFLOAT16 else value.dtype
        if value.dtype != output_dtype:
            graph.outputs[index] = result = convert_value(value, output_dtype)
            result.name, value.name = value.name, f"{value.name}_{value.dtype.short_name()}"


def _is_kv_cache(value: ir.Value) -> bool:
    """Match the KV cache of a decoder that this package exported. It stays on the device, so it stays in 16 bits."""
    return bool(KV_CACHE_PATTERN.fullmatch(value.name))


def _accesses_state(node: ir.Node) -> bool:
    """Match a node that reads or writes a decoder's fp32 state, in which rounding errors would accumulate."""
    return any(value and STATE_PATTERN.fullmatch(value.name or "") for value in (*node.inputs, *node.outputs))


def _clip_and_cast(array: np.ndarray, dtype: ir.DataType) -> np.ndarray:
    return np.clip(array, -FP16_MAX, FP16_MAX).astype(dtype.numpy())


def _find_position_nodes(graph: ir.Graph) -> set[ir.Node]:
    """Return the nodes that compute rotary angles and bucket indices: 16-bit floats cannot hold large positions."""
    results = [node.outputs[0] for node in iter_nodes(graph, "Sin", "Cos")]
    results += [node.inputs[0] for node in iter_nodes(graph, "Cast") if node.outputs[0].dtype.is_integer()]
    position_nodes = set()
    for result in results:
        ancestors = find_ancestors([result], through_shapes=False)
        if all(value.name in POSITION_INPUTS for value in ancestors if value.is_graph_input()):
            position_nodes |= {value.producer() for value in ancestors}
    return position_nodes - {None}


def _measure_peaks(context: RewriteContext, feeds: list[Arrays]) -> dict[ir.Value, float]:
    """Return the maximum magnitude of each fp32 activation and weight."""
    tables = find_transposed_weights(context.graph)
    outputs = [value for node in context.graph for value in node.outputs if value not in tables]
    activations = [value for value in outputs if value.dtype == FLOAT and value.name]
    peaks = dict(zip(activations, map(max, context.runner.evaluate_values(activations, feeds, _make_peak_probe))))
    for value in context.graph.initializers.values():
        if value.dtype == FLOAT:
            magnitudes = np.abs(get_const_array(value))
            # A constant does not vary with the input, so it needs no headroom.
            peaks[value] = magnitudes.max(initial=0, where=magnitudes < SENTINEL_THRESHOLD) / FP16_HEADROOM
    return peaks | {value: peaks[table] for value, table in tables.items()}


def _make_peak_probe(value_name: str, result_name: str) -> list[onnx.NodeProto]:
    make_node, qualify = helper.make_node, f"{result_name}/".__add__
    return [
        make_constant_node(qualify("sentinel"), np.float32(SENTINEL_THRESHOLD)),
        make_constant_node(qualify("zero"), np.float32(0)),
        make_node("Abs", [value_name], [qualify("size")]),
        make_node("Less", [qualify("size"), qualify("sentinel")], [qualify("real")]),
        make_node("Where", [qualify("real"), qualify("size"), qualify("zero")], [qualify("kept")]),
        make_node("ReduceMax", [qualify("kept")], [result_name], keepdims=0),
    ]
