"""Fusion of a bias, a residual Add and the following normalization into Skip[Simplified]LayerNormalization."""

import onnx_ir as ir

from exporters.onnx.fusions.context import RewriteContext
from exporters.onnx.graph import get_const_tensor, get_operand_orders, get_producer, iter_nodes, split_bias


def fuse_skip_layer_norm(context: RewriteContext) -> None:
    for norm in filter(is_fusable, iter_nodes(context.graph, "LayerNormalization", "SimplifiedLayerNormalization")):
        add = norm.inputs[0].producer()
        candidates = [(*split_bias(term), skip) for term, skip in get_operand_orders(add)]
        data, bias, skip = next((candidate for candidate in candidates if candidate[1] is not None), candidates[0])
        if context.has_switch("disable_bias_skip_layer_norm"):
            (data, skip), bias = add.inputs, None
        norm_weights = [*norm.inputs[1:], None][: 2 if norm.op_type == "LayerNormalization" else 1]
        fused = replace_norm(context, norm, f"Skip{norm.op_type}", [data, skip, *norm_weights, bias], output_count=4)
        for statistic in fused.outputs[1:3]:
            statistic.name, statistic.type = "", None


def is_fusable(norm: ir.Node) -> bool:
    norm_input = norm.inputs[0]
    add = get_producer(norm_input, "Add")
    return (
        add is not None
        and is_last_axis_norm(norm)
        and len(norm_input.shape) == 3
        and all(term.shape == norm_input.shape and get_const_tensor(term) is None for term in add.inputs)
    )


def is_last_axis_norm(norm: ir.Node) -> bool:
    return norm.attributes.get_int("axis", -1) in (-1, len(norm.inputs[0].shape) - 1)


def replace_norm(context: RewriteContext, norm: ir.Node, op_type: str, inputs: list, output_count: int) -> ir.Node:
    """Replace `norm` with a fused `op_type`. Its last output, the sum before normalization, is omitted if unused."""
    norm_input = norm.inputs[0]
    is_input_shared = len(norm_input.uses()) > 1 or norm_input.is_graph_output()
    epsilon = norm.attributes.get_float("epsilon", 1e-5)
    fused = context.add_node(f"com.microsoft::{op_type}", inputs, output_count - (not is_input_shared), epsilon=epsilon)
    context.replace_value(norm.outputs[0], fused.outputs[0])
    if is_input_shared:
        context.replace_value(norm_input, fused.outputs[-1])
    return fused
