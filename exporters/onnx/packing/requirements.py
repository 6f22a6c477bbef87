"""The conditions under which a graph can be packed. Each check raises `Unsupported` with the reason."""

import math

import numpy as np
import onnx_ir as ir

from exporters.onnx.fusions.masks import MASK_INPUT
from exporters.onnx.graph_runner import GraphRunner
from exporters.onnx.token_wise import LINEAR_OPS, is_static
from exporters.spec import Unsupported

PREFIX = "this model cannot be packed"
WEIGHTED_OPS = {*LINEAR_OPS, "Attention", "Conv", "Einsum", "Gemm", "QAttention"}
RELATIVE_TOLERANCE = 1e-3
REAL_TOKEN_COUNT = 3


def require_packable(runner: GraphRunner) -> None:
    """Check a floating-point graph. With one quantization scale per tensor, every output would depend on padding."""
    inputs = {value.name: value for value in runner.model.graph.inputs}
    if "input_ids" not in inputs:
        raise Unsupported(f"{PREFIX}: it has no input_ids, and only the tokens of a text are packed")
    if "decoder_input_ids" in inputs:
        raise Unsupported(f"{PREFIX}: it has a decoder, and only encoders are packed")
    if MASK_INPUT not in inputs:
        raise Unsupported(f"{PREFIX}: it has no {MASK_INPUT} input to mark the padding; try -i 2")
    mask = inputs[MASK_INPUT]
    if len(mask.shape) != 2 or not all(map(mask.shape.is_dynamic, range(2))):
        raise Unsupported(f"{PREFIX}: its {MASK_INPUT} must have two dynamic axes, batch and length")
    _require_padding_independence(runner)


def _require_padding_independence(runner: GraphRunner) -> None:
    """Check that no output for a real token or a whole row depends on padded positions, which packing changes."""
    feed, outputs = dict(runner.feeds[-1]), list(runner.model.graph.outputs)
    is_real = np.ones(feed[MASK_INPUT].shape, bool)
    is_real[1:, REAL_TOKEN_COUNT:] = False
    feed[MASK_INPUT] = is_real.astype(feed[MASK_INPUT].dtype)
    input_ids = feed["input_ids"]
    other_feed = feed | {"input_ids": np.where(is_real, input_ids, np.roll(input_ids, 1, axis=0))}
    for output, results in zip(outputs, runner.evaluate_values(outputs, [feed, other_feed])):
        expected, actual = (result[is_real] if result.shape[:2] == is_real.shape else result for result in results)
        if np.linalg.norm(actual - expected) > RELATIVE_TOLERANCE * np.linalg.norm(expected):
            raise Unsupported(f"{PREFIX}: its output {output.name} depends on the tokens at padded positions")


def require_packed_weights(padded_nodes: list[ir.Node], mask: ir.Value) -> None:
    """Check that none of `padded_nodes` multiplies every position of the batch by a weight."""
    position_counts = _count_dynamic_elements(mask)
    for node in padded_nodes:
        operands = node.inputs[:2] if node.op_type in WEIGHTED_OPS else ()
        if any(map(is_static, operands)) and position_counts in map(_count_dynamic_elements, operands):
            raise Unsupported(f"{PREFIX}: one of its {node.op_type} operators needs the padded layout")


def _count_dynamic_elements(value: ir.Value) -> list[int]:
    """Return the product of the dynamic dimensions in each probe feed. `annotate_shapes` names them by their sizes."""
    sizes = [map(int, str(size).split("x")) for size in value.shape or () if not isinstance(size, int)]
    return [math.prod(feed_sizes) for feed_sizes in zip(*sizes)]
