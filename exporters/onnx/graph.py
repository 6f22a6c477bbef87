"""Helpers for matching patterns in an ONNX graph, and `GraphBuilder` for rewriting it."""

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

INT32, INT64 = ir.DataType.INT32, ir.DataType.INT64
PASS_THROUGH_OPS = ("Reshape", "Transpose", "Cast", "Identity", "Mul", "Where", "Unsqueeze", "Expand", "Slice")


def get_producer(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    """Return the node that produces `value` if its type is in `op_types`, else None."""
    node = value.producer() if value is not None else None
    return node if node is not None and node.op_type in op_types else None


def get_sole_consumer(value: ir.Value, *op_types: str) -> ir.Node | None:
    """Return the only consumer of `value` if its type is in `op_types` and `value` is not a graph output."""
    consumers = [] if value.is_graph_output() else value.consumers()
    return consumers[0] if len(consumers) == 1 and consumers[0].op_type in op_types else None


def get_const_tensor(value: ir.Value | None) -> Any:
    """Return a constant's tensor without reading it from disk, or None if `value` is not a constant."""
    return ir.convenience.get_const_tensor(value) if value is not None else None


def get_const_array(value: ir.Value | None) -> Any:
    """Return a constant as a NumPy array, or None if `value` is not a constant."""
    return None if (tensor := get_const_tensor(value)) is None else tensor.numpy()


def get_const_scalar(value: ir.Value | None) -> float | None:
    tensor = get_const_tensor(value)
    return tensor.numpy().item() if tensor is not None and tensor.size == 1 else None


def get_operand_orders(node: ir.Node | None) -> list[tuple[ir.Value, ir.Value]]:
    """Return the two operands of a commutative node in both orders, or an empty list if `node` is None."""
    return [] if node is None else [(node.inputs[0], node.inputs[1]), (node.inputs[1], node.inputs[0])]


def match_scalar_operand(node: ir.Node | None) -> tuple[ir.Value, float] | None:
    """Return (data, scalar) if one operand of a commutative node is a constant scalar."""
    for operand, other_operand in get_operand_orders(node):
        if (scalar := get_const_scalar(other_operand)) is not None:
            return operand, scalar
    return None


def match_vector_operand(node: ir.Node | None) -> tuple[ir.Value, ir.Value] | None:
    """Return (data, vector) if one operand of a commutative node is a constant vector along the other's last axis."""
    for operand, other_operand in get_operand_orders(node):
        tensor = get_const_tensor(other_operand)
        if tensor is not None and len(tensor.shape) == 1 and operand.shape and operand.shape[-1] == tensor.size:
            return operand, other_operand
    return None


def split_bias(value: ir.Value) -> tuple[ir.Value, ir.Value | None]:
    """Return (data, bias) if `value` is data + constant bias and has a single use, else (value, None)."""
    operands = match_vector_operand(get_producer(value, "Add"))
    return operands if operands and len(value.uses()) == 1 and not value.is_graph_output() else (value, None)


def iter_nodes(graph: ir.Graph, *op_types: str) -> Iterator[ir.Node]:
    """Yield the nodes whose type is in `op_types`, skipping any that are removed during the iteration."""
    for node in list(graph):
        if node.op_type in op_types and node.graph is not None:
            yield node


def count_attentions(graph: ir.Graph) -> int:
    """Count the Softmax nodes whose output multiplies a non-constant, whether or not a fusion matches them."""

    def is_attention_weight(value: ir.Value, depth: int) -> bool:
        return any(
            all(get_const_tensor(operand) is None for operand in node.inputs)
            if node.op_type in ("MatMul", "Einsum")
            else depth > 0 and node.op_type in PASS_THROUGH_OPS and is_attention_weight(node.outputs[0], depth - 1)
            for node in value.consumers()
        )

    return sum(is_attention_weight(node.outputs[0], 4) for node in iter_nodes(graph, "Softmax"))


class GraphBuilder:
    """Adds nodes and initializers to a graph. Nodes may be added in any order: saving sorts them topologically."""

    def __init__(self, graph: ir.Graph) -> None:
        self.graph = graph
        self.weight_counter = itertools.count()
        self.shared_weights: dict[Hashable, ir.Value] = {}

    def add_weight(self, array: Any) -> ir.Value:
        tensor = array if isinstance(array, ir.TensorProtocol) else ir.tensor(np.asarray(array, order="C"))
        name = next(name for index in self.weight_counter if (name := f"weight_{index}") not in self.graph.initializers)
        value = ir.Value(name=name, shape=tensor.shape, type=ir.TensorType(tensor.dtype), const_value=tensor)
        self.graph.register_initializer(value)
        return value

    def add_lazy_weight(self, compute_array: Callable[[], Any], shape: Sequence[int], dtype: ir.DataType) -> ir.Value:
        """Add a weight that `compute_array` computes at save time, so that only one is in memory at a time."""
        return self.add_weight(
            ir.LazyTensor(lambda: ir.tensor(np.asarray(compute_array(), order="C")), dtype, ir.Shape(shape))
        )

    def add_shared_weight(
        self, cache_key: Hashable, compute_array: Callable[[], Any], shape: Sequence[int], dtype: ir.DataType
    ) -> ir.Value:
        """Add a lazy weight once per `cache_key`, and return the same value to every layer that passes that key."""
        if cache_key not in self.shared_weights:
            self.shared_weights[cache_key] = self.add_lazy_weight(compute_array, shape, dtype)
        return self.shared_weights[cache_key]

    def add_node(self, op_type: str, inputs: Sequence[Any], output_count: int = 1, **attributes: Any) -> ir.Node:
        """Append a node. `op_type` may be `domain::Type`. Inputs that are not `ir.Value`s become initializers."""
        domain, _, name = op_type.rpartition("::")
        values = [
            operand if operand is None or isinstance(operand, ir.Value) else self.add_weight(operand)
            for operand in inputs
        ]
        while values[-1] is None:
            values.pop()
        node = ir.node(name, values, attributes, domain=domain, num_outputs=output_count)
        for value in node.outputs:
            value.dtype = ir.DataType.FLOAT
        self.graph.append(node)
        return node

    def add_op(self, op_type: str, *inputs: Any, dtype: ir.DataType = ir.DataType.FLOAT, **attributes: Any) -> ir.Value:
        """Append a single-output node and return its output, of type `dtype`."""
        value = self.add_node(op_type, inputs, **attributes).outputs[0]
        value.dtype = dtype
        return value

    def add_cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        result = self.add_op("Cast", value, dtype=dtype, to=int(dtype))
        result.shape = value.shape
        return result

    def replace_value(self, old: ir.Value, new: ir.Value) -> None:
        """Replace every use of `old` with `new`, and remove the nodes that only `old` needed."""
        new.type, new.shape = old.type, old.shape
        if old.is_graph_output():
            new.name, old.name = old.name, f"{old.name}_replaced"
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        self.prune_producers(old)

    def prune_producers(self, value: ir.Value) -> None:
        """Remove the producer of `value` if its outputs are unused, and then its inputs' producers recursively."""
        pending = [value]
        while pending:
            node = pending.pop().producer()
            if (
                node
                and node.graph is not None
                and not any(output.uses() or output.is_graph_output() for output in node.outputs)
            ):
                pending += [operand for operand in node.inputs if operand is not None]
                self.graph.remove(node, safe=True)
