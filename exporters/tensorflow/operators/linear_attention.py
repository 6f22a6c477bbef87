"""The rule for a decoder's recurrent layers: a loop over the tokens."""

import tensorflow as tf

from exporters.tensorflow.rule_registry import OperatorCall, RuleResult, register_rule
from exporters.tensorflow.values import TensorValue


@register_rule("linear_attention", "exporters")
def translate_linear_attention(
    call: OperatorCall,
    query: TensorValue,
    key: TensorValue,
    value: TensorValue,
    decay: TensorValue,
    beta: TensorValue | None,
    state: TensorValue,
) -> RuleResult:
    def to_token_major(operand: TensorValue) -> tf.Tensor:
        return tf.transpose(call.builder.get_tensor(operand, tf.float32), (1, 0, *range(2, operand.rank)))

    group_size = value.sizes[2] // key.sizes[2]
    queries, keys = (tf.repeat(to_token_major(operand), group_size, 2)[..., None] for operand in (query, key))
    values, decay_factors = to_token_major(value)[..., None, :], tf.exp(to_token_major(decay))[..., None]
    betas = to_token_major(beta)[..., None, None] if beta else None
    token_count = tf.shape(values)[0]

    def advance_token(index: tf.Tensor, matrix: tf.Tensor, outputs: tf.TensorArray) -> tuple[tf.Tensor, ...]:
        decayed, update = matrix * decay_factors[index], values[index]
        if betas is not None:
            update = betas[index] * (update - tf.reduce_sum(keys[index] * decayed, 2, keepdims=True))
        updated = tf.ensure_shape(decayed + keys[index] * update, matrix.shape)
        return index + 1, updated, outputs.write(index, tf.reduce_sum(queries[index] * updated, 2))

    loop_values = (0, call.builder.get_tensor(state, tf.float32), tf.TensorArray(tf.float32, token_count))
    _, present, outputs = tf.while_loop(lambda index, *_: index < token_count, advance_token, loop_values)
    output = call.builder.reshape_tensor(tf.transpose(outputs.stack(), (1, 0, 2, 3)), value.sizes)
    return [tf.cast(output, call.float_type), present]
