"""Fusion of softmax(scale * Q K' + masks) V into Attention, with its three projections, or else MultiHeadAttention."""

from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from exporters.onnx.fusions.context import RewriteContext
from exporters.onnx.fusions.linear import match_qkv_projections
from exporters.onnx.fusions.masks import MASK_THRESHOLD, MaskConverter, ScoreTerm
from exporters.onnx.graph import (
    get_const_array,
    get_const_scalar,
    get_operand_orders,
    get_producer,
    get_sole_consumer,
    iter_nodes,
    match_scalar_operand,
    split_bias,
)
from exporters.spec import Precision

SWAP_HEADS_PERM = (0, 2, 1, 3)
"""Transposes between [batch, heads, length, size] and [batch, length, heads, size]."""
KEY_PERM = (0, 3, 1, 2)
"""Transposes [batch, heads, size, length] to [batch, length, heads, size]."""


@dataclass
class AttentionScores:
    """A Softmax's input: `scale` times the query-key `matmul`, plus `terms`."""

    matmul: ir.Node
    scale: float
    terms: list[ScoreTerm] = field(default_factory=list)


def fuse_attention(context: RewriteContext) -> None:
    mask_converter = MaskConverter(context)
    for softmax in iter_nodes(context.graph, "Softmax"):
        weights = softmax.outputs[0]
        value_matmul, scores = get_sole_consumer(weights, "MatMul"), _match_scores(softmax.inputs[0], 1.0, depth=6)
        if (
            not scores
            or not value_matmul
            or value_matmul.inputs[0] is not weights
            or softmax.attributes.get_int("axis", -1) not in (-1, 3)
        ):
            continue
        operands = [*scores.matmul.inputs, value_matmul.inputs[1]]
        is_broadcast = any(len(operand.shape) != 4 or operand.shape[:2] != weights.shape[:2] for operand in operands)
        if not is_broadcast and scores.matmul.outputs[0].shape == weights.shape and isinstance(weights.shape[1], int):
            fused = _add_fused_attention(context, mask_converter, scores, value_matmul)
            _replace_attention_output(context, value_matmul.outputs[0], fused)


def _match_scores(value: ir.Value, factor: float, depth: int) -> AttentionScores | None:
    """Walk back from the Softmax's input to the query-key MatMul, collecting the scale and the additive terms."""
    node = value.producer()
    if node is None or depth == 0 or len(value.uses()) > 1:
        return None
    if node.op_type == "MatMul":
        return AttentionScores(node, factor)
    if (scaling := _split_scale(value))[0] is not value:
        return _match_scores(scaling[0], factor * scaling[1], depth - 1)
    candidates = []
    if node.op_type == "Add":
        candidates = [(operand, ScoreTerm(addend, factor)) for operand, addend in get_operand_orders(node)]
    elif node.op_type == "Where":
        condition, *branches = node.inputs
        branch_orders = zip(branches, branches[::-1], (True, False))
        candidates = [
            (operand, ScoreTerm(condition, masked_when))
            for fill, operand, masked_when in branch_orders
            if (get_const_scalar(fill) or 0) < MASK_THRESHOLD
        ]
    for operand, term in candidates:
        if scores := _match_scores(operand, factor, depth - 1):
            scores.terms.append(term)
            return scores
    return None


def _split_scale(value: ir.Value) -> tuple[ir.Value, float]:
    """Return (operand, factor) if `value` is a Mul or Div by a positive scalar, else (value, 1.0)."""
    divide = get_producer(value, "Div")
    divisor = divide and get_const_scalar(divide.inputs[1])
    scaling = (
        (divide.inputs[0], 1 / divisor) if divide and divisor else match_scalar_operand(get_producer(value, "Mul"))
    )
    return scaling if scaling and scaling[1] > 0 else (value, 1.0)


