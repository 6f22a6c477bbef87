"""Fusion of weight * x / sqrt(mean(x ** 2) + epsilon) into SimplifiedLayerNormalization."""

import onnx_ir as ir

from exporters.onnx.graph import (
    GraphBuilder,
    get_const_scalar,
    get_operand_orders,
    get_producer,
    iter_nodes,
    match_scalar_operand,
    match_vector_operand,
)


def fuse_rms_norm(builder: GraphBuilder) -> None:
    for node in iter_nodes(builder.graph, "Mul"):
        if not (operands := match_vector_operand(node)):
            continue
        for data, factor in get_operand_orders(get_producer(operands[0], "Mul")):
            if (epsilon := _match_epsilon(data, factor)) is not None:
                fused = builder.add_op("SimplifiedLayerNormalization", data, operands[1], axis=-1, epsilon=epsilon)
                builder.replace_value(node.outputs[0], fused)
                break


def _match_epsilon(data: ir.Value, factor: ir.Value) -> float | None:
    """Return epsilon if `factor` is the reciprocal root mean square of `data` along its last axis, else None."""
    reciprocal = get_producer(factor, "Reciprocal")
    sqrt = reciprocal and get_producer(reciprocal.inputs[0], "Sqrt")
    addends = sqrt and match_scalar_operand(get_producer(sqrt.inputs[0], "Add"))
    mean = addends and get_producer(addends[0], "ReduceMean")
    square = mean and get_producer(mean.inputs[0], "Pow")
    if not addends or not mean or not square or square.inputs[0] is not data or get_const_scalar(square.inputs[1]) != 2:
        return None
    return addends[1] if mean.outputs[0].shape == ir.Shape([*data.shape[:-1], 1]) else None
