"""int8 quantization of a decoder's vocabulary head, if accurate enough. A tied embedding shares the int8 weights."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from exporters.onnx import per_token
from exporters.onnx.decoder_kernels import DecoderKernel
from exporters.onnx.fusions.context import RewriteContext
from exporters.onnx.graph import get_const_array, get_const_tensor, get_producer, iter_nodes
from exporters.onnx.graph_runner import find_ancestors
from exporters.precision import head, int8

CHUNK_ROWS = 4096
"""Vocabulary rows quantized at a time, so that no temporary is as large as the table."""


def find_head(graph: ir.Graph, vocabulary_size: int) -> ir.Node | None:
    return next((node for node in iter_nodes(graph, "MatMul") if _is_vocabulary_head(node, vocabulary_size)), None)


def find_hidden_states(node: ir.Node) -> ir.Value:
    """Return all tokens' hidden states, from before those that the head `node` reads are gathered."""
    ancestors = find_ancestors([node.inputs[0]])
    return next(gather for value in ancestors if (gather := get_producer(value, "GatherElements"))).inputs[0]


def quantize_head(
    context: RewriteContext, node: ir.Node, batches: Sequence[Any], kernels: Sequence[DecoderKernel]
) -> None:
    """Quantize the head `node` for the first of `kernels` that is accurate on the `batches` of hidden states."""
    transpose = get_producer(node.inputs[1], "Transpose")
    table = get_const_array(transpose.inputs[0]) if transpose else get_const_array(node.inputs[1]).T
    hidden_states = np.concatenate([batch.reshape(-1, batch.shape[-1]) for batch in batches])
    # The mean's contribution to the logits goes into an fp32 bias.
    channel_means, channel_magnitudes = head.compute_mean_and_magnitude(hidden_states)
    factors = int8.compute_smoothing_factors(channel_magnitudes, [table.T])
    factors /= np.median(factors)
    sample_tokens, bias = head.sample_tokens(hidden_states) - channel_means, table @ channel_means
    expected_logits = sample_tokens @ table.T + bias
    for kernel in kernels:
        is_rotated = kernel.should_rotate(len(factors))
        quantize_rows = partial(_quantize_blocks, kernel, is_rotated)
        chunks = [
            quantize_rows(table[start : start + CHUNK_ROWS] * factors, kernel.can_saturate)
            for start in range(0, len(table), CHUNK_ROWS)
        ]
        rows = _dequantize_blocks(*quantize_rows(sample_tokens / factors, reduce_range=False))
        quantized_logits = np.hstack([rows @ _dequantize_blocks(*chunk).T for chunk in chunks])
        if head.is_within_tolerance(expected_logits, quantized_logits + bias):
            break
    else:
        return

    def rotate_tokens(tokens: ir.Value) -> ir.Value:
        """The rotation is its own inverse, so this also restores an embedding."""
        return per_token.add_rotation(context, tokens, 3, len(factors)) if is_rotated else tokens

    values, scales = (np.concatenate(parts) for parts in zip(*chunks))
    rows = context.add_op("Mul", context.add_op("Sub", node.inputs[0], channel_means), 1 / factors)
    product = kernel.add_table_product(rotate_tokens(rows), values, scales, len(factors))
    for lookup in transpose.inputs[0].consumers() if transpose else ():
        if lookup.op_type == "Gather":
            embeddings = kernel.add_table_lookup(product.producer(), lookup.inputs[1], scales, len(factors))
            context.replace_value(lookup.outputs[0], context.add_op("Mul", rotate_tokens(embeddings), 1 / factors))
    context.replace_value(node.outputs[0], context.add_op("Add", product, bias))


def _is_vocabulary_head(node: ir.Node, vocabulary_size: int) -> bool:
    weight = transpose.inputs[0] if (transpose := get_producer(node.inputs[1], "Transpose")) else node.inputs[1]
    return (
        get_const_tensor(weight) is not None
        and node.outputs[0].shape is not None
        and node.outputs[0].shape[1:] == (1, vocabulary_size)
    )


def _quantize_blocks(kernel: DecoderKernel, is_rotated: bool, rows: Any, reduce_range: bool) -> tuple[Any, Any]:
    """Return signed values as [rows, blocks, block_size], and their scales as [rows, blocks, 1]."""
    blocks = kernel.split_into_blocks(int8.rotate_rows(rows) if is_rotated else rows)
    values, scales = int8.quantize_matrix(blocks.reshape(-1, blocks.shape[2]).T, True, reduce_range)
    return values.T.reshape(blocks.shape), scales.reshape(*blocks.shape[:2], 1)


def _dequantize_blocks(values: Any, scales: Any) -> Any:
    return (values * scales).reshape(len(values), -1)
