"""Restriction of the last layer to the first token, for a head that reads no other.

That layer still computes keys and values for every token. Its queries, output projection and feed-forward block run
on one token per row.
"""

from functools import cache

import numpy as np
import onnx_ir as ir

from exporters.onnx.fusions.context import RewriteContext
from exporters.onnx.graph import get_const_array, iter_nodes
from exporters.onnx.token_wise import Region, TokenAxes, broadcast_dimensions

ATTENTION_OPS = ("Attention", "MultiHeadAttention")
SCORE_BIAS_INDEX = 5


def restrict_to_first_token(context: RewriteContext) -> None:
    graph = context.graph
    tokens = next((value for value in graph.inputs if value.name == "input_ids"), None)
    if tokens is None or len(tokens.shape) != 2 or not tokens.shape.is_dynamic(1):
        return
    declared_shapes = context.runner.declared_shapes
    dynamic_axes = {size for value in graph.inputs for size in declared_shapes[value.name] if not isinstance(size, int)}
    if not dynamic_axes <= set(declared_shapes[tokens.name]):  # The probe feeds do not distinguish a second length.
        return
    axes = TokenAxes(context, tokens)
    readers = [node for node in iter_nodes(graph, "Gather", "Slice") if _reads_first_token(node, axes)]
    if not readers:
        return
    axes.detach_shape_nodes()
    graph.sort()
    region = _find_region(context, axes, readers)

    @cache
    def select_first_token(value: ir.Value, rank: int) -> ir.Value:
        if value.producer() in region or broadcast_dimensions(value, rank)[1] == 1:
            return value
        return _slice_first(context, value, axis=1 - rank)

    for node, operands in region.items():
        axes.select_operands(node, operands, select_first_token, select_first_token(tokens, 2))
        if node.op_type == "MultiHeadAttention" and any(node.inputs[SCORE_BIAS_INDEX:]):
            node.replace_input_with(SCORE_BIAS_INDEX, _slice_first(context, node.inputs[SCORE_BIAS_INDEX], axis=2))


def _reads_first_token(node: ir.Node, axes: TokenAxes) -> bool:
    source = node.inputs[0]
    if not axes.is_per_token(source) or len(source.shape) != 3 or source.is_graph_output():
        return False
    arguments = [np.ravel(get_const_array(value)).tolist() for value in node.inputs[1:]]
    if node.op_type == "Gather":
        return arguments == [[0]] and node.attributes.get_int("axis", 0) == 1
    return arguments in ([[0], [1], [1]], [[0], [1], [1], [1]])  # The starts, ends, axes and optional steps.


def _find_region(context: RewriteContext, axes: TokenAxes, readers: list[ir.Node]) -> Region:
    """Return the nodes of whose results only the first token is read. An Attention among them is split first."""
    region: Region = {}

    def is_needed_for_first_token_only(node: ir.Node) -> bool:
        uses = [use for value in node.outputs for use in value.uses()]
        return (
            bool(uses)
            and not any(value.is_graph_output() for value in node.outputs)
            and all(consumer in readers or index in region.get(consumer, ()) for consumer, index in uses)
        )

    for node in reversed(list(context.graph)):
        if node.graph is None or not is_needed_for_first_token_only(node):
            continue
        if node.op_type not in ATTENTION_OPS:
            if (operands := axes.match_operands(node)) is not None:
                region[node] = operands
        elif axes.is_per_token(node.inputs[0]) and not node.attributes.get_int("unidirectional"):
            if node.op_type == "Attention":
                node = _split_projections(context, node)
                region[node.inputs[0].producer()] = {0: 3}
            region[node] = {0: 3}
    return region


def _split_projections(context: RewriteContext, attention: ir.Node) -> ir.Node:
    """Replace an Attention node with three MatMuls and a MultiHeadAttention, and return the latter."""
    source, weight, bias, padding_mask, _, score_bias = [*attention.inputs, None, None, None][:6]
    projections = [context.add_op("MatMul", source, matrix) for matrix in np.hsplit(get_const_array(weight), 3)]
    for projection in projections:
        projection.shape = attention.outputs[0].shape
    attributes = {name: attribute.value for name, attribute in attention.attributes.items()}
    node = context.add_node(
        "com.microsoft::MultiHeadAttention", [*projections, bias, padding_mask, score_bias], **attributes
    )
    context.replace_value(attention.outputs[0], node.outputs[0])
    return node


def _slice_first(context: RewriteContext, value: ir.Value, axis: int) -> ir.Value:
    return context.add_op("Slice", value, np.array([0]), np.array([1]), np.array([axis]), dtype=value.dtype)
