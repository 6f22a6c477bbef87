"""Rules for operators that reduce or accumulate along an axis."""

from collections.abc import Callable
from functools import partial

import tensorflow as tf

from exporters.tensorflow.rule_registry import OperatorCall, RuleResult, register_rule
from exporters.tensorflow.values import TensorValue

REDUCTIONS = (
    ("sum", "sum.dim_IntList", tf.reduce_sum),
    ("mean", "mean.dim", tf.reduce_mean),
    ("max", "amax", tf.reduce_max),
    ("min", "amin", tf.reduce_min),
    ("any", "any.dim any.dims", tf.reduce_any),
    ("all", "all.dim all.dims", tf.reduce_all),
)


def translate_full_reduction(function: Callable[..., tf.Tensor], call: OperatorCall, x: TensorValue) -> RuleResult:
    return translate_axis_reduction(function, call, x, None, False)


def translate_axis_reduction(
    function: Callable[..., tf.Tensor], call: OperatorCall, x: TensorValue, axes: int | list[int] | None, keepdim: bool
) -> RuleResult:
    axis_list = [axes] if isinstance(axes, int) else list(axes or range(x.rank))
    return function(call.get_promoted(x), axis_list, keepdims=keepdim)


for _full_overloads, _axis_overloads, _function in REDUCTIONS:
    register_rule(_full_overloads)(partial(translate_full_reduction, _function))
    register_rule(_axis_overloads)(partial(translate_axis_reduction, _function))


@register_rule("linalg_vector_norm")
def translate_vector_norm(
    call: OperatorCall, x: TensorValue, order: float, axes: list[int] | None, keepdim: bool
) -> RuleResult:
    """Compute the L2 norm in fp32, because the squares can overflow a 16-bit type."""
    call.require_supported(order == 2, f"ord={order}")
    values = call.get_tensor(x)
    sum_of_squares = tf.reduce_sum(tf.square(tf.cast(values, tf.float32)), axes, keepdims=keepdim)
    return tf.cast(tf.sqrt(sum_of_squares), values.dtype)


@register_rule("argmax")
def translate_argmax(call: OperatorCall, x: TensorValue, axis: int | None, keepdim: bool) -> RuleResult:
    call.require_supported(axis is not None, "dim=None")
    indices = tf.argmax(call.get_tensor(x), axis, tf.int64)
    return tf.expand_dims(indices, axis) if keepdim else indices


@register_rule("max.dim")
def translate_max_dim(call: OperatorCall, x: TensorValue, axis: int, keepdim: bool) -> RuleResult:
    return [tf.reduce_max(call.get_tensor(x), axis, keepdims=keepdim), translate_argmax(call, x, axis, keepdim)]


@register_rule("cumsum")
def translate_cumsum(call: OperatorCall, x: TensorValue, axis: int) -> RuleResult:
    return tf.cumsum(call.get_promoted(x), axis)
