"""Rules for operators that create a tensor with an input-dependent size. Fixed-size ones are constant-folded."""

from functools import partial
from typing import Any

import tensorflow as tf

from exporters.tensorflow.rule_registry import OperatorCall, RuleResult, register_rule
from exporters.tensorflow.values import TensorValue


@register_rule("full full_like fill.Scalar fill.Tensor")
def translate_full(call: OperatorCall, _sizes: Any, fill_value: Any) -> RuleResult:
    return tf.broadcast_to(call.get_promoted(fill_value), call.shape) if call.sizes else call.get_promoted(fill_value)


@register_rule("new_full")
def translate_new_full(call: OperatorCall, _template: TensorValue, sizes: Any, fill_value: Any) -> RuleResult:
    return translate_full(call, sizes, fill_value)


def translate_constant_fill(fill_value: int, call: OperatorCall, sizes: Any) -> RuleResult:
    return translate_full(call, sizes, fill_value)


def translate_new_constant_fill(fill_value: int, call: OperatorCall, _template: TensorValue, sizes: Any) -> RuleResult:
    return translate_full(call, sizes, fill_value)


for _name, _fill_value in (("zeros", 0), ("empty", 0), ("ones", 1)):
    register_rule(f"{_name} {_name}_like")(partial(translate_constant_fill, _fill_value))
    register_rule(f"new_{_name}")(partial(translate_new_constant_fill, _fill_value))


@register_rule("scalar_tensor")
def translate_scalar_tensor(call: OperatorCall, number: Any) -> RuleResult:
    return call.get_promoted(number)


@register_rule("arange")
def translate_arange(call: OperatorCall, _end: Any) -> RuleResult:
    return tf.cast(tf.range(call.get_scalar(call.sizes[0])), call.dtype)


@register_rule("arange.start")
def translate_arange_start(call: OperatorCall, start: Any, end: Any) -> RuleResult:
    return translate_arange(call, end) + call.get_promoted(start)


@register_rule("arange.start_step")
def translate_arange_step(call: OperatorCall, start: Any, end: Any, step: Any) -> RuleResult:
    return translate_arange(call, end) * call.get_promoted(step) + call.get_promoted(start)


def _get_diagonal_offsets(call: OperatorCall) -> tf.Tensor:
    """Return column index minus row index for each element of the result's last two axes."""
    rows, columns = (tf.range(call.get_scalar(size)) for size in call.sizes[-2:])
    return columns - tf.expand_dims(rows, 1)


@register_rule("eye")
def translate_eye(call: OperatorCall, _size: Any) -> RuleResult:
    return tf.cast(tf.equal(_get_diagonal_offsets(call), 0), call.dtype)


@register_rule("triu")
def translate_triu(call: OperatorCall, x: TensorValue, diagonal: Any) -> RuleResult:
    return tf.where(_get_diagonal_offsets(call) >= call.get_scalar(diagonal), call.get_tensor(x), call.get_promoted(0))


@register_rule("tril")
def translate_tril(call: OperatorCall, x: TensorValue, diagonal: Any) -> RuleResult:
    return tf.where(_get_diagonal_offsets(call) <= call.get_scalar(diagonal), call.get_tensor(x), call.get_promoted(0))
