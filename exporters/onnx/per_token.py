"""The operators of the `per_token` recipe."""

from typing import Any

import numpy as np
import onnx_ir as ir

from exporters.onnx.fusions.context import RewriteContext
from exporters.onnx.graph import INT64, GraphBuilder
from exporters.precision import int8
from exporters.spec import Device

UINT8_ZERO_POINT = np.uint8(int8.ZERO_POINT)
UNIT_SCALE = np.float32(1 / int8.INT8_MAX)
"""The quantization scale of values in [-1, 1]."""


def prepare_input(
    context: RewriteContext, rows: ir.Value, factors: Any, is_rotated: bool = False
) -> tuple[ir.Value, ir.Value]:
    """Divide a layer's input by `factors`, rotate it if `is_rotated`, and return `quantize_tokens` of the result."""
    input_shape, rows = rows.shape, context.add_op("Mul", rows, 1 / factors)
    if is_rotated:
        rows = add_rotation(context, rows, len(input_shape), len(factors))
    return quantize_tokens(context, rows, len(factors) if context.spec.target == Device.CPU else 0)


def add_rotation(builder: GraphBuilder, rows: ir.Value, rank: int, channel_count: int) -> ir.Value:
    """Multiply each block of channels by `int8.ROTATION_MATRIX`."""
    leading_axes = [0] * (rank - 1)  # They stay separate, so that each operator is token-wise.
    block_axes = channel_count // int8.ROTATION_BLOCK_SIZE, int8.ROTATION_BLOCK_SIZE
    blocks = builder.add_op("Reshape", rows, np.array([*leading_axes, *block_axes]))
    rotated = builder.add_op("MatMul", blocks, int8.ROTATION_MATRIX)
    return builder.add_op("Reshape", rotated, np.array([*leading_axes, channel_count]))


def quantize_tokens(builder: GraphBuilder, rows: ir.Value, block_size: int = 0) -> tuple[ir.Value, ir.Value]:
    """Return each token divided by its maximum magnitude and quantized to uint8, and those magnitudes.

    If `block_size` is the channel count, one operator divides and rounds. That is faster only with ONNX Runtime's own
    kernels.
    """
    add_op, uint8 = builder.add_op, ir.DataType.UINT8
    token_max = add_op("Add", add_op("ReduceMax", add_op("Abs", rows), np.array([-1])), np.float32(int8.MIN_MAGNITUDE))
    if not block_size:
        normalized = add_op("Mul", rows, add_op("Reciprocal", token_max))
        return add_op("QuantizeLinear", normalized, UNIT_SCALE, UINT8_ZERO_POINT, dtype=uint8), token_max
    zero_points = add_op("Expand", UINT8_ZERO_POINT, add_op("Shape", token_max, dtype=INT64), dtype=uint8)
    scales = add_op("Mul", token_max, UNIT_SCALE)
    return add_op("QuantizeLinear", rows, scales, zero_points, axis=-1, block_size=block_size, dtype=uint8), token_max


def add_int8_matmul(builder: GraphBuilder, values: ir.Value, weights: Any, scales: Any) -> ir.Value:
    return builder.add_op("com.microsoft::MatMulIntegerToFloat", values, weights, UNIT_SCALE, scales, UINT8_ZERO_POINT)
