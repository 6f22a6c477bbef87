"""Conversion of the TensorFlow graph to ONNX with tf2onnx."""

from typing import Any

import onnx_ir as ir
import tensorflow as tf
from onnx import defs
from tf2onnx import tfonnx

from exporters.onnx.serialization import IR_VERSION, OPSET
from exporters.spec import Unsupported
from exporters.tensorflow.translate import GraphTranslator
from exporters.tensorflow.values import CompositeOperator, TensorFlowBuilder

TF2ONNX_OPSET = 18
"""The newest opset that tf2onnx supports. The operators that it emits have the same semantics in OPSET."""
DIRECT_ONNX_OPERATORS = {"SelectV2": "Where"}
"""Renamed directly: tf2onnx would emit SelectV2 as products and a sum, in which fusion cannot match a mask."""


def convert_to_onnx(translator: GraphTranslator) -> ir.Model:
    """Return the ONNX model. Weights bypass tf2onnx as graph inputs, because it would copy them in every pass."""
    weights: dict[str, Any] = {}

    def store_weight(array: Any) -> tf.Tensor:
        placeholder = tf.compat.v1.placeholder(array.dtype, array.shape, "weight")
        weights[placeholder.name] = array
        return placeholder

    builder = TensorFlowBuilder(store_weight, tf.float32, flatten_rows=False)
    with tf.Graph().as_default() as graph:
        inputs = [tf.compat.v1.placeholder(spec.dtype, spec.shape, spec.name) for spec in translator.get_signature()]
        outputs = [tf.identity(output) for output in translator.build_graph(builder, inputs)]
    names = [*(tensor.name for tensor in inputs), *weights], [tensor.name for tensor in outputs]
    model = ir.from_proto(_run_tf2onnx(graph, *names, builder.composites))
    _attach_weights(model.graph, weights)
    model.ir_version = IR_VERSION
    model.opset_imports.clear()
    model.opset_imports[""] = OPSET
    return model


def _run_tf2onnx(graph: tf.Graph, inputs: list[str], outputs: list[str], composites: list[CompositeOperator]) -> Any:
    """Run the two stages of `process_tf_graph`, but not the subsequent optimizer, which takes many minutes."""
    parsed_graph, subgraphs = tfonnx.graphs_from_tf(graph, inputs, outputs)
    parsed_graph.set_config(None, TF2ONNX_OPSET, None)
    for composite in composites:
        parsed_graph.remove_node(composite.output.op.name)
        parsed_graph.make_node(
            composite.op_type,
            [tensor.name for tensor in composite.inputs],
            composite.attributes,
            outputs=[composite.output.name],
            shapes=[[size or -1 for size in composite.output.shape]],
            dtypes=[int(ir.DataType.FLOAT)],
        )
    for node in parsed_graph.get_nodes():
        if node.type in DIRECT_ONNX_OPERATORS and parsed_graph.get_dtype(node.output[0]) != ir.DataType.BOOL:
            node.type, node.skip_conversion = DIRECT_ONNX_OPERATORS[node.type], True
    converted_graph = tfonnx.process_graphs(parsed_graph, subgraphs, None, [], [], False, None, None, None)
    if unconverted_types := sorted({node.type for node in converted_graph.get_nodes() if not _is_onnx_node(node)}):
        raise Unsupported(f"tf2onnx has no rule for the TensorFlow operator {', '.join(unconverted_types)}")
    return converted_graph.make_model("")


def _is_onnx_node(node: Any) -> bool:
    return node.is_const() or node.is_graph_input() or defs.has(node.type)


def _attach_weights(graph: ir.Graph, weights: dict[str, Any]) -> None:
    for value in [value for value in graph.inputs if value.name in weights]:
        graph.inputs.remove(value)
        value.const_value = ir.tensor(weights[value.name], name=value.name)
        graph.register_initializer(value)
