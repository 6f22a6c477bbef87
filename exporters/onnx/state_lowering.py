"""Replacement of ONNX Runtime's convolution and recurrent operators with standard ones, for other engines."""

import numpy as np
import onnx_ir as ir

from exporters.onnx.graph import GraphBuilder, iter_nodes

FLOAT = ir.DataType.FLOAT


def lower_state_operators(graph: ir.Graph) -> None:
    """Replace each CausalConvWithState and LinearAttention of a decoder that this package exported."""
    builder = GraphBuilder(graph)
    for node in iter_nodes(graph, "CausalConvWithState"):
        _lower_convolution(builder, node)
    for node in iter_nodes(graph, "LinearAttention"):
        _lower_linear_attention(builder, node)


def _lower_convolution(builder: GraphBuilder, node: ir.Node) -> None:
    inputs, weight, bias, past = node.inputs
    window = builder.add_op("Transpose", builder.add_op("Concat", past, inputs, axis=1), perm=[0, 2, 1])
    output = builder.add_op("Conv", window, weight, bias, group=weight.shape[0])
    builder.replace_value(node.outputs[0], builder.add_op("Transpose", output, perm=[0, 2, 1]))


def _lower_linear_attention(builder: GraphBuilder, node: ir.Node) -> None:
    query, key, value, past, decay, *betas = node.inputs
    _, head_count, key_size, value_size = node.outputs[1].shape
    group_count = node.attributes.get_int("q_num_heads")

    def split_heads(packed: ir.Value, *sizes: int) -> ir.Value:
        return builder.add_op("Reshape", packed, np.array([0, 0, *sizes]))

    sequences = [split_heads(operand, group_count, key_size, 1) for operand in (query, key)]
    if 1 < group_count < head_count:
        group_indices = np.arange(head_count) // (head_count // group_count)
        sequences = [builder.add_op("Gather", operand, group_indices, axis=2) for operand in sequences]
    sequences.append(split_heads(value, head_count, 1, value_size))
    sequences.append(split_heads(builder.add_op("Exp", decay), head_count, -1, 1))
    sequences += [split_heads(beta, head_count, 1, 1) for beta in betas]
    present, output = builder.add_node(
        "Scan",
        [past, *sequences],
        output_count=2,
        body=_build_token_graph(node.outputs[1].name, has_beta=bool(betas)),
        num_scan_inputs=len(sequences),
        scan_input_axes=[1] * len(sequences),
        scan_output_axes=[1],
    ).outputs
    builder.replace_value(node.outputs[0], split_heads(output, head_count * value_size))
    builder.replace_value(node.outputs[1], present)


def _build_token_graph(name: str, has_beta: bool) -> ir.Graph:
    """Return one token's update. Each input broadcasts to the state's shape, [rows, heads, key size, value size]."""
    input_names = ["state", "query", "key", "value", "decay_factor", *(["beta"] if has_beta else [])]
    inputs = [ir.Value(name=f"{name}/{input_name}", type=ir.TensorType(FLOAT)) for input_name in input_names]
    graph = ir.Graph(inputs, [], nodes=[], name=name)
    add_op = GraphBuilder(graph).add_op
    state, query, key, value, decay_factor, *betas = inputs
    graph.append(constant := ir.node("Constant", [], {"value_ints": [2]}))
    [key_axis] = constant.outputs
    state = add_op("Mul", state, decay_factor)
    for beta in betas:
        value = add_op("Mul", beta, add_op("Sub", value, add_op("ReduceSum", add_op("Mul", key, state), key_axis)))
    state = add_op("Add", state, add_op("Mul", key, value))
    graph.outputs.extend([state, add_op("ReduceSum", add_op("Mul", query, state), key_axis, keepdims=0)])
    return graph
