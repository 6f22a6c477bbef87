"""GELU passes: detection by evaluating a subgraph numerically, fusion with the bias, and expansion."""

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from exporters.onnx.fusions.context import RewriteContext
from exporters.onnx.graph import get_const_scalar, get_const_tensor, get_sole_consumer, iter_nodes, split_bias

erf = np.vectorize(math.erf)
ELEMENTWISE_OPS: dict[str, Any] = {
    "Add": np.add,
    "Mul": np.multiply,
    "Div": np.divide,
    "Pow": np.power,
    "Tanh": np.tanh,
    "Erf": erf,
}
SAMPLE_POINTS = np.linspace(-6, 6, 97)
CUBIC_COEFFICIENT, TANH_SCALE = 0.044715, math.sqrt(2 / math.pi)
GELU_CURVES = {
    "none": SAMPLE_POINTS / 2 * (1 + erf(SAMPLE_POINTS / math.sqrt(2))),
    "tanh": SAMPLE_POINTS / 2 * (1 + np.tanh(TANH_SCALE * (SAMPLE_POINTS + CUBIC_COEFFICIENT * SAMPLE_POINTS**3))),
}
"""GELU at `SAMPLE_POINTS`, for each value of the operator's `approximate` attribute."""


def normalize_gelu(context: RewriteContext) -> None:
    """Replace each elementwise subgraph that computes GELU with the standard operator. Models write it in many ways."""
    for node in iter_nodes(context.graph, "Tanh", "Erf"):
        value = node.outputs[0]
        while consumer := get_sole_consumer(value, "Add", "Mul", "Div"):
            value = consumer.outputs[0]
            variables: set[ir.Value] = set()
            with np.errstate(all="ignore"):
                curve = _evaluate_subgraph(value, variables, depth=12)
            approximations = [
                name for name, expected in GELU_CURVES.items() if np.allclose(curve, expected, rtol=0, atol=1e-5)
            ]
            if len(variables) == 1 and approximations:
                context.replace_value(value, context.add_op("Gelu", *variables, approximate=approximations[0]))
            if len(variables) > 1 or approximations:
                break


def _evaluate_subgraph(value: ir.Value, variables: set[ir.Value], depth: int) -> Any:
    """Evaluate `value` at `SAMPLE_POINTS`. Anything but scalars and elementwise arithmetic is added to `variables`."""
    if (scalar := get_const_scalar(value)) is not None:
        return scalar
    node = value.producer()
    if (
        node is None
        or node.op_type not in ELEMENTWISE_OPS
        or depth <= 0
        or any(get_const_tensor(operand) is not None and get_const_scalar(operand) is None for operand in node.inputs)
    ):
        variables.add(value)
        return SAMPLE_POINTS
    return ELEMENTWISE_OPS[node.op_type](*(_evaluate_subgraph(term, variables, depth - 1) for term in node.inputs))


def fuse_gelu(context: RewriteContext) -> None:
    for node in iter_nodes(context.graph, "Gelu"):
        source = node.inputs[0]
        data, bias = (source, None) if context.has_switch("disable_bias_gelu") else split_bias(source)
        if _is_tanh_approximation(node) or context.has_switch("enable_gelu_approximation"):
            context.replace_value(node.outputs[0], context.add_op("com.microsoft::FastGelu", data, bias))
        elif bias is not None:
            context.replace_value(node.outputs[0], context.add_op("com.microsoft::BiasGelu", data, bias))


def expand_gelu(context: RewriteContext) -> None:
    add_op, float32 = context.add_op, np.float32
    for node in iter_nodes(context.graph, "Gelu"):
        x = node.inputs[0]
        if _is_tanh_approximation(node):
            polynomial = add_op("Add", x, add_op("Mul", add_op("Pow", x, float32(3)), float32(CUBIC_COEFFICIENT)))
            curve = add_op("Tanh", add_op("Mul", polynomial, float32(TANH_SCALE)))
        else:
            curve = add_op("Erf", add_op("Div", x, float32(math.sqrt(2))))
        doubled = add_op("Mul", x, add_op("Add", curve, float32(1)))
        context.replace_value(node.outputs[0], add_op("Mul", doubled, float32(0.5)))


def _is_tanh_approximation(gelu: ir.Node) -> bool:
    return gelu.attributes.get_string("approximate") == "tanh"
