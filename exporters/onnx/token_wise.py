"""Recognition of the operators that compute each token from that token alone, and so can run on a subset of tokens."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from exporters.onnx.graph import INT64, GraphBuilder, get_const_array, iter_nodes

# fmt: off
ELEMENTWISE_OPS = {
    "Abs", "Add", "BiasGelu", "Cast", "Clip", "Div", "Elu", "Erf", "Exp", "FastGelu", "Gelu", "HardSwish", "Identity",
    "LeakyRelu", "Log", "Max", "Min", "Mish", "Mul", "Neg", "Pow", "QuickGelu", "Reciprocal", "Relu", "Round",
    "Sigmoid", "Softplus", "Sqrt", "Sub", "Sum", "Tanh", "Where",
}
LINEAR_OPS = {
    "DynamicQuantizeMatMul", "FusedMatMul", "MatMul", "MatMulInteger", "MatMulIntegerToFloat", "MatMulNBits",
}
LAST_AXIS_OPS = {
    "DequantizeLinear", "DynamicQuantizeLinear", "QuantizeLinear", "SkipLayerNormalization",
    "SkipSimplifiedLayerNormalization", *LINEAR_OPS,
}
DEFAULT_AXES = {
    "Concat": 0, "Gather": 0, "LayerNormalization": -1, "SimplifiedLayerNormalization": -1, "Softmax": -1, "Split": 0,
}
"""The operators with an `axis` attribute, and its default."""
AXES_INPUT_INDICES = {
    "ReduceL2": 1, "ReduceMax": 1, "ReduceMean": 1, "ReduceSum": 1, "Slice": 3, "Squeeze": 1, "Unsqueeze": 1,
}
# fmt: on
LOOKUP_OPS = ("Gather", "GatherBlockQuantized")
EMBEDDING_ID_INDICES = (0, 1, 8)
"""The indices of EmbedLayerNormalization's token, token type and position ids."""

Region = dict[ir.Node, dict[int, int]]
"""Token-wise nodes, each with the result of `TokenAxes.match_operands`."""
TokenSelector = Callable[[ir.Value, int], ir.Value]
"""Takes a value and the rank that it is broadcast to, and returns the value for the selected tokens."""


def broadcast_dimensions(value: ir.Value, rank: int) -> tuple[Any, ...]:
    """Return the dimensions of `value`, after as many leading ones as make `rank` axes."""
    return (1,) * (rank - len(value.shape)) + tuple(value.shape)


def is_static(value: ir.Value) -> bool:
    return value.shape is not None and value.shape.is_static()


class TokenAxes:
    """The batch and sequence axes of a graph whose shapes `GraphRunner.annotate_shapes` has set."""

    def __init__(self, builder: GraphBuilder, tokens: ir.Value) -> None:
        """`tokens` is a graph input of shape [batch, length]."""
        self.builder, self.tokens, self.dimensions = builder, tokens, tuple(tokens.shape)

    def is_per_token(self, value: ir.Value | None) -> bool:
        """Return whether `value` has the shape [batch, length, ...], and its other axes are static."""
        if value is None or value.shape is None:
            return False
        return value.shape[:2] == self.dimensions and all(isinstance(size, int) for size in value.shape[2:])

    def match_operands(self, node: ir.Node) -> dict[int, int] | None:
        """Return the inputs of a token-wise `node` that vary by token, as {input index: broadcast rank}.

        Return None if `node` is not token-wise.
        """
        result = node.outputs[0]
        operands = {index: value for index, value in enumerate(node.inputs) if value is not None}
        if not self.is_per_token(result) or len(result.shape) < 3:
            return None
        if node.op_type in ("Expand", "Reshape"):  # `select_operands` replaces the target shape.
            del operands[1]
        varying = {index: value for index, value in operands.items() if not is_static(value)}
        if any(value.shape is None for value in varying.values()):
            return None
        if node.op_type in ELEMENTWISE_OPS or node.op_type == "Expand":
            return dict.fromkeys(varying, len(result.shape))
        if node.op_type == "EmbedLayerNormalization":
            return {index: 2 for index in varying if index in EMBEDDING_ID_INDICES}
        if not all(map(self.is_per_token, varying.values())) or not _preserves_tokens(node, list(varying)):
            return None
        return {index: len(value.shape) for index, value in varying.items()}

    def select_operands(self, node: ir.Node, operands: dict[int, int], select: TokenSelector, tokens: ir.Value) -> None:
        """Make `node` compute the tokens that `select` returns. `tokens` has the rank-2 shape of that selection."""
        for index, rank in operands.items():
            node.replace_input_with(index, select(node.inputs[index], rank))
        feature_sizes = node.outputs[0].shape[2:]
        if node.op_type == "Reshape":
            node.attributes.pop("allowzero", None)
            node.replace_input_with(1, self.builder.add_weight(np.array([0, 0, *feature_sizes])))
        elif node.op_type == "Expand":
            node.replace_input_with(1, self._add_shape(tokens, feature_sizes))

    def detach_shape_nodes(self) -> None:
        """Compute the shape of each per-token value from `tokens`, so that no Shape node reads an activation."""
        for node in iter_nodes(self.builder.graph, "Shape"):
            source = node.inputs[0]
            if self.is_per_token(source) and len(source.shape) > 2:
                bounds = node.attributes.get_int("start", 0), node.attributes.get_int("end", len(source.shape))
                shape = self._add_shape(self.tokens, source.shape[2:])
                sliced = self.builder.add_op("Slice", shape, *np.array(bounds)[:, None], dtype=INT64)
                self.builder.replace_value(node.outputs[0], sliced)

    def _add_shape(self, tokens: ir.Value, feature_sizes: tuple[int, ...]) -> ir.Value:
        token_shape = self.builder.add_op("Shape", tokens, dtype=INT64)
        return self.builder.add_op("Concat", token_shape, np.array(feature_sizes), axis=0, dtype=INT64)


def _preserves_tokens(node: ir.Node, varying_indices: list[int]) -> bool:
    """Return whether `node`, whose inputs at `varying_indices` are per-token, leaves the first two axes alone."""
    op_type, attributes = node.op_type, node.attributes
    if op_type in LOOKUP_OPS and varying_indices == [1]:
        return True
    if op_type in LINEAR_OPS:
        return varying_indices == [0] and len(node.inputs[0].shape) > 2 and not attributes.get_int("transA")
    if op_type == "Transpose":
        return tuple(attributes.get_ints("perm", ()))[:2] == (0, 1)
    if op_type in DEFAULT_AXES:
        axes = [attributes.get_int("axis", DEFAULT_AXES[op_type])]
    elif op_type in AXES_INPUT_INDICES:
        axes = get_const_array([*node.inputs, None, None][AXES_INPUT_INDICES[op_type]])
    else:
        return bool(varying_indices) and (op_type in LAST_AXIS_OPS or op_type == "Reshape")
    rank = len((node.outputs if op_type == "Unsqueeze" else node.inputs)[0].shape)
    return 0 in varying_indices and axes is not None and len(axes) > 0 and all(axis % rank >= 2 for axis in axes)
