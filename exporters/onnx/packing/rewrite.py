"""Rewriting of a graph to the packed layout.

Each region of token-wise operators around a linear layer runs on the real tokens, and the layout is converted at its
borders. MultiHeadAttention is replaced by the target's packed attention, so that it is inside a region. Any other
operator that combines tokens, including attention that no fusion matched, runs in the padded layout.
"""

from functools import cache

import onnx_ir as ir

from exporters.onnx.fusions import linear, merged_heads
from exporters.onnx.fusions.attention import fuse_attention
from exporters.onnx.fusions.context import RewriteContext
from exporters.onnx.fusions.first_token import restrict_to_first_token
from exporters.onnx.fusions.masks import MASK_INPUT
from exporters.onnx.graph import INT32
from exporters.onnx.packing import requirements
from exporters.onnx.packing.attention import AttentionOperands, PackedAttention
from exporters.onnx.packing.cuda import CudaAttention
from exporters.onnx.packing.layout import PackedLayout
from exporters.onnx.packing.row_loop import FusedRowAttention, StandardRowAttention
from exporters.onnx.token_wise import LINEAR_OPS, Region, TokenAxes
from exporters.spec import Device

ATTENTION_TYPES: dict[str, type[PackedAttention]] = {
    Device.CPU: FusedRowAttention,
    Device.CUDA: CudaAttention,
    "standard": StandardRowAttention,
}
ATTENTION_OP = "MultiHeadAttention"
POSITION_IDS_INDEX = 8
"""The index of EmbedLayerNormalization's `position_ids` input."""


def pack_graph(context: RewriteContext) -> None:
    if context.spec.target == "standard":  # It has no fusion step. MultiHeadAttention marks what to replace.
        for run_pass in (linear.split_gemms, merged_heads.unmerge_heads, fuse_attention, restrict_to_first_token):
            run_pass(context)
            context.graph.sort()
            context.runner.set_shapes()
    mask = next(value for value in context.graph.inputs if value.name == MASK_INPUT)
    axes = TokenAxes(context, mask)
    attention = ATTENTION_TYPES[context.spec.target](context, mask)
    axes.detach_shape_nodes()
    context.graph.sort()
    region, layout = _find_region(context.graph, axes, attention), attention.layout
    requirements.require_packed_weights([node for node in context.graph if node not in region], mask)
    packed_values = {value for node in region for value in node.outputs if axes.is_per_token(value)}
    _unpack_at_borders(context, region, packed_values, layout)

    def pack_value(value: ir.Value, rank: int) -> ir.Value:
        return value if value in packed_values else layout.pack(value, rank)

    for node, operands in region.items():
        axes.select_operands(node, operands, pack_value, layout.token_indices)
        if node.op_type == "EmbedLayerNormalization" and POSITION_IDS_INDEX not in operands:
            node.resize_inputs(POSITION_IDS_INDEX + 1)
            node.replace_input_with(POSITION_IDS_INDEX, context.add_cast(layout.positions, INT32))
        elif node.op_type == ATTENTION_OP:
            result = attention.add_attention(AttentionOperands.from_node(node, is_query_packed=0 in operands))
            if 0 in operands:
                packed_values.add(result)
            context.replace_value(node.outputs[0], result)


def _find_region(graph: ir.Graph, axes: TokenAxes, attention: PackedAttention) -> Region:
    """Return the linear layers and attentions, with the token-wise nodes that feed them or read only their results."""
    candidates: Region = {}
    for node in graph:
        if node.op_type == ATTENTION_OP:
            operands = {index: 3 for index in range(3) if axes.is_per_token(node.inputs[index])}
            has_one_query = node.inputs[0].shape is not None and node.inputs[0].shape[:2] == (axes.dimensions[0], 1)
            has_cache = any(node.inputs[6:]) or len(node.outputs) > 1
            if len(operands) + has_one_query == 3 and not has_cache and attention.supports_node(node):
                candidates[node] = operands
        elif (token_operands := axes.match_operands(node)) is not None:
            candidates[node] = token_operands
    selected = {node for node in candidates if node.op_type in (*LINEAR_OPS, ATTENTION_OP)}
    for node in reversed(candidates):
        if node in selected:
            selected |= {node.inputs[index].producer() for index in candidates[node]} & candidates.keys()
    for node, operands in candidates.items():
        if operands and all(node.inputs[index].producer() in selected for index in operands):
            selected.add(node)
    return {node: operands for node, operands in candidates.items() if node in selected}


def _unpack_at_borders(
    context: RewriteContext, region: Region, packed_values: set[ir.Value], layout: PackedLayout
) -> None:
    """Convert each of `packed_values` to the padded layout for the graph outputs and the nodes outside `region`."""
    unpack = cache(layout.unpack)
    for node in list(context.graph):
        for index, value in enumerate(node.inputs):
            if value in packed_values and index not in region.get(node, ()):
                node.replace_input_with(index, unpack(value))
    for index, value in enumerate(context.graph.outputs):
        if value in packed_values:
            context.graph.outputs[index] = result = unpack(value)
            result.name, value.name = value.name, f"{value.name}_packed"
