"""Packed attention for ONNX Runtime's CUDA provider, with its PackedMultiHeadAttention operator."""

import numpy as np
import onnx_ir as ir

from exporters.onnx.packing.attention import AttentionOperands, PackedAttention
from exporters.onnx.packing.layout import AXIS_0, HostPackedLayout


class CudaAttention(PackedAttention):
    layout_type = HostPackedLayout
    layout: HostPackedLayout

    def supports_node(self, node: ir.Node) -> bool:
        """Reject a single query and causal attention, which the operator lacks, and a score bias.

        The operator would read that bias as if the batch were padded on the right.
        """
        return (
            node.inputs[0].shape[1] != 1 and not node.attributes.get_int("unidirectional") and not any(node.inputs[5:])
        )

    def add_attention(self, operands: AttentionOperands) -> ir.Value:
        builder, dtype = self.builder, operands.query.dtype
        kernel_dtype = ir.DataType.FLOAT if dtype == ir.DataType.BFLOAT16 else dtype  # There is no bf16 kernel.

        def convert_value(value: ir.Value, target_dtype: ir.DataType) -> ir.Value:
            return value if value.dtype == target_dtype else builder.add_cast(value, target_dtype)

        tokens = [
            builder.add_op("Reshape", operand, np.array([-1, feature_count]), dtype=dtype)
            for operand, feature_count in zip(operands[:3], operands.feature_counts)
        ]
        result = builder.add_op(
            "com.microsoft::PackedMultiHeadAttention",
            *(value and convert_value(value, kernel_dtype) for value in [*tokens, operands.projection_bias]),
            self.layout.token_offsets,
            self.layout.row_offsets,
            dtype=kernel_dtype,
            num_heads=operands.attributes["num_heads"],
            scale=operands.attributes.get("scale", 0.0),
        )
        return builder.add_op("Unsqueeze", convert_value(result, dtype), AXIS_0, dtype=dtype)
