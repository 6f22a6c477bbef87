"""Analysis of a graph by executing it, where pattern matching would break with every release of transformers."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
from onnx import helper

from exporters.onnx.graph import get_const_array, get_const_tensor, iter_nodes
from exporters.spec import Arrays

ProbeFactory = Callable[[str, str], list[onnx.NodeProto]]
"""Takes a value's name and a result's name, and returns the nodes that compute the result from the value."""
MAX_PROBE_LENGTH = 8200
MAX_EMBEDDED_BYTES = 1 << 16
"""A larger weight that is not in a file is fed as an input, because a serialized graph is limited to 2 GB."""


def make_constant_node(name: str, array: Any) -> onnx.NodeProto:
    return helper.make_node("Constant", [], [name], value=onnx.numpy_helper.from_array(np.asarray(array)))


def make_probe(value_name: str, result_name: str, op_type: str = "Identity") -> list[onnx.NodeProto]:
    return [helper.make_node(op_type, [value_name], [result_name])]


class TransientTensor(ir.ExternalTensor):
    """A weight in a file, which is mapped only while an array of it exists. Its base class keeps every page it read."""

    @classmethod
    def from_tensor(cls, tensor: ir.ExternalTensor) -> "TransientTensor":
        location = tensor.location, tensor.offset, tensor.length
        return cls(*location, tensor.dtype, shape=tensor.shape, name=tensor.name, base_dir=tensor.base_dir)

    def numpy(self) -> np.ndarray:
        return ir.ExternalTensor.numpy(self.from_tensor(self))


class GraphRunner:
    """Evaluates any values of a graph on ONNX Runtime's CPU provider."""

    def __init__(self, model: ir.Model, weights_directory: Path, feeds: list[Arrays], max_length: int) -> None:
        self.model = model
        self.weights_directory = weights_directory
        self.feeds = feeds
        self.max_length = max_length
        self.declared_shapes = {value.name: value.shape for value in [*model.graph.inputs, *model.graph.outputs]}
        for value in model.graph.initializers.values():
            if isinstance(value.const_value, ir.ExternalTensor):
                value.const_value = TransientTensor.from_tensor(value.const_value)

    def evaluate_values(
        self, values: Sequence[ir.Value], feeds: list[Arrays], probe_factory: ProbeFactory = make_probe
    ) -> list[list[Any]]:
        """Return the probe's results, indexed by value and then by feed. Only the nodes that `values` need are run."""
        return self.evaluate_probes([(value, probe_factory) for value in values], feeds)

    def evaluate_probes(self, probes: Sequence[tuple[ir.Value, ProbeFactory]], feeds: list[Arrays]) -> list[list[Any]]:
        """Like `evaluate_values`, with a probe for each value."""
        if not probes:
            return []
        values = [value for value, _ in probes]
        ancestors = find_ancestors(values)
        result_names = [f"probe/{index}" for index in range(len(values))]
        node_protos = self._serialize_producers(ancestors, set(values))
        for (value, probe_factory), result_name in zip(probes, result_names):
            node_protos += probe_factory(value.name, result_name)
        graph = helper.make_graph(
            node_protos,
            "probe",
            [helper.make_tensor_value_info(value.name, value.dtype, None) for value in self.model.graph.inputs],
            [helper.make_empty_tensor_value_info(result_name) for result_name in result_names],
        )
        fed_weights = {}
        for value in (value for value in ancestors if value.is_initializer()):
            tensor = value.const_value
            if isinstance(tensor, ir.ExternalTensor) or tensor.nbytes <= MAX_EMBEDDED_BYTES:
                ir.serde.serialize_tensor_into(graph.initializer.add(), tensor)
                graph.initializer[-1].name = value.name
            else:
                graph.input.append(helper.make_tensor_value_info(value.name, tensor.dtype, tensor.shape.numpy()))
                fed_weights[value.name] = np.ascontiguousarray(tensor.numpy())
        opset_imports = [
            helper.make_opsetid(*opset) for opset in {"com.microsoft": 1, **self.model.opset_imports}.items()
        ]
        model_proto = helper.make_model(graph, opset_imports=opset_imports, ir_version=self.model.ir_version)
        session = ort.InferenceSession(
            model_proto.SerializeToString(), self._make_session_options(), providers=["CPUExecutionProvider"]
        )
        return [list(results) for results in zip(*(session.run(None, feed | fed_weights) for feed in feeds))]

    def _serialize_producers(self, values: Iterable[ir.Value], probed: set[ir.Value]) -> list[onnx.NodeProto]:
        """Serialize the nodes that compute `values`. A tied head reads its table in place, not a transposed copy."""
        producers = {value.producer() for value in values}
        tables = {
            value: table for value, table in find_transposed_weights(self.model.graph).items() if value not in probed
        }
        node_protos = []
        for node in filter(producers.__contains__, self.model.graph):
            if node.op_type == "MatMul" and (table := tables.get(node.inputs[1])) is not None:
                names = [node.inputs[0].name, table.name], [node.outputs[0].name]
                node_protos.append(helper.make_node("FusedMatMul", *names, domain="com.microsoft", transB=1))
            elif node.outputs[0] not in tables:
                node_protos.append(ir.to_proto(node))
        return node_protos

    def _make_session_options(self) -> Any:
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry(
            "session.model_external_initializers_file_folder_path", str(self.weights_directory)
        )
        options.add_session_config_entry("session.disable_prepacking", "1")
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        return options

    @contextlib.contextmanager
    def annotate_shapes(self) -> Iterator[None]:
        """Call `set_shapes`, and restore the declared input and output shapes on exit."""
        self.set_shapes()
        yield
        for value in [*self.model.graph.inputs, *self.model.graph.outputs]:
            value.shape = self.declared_shapes.get(value.name, value.shape)  # A pass may add an input.

    def set_shapes(self) -> None:
        """Set every value's shape from a run.

        A dynamic axis is named after its sizes in the feeds, so equal axes compare equal.
        """
        graph = self.model.graph
        tables = find_transposed_weights(graph)
        for value, table in tables.items():
            value.shape = ir.Shape(table.const_value.shape[::-1])
        node_outputs = [value for node in graph for value in node.outputs if value.name and value not in tables]
        values = [value for value in node_outputs if not isinstance(value.type, ir.SequenceType | ir.OptionalType)]
        observed_shapes = self.evaluate_values(values, self.feeds, partial(make_probe, op_type="Shape"))
        observed_shapes += [[feed[value.name].shape for feed in self.feeds] for value in graph.inputs]
        for value, shapes in zip([*values, *graph.inputs], observed_shapes):
            value.shape = ir.Shape(
                [int(sizes[0]) if len(set(sizes)) == 1 else "x".join(map(str, sizes)) for sizes in zip(*shapes)]
            )

    def probe_structural_value(
        self, value: ir.Value, allowed_inputs: Iterable[str] = ()
    ) -> list[tuple[Arrays, Any]] | None:
        """Return (feed, result) pairs for a `value` that depends only on shapes and on `allowed_inputs`.

        One feed is longer than any size in the value's constants, which exposes a sliding window. Return None if
        `value` depends on another input, or if that feed would exceed `MAX_PROBE_LENGTH`.
        """
        sources = find_ancestors([value], through_shapes=False)
        if {source.name for source in sources if source.is_graph_input()} - set(allowed_inputs):
            return None
        length = max([64, *(size + 2 for source in sources for size in _get_constant_sizes(source))])
        length = min(length, self.max_length or length)
        if length > MAX_PROBE_LENGTH:
            return None
        feeds = [self._resize_feed(self.feeds[-1], 3, min(8, length)), self._resize_feed(self.feeds[0], 2, length)]
        # In a graph with one small fixed shape, random padding can hide a mask's other effects: add an unpadded feed.
        if "attention_mask" in feeds[1]:
            feeds.append(feeds[1] | {"attention_mask": np.ones_like(feeds[1]["attention_mask"])})
        return list(zip(feeds, self.evaluate_values([value], feeds)[0]))

    def _resize_feed(self, feed: Arrays, batch_size: int, length: int) -> Arrays:
        resized = {}
        for name, array in feed.items():
            sizes = [
                batch_size if axis == "batch_size" else length if axis.endswith("length") else size
                for axis, size in zip(map(str, self.declared_shapes[name]), array.shape)
            ]
            resized[name] = np.resize(array, sizes)
        if "attention_mask" in resized:  # Zeros at random positions, so that only a true padding mask reproduces them.
            mask = np.random.default_rng(0).integers(0, 2, resized["attention_mask"].shape)
            mask[..., 0], mask[0, ..., -1] = 1, 0
            resized["attention_mask"] = mask.astype(resized["attention_mask"].dtype)
        return resized


