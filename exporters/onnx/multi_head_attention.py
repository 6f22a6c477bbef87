"""Rewriting of each Attention node as one MatMul and a MultiHeadAttention.

In bf16, only MultiHeadAttention has the memory-efficient CUDA kernel. The CPU provider cannot run it with a packed
QKV input, so this pass runs last.
"""

import numpy as np
import onnx_ir as ir

from exporters.onnx.fusions.context import RewriteContext
from exporters.onnx.graph import get_const_array, iter_nodes


def split_attentions(context: RewriteContext) -> None:
    for attention in iter_nodes(context.graph, "Attention"):
        source, weight, bias, padding_mask, _, score_bias = [*attention.inputs, None, None, None][:6]
        attributes = {name: attribute.value for name, attribute in attention.attributes.items()}
        if attributes["unidirectional"]:  # ONNX Runtime does not guarantee causal attention for a packed input.
            projected = context.add_op("MatMul", source, weight)
            operands = list(context.add_node("Split", [projected], output_count=3, axis=-1, num_outputs=3).outputs)
        else:
            operands = [_add_packed_qkv(context, source, weight, attributes["num_heads"]), None, None]
        inputs = [*operands, bias, padding_mask, score_bias]
        context.replace_value(
            attention.outputs[0], context.add_op("com.microsoft::MultiHeadAttention", *inputs, **attributes)
        )


def _add_packed_qkv(context: RewriteContext, source: ir.Value, weight: ir.Value, head_count: int) -> ir.Value:
    """Project `source` to [batch, length, heads, 3, size]. The operator still reads its bias as [3, heads, size]."""
    matrix = get_const_array(weight)

    def reorder_by_head() -> np.ndarray:
        return matrix.reshape(len(matrix), 3, head_count, -1).swapaxes(1, 2).reshape(matrix.shape)

    projected = context.add_op(
        "MatMul", source, context.add_lazy_weight(reorder_by_head, matrix.shape, ir.DataType.FLOAT)
    )
    return context.add_op("Reshape", projected, np.array([0, 0, head_count, 3, -1]))
