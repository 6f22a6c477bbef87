"""Quantization of a graph's linear layers to int8 or int4. Convolutions stay in floating point."""

from collections import defaultdict
from functools import partial

import numpy as np
import onnx
import onnx_ir as ir
import onnx_ir.passes.common as passes
from onnx import helper

from exporters.onnx import (
    decoder_quantization,
    embedding_quantization,
    head_quantization,
    int4,
    kernel_selection,
    linear_groups,
    per_token,
)
from exporters.onnx.decoder_kernels import BlockKernel, DecoderKernel
from exporters.onnx.fusions.context import RewriteContext
from exporters.onnx.fusions.linear import split_gemms
from exporters.onnx.graph_runner import make_constant_node, make_probe
from exporters.onnx.linear_groups import LinearGroup
from exporters.precision import int8
from exporters.precision.policy import NO_LINEAR_LAYERS_REASON, Policy
from exporters.spec import DECODE, Arrays, Precision, Unsupported

MAX_EMBEDDING_ERROR = 0.015
"""The relative output error that int8 embedding tables alone may cause."""


def quantize_graph(context: RewriteContext, feeds: list[Arrays], policy: Policy) -> None:
    split_gemms(context)
    groups = linear_groups.find_groups(context.graph, policy)
    if not groups:
        raise Unsupported(NO_LINEAR_LAYERS_REASON)
    if context.spec.precision == Precision.INT8 and context.spec.recipe == "per_tensor":
        for group in groups:
            _quantize_per_tensor(context, group)
        return
    head_node = head_quantization.find_head(context.graph, policy.head_width) if policy.generates_on_cpu else None
    hidden_states = [head_quantization.find_hidden_states(head_node)] if head_node else []
    results = context.runner.evaluate_probes(
        [(group.source, _make_channel_probe) for group in groups] + [(value, make_probe) for value in hidden_states],
        feeds,
    )
    # All uses of a shared layer are calibrated together, so that they share one copy of the quantized weights.
    stats_by_weights: dict[tuple[ir.Value, ...], list[int8.ChannelStatistics]] = defaultdict(list)
    for group, batches in zip(groups, results):
        stats_by_weights[group.weights] += [int8.ChannelStatistics(*batch) for batch in batches]
    group_stats = [int8.ChannelStatistics.from_batches(stats_by_weights[group.weights]) for group in groups]
    embedding_quantization.quantize_embeddings(context, feeds, MAX_EMBEDDING_ERROR)
    kernel = _select_decoder_kernel(context, groups)
    if head_node:
        fallbacks = [] if isinstance(kernel, BlockKernel) else [BlockKernel(context)]
        head_quantization.quantize_head(context, head_node, results[-1], [kernel, *fallbacks])
    is_decoder = context.spec.stage == DECODE
    quantize_int8 = partial(decoder_quantization.quantize_group, kernel) if is_decoder else _quantize_per_token
    # In reverse order: smoothing may be folded into a preceding layer's weights, which must still be floating point.
    for group, channel_stats in reversed(list(zip(groups, group_stats))):
        is_int4 = policy.get_precision(linear_groups.describe_layer(group.matmuls[0])) == Precision.INT4
        quantize_group = int4.quantize_group if is_int4 else quantize_int8
        quantize_group(context, group, channel_stats)
    if len(stats_by_weights) < len(groups):
        passes.RemoveUnusedNodesPass()(context.runner.model)
        passes.DeduplicateHashedInitializersPass()(context.runner.model)


def _select_decoder_kernel(context: RewriteContext, groups: list[LinearGroup]) -> DecoderKernel:
    if not context.spec.host:
        return BlockKernel(context)
    shapes = [[tuple(weight.shape) for weight in group.weights] for group in groups]
    return kernel_selection.select_kernel(shapes, context.spec.host.core_count)(context)


def _make_channel_probe(value_name: str, result_name: str) -> list[onnx.NodeProto]:
    """Return nodes that compute each channel's maximum magnitude and mean square, as [2, channels]."""
    make_node, qualify = helper.make_node, f"{result_name}/".__add__
    return [
        make_constant_node(qualify("tokens"), np.array([0])),
        make_node("Flatten", [value_name], [qualify("flat")], axis=-1),
        make_node("Abs", [qualify("flat")], [qualify("size")]),
        make_node("Mul", [qualify("flat"), qualify("flat")], [qualify("square")]),
        make_node("ReduceMax", [qualify("size"), qualify("tokens")], [qualify("largest")]),
        make_node("ReduceMean", [qualify("square"), qualify("tokens")], [qualify("mean")]),
        make_node("Concat", [qualify("largest"), qualify("mean")], [result_name], axis=0),
    ]


def _quantize_per_tensor(context: RewriteContext, group: LinearGroup) -> None:
    values, scale, zero_point = context.add_node("DynamicQuantizeLinear", [group.source], output_count=3).outputs
    values.dtype = zero_point.dtype = ir.DataType.UINT8

    def build_matmul(rows: ir.Value, matrix: np.ndarray) -> ir.Value:
        weights, weight_scales = int8.quantize_matrix(matrix, per_column=False, reduce_range=True)
        return context.add_op("com.microsoft::MatMulIntegerToFloat", rows, weights, scale, weight_scales[0], zero_point)

    group.replace_matmuls(context, values, build_matmul)


def _quantize_per_token(context: RewriteContext, group: LinearGroup, channel_stats: int8.ChannelStatistics) -> None:
    factors = int8.compute_balanced_smoothing_factors(channel_stats.compute_magnitude(), group.get_matrices())
    values, token_max = per_token.prepare_input(context, group.source, factors)

    def build_matmul(rows: ir.Value, matrix: np.ndarray) -> ir.Value:
        weights = int8.Int8Weights.from_matrix(matrix, factors, reduce_range=True)
        return per_token.add_int8_matmul(context, rows, weights.values, weights.scales)

    group.replace_matmuls(context, values, build_matmul, token_max)
