"""Application of a mix's layer formats and quantized weights to a graph's linear layers."""

from collections import defaultdict
from functools import cache
from pathlib import Path

import onnx_ir as ir

from exporters.onnx import embedding_quantization, per_token
from exporters.onnx.fusions.context import RewriteContext
from exporters.onnx.fusions.linear import is_linear, split_gemms
from exporters.onnx.graph import get_const_array, iter_nodes
from exporters.precision.mix import FP32_FORMAT, Mix, MixedLayer, hash_weights, load_weights
from exporters.spec import Arrays, Unsupported

EMBEDDING_ERROR_FRACTION = 1 / 4
"""The fraction of `target_error` that int8 embedding tables alone may cause."""


def apply_mix(context: RewriteContext, feeds: list[Arrays], mix_directory: Path) -> None:
    split_gemms(context)
    quantized_layers = {
        layer.weights_id: layer for layer in Mix.from_directory(mix_directory).layers if layer.form != FP32_FORMAT
    }
    groups: dict[tuple[ir.Value, int], list[tuple[ir.Node, MixedLayer]]] = defaultdict(list)
    for node in filter(is_linear, iter_nodes(context.graph, "MatMul")):
        if layer := quantized_layers.get(hash_weights(get_const_array(node.inputs[1]))):
            groups[node.inputs[0], layer.group].append((node, layer))
    if quantized_layers and not groups:
        raise Unsupported("no layer of this graph has the weights of the checkpoint that the mix was computed for")
    embedding_quantization.quantize_embeddings(context, feeds, context.spec.target_error * EMBEDDING_ERROR_FRACTION)
    weights = load_weights(mix_directory)

    @cache
    def add_layer_weights(name: str) -> tuple[ir.Value, ir.Value]:
        """Add a layer's values and scales to the graph once, even if the layer is used several times."""
        return context.add_weight(weights[name].values), context.add_weight(weights[name].scales)

    for group in groups.values():
        first_node, first_layer = group[0]
        first_weights = weights[first_layer.name]
        values, token_max = per_token.prepare_input(
            context, first_node.inputs[0], first_weights.factors, first_weights.is_rotated
        )
        for node, layer in group:
            product = per_token.add_int8_matmul(context, values, *add_layer_weights(layer.name))
            context.replace_value(node.outputs[0], context.add_op("Mul", product, token_max))
