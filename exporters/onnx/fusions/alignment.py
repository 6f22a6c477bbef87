"""Padding of a CUDA graph's sequences to a multiple of 8 with masked tokens, and slicing of its outputs to length.

cuDNN's attention accepts a bias at any length, but ONNX Runtime selects it only on Hopper and later. On other GPUs the
memory-efficient kernel requires a multiple of 8, and any other length gets no fused kernel.

The padding tokens repeat the row from its start, using an Expand and a Slice. ONNX Runtime removes those operators
when they are no-ops, so a session for an already aligned length costs at most one copy of an output.
"""

from functools import partial

import numpy as np
import onnx_ir as ir

from exporters.onnx.fusions.context import RewriteContext
from exporters.onnx.fusions.linear import is_linear
from exporters.onnx.fusions.masks import MASK_INPUT
from exporters.onnx.graph import INT64, get_producer, match_vector_operand
from exporters.spec import Arrays

LENGTH_MULTIPLE = 8
SLICE_TO_END = np.array([np.iinfo(np.int64).max])
LENGTH_AXES = ("sequence_length", "decoder_sequence_length")
RELATIVE_TOLERANCE = 1e-4


def needs_padding(context: RewriteContext) -> bool:
    """Return whether attention fusion will convert the padding mask to a bias, which requires an aligned length."""
    return (
        context.uses_padding_bias
        and not context.has_switch("disable_attention")
        and not context.has_switch("no_attention_mask")
    )


def is_padding_invariant(context: RewriteContext) -> bool:
    """Return whether masked padding tokens leave the outputs unchanged.

    They do not for a model that pools over all positions or reads the last one.
    """
    runner, graph = context.runner, context.graph
    inputs = [value for value in graph.inputs if _get_length_axes(context, value)]
    are_token_inputs = all(value.dtype == INT64 and list(_get_length_axes(context, value)) == [1] for value in inputs)
    if (
        not inputs
        or not are_token_inputs
        or MASK_INPUT not in runner.declared_shapes
        or runner.max_length % LENGTH_MULTIPLE
    ):
        return False

    feed = runner.feeds[0]
    padded_feed: Arrays = dict(feed)
    for value in inputs:
        array = feed[value.name]
        pad_widths = [(0, -size % LENGTH_MULTIPLE if axis == 1 else 0) for axis, size in enumerate(array.shape)]
        padded_feed[value.name] = np.pad(array, pad_widths, "constant" if value.name == MASK_INPUT else "wrap")
    try:
        results = runner.evaluate_values(list(graph.outputs), [feed, padded_feed])
    except Exception:  # A graph can reject the padded inputs, for example if it counts their EOS tokens.
        return False
    for value, (expected, actual) in zip(graph.outputs, results):
        axes = _get_length_axes(context, value)
        actual = actual[tuple(slice(size if axis in axes else None) for axis, size in enumerate(expected.shape))]
        max_error = RELATIVE_TOLERANCE * np.linalg.norm(expected)
        if actual.shape != expected.shape or np.linalg.norm(actual - expected) > max_error:
            return False
    return True


def pad_sequences(context: RewriteContext) -> None:
    graph = context.graph
    padders: dict[str, _AxisPadder] = {}
    input_uses = {value: value.uses() for value in graph.inputs}
    for value, uses in input_uses.items():
        for axis_name in _get_length_axes(context, value).values():
            padder = padders[axis_name] = padders.get(axis_name) or _AxisPadder(context, value)
            padded = padder.pad_mask(value) if value.name == MASK_INPUT else padder.pad_tokens(value)
            for node, index in uses:
                node.replace_input_with(index, padded)

    for index, value in enumerate(graph.outputs):
        head = _find_output_head(value)
        result = head.inputs[0] if head else value
        for axis, axis_name in _get_length_axes(context, value).items():
            result = padders[axis_name].remove_padding(result, axis)
        if head:
            head.replace_input_with(0, result)
        elif result is not value:
            graph.outputs[index] = result
            result.name, value.name = value.name, f"{value.name}_lengthened"


def _find_output_head(output: ir.Value) -> ir.Node | None:
    """Return the linear layer that produces only `output`, if any. Slicing its input avoids a copy of the logits."""
    product = output
    if operands := match_vector_operand(get_producer(output, "Add")):
        product = operands[0]
    has_no_other_uses = not output.uses() and len(product.uses()) <= 1
    return product.producer() if is_linear(product.producer()) and has_no_other_uses else None


def _get_length_axes(context: RewriteContext, value: ir.Value) -> dict[int, str]:
    """Return the names of the sequence axes of a graph input or output, by axis index."""
    axis_names = map(str, context.runner.declared_shapes[value.name])
    return {axis: name for axis, name in enumerate(axis_names) if name in LENGTH_AXES}


class _AxisPadder:
    """Pads one sequence axis. A session with a fixed shape constant-folds the shape arithmetic."""

    def __init__(self, context: RewriteContext, tokens: ir.Value) -> None:
        self.add_op = partial(context.add_op, dtype=INT64)
        self.input_length = self.add_op("Shape", tokens, start=1, end=2)
        self.pad_length = self.add_op("Mod", self.add_op("Neg", self.input_length), np.array([LENGTH_MULTIPLE]))
        self.aligned_length = self.add_op("Add", self.input_length, self.pad_length)
        self.is_aligned = self.add_op("Equal", self.pad_length, np.array([0]), dtype=ir.DataType.BOOL)

    def pad_tokens(self, value: ir.Value) -> ir.Value:
        ceil_numerator = self.add_op("Sub", self.add_op("Add", self.aligned_length, self.input_length), np.array([1]))
        repeat_count = self.add_op("Div", ceil_numerator, self.input_length)
        feature_axes = list(value.shape[2:])  # For example, a token's bounding box.
        repeats = self.add_op("Concat", np.array([1]), repeat_count, np.ones(1 + len(feature_axes), np.int64), axis=0)
        repeated = self.add_op("Expand", self.add_op("Unsqueeze", value, np.array([1])), repeats)
        flattened = self.add_op("Reshape", repeated, np.array([0, -1, *feature_axes]))
        return self._slice_prefix(self.aligned_length, flattened, axis=1)

    def pad_mask(self, value: ir.Value) -> ir.Value:
        # For an aligned length this gives a Mul by a single 1, which ONNX Runtime also removes.
        ones_length = self.add_op("Where", self.is_aligned, np.array([1]), self.input_length)
        ones = self.add_op("Expand", np.array([1]), ones_length)
        zeros = self.add_op("Expand", np.array([0]), self.pad_length)
        return self.add_op("Mul", self.pad_tokens(value), self.add_op("Concat", ones, zeros, axis=0))

    def remove_padding(self, value: ir.Value, axis: int) -> ir.Value:
        return self._slice_prefix(self.input_length, value, axis)

    def _slice_prefix(self, length: ir.Value, value: ir.Value, axis: int) -> ir.Value:
        end = self.add_op("Where", self.is_aligned, SLICE_TO_END, length)
        return self.add_op("Slice", value, np.array([0]), end, np.array([axis]), dtype=value.dtype)
