"""Blockwise quantized weights as the pattern that OpenVINO fuses into its compressed FullyConnected kernel.

OpenVINO's own translation of MatMulNBits keeps a second copy of the weights in memory. That of GatherBlockQuantized
expands the table to fp32.
"""

import numpy as np
import onnx_ir as ir

from exporters.onnx.graph import GraphBuilder, get_const_array, get_const_tensor, iter_nodes

FLOAT, UINT4, UINT8 = ir.DataType.FLOAT, ir.DataType.UINT4, ir.DataType.UINT8


def rewrite_block_matmuls(builder: GraphBuilder) -> None:
    for node in iter_nodes(builder.graph, "MatMulNBits"):
        builder.replace_value(node.outputs[0], _add_matmul(builder, node))
    for node in iter_nodes(builder.graph, "GatherBlockQuantized"):
        table, token_ids, scales = node.inputs
        values = builder.add_op("Gather", table, token_ids, dtype=UINT8)
        rows = _dequantize_blocks(
            builder, values, np.array([128], np.uint8), builder.add_op("Gather", scales, token_ids)
        )
        builder.replace_value(node.outputs[0], rows)


def _add_matmul(builder: GraphBuilder, node: ir.Node) -> ir.Value:
    rows, values, scales, zero_points, _, bias = [*node.inputs, None, None, None][:6]
    channel_count, column_count, block_size, bits = map(node.attributes.get_int, ("K", "N", "block_size", "bits"))
    block_count = -(-channel_count // block_size)
    if bits == 4:
        values = _add_uint4_weight(builder, values, (column_count, block_count, block_size))
    if zero_points is None:
        zero_points = np.array([1 << bits - 1], np.uint8)
    elif bits == 4:
        zero_points = _add_uint4_weight(builder, zero_points, (column_count, block_count, 1))
    else:
        zero_points = _add_block_weight(builder, zero_points, column_count)
    blocks = _dequantize_blocks(builder, values, zero_points, _add_block_weight(builder, scales, column_count))
    matrix = builder.add_op("Reshape", blocks, np.array([column_count, block_count * block_size]))
    if padding := block_count * block_size - channel_count:  # Slicing the matrix instead would prevent the fusion.
        rows = builder.add_op("Pad", rows, np.array([0, padding]), None, np.array([-1]))
    product = builder.add_op("MatMul", rows, builder.add_op("Transpose", matrix, perm=[1, 0]))
    return product if bias is None else builder.add_op("Add", product, bias)


def _dequantize_blocks(
    builder: GraphBuilder, values: ir.Value, zero_points: ir.Value | np.ndarray, scales: ir.Value
) -> ir.Value:
    operands = (builder.add_op("Cast", integers, to=int(FLOAT)) for integers in (values, zero_points))
    return builder.add_op("Mul", builder.add_op("Sub", *operands), scales)


def _add_block_weight(builder: GraphBuilder, weight: ir.Value, column_count: int) -> ir.Value:
    """Return `weight`, which has one element per block, with the shape [columns, blocks, 1]."""
    tensor = get_const_tensor(weight)
    shape = column_count, tensor.size // column_count, 1
    return builder.add_shared_weight(weight, lambda: tensor.numpy().reshape(shape), shape, tensor.dtype)


def _add_uint4_weight(builder: GraphBuilder, packed: ir.Value, shape: tuple[int, int, int]) -> ir.Value:
    """Return the 4-bit elements of `packed`, which has two in each byte, and pads each row to whole bytes."""

    def unpack_nibbles() -> np.ndarray:
        pairs = get_const_array(packed)
        nibbles = np.stack([pairs & 15, pairs >> 4], -1).reshape(shape[0], -1)
        return nibbles[:, : shape[1] * shape[2]].reshape(shape).view(UINT4.numpy())

    return builder.add_shared_weight(packed, unpack_nibbles, shape, UINT4)
