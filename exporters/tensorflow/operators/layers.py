"""Rules for matrix products, normalization and attention, in the patterns that TensorFlow's graph optimizer fuses."""

import math
from typing import Any

import numpy as np
import tensorflow as tf
import torch

from exporters.tensorflow.rule_registry import OperatorCall, RuleResult, register_rule
from exporters.tensorflow.values import LayoutTensor, TensorLayout, TensorValue

MASK_VALUE = float(np.finfo(np.float32).min)


@register_rule("linear")
def translate_linear(call: OperatorCall, x: TensorValue, weight: TensorValue, bias: TensorValue | None) -> RuleResult:
    constant = weight.constant
    call.require_supported(constant is not None and weight.rank == 2, "a weight that is not a constant matrix")
    assert constant is not None
    return _emit_dense(call, x, weight.get_or_create("transposed", lambda: TensorValue.from_constant(constant.T)), bias)


@register_rule("addmm")
def translate_addmm(call: OperatorCall, bias: TensorValue, x: TensorValue, weight: TensorValue) -> RuleResult:
    if weight.constant is not None and bias.sizes == weight.sizes[1:]:
        return _emit_dense(call, x, weight, bias)
    return translate_matmul(call, x, weight) + call.get_promoted(bias)


def _emit_dense(call: OperatorCall, x: TensorValue, weight: TensorValue, bias: TensorValue | None) -> RuleResult:
    call.require_supported(x.rank > 1, "a vector as its input")
    layout = call.builder.matmul_layout
    rows, matrix = call.get_promoted(x, layout), call.get_promoted(weight)
    product = tf.matmul(rows, matrix)
    if bias is None:
        return LayoutTensor(product, layout)
    return LayoutTensor(tf.nn.bias_add(product, call.get_promoted(bias)), layout)


@register_rule("matmul mm bmm")
def translate_matmul(call: OperatorCall, left: TensorValue, right: TensorValue) -> RuleResult:
    call.require_supported(min(left.rank, right.rank) > 1, "a vector as an operand")
    # Do not use MatMul: the engine configures oneDNN to treat that operator's second operand as constant.
    return tf.raw_ops.BatchMatMulV2(x=call.get_promoted(left), y=call.get_promoted(right))


@register_rule("baddbmm")
def translate_baddbmm(
    call: OperatorCall, bias: TensorValue, left: TensorValue, right: TensorValue, beta: float, alpha: float
) -> RuleResult:
    product = translate_matmul(call, left, right) * call.get_promoted(alpha)
    return product + call.get_promoted(bias) * call.get_promoted(beta) if beta else product


@register_rule("einsum")
def translate_einsum(call: OperatorCall, equation: str, operands: list[TensorValue]) -> RuleResult:
    return tf.einsum(equation, *map(call.get_promoted, operands))


@register_rule("embedding")
def translate_embedding(call: OperatorCall, weight: TensorValue, ids: TensorValue, _padding_index: int) -> RuleResult:
    """The padding index affects only gradients."""
    return tf.gather(call.get_promoted(weight), call.get_tensor(ids))


@register_rule("gelu")
def translate_gelu(call: OperatorCall, x: TensorValue, approximate: str) -> RuleResult:
    features = call.get_promoted(x, x.layout)
    result = tf.nn.gelu(features, approximate=approximate == "tanh")
    call.add_composite("Gelu", [features], result, approximate=approximate)
    return LayoutTensor(result, x.layout)


@register_rule("softmax.int _softmax")
def translate_softmax(call: OperatorCall, x: TensorValue, axis: int) -> RuleResult:
    return tf.nn.softmax(call.get_promoted(x), None if axis % x.rank == x.rank - 1 else axis)


