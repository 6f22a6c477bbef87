"""Rewriting of attention that merges its heads into the batch axis, as TrOCR's does, to the rank 4 that fuses."""

from typing import Any

import onnx_ir as ir

from exporters.onnx.fusions.context import RewriteContext
from exporters.onnx.graph import iter_nodes

RANK4_ATTRIBUTES: dict[str, dict[str, Any]] = {
    "MatMul": {},
    "Softmax": {"axis": -1},
    "Transpose": {"perm": (0, 1, 3, 2)},
}
"""Each operator's attributes for rank-4 operands."""


def unmerge_heads(context: RewriteContext) -> None:
    """Cancel each Reshape from [batch * heads, m, n] to [batch, heads, m, n] against the Reshape that it inverts."""
    for reshape in iter_nodes(context.graph, "Reshape"):
        merged, unmerged = reshape.inputs[0], reshape.outputs[0]
        if _is_head_merge(unmerged, merged) and _can_unmerge(merged, unmerged.shape[:2]):
            context.replace_value(unmerged, _build_unmerged(context, merged, unmerged.shape[:2]))


def _is_head_merge(unmerged: ir.Value, merged: ir.Value) -> bool:
    return (len(unmerged.shape), len(merged.shape)) == (4, 3) and unmerged.shape[2:] == merged.shape[1:]


def _can_unmerge(value: ir.Value, leading_axes: tuple) -> bool:
    node = value.producer()
    if node is None or len(value.shape) != 3:
        return False
    if node.op_type == "Reshape":
        return _is_head_merge(node.inputs[0], value) and node.inputs[0].shape[:2] == leading_axes
    is_transpose = node.op_type == "Transpose" and tuple(node.attributes.get_ints("perm", ())) == (0, 2, 1)
    is_softmax = node.op_type == "Softmax" and node.attributes.get_int("axis", -1) in (-1, 2)
    has_rank4_form = is_transpose or is_softmax or node.op_type == "MatMul"
    return has_rank4_form and all(_can_unmerge(operand, leading_axes) for operand in node.inputs)


def _build_unmerged(context: RewriteContext, value: ir.Value, leading_axes: tuple) -> ir.Value:
    node = value.producer()
    if node.op_type == "Reshape":
        return node.inputs[0]
    operands = [_build_unmerged(context, operand, leading_axes) for operand in node.inputs]
    result = context.add_op(node.op_type, *operands, **RANK4_ATTRIBUTES[node.op_type])
    result.shape = ir.Shape([*leading_axes, *value.shape[1:]])
    return result
