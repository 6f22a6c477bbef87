"""The canonical form of a linear layer: a MatMul by a constant matrix, then an Add of its bias."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from exporters.onnx.graph import (
    GraphBuilder,
    get_const_array,
    get_const_tensor,
    get_producer,
    get_sole_consumer,
    iter_nodes,
    match_vector_operand,
)


def split_gemms(builder: GraphBuilder) -> None:
    """Replace each Gemm with MatMul and Add, and remove the Reshapes that GPT-2 puts around it to get rank 2."""
    for transpose in iter_nodes(builder.graph, "Transpose"):  # The exporter does not fold these on a shared weight.
        weight = transpose.inputs[0]
        perm = tuple(transpose.attributes.get_ints("perm", (1, 0)))
        if (
            get_const_tensor(weight) is not None
            and perm == (1, 0)
            and all(node.op_type != "Gather" for node in weight.consumers())
        ):
            builder.replace_value(transpose.outputs[0], _transpose_weight(builder, weight))
    for gemm in iter_nodes(builder.graph, "Gemm"):
        data, weight, bias = [*gemm.inputs, None][:3]
        get_float = gemm.attributes.get_float
        if (
            get_const_tensor(weight) is None
            or gemm.attributes.get_int("transA")
            or (get_float("alpha", 1), get_float("beta", 1)) != (1, 1)
        ):
            continue
        if gemm.attributes.get_int("transB"):
            weight = _transpose_weight(builder, weight)
        result = gemm.outputs[0]
        flatten, unflatten = get_producer(data, "Reshape"), get_sole_consumer(result, "Reshape")
        if flatten and unflatten and flatten.inputs[0].shape[:-1] == unflatten.outputs[0].shape[:-1]:
            data, result = flatten.inputs[0], unflatten.outputs[0]
        product = builder.add_op("MatMul", data, weight)
        product.shape = result.shape
        builder.replace_value(result, product if bias is None else builder.add_op("Add", product, bias))


def _transpose_weight(builder: GraphBuilder, weight: ir.Value) -> ir.Value:
    tensor = get_const_tensor(weight)
    return builder.add_shared_weight(weight, lambda: tensor.numpy().T, tensor.shape[::-1], tensor.dtype)


@dataclass(frozen=True)
class Projection:
    """A slice of a linear layer's output columns."""

    source: ir.Value
    weight: ir.Value
    bias: ir.Value | None
    columns: slice


@dataclass(frozen=True)
class PackedProjections:
    """The query, key and value projections of one `source`, as one linear layer."""

    source: ir.Value
    parts: list[Projection]
    weight_shape: tuple[int, int]

    def concatenate_matrices(self) -> Any:
        return np.hstack([get_const_array(part.weight)[:, part.columns] for part in self.parts])

    def concatenate_biases(self) -> Any:
        """Return the packed bias, with zeros for a projection that has none."""
        full_biases = (
            np.zeros(part.weight.shape[1], np.float32) if part.bias is None else get_const_array(part.bias)
            for part in self.parts
        )
        return np.concatenate([bias[part.columns] for bias, part in zip(full_biases, self.parts)])


def match_qkv_projections(operands: Sequence[ir.Value]) -> PackedProjections | None:
    """Return the packed layer if each of the three `operands` is a projection of the same source, else None."""
    parts = [projection for operand in operands if (projection := match_projection(operand))]
    if len(parts) < 3 or len({part.source for part in parts}) > 1:
        return None
    weight_shape = parts[0].weight.shape[0], sum(operand.shape[-1] for operand in operands)
    return PackedProjections(parts[0].source, parts, weight_shape)


def is_linear(node: ir.Node | None) -> bool:
    tensor = get_const_tensor(node.inputs[1]) if node is not None and node.op_type == "MatMul" else None
    return tensor is not None and len(tensor.shape) == 2 and tensor.dtype == ir.DataType.FLOAT


def match_projection(value: ir.Value) -> Projection | None:
    """Return the linear layer that produces `value`, directly or as one output of a Split, else None."""
    if (split := get_producer(value, "Split")) and split.attributes.get_int("axis", 0) in (-1, len(value.shape) - 1):
        full_projection = match_projection(split.inputs[0])
        if full_projection is None or full_projection.columns != slice(None):
            return None
        start = sum(part.shape[-1] for part in split.outputs[: value.index()])
        return replace(full_projection, columns=slice(start, start + value.shape[-1]))
    product, bias = match_vector_operand(get_producer(value, "Add")) or (value, None)
    matmul = product.producer()
    return Projection(matmul.inputs[0], matmul.inputs[1], bias, slice(None)) if is_linear(matmul) else None
