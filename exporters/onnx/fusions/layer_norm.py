"""Expansion of LayerNormalization for `--disable_layer_norm`, because the exporter emits it as a single operator."""

import numpy as np

from exporters.onnx.fusions.context import RewriteContext
from exporters.onnx.graph import iter_nodes


def expand_layer_norm(context: RewriteContext) -> None:
    add_op = context.add_op
    for node in iter_nodes(context.graph, "LayerNormalization"):
        data, gamma, *beta = node.inputs
        rank = len(data.shape)
        axes = np.arange(node.attributes.get_int("axis", -1) % rank - rank, 0)
        centered = add_op("Sub", data, add_op("ReduceMean", data, axes))
        variance = add_op("ReduceMean", add_op("Pow", centered, np.float32(2)), axes)
        std = add_op("Sqrt", add_op("Add", variance, np.float32(node.attributes.get_float("epsilon", 1e-5))))
        scaled = add_op("Mul", add_op("Div", centered, std), gamma)
        context.replace_value(node.outputs[0], add_op("Add", scaled, *beta) if beta else scaled)