def _to_token_layout(
    context: RewriteContext, value: ir.Value, perm: tuple[int, ...], extract_scale: bool
) -> tuple[ir.Value, float]:
    """Return `value` as [batch, length, heads * size], and the scalar factor removed from it if `extract_scale`.

    `perm` transposes `value` to [batch, length, heads, size].
    """
    factor = 1.0
    while True:
        operand, scale = _split_scale(value) if extract_scale else (value, 1.0)
        if transpose := get_producer(operand, "Transpose"):
            perm = tuple(transpose.attributes.get_ints("perm")[axis] for axis in perm)
            operand = transpose.inputs[0]
        if operand is value:
            break
        value, factor = operand, factor * scale
    head_split = get_producer(value, "Reshape")
    if (
        perm == (0, 1, 2, 3)
        and head_split
        and len(head_split.inputs[0].shape) == 3
        and head_split.inputs[0].shape[:2] == value.shape[:2]
    ):
        operand, scale = _split_scale(head_split.inputs[0]) if extract_scale else (head_split.inputs[0], 1.0)
        return operand, factor * scale
    transposed = value if perm == (0, 1, 2, 3) else context.add_op("Transpose", value, perm=perm)
    return context.add_op("Reshape", transposed, np.array([0, 0, -1])), factor


def _add_fused_attention(
    context: RewriteContext, mask_converter: MaskConverter, scores: AttentionScores, value_matmul: ir.Node
) -> ir.Value:
    query, query_factor = _to_token_layout(context, scores.matmul.inputs[0], SWAP_HEADS_PERM, True)
    key, key_factor = _to_token_layout(context, scores.matmul.inputs[1], KEY_PERM, True)
    value, _ = _to_token_layout(context, value_matmul.inputs[1], SWAP_HEADS_PERM, False)
    scores_shape = scores.matmul.outputs[0].shape
    attributes = {"num_heads": scores_shape[1], "scale": scores.scale * query_factor * key_factor}
    # Projections inside the Attention operator can be neither quantized nor run on packed tokens.
    needs_projections = context.spec.precision == Precision.INT8 or context.spec.is_packed
    can_merge = not needs_projections and not context.has_switch("use_multi_head_attention")
    if can_merge and value.shape == query.shape and (qkv := match_qkv_projections((query, key, value))):
        masks = mask_converter.convert_terms(scores.terms, qkv.source, qkv.source, scores_shape)
        cache_key = tuple((part.weight, part.columns.start) for part in qkv.parts)
        weight = context.add_shared_weight(cache_key, qkv.concatenate_matrices, qkv.weight_shape, ir.DataType.FLOAT)
        inputs = [qkv.source, weight, qkv.concatenate_biases(), masks.padding, None, masks.bias]
        return context.add_op("com.microsoft::Attention", *inputs, unidirectional=int(masks.causal), **attributes)
    operands, biases = zip(*map(split_bias, (query, key, value)))
    if None in biases:
        operands, bias = (query, key, value), None
    else:
        bias = np.concatenate([get_const_array(operand_bias) for operand_bias in biases])
    masks = mask_converter.convert_terms(scores.terms, operands[0], operands[1], scores_shape)
    inputs = [*operands, bias, masks.padding, masks.bias]
    return context.add_op("com.microsoft::MultiHeadAttention", *inputs, unidirectional=int(masks.causal), **attributes)


def _skip_noop_reshapes(value: ir.Value) -> ir.Value:
    """Follow `value` through Reshapes that keep its shape, which the exporter adds after some MatMuls."""
    while (reshape := get_sole_consumer(value, "Reshape")) and reshape.outputs[0].shape == value.shape:
        value = reshape.outputs[0]
    return value


def _replace_attention_output(context: RewriteContext, unfused: ir.Value, fused: ir.Value) -> None:
    """Replace `unfused`, which is [batch, heads, length, size], with `fused`, whose heads are already merged.

    Nearly every model merges the heads next, in which case that Transpose and Reshape are replaced too.
    """
    batch_size, head_count, length, head_size = unfused.shape
    transpose = get_sole_consumer(_skip_noop_reshapes(unfused), "Transpose")
    if transpose and tuple(transpose.attributes.get_ints("perm")) != SWAP_HEADS_PERM:
        transpose = None
    head_merge = transpose and get_sole_consumer(transpose.outputs[0], "Reshape")
    if head_merge and head_merge.outputs[0].shape == ir.Shape([batch_size, length, head_count * head_size]):
        context.replace_value(head_merge.outputs[0], fused)
        return
    split_heads = context.add_op("Reshape", fused, np.array([0, 0, head_count, head_size]))
    if transpose:  # GPT-2 merges the batch and length axes as well.
        context.replace_value(transpose.outputs[0], split_heads)
    else:
        context.replace_value(unfused, context.add_op("Transpose", split_heads, perm=SWAP_HEADS_PERM))