def find_transposed_weights(graph: ir.Graph) -> dict[ir.Value, ir.Value]:
    """Map each transposed fp32 matrix that is only the right operand of MatMuls to its initializer."""
    return {
        node.outputs[0]: weight
        for node in iter_nodes(graph, "Transpose")
        if (weight := node.inputs[0]).is_initializer()
        and (weight.const_value.dtype, len(weight.const_value.shape)) == (ir.DataType.FLOAT, 2)
        and tuple(node.attributes.get_ints("perm", (1, 0))) == (1, 0)
        and {(consumer.op_type, index) for consumer, index in node.outputs[0].uses()} == {("MatMul", 1)}
    }


def find_ancestors(values: Iterable[ir.Value], through_shapes: bool = True) -> dict[ir.Value, None]:
    """Return `values` and all their dependencies as an ordered set. Stop at Shape nodes unless `through_shapes`."""
    visited: dict[ir.Value, None] = {}
    pending = list(values)
    while pending:
        value = pending.pop()
        if value is not None and value not in visited:
            visited[value] = None
            node = value.producer()
            if node is not None and (through_shapes or node.op_type != "Shape"):
                pending += node.inputs
    return visited


def _get_constant_sizes(value: ir.Value) -> list[int]:
    """Return a constant's dimensions and, for an integer tensor of fewer than 8 elements, their magnitudes."""
    tensor = get_const_tensor(value)
    if tensor is None:
        return []
    magnitudes = np.abs(get_const_array(value).astype(np.float64)).ravel() if tensor.size < 8 else []
    is_integer = not tensor.dtype.is_floating_point()
    return [
        *tensor.shape.numpy(),
        *(int(magnitude) for magnitude in magnitudes if is_integer and magnitude < 2**31 - 1),
    ]
