"""Division of a linear group's input by its smoothing factors.

A decode step is short, so there the division is folded into the preceding weights instead of adding an operator.
"""

from functools import partial
from typing import Any

import onnx_ir as ir

from exporters.onnx.fusions.context import RewriteContext
from exporters.onnx.fusions.linear import is_linear
from exporters.onnx.graph import get_const_array, get_const_tensor, get_producer
from exporters.onnx.linear_groups import LinearGroup
from exporters.spec import DECODE

NORM_WEIGHT_INDICES = {
    "SimplifiedLayerNormalization": (1,),
    "LayerNormalization": (1, 2),
    "SkipSimplifiedLayerNormalization": (2,),
    "SkipLayerNormalization": (2, 3),
}
"""The input indices of each normalization operator's scale and bias."""


def smooth_input(context: RewriteContext, group: LinearGroup, factors: Any) -> ir.Value:
    """Return a value equal to `group.source / factors`."""
    source = group.source
    is_exclusive = set(source.consumers()) == set(group.matmuls) and not source.is_graph_output()
    foldable_weights = _find_foldable_weights(source) if context.spec.stage == DECODE and is_exclusive else []
    for node, input_index in foldable_weights:
        tensor = get_const_tensor(node.inputs[input_index])
        scaled_weight = context.add_lazy_weight(partial(_divide_tensor, tensor, factors), tensor.shape, tensor.dtype)
        node.replace_input_with(input_index, scaled_weight)
    return source if foldable_weights else context.add_op("Mul", source, 1 / factors)


def _divide_tensor(tensor: Any, factors: Any) -> Any:
    return tensor.numpy() / factors


def _find_foldable_weights(value: ir.Value) -> list[tuple[ir.Node, int]]:
    """Return (node, input index) for the constants that scale each channel of `value` and nothing else.

    These are a normalization's scale and bias, or a gated linear layer's matrix.
    """
    if (norm := get_producer(value, *NORM_WEIGHT_INDICES)) and value.index() == 0:
        weight_inputs = [
            (norm, index)
            for index in NORM_WEIGHT_INDICES[norm.op_type]
            if index < len(norm.inputs) and norm.inputs[index] is not None
        ]
        return (
            weight_inputs if all(get_const_array(norm.inputs[index]) is not None for _, index in weight_inputs) else []
        )
    for operand in gate.inputs if (gate := get_producer(value, "Mul")) else ():
        if is_linear(operand.producer()) and len(operand.uses()) == 1 and operand.shape == value.shape:
            return [(operand.producer(), 1)]
    return []
