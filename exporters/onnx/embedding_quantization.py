"""int8 quantization of large embedding tables, applied only if the model's output error stays within a limit."""

from typing import Any

import numpy as np
import onnx_ir as ir

from exporters.onnx.fusions.context import RewriteContext
from exporters.onnx.graph import INT32, INT64, get_const_array
from exporters.precision import int8
from exporters.spec import Arrays, Device

MIN_TABLE_ROWS = 1025
"""Excludes position and token-type tables, which are small and are read for every token."""
LOOKUP_INPUT_INDICES = {"Gather": (0, 1), "EmbedLayerNormalization": (2, 0)}
"""For each lookup operator, the input indices of its table and of its ids."""


def quantize_embeddings(context: RewriteContext, feeds: list[Arrays], max_error: float) -> None:
    """Quantize the large embedding tables, and revert if the relative output error exceeds `max_error`.

    A table that is tied to a vocabulary head is left unchanged, as are graphs for generation and for CUDA.
    """
    tables = list(filter(_is_embedding_table, context.graph.initializers.values()))
    outputs = [value for value in context.graph.outputs if value.dtype == ir.DataType.FLOAT]
    if not tables or not outputs or context.spec.stage or context.spec.target == Device.CUDA:
        return
    feeds = feeds[::2]
    expected = context.runner.evaluate_values(outputs, feeds)
    original_inputs = {node: list(node.inputs) for table in tables for node in table.consumers()}
    for table in tables:
        values, scales = int8.quantize_matrix(get_const_array(table).T, per_column=True, reduce_range=False)
        initializers = context.add_weight(values.T), context.add_weight(scales[:, None])
        for node in table.consumers():
            _rewrite_lookup(context, node, *initializers)
    if max(map(_compute_relative_error, context.runner.evaluate_values(outputs, feeds), expected)) > max_error:
        for node, inputs in original_inputs.items():
            for index, value in enumerate(inputs):
                node.replace_input_with(index, value)


def _is_embedding_table(value: ir.Value) -> bool:
    tensor = value.const_value
    if tensor.dtype != ir.DataType.FLOAT or len(tensor.shape) != 2 or tensor.shape[0] < MIN_TABLE_ROWS:
        return False
    return bool(value.uses()) and all(_is_row_lookup(node, input_index) for node, input_index in value.uses())


def _is_row_lookup(node: ir.Node, input_index: int) -> bool:
    return (
        node.op_type in LOOKUP_INPUT_INDICES
        and LOOKUP_INPUT_INDICES[node.op_type][0] == input_index
        and not node.attributes.get_int("axis")
    )


def _rewrite_lookup(context: RewriteContext, node: ir.Node, values: ir.Value, scales: ir.Value) -> None:
    """Replace the node's table with the dequantized rows for its ids, and its ids with 0, 1, 2, ...

    The node itself is kept, which preserves any fusion.
    """
    add_op, (table_index, ids_index) = context.add_op, LOOKUP_INPUT_INDICES[node.op_type]
    ids = node.inputs[ids_index]
    flat_ids = add_op("Reshape", ids, np.array([-1]), dtype=ids.dtype)
    rows = context.add_cast(add_op("Gather", values, flat_ids, dtype=ir.DataType.INT8), ir.DataType.FLOAT)
    row_range = add_op("Range", np.array(0), add_op("Size", ids, dtype=INT64), np.array(1), dtype=INT64)
    row_indices = add_op("Reshape", row_range, add_op("Shape", ids, dtype=INT64), dtype=INT64)
    node.replace_input_with(table_index, add_op("Mul", rows, add_op("Gather", scales, flat_ids)))
    node.replace_input_with(ids_index, context.add_cast(row_indices, INT32))


def _compute_relative_error(actual: list[Any], expected: list[Any]) -> float:
    """Return the relative L2 error of one output over all its batches."""
    squared_error = sum(np.square(batch - reference).sum() for batch, reference in zip(actual, expected))
    return float(np.sqrt(squared_error / max(sum(np.square(batch).sum() for batch in expected), int8.MIN_MAGNITUDE)))
