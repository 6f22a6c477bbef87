"""Fusion around a decoder's GroupQueryAttention nodes: removes no-op reshaping and packs the QKV projections."""

import onnx_ir as ir

from exporters.onnx.fusions.context import RewriteContext
from exporters.onnx.fusions.linear import match_qkv_projections
from exporters.onnx.graph import get_producer, iter_nodes

CACHED_ATTENTION_OP = "GroupQueryAttention"


def fuse_cached_attention(context: RewriteContext) -> None:
    if not any(iter_nodes(context.graph, CACHED_ATTENTION_OP)):
        return
    for reshape in iter_nodes(context.graph, "Reshape"):
        if (source := _find_identical_source(reshape.outputs[0])) and not reshape.outputs[0].is_graph_output():
            context.replace_value(reshape.outputs[0], source)
    for attention in iter_nodes(context.graph, CACHED_ATTENTION_OP):
        _pack_qkv(context, attention)


def _find_identical_source(result: ir.Value) -> ir.Value | None:
    """Return the value from which `result` derives by Reshapes and Transposes that cancel out, else None."""
    value, total_perm = result, None
    while node := get_producer(value, "Reshape", "Transpose"):
        if node.op_type == "Transpose":
            perm = node.attributes.get_ints("perm")
            total_perm = [perm[axis] for axis in total_perm or range(len(perm))]
        elif total_perm and total_perm != sorted(total_perm):
            return None
        else:
            total_perm = None
        value = node.inputs[0]
        if value.shape == result.shape and (not total_perm or total_perm == sorted(total_perm)):
            return value
    return None


def _pack_qkv(context: RewriteContext, attention: ir.Node) -> None:
    operands = attention.inputs[:3]
    if not (qkv := match_qkv_projections(operands)):
        return
    weight = context.add_lazy_weight(qkv.concatenate_matrices, qkv.weight_shape, ir.DataType.FLOAT)
    packed = context.add_op("MatMul", qkv.source, weight)
    packed.shape = packed_shape = ir.Shape([*operands[0].shape[:-1], qkv.weight_shape[1]])
    if any(part.bias is not None for part in qkv.parts):
        packed = context.add_op("Add", packed, qkv.concatenate_biases())
        packed.shape = packed_shape
    for index, value in enumerate((packed, None, None)):
        attention.replace_input_with(index, value)
    for operand in operands:
        context.prune_producers(operand)
