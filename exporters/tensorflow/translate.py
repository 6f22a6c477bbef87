"""Translation of each operator of the captured graph into the current TensorFlow graph."""

import operator
from collections.abc import Sequence
from typing import Any

import tensorflow as tf
import torch
from torch.fx import Node
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves, tree_map_only

from exporters.models.model_wrapper import ModelWrapper
from exporters.spec import Precision, Unsupported
from exporters.tensorflow import graph_capture, operators  # noqa: F401  `operators` registers the rules.
from exporters.tensorflow.precision import select_16_bit_nodes
from exporters.tensorflow.rule_registry import RULES, OperatorCall
from exporters.tensorflow.sizes import convert_size, get_sizes, get_static_shape
from exporters.tensorflow.values import LayoutTensor, TensorFlowBuilder, TensorLayout, TensorValue, get_tensorflow_dtype

FLOAT_TYPES = {Precision.FP32: tf.float32, Precision.BF16: tf.bfloat16, Precision.FP16: tf.float16}


class GraphTranslator:
    def __init__(self, wrapper: ModelWrapper, precision: Precision = Precision.FP32) -> None:
        self.wrapper = wrapper
        self.program = graph_capture.capture_program(wrapper)
        self.float_type = FLOAT_TYPES[precision]
        self.has_local_attention = hasattr(getattr(wrapper.model, "config", None), "local_attention")
        self.lowered_nodes = select_16_bit_nodes(self.program, wrapper, precision)

    def get_signature(self) -> list[tf.TensorSpec]:
        fake_inputs = [node.meta["val"] for node in graph_capture.get_input_nodes(self.program)]
        return [
            tf.TensorSpec(get_static_shape(get_sizes(fake)), get_tensorflow_dtype(fake.dtype, self.float_type), name)
            for name, fake in zip(self.wrapper.input_names, fake_inputs, strict=True)
        ]

    def build_graph(self, builder: TensorFlowBuilder, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Emit the graph for inputs. Return the output tensors in the order of `wrapper.output_names`."""
        values: dict[str, Any] = {
            name: TensorValue.from_constant(tensor)
            for name, tensor in graph_capture.get_constants(self.program).items()
        }
        for node, tensor in zip(graph_capture.get_input_nodes(self.program), inputs, strict=True):
            sizes, dtype = get_sizes(node.meta["val"]), node.meta["val"].dtype
            values[node.name] = TensorValue(sizes, dtype, computed=LayoutTensor(tensor, TensorLayout.DEFAULT))
            builder.sizes.register_input(tensor, sizes)
        for node in graph_capture.get_live_nodes(self.program):
            values[node.name] = self._translate_node(builder, node, values)
        results = [
            (values[node.name], self._get_float_type(node)) for node in graph_capture.get_output_nodes(self.program)
        ]
        return [
            builder.get_tensor(value, get_tensorflow_dtype(value.torch_dtype, float_type))
            for value, float_type in results
        ]

    def _get_float_type(self, node: Node) -> tf.DType:
        return self.float_type if node in self.lowered_nodes else tf.float32

    def _translate_node(self, builder: TensorFlowBuilder, node: Node, values: dict[str, Any]) -> Any:
        if graph_capture.is_size(node):
            return convert_size(node.meta["val"])
        args, kwargs = map_arg((node.args, node.kwargs), lambda operand: values[operand.name])
        if node.target is operator.getitem:
            return args[0][args[1]]
        if _is_constant(node, tree_leaves((args, kwargs))):
            args, kwargs = tree_map_only(TensorValue, lambda value: value.constant, (args, kwargs))
            with torch.no_grad():
                return tree_map_only(torch.Tensor, TensorValue.from_constant, node.target(*args, **kwargs))
        if str(node.target) not in RULES:
            raise Unsupported(f"the TensorFlow graph has no rule for the operator {node.target}")
        with tf.name_scope(node.name.strip("_")):
            call = OperatorCall(
                builder, node.target, node.meta["val"], self._get_float_type(node), self.has_local_attention
            )
            return call.apply_rule(args, dict(kwargs))


def _is_constant(node: Node, arguments: list[Any]) -> bool:
    """Return whether PyTorch can constant-fold the node, as it can for a normalized weight."""
    if not isinstance(node.target, torch._ops.OpOverload):
        return False
    is_random = torch.Tag.nondeterministic_seeded in node.target.tags
    has_variable_argument = any(
        argument.constant is None if isinstance(argument, TensorValue) else hasattr(argument, "free_symbols")
        for argument in arguments
    )
    return not is_random and not has_variable_argument