@register_rule("layer_norm")
def translate_layer_norm(
    call: OperatorCall,
    x: TensorValue,
    sizes: list[int],
    weight: TensorValue | None,
    bias: TensorValue | None,
    eps: float,
) -> RuleResult:
    layout = TensorLayout.ROWS if x.layout is TensorLayout.ROWS and len(sizes) == 1 else TensorLayout.DEFAULT
    data = call.builder.get_tensor(x, tf.float32, layout)
    scale = call.builder.get_tensor(weight or TensorValue.from_constant(torch.ones(sizes)), tf.float32)
    shift = call.builder.get_tensor(bias or TensorValue.from_constant(torch.zeros(sizes)), tf.float32)
    rank = len(data.shape)
    result = _normalize_tensor(data, list(range(rank - len(sizes), rank)), scale, shift, eps)
    call.add_composite("LayerNormalization", [data, scale, shift], result, axis=-len(sizes), epsilon=eps)
    return LayoutTensor(tf.cast(result, call.dtype), layout)


@register_rule("group_norm")
def translate_group_norm(
    call: OperatorCall, x: TensorValue, groups: int, weight: TensorValue | None, bias: TensorValue | None, eps: float
) -> RuleResult:
    builder, (batch, channels, *spatial_sizes) = call.builder, x.sizes
    group_shape = (groups, channels // groups)
    data = builder.reshape_tensor(
        builder.get_tensor(x, tf.float32, TensorLayout.CHANNELS_LAST), (batch, math.prod(spatial_sizes), *group_shape)
    )
    scale = tf.reshape(builder.get_tensor(weight, tf.float32), group_shape) if weight else None
    shift = tf.reshape(builder.get_tensor(bias, tf.float32), group_shape) if bias else None
    result = builder.reshape_tensor(
        _normalize_tensor(data, [1, 3], scale, shift, eps), (batch, *spatial_sizes, channels)
    )
    return LayoutTensor(tf.cast(result, call.dtype), TensorLayout.CHANNELS_LAST)


def _normalize_tensor(data: tf.Tensor, axes: list[int], scale: Any, shift: Any, eps: float) -> tf.Tensor:
    """Avoid `tf.nn.moments` with `tf.nn.batch_normalization`: oneDNN fuses that pair with a different epsilon."""
    centered = data - tf.reduce_mean(data, axes, keepdims=True)
    variance = tf.reduce_mean(tf.square(centered), axes, keepdims=True)
    result = centered * tf.math.rsqrt(variance + eps)
    result = result if scale is None else result * scale
    return result if shift is None else result + shift


@register_rule("scaled_dot_product_attention")
def translate_attention(
    call: OperatorCall,
    query: TensorValue,
    key: TensorValue,
    value: TensorValue,
    mask: TensorValue | None,
    dropout: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> RuleResult:
    call.require_supported(not dropout, f"dropout_p={dropout}")
    keys, values = call.get_promoted(key), call.get_promoted(value)
    if enable_gqa:
        kv_head_indices = np.arange(query.sizes[-3]) // (query.sizes[-3] // key.sizes[-3])
        keys, values = (tf.gather(x, kv_head_indices, axis=key.rank - 3) for x in (keys, values))
    scores = tf.raw_ops.BatchMatMulV2(x=call.get_promoted(query), y=keys, adj_y=True)
    scores *= call.get_promoted(query.sizes[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        rows, columns = (tf.range(call.get_scalar(x.sizes[-2])) for x in (query, key))
        scores += _mask_to_bias(call, tf.expand_dims(rows, 1) >= columns)
    if mask and mask.torch_dtype == torch.bool:
        scores += mask.get_or_create(("bias", call.dtype), lambda: _mask_to_bias(call, call.get_tensor(mask)))
    elif mask:
        scores += call.get_promoted(mask)
    attended = tf.raw_ops.BatchMatMulV2(x=tf.nn.softmax(scores), y=values)
    if call.has_local_attention and mask and mask.torch_dtype == torch.bool:  # A fully masked query returns zeros.
        has_unmasked_key = mask.get_or_create(
            ("sees", call.dtype), lambda: tf.reduce_any(call.get_tensor(mask), -1, keepdims=True)
        )
        return attended * tf.cast(has_unmasked_key, attended.dtype)
    return attended


def _mask_to_bias(call: OperatorCall, mask: tf.Tensor) -> tf.Tensor:
    return tf.where(mask, call.get_promoted(0.0), call.get_promoted(MASK_VALUE))
