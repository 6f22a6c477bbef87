"""The two forms of a decoder's int8 product on a CPU. ONNX Runtime repacks the weights for each, so a graph has one."""

from abc import ABC, abstractmethod
from functools import cache
from typing import Any, ClassVar

import numpy as np
import onnx_ir as ir

from exporters.onnx.graph import GraphBuilder
from exporters.onnx.int4 import INT8_ACCURACY_LEVEL
from exporters.onnx.per_token import UINT8_ZERO_POINT, UNIT_SCALE
from exporters.precision import int8


class DecoderKernel(ABC):
    """A table is a matrix of shape [out, in]. It is quantized to values [out, blocks, size] and their scales."""

    can_saturate: ClassVar[bool]
    """Whether the weights must keep within `int8.MAX_PAIR_SUM`."""

    def __init__(self, builder: GraphBuilder) -> None:
        self.builder = builder

    def should_rotate(self, channel_count: int) -> bool:
        """Return whether inputs with heavy tails are to be rotated before this kernel quantizes them."""
        return False

    @staticmethod
    @abstractmethod
    def split_into_blocks(rows: Any) -> Any:
        """Reshape to [rows, blocks, size], where the channels of a block share a scale."""

    @abstractmethod
    def add_product(self, rows: ir.Value, values: Any, scales: Any) -> ir.Value:
        """Add the product of `rows` and an int8 [in, out] matrix that has one scale per column."""

    @abstractmethod
    def add_table_product(self, rows: ir.Value, values: Any, scales: Any, channel_count: int) -> ir.Value:
        """Add the product of `rows` and a quantized table."""

    @abstractmethod
    def add_table_lookup(self, product: ir.Node, token_ids: ir.Value, scales: Any, channel_count: int) -> ir.Value:
        """Add the dequantized rows `token_ids` of the table that `product` reads."""


class IntegerKernel(DecoderKernel):
    """MatMulIntegerToFloat on tokens that are each scaled by their maximum magnitude.

    On x86, each further token of a step costs less than half as much as with `BlockKernel`.
    """

    can_saturate = True

    def __init__(self, builder: GraphBuilder) -> None:
        super().__init__(builder)
        self.quantize_tokens = cache(self._quantize_tokens)

    def should_rotate(self, channel_count: int) -> bool:
        return int8.can_rotate(channel_count)

    @staticmethod
    def split_into_blocks(rows: Any) -> Any:
        return rows[:, None]

    def _quantize_tokens(self, rows: ir.Value) -> tuple[ir.Value, ir.Value]:
        """Use few operators, since their count matters in a short step. A token of zeros gets the scale 0."""
        add_op = self.builder.add_op
        token_max = add_op("ReduceMax", add_op("Abs", rows), np.array([-1]))
        normalized = add_op("Div", rows, token_max)
        return add_op("QuantizeLinear", normalized, UNIT_SCALE, UINT8_ZERO_POINT, dtype=ir.DataType.UINT8), token_max

    def add_product(self, rows: ir.Value, values: Any, scales: Any) -> ir.Value:
        tokens, token_max = self.quantize_tokens(rows)
        operands = tokens, values, token_max, scales * UNIT_SCALE, UINT8_ZERO_POINT
        return self.builder.add_op("com.microsoft::MatMulIntegerToFloat", *operands)

    def add_table_product(self, rows: ir.Value, values: Any, scales: Any, channel_count: int) -> ir.Value:
        return self.add_product(rows, values[:, 0].T, scales.ravel())

    def add_table_lookup(self, product: ir.Node, token_ids: ir.Value, scales: Any, channel_count: int) -> ir.Value:
        builder = self.builder
        columns = builder.add_op("Gather", product.inputs[1], token_ids, axis=1, dtype=ir.DataType.INT8)
        rows = builder.add_op("Transpose", builder.add_cast(columns, ir.DataType.FLOAT), perm=[1, 2, 0])
        return builder.add_op("Mul", rows, builder.add_op("Gather", scales[:, 0], token_ids))


class BlockKernel(DecoderKernel):
    """MatMulNBits, which quantizes each block of a token's channels itself. It needs no further operators."""

    can_saturate = False

    @staticmethod
    def split_into_blocks(rows: Any) -> Any:
        """Larger blocks are faster, unless the last block needs padding."""
        block_size = 64 if rows.shape[1] % 128 else 128
        if padding := -rows.shape[1] % block_size:
            rows = np.pad(rows, ((0, 0), (0, padding)))
        return rows.reshape(len(rows), -1, block_size)

    def add_product(self, rows: ir.Value, values: Any, scales: Any) -> ir.Value:
        blocks = self.split_into_blocks(values.T)
        return self.add_table_product(rows, blocks, np.repeat(scales[:, None, None], blocks.shape[1], 1), len(values))

    def add_table_product(self, rows: ir.Value, values: Any, scales: Any, channel_count: int) -> ir.Value:
        attributes = {"K": channel_count, "N": len(values), "bits": 8, "block_size": values.shape[2]}
        operands = rows, values.view(np.uint8) ^ int8.ZERO_POINT, scales[..., 0]
        return self.builder.add_op(
            "com.microsoft::MatMulNBits", *operands, accuracy_level=INT8_ACCURACY_LEVEL, **attributes
        )

    def add_table_lookup(self, product: ir.Node, token_ids: ir.Value, scales: Any, channel_count: int) -> ir.Value:
        add_op, table = self.builder.add_op, product.inputs[1]
        attributes = {"bits": 8, "block_size": table.shape[2], "quantize_axis": 2}
        gathered = add_op("com.microsoft::GatherBlockQuantized", table, token_ids, scales, **attributes)
        flattened = add_op("Reshape", gathered, np.array([0, 0, -1]))
        return add_op("Slice", flattened, np.array([0]), np.array([channel_count]), np.array([2]))
