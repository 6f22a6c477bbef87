"""Passes that rewrite Add nodes so that ONNX Runtime does not fuse them when it loads a graph.

Its CPU kernels for SkipLayerNormalization and BiasGelu are slower than the operators that they replace, so CPU graphs
avoid them. A switch that disables a fusion must also take effect at load time.
"""

from exporters.onnx.fusions.context import RewriteContext
from exporters.onnx.graph import (
    get_const_array,
    get_const_tensor,
    get_operand_orders,
    get_producer,
    iter_nodes,
    split_bias,
)


def block_skip_layer_norm(context: RewriteContext) -> None:
    """Rewrite (x + bias) + skip as (x + skip) + bias. Without a bias, replace the Add with a Sum."""
    for norm in iter_nodes(context.graph, "LayerNormalization"):
        add = get_producer(norm.inputs[0], "Add")
        if not add or any(get_const_tensor(term) is not None for term in add.inputs):
            continue
        biased_terms = [
            (*operands, skip) for term, skip in get_operand_orders(add) if (operands := split_bias(term))[1] is not None
        ]
        if biased_terms:
            data, bias, skip = biased_terms[0]
            context.replace_value(add.outputs[0], context.add_op("Add", context.add_op("Add", data, skip), bias))
        else:
            context.replace_value(add.outputs[0], context.add_op("Sum", *add.inputs))


def block_bias_gelu(context: RewriteContext) -> None:
    """Rewrite a Gelu's input x + bias as x - (-bias)."""
    for gelu in iter_nodes(context.graph, "Gelu"):
        data, bias = split_bias(gelu.inputs[0])
        if bias is not None:
            context.replace_value(gelu.inputs[0], context.add_op("Sub", data, -get_const_array(bias)))
