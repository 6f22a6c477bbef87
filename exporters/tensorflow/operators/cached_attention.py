"""Rules for a decoder's self-attention over its KV cache, and its cross-attention over the encoder's keys."""

import tensorflow as tf

from exporters.tensorflow.rule_registry import OperatorCall, RuleResult, register_rule
from exporters.tensorflow.values import TensorValue, get_tensorflow_dtype

MASK_VALUE = -1e30


@register_rule("cached_attention", "exporters")
def translate_cached_attention(
    call: OperatorCall,
    query: TensorValue,
    key: TensorValue,
    value: TensorValue,
    keys: TensorValue,
    values: TensorValue,
    positions: TensorValue,
    lengths: TensorValue,
    scale: float,
    window: int,
    softcap: float,
    bias: TensorValue | None,
    sinks: TensorValue | None,
) -> RuleResult:
    def cast_to_query_dtype(operand: TensorValue) -> tf.Tensor:
        return call.builder.get_tensor(operand, get_tensorflow_dtype(query.torch_dtype, call.float_type))

    cache_positions = tf.cast(call.get_tensor(positions), tf.int32)
    rows, heads = tf.range(tf.shape(cache_positions)[0])[:, None, None], tf.range(key.sizes[1])[None, :, None]
    zeros = 0 * (rows + heads + cache_positions[:, None])
    indices = tf.stack([zeros + rows, zeros + heads, zeros + cache_positions[:, None]], -1)
    cache = [
        tf.tensor_scatter_nd_update(cast_to_query_dtype(cached), indices, cast_to_query_dtype(update))
        for cached, update in ((keys, key), (values, value))
    ]

    distance = cache_positions[:, None, :, None] - tf.range(tf.shape(cache[0])[2])
    mask = (distance >= 0) & (distance < window) if window else distance >= 0
    scores = _compute_scores(cast_to_query_dtype(query), cache[0], scale)
    if softcap:
        scores = tf.tanh(scores / softcap) * softcap
    if bias:
        scores += tf.cast(cast_to_query_dtype(bias), tf.float32)
    scores += tf.where(mask, 0.0, MASK_VALUE)
    if sinks:
        sink_scores = tf.cast(cast_to_query_dtype(sinks), tf.float32)[:, None, None] + tf.zeros_like(scores[..., :1])
        scores = tf.concat([scores, sink_scores], -1)
    weights = tf.nn.softmax(scores)
    return [_apply_attention_weights(weights[..., :-1] if sinks else weights, cache[1]), *cache]


@register_rule("cross_attention", "exporters")
def translate_cross_attention(
    call: OperatorCall,
    query: TensorValue,
    keys: TensorValue,
    values: TensorValue,
    lengths: TensorValue | None,
    scale: float,
) -> RuleResult:
    scores = _compute_scores(call.get_promoted(query), call.get_promoted(keys), scale)
    if lengths:
        mask = tf.range(tf.shape(scores)[3]) < tf.cast(call.get_tensor(lengths), tf.int32)[:, None, None, None]
        scores += tf.where(mask, 0.0, MASK_VALUE)
    return _apply_attention_weights(tf.nn.softmax(scores), call.get_promoted(values))


def _compute_scores(query: tf.Tensor, keys: tf.Tensor, scale: float) -> tf.Tensor:
    """Return fp32 scores of shape [rows, heads, tokens, keys]. Query heads that share a KV head use one product."""
    row_count, token_count = tf.shape(query)[0], tf.shape(query)[2]
    grouped = tf.reshape(query, [row_count, keys.shape[1], -1, keys.shape[3]])
    scores = tf.cast(tf.matmul(grouped, keys, transpose_b=True), tf.float32) * scale
    return tf.reshape(scores, [row_count, query.shape[1], token_count, tf.shape(keys)[2]])


def _apply_attention_weights(weights: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    """Return the weighted sum of values, with shape [rows, tokens, heads * head_size]."""
    row_count, token_count = tf.shape(weights)[0], tf.shape(weights)[2]
    head_count, head_size = weights.shape[1], values.shape[3]
    grouped = tf.reshape(tf.cast(weights, values.dtype), [row_count, values.shape[1], -1, tf.shape(values)[2]])
    context = tf.reshape(tf.matmul(grouped, values), [row_count, head_count, token_count, head_size])
    return tf.reshape(tf.transpose(context, (0, 2, 1, 3)), [row_count, token_count, head_count * head_size])
