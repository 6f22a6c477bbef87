"""Rules for mixture-of-experts routing: top-k, sorting, and the product of each row with its expert's weights."""

import tensorflow as tf

from exporters.tensorflow.rule_registry import OperatorCall, RuleResult, register_rule
from exporters.tensorflow.values import TensorLayout, TensorValue, get_tensorflow_dtype

TILE_ROWS = 32


@register_rule("topk")
def translate_topk(
    call: OperatorCall, x: TensorValue, count: int, axis: int, largest: bool, _sorted: bool
) -> RuleResult:
    call.require_supported(axis % x.rank == x.rank - 1, f"dim={axis}")
    data = call.get_tensor(x)
    data = data if data.dtype.is_floating else tf.cast(data, tf.int32)  # XLA's top_k does not support int64.
    values, indices = tf.math.top_k(data if largest else -data, call.get_scalar(count))
    return [
        tf.cast(values if largest else -values, get_tensorflow_dtype(x.torch_dtype, call.float_type)),
        tf.cast(indices, tf.int64),
    ]


@register_rule("sort")
def translate_sort(call: OperatorCall, x: TensorValue, axis: int, descending: bool) -> RuleResult:
    return translate_topk(call, x, x.sizes[-1], axis, descending, True)


@register_rule("routed_product", namespace="exporters")
def translate_routed_product(
    call: OperatorCall, rows: TensorValue, experts: TensorValue, matrices: list[TensorValue]
) -> RuleResult:
    data, expert_indices = call.get_promoted(rows), call.builder.get_tensor(experts, tf.int32)
    weights = [call.get_promoted(matrix) for matrix in matrices]
    expert_mask = tf.equal(tf.expand_dims(expert_indices, 1), tf.range(len(weights)))
    row_counts = tf.reduce_sum(tf.cast(expert_mask, tf.int32), 0)
    if call.builder.matmul_layout is TensorLayout.DEFAULT:  # For ONNX: the pattern that its quantization matches.
        parts = tf.split(data, row_counts, num=len(weights))
        return call.builder.reshape_tensor(tf.concat(list(map(tf.matmul, parts, weights)), 0), call.sizes)
    result, start = tf.zeros(call.shape, call.dtype), tf.constant(0)
    for matrix, end in zip(weights, tf.unstack(tf.cumsum(row_counts), len(weights))):
        result, start = _multiply_rows(result, data, matrix, start, end), end
    return call.builder.reshape_tensor(result, call.sizes)


def _multiply_rows(
    result: tf.Tensor, data: tf.Tensor, matrix: tf.Tensor, start: tf.Tensor, end: tf.Tensor
) -> tf.Tensor:
    """Fill rows start to end of `result` in fixed-size tiles: XLA needs sizes that do not depend on the routing."""

    def multiply_tile(tile_start: tf.Tensor, partial_result: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        row_indices = tf.minimum(tile_start + tf.range(TILE_ROWS), end - 1)
        product = tf.matmul(tf.gather(data, row_indices), matrix)
        updated = tf.tensor_scatter_nd_update(partial_result, tf.expand_dims(row_indices, 1), product)
        return tile_start + TILE_ROWS, updated

    return tf.while_loop(lambda tile_start, _: tile_start < end, multiply_tile, (start, result))[1]
