"""Fusion of x * cos + rotate_half(x) * sin into RotaryEmbedding."""

from functools import cache, partial

import numpy as np
import onnx_ir as ir

from exporters.onnx.fusions.context import RewriteContext
from exporters.onnx.graph import get_const_scalar, get_operand_orders, get_producer, iter_nodes


def fuse_rotary_embedding(context: RewriteContext) -> None:
    get_table = cache(partial(_build_rotary_table, context))
    for add in iter_nodes(context.graph, "Add"):
        if not (operands := _match_rotary(add)):
            continue
        data, cos, sin = operands
        tables = get_table(cos), get_table(sin)
        if None not in tables:
            fused = context.add_op("com.microsoft::RotaryEmbedding", data, np.zeros(1, np.int64), *tables)
            context.replace_value(add.outputs[0], fused)


def _match_rotary(add: ir.Node) -> tuple[ir.Value, ir.Value, ir.Value] | None:
    for cos_term, sin_term in get_operand_orders(add):
        for data, cos in get_operand_orders(get_producer(cos_term, "Mul")):
            for rotated, sin in get_operand_orders(get_producer(sin_term, "Mul")):
                if _is_rotate_half(rotated, data) and cos.shape == sin.shape and cos.shape[-2:] == data.shape[-2:]:
                    return data, cos, sin
    return None


def _is_rotate_half(rotated: ir.Value, data: ir.Value) -> bool:
    concat = get_producer(rotated, "Concat")
    negation = concat and len(concat.inputs) == 2 and get_producer(concat.inputs[0], "Neg")
    if not concat or not negation or len(data.shape) != 4 or rotated.shape != data.shape:
        return False
    half_shape = ir.Shape([*data.shape[:-1], data.shape[-1] // 2])
    parts = zip((negation.inputs[0], concat.inputs[1]), (half_shape[-1], 0))
    return all(_get_slice_start(part, data) == start and part.shape == half_shape for part, start in parts)


def _get_slice_start(part: ir.Value, data: ir.Value) -> float | None:
    node = get_producer(part, "Slice", "Split")
    if node is None or node.inputs[0] is not data:
        return None
    if node.op_type == "Split":
        return sum(output.shape[-1] for output in node.outputs[: part.index()])
    return get_const_scalar(node.inputs[1]) if all(get_const_scalar(step) == 1 for step in node.inputs[4:]) else None


def _build_rotary_table(context: RewriteContext, angles: ir.Value) -> ir.Value | None:
    """Slice [batch, 1, positions, size] to [positions, size / 2]. Return None if batch rows or the halves differ."""
    half_size = angles.shape[-1] // 2
    samples = context.runner.probe_structural_value(angles) if len(angles.shape) == 4 else None
    if not samples or not all((array == np.tile(array[:1, :1, :, :half_size], 2)).all() for _, array in samples):
        return None
    first_half = context.add_op("Slice", angles, np.array([0, 0, 0]), np.array([1, 1, half_size]), np.array([0, 1, 3]))
    return context.add_op("Reshape", first_half, np.array([-1, half_size]))
