"""A graph's linear layers, grouped by input so that each input is quantized once."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from exporters.onnx.fusions.linear import is_linear
from exporters.onnx.graph import GraphBuilder, get_const_array, get_producer, get_sole_consumer, iter_nodes
from exporters.precision.policy import Layer, Policy

MatMulFactory = Callable[[ir.Value, Any], ir.Value]
"""Takes the input rows and a layer's [in, out] matrix, adds their product to the graph, and returns it."""


@dataclass(frozen=True)
class LinearGroup:
    """The linear layers whose input is `source`."""

    source: ir.Value
    matmuls: list[ir.Node]

    @property
    def weights(self) -> tuple[ir.Value, ...]:
        """The layers' weight initializers. Every use of a shared layer has the same ones."""
        return tuple(node.inputs[1] for node in self.matmuls)

    def get_matrices(self) -> list[Any]:
        return [get_const_array(weight) for weight in self.weights]

    def replace_matmuls(
        self, builder: GraphBuilder, rows: ir.Value, build_matmul: MatMulFactory, scales: ir.Value | None = None
    ) -> None:
        """Replace each layer with `build_matmul(rows, matrix)` times the per-row `scales`. `rows` replaces `source`."""
        for node in self.matmuls:
            result = build_matmul(rows, get_const_array(node.inputs[1]))
            builder.replace_value(node.outputs[0], result if scales is None else builder.add_op("Mul", result, scales))

    def merge_matmuls(self, builder: GraphBuilder, rows: ir.Value, build_matmul: MatMulFactory) -> None:
        """Replace all the layers with one `build_matmul`, whose fixed cost matters in a short step."""
        if len(self.matmuls) == 1 or isinstance(self, ExpertGroup):
            self.replace_matmuls(builder, rows, build_matmul)
            return
        product = build_matmul(rows, np.hstack(self.get_matrices()))
        column_counts = np.array([weight.shape[1] for weight in self.weights])
        parts = builder.add_node("Split", [product, column_counts], output_count=len(self.matmuls), axis=-1).outputs
        for node, part in zip(self.matmuls, parts):
            builder.replace_value(node.outputs[0], part)


class ExpertGroup(LinearGroup):
    """One linear layer of every expert: `source` is split among them by rows, and their outputs are concatenated.

    They are calibrated on all the rows, so an expert that calibration never selected is quantized like the others.
    """

    def replace_matmuls(
        self, builder: GraphBuilder, rows: ir.Value, build_matmul: MatMulFactory, scales: ir.Value | None = None
    ) -> None:
        row_counts = self.matmuls[0].inputs[0].producer().inputs[1]
        concatenated = self.matmuls[0].outputs[0].consumers()[0].outputs[0]
        parts = builder.add_node("Split", [rows, row_counts], output_count=len(self.matmuls), axis=0).outputs
        for part in parts:
            part.dtype = rows.dtype
        result = builder.add_op("Concat", *map(build_matmul, parts, self.get_matrices()), axis=0)
        builder.replace_value(concatenated, result if scales is None else builder.add_op("Mul", result, scales))


def find_groups(graph: ir.Graph, policy: Policy) -> list[LinearGroup]:
    """Return the groups of linear layers to quantize under `policy`."""
    expert_groups = [
        expert_group for concat in iter_nodes(graph, "Concat") if (expert_group := _match_expert_group(concat))
    ]
    expert_matmuls = {node for group in expert_groups for node in group.matmuls}
    routers = _find_routers(graph) if expert_groups else set()
    matmuls_by_source = defaultdict(list)
    for node in filter(is_linear, iter_nodes(graph, "MatMul")):
        if node not in expert_matmuls and policy.should_lower(describe_layer(node, node in routers)):
            matmuls_by_source[node.inputs[0]].append(node)
    return [LinearGroup(source, matmuls) for source, matmuls in matmuls_by_source.items()] + expert_groups


def describe_layer(matmul: ir.Node, is_router: bool = False) -> Layer:
    in_features, out_features = matmul.inputs[1].shape
    return Layer(out_features=out_features, is_router=is_router, in_features=in_features)


def _match_expert_group(concat: ir.Node) -> LinearGroup | None:
    matmuls = [value.producer() for value in concat.inputs]
    split = get_producer(matmuls[0].inputs[0], "Split") if all(map(is_linear, matmuls)) else None
    if (
        split is None
        or len(split.inputs) != 2
        or [get_sole_consumer(part, "MatMul") for part in split.outputs] != matmuls
    ):
        return None
    is_row_split = split.attributes.get_int("axis", 0) == concat.attributes.get_int("axis") == 0
    return ExpertGroup(split.inputs[0], matmuls) if is_row_split else None


def _find_routers(graph: ir.Graph) -> set[ir.Node]:
    """Return the last linear layers before each expert selection (TopK or ArgMax)."""
    visited: set[ir.Node] = set()
    pending = list(iter_nodes(graph, "TopK", "ArgMax"))
    while pending:
        node = pending.pop()
        if node is not None and node not in visited:
            visited.add(node)
            if node.op_type not in ("MatMul", "Shape"):
                pending += [value.producer() for value in node.inputs if value is not None]
    return set(filter(is_linear, visited))
