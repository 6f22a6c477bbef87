"""Rules for elementwise operators, which can run in the layout that their operands already have."""

from collections.abc import Callable
from functools import partial
from typing import Any

import tensorflow as tf
import torch

from exporters.tensorflow.rule_registry import OperatorCall, RuleResult, register_rule
from exporters.tensorflow.values import LayoutTensor, TensorLayout, TensorValue

UNARY = {
    "abs": tf.abs,
    "ceil": tf.math.ceil,
    "cos": tf.cos,
    "erf": tf.math.erf,
    "exp": tf.exp,
    "floor": tf.floor,
    "log": tf.math.log,
    "neg": tf.negative,
    "reciprocal": lambda x: 1 / x,
    "relu": tf.nn.relu,
    "rsqrt": tf.math.rsqrt,
    "sigmoid": tf.sigmoid,
    "sign": tf.sign,
    "silu": lambda x: x * tf.sigmoid(x),
    "sin": tf.sin,
    "softplus": tf.math.softplus,
    "sqrt": tf.sqrt,
    "tanh": tf.tanh,
}
BINARY = {
    "add.Tensor add.Scalar": tf.add,
    "sub.Tensor sub.Scalar": tf.subtract,
    "rsub.Tensor rsub.Scalar": lambda x, y: y - x,
    "mul.Tensor mul.Scalar": tf.multiply,
    "div.Tensor div.Scalar": tf.realdiv,
    "floor_divide": tf.math.floordiv,
    "remainder.Tensor remainder.Scalar": tf.math.floormod,
    "pow.Tensor_Tensor pow.Tensor_Scalar pow.Scalar": tf.pow,
    "minimum min.other clamp_max": tf.minimum,
    "maximum max.other clamp_min": tf.maximum,
}
LOGICAL = {
    "__and__.Tensor bitwise_and.Tensor logical_and": tf.logical_and,
    "__or__.Tensor bitwise_or.Tensor logical_or": tf.logical_or,
}
BOOLEAN_EQUIVALENTS = {tf.add: tf.logical_or, tf.multiply: tf.logical_and}
COMPARISONS = {
    "eq": tf.equal,
    "ne": tf.not_equal,
    "lt": tf.less,
    "le": tf.less_equal,
    "gt": tf.greater,
    "ge": tf.greater_equal,
}


def _select_layout(call: OperatorCall, *operands: Any) -> TensorLayout:
    """Return the first non-default layout among operands, or DEFAULT if any operand must be broadcast."""
    tensors = [x for x in operands if isinstance(x, TensorValue) and x.rank]
    if any(x.sizes != call.sizes for x in tensors):
        return TensorLayout.DEFAULT
    return next((x.layout for x in tensors if x.layout is not TensorLayout.DEFAULT), TensorLayout.DEFAULT)


def _apply_elementwise(call: OperatorCall, function: Callable[..., tf.Tensor], *operands: Any) -> LayoutTensor:
    layout = _select_layout(call, *operands)
    return LayoutTensor(function(*(call.get_promoted(x, layout) for x in operands)), layout)


def translate_unary(function: Callable[..., tf.Tensor], call: OperatorCall, x: TensorValue) -> RuleResult:
    return _apply_elementwise(call, function, x)


def translate_binary(function: Callable[..., tf.Tensor], call: OperatorCall, left: Any, right: Any) -> RuleResult:
    if call.dtype == tf.bool:
        call.require_supported(function in BOOLEAN_EQUIVALENTS, "Boolean operands")
        function = BOOLEAN_EQUIVALENTS[function]
    return _apply_elementwise(call, function, left, right)


def translate_logical(
    function: Callable[..., tf.Tensor], call: OperatorCall, left: TensorValue, right: TensorValue
) -> RuleResult:
    call.require_supported(call.dtype == tf.bool, "integer operands")
    return _apply_elementwise(call, function, left, right)


def translate_comparison(
    function: Callable[..., tf.Tensor], call: OperatorCall, left: TensorValue, right: Any
) -> RuleResult:
    has_float_operand = any(
        x.torch_dtype.is_floating_point if isinstance(x, TensorValue) else isinstance(x, float) for x in (left, right)
    )
    return function(*(call.builder.get_tensor(x, tf.float32 if has_float_operand else tf.int64) for x in (left, right)))


for _translate, _functions in ((translate_unary, UNARY), (translate_binary, BINARY), (translate_logical, LOGICAL)):
    for _names, _function in _functions.items():
        register_rule(_names)(partial(_translate, _function))
for _name, _function in COMPARISONS.items():
    register_rule(f"{_name}.Tensor {_name}.Scalar")(partial(translate_comparison, _function))


@register_rule("bitwise_not logical_not")
def translate_not(call: OperatorCall, x: TensorValue) -> RuleResult:
    call.require_supported(call.dtype == tf.bool, "an integer operand")
    return _apply_elementwise(call, tf.logical_not, x)


@register_rule("div.Tensor_mode div.Scalar_mode")
def translate_rounded_division(
    call: OperatorCall, left: TensorValue, right: Any, rounding_mode: str | None
) -> RuleResult:
    call.require_supported(rounding_mode in (None, "floor"), f"rounding_mode={rounding_mode}")
    return _apply_elementwise(call, tf.math.floordiv if rounding_mode else tf.realdiv, left, right)


@register_rule("clamp clip hardtanh")
def translate_clamp(call: OperatorCall, x: TensorValue, low: Any, high: Any) -> RuleResult:
    result = call.get_promoted(x, x.layout)
    result = result if low is None else tf.maximum(result, call.get_promoted(low))
    return LayoutTensor(result if high is None else tf.minimum(result, call.get_promoted(high)), x.layout)


@register_rule("where.self where.ScalarOther where.ScalarSelf where.Scalar")
def translate_where(call: OperatorCall, condition: TensorValue, true_value: Any, false_value: Any) -> RuleResult:
    return tf.where(
        call.builder.get_tensor(condition, tf.bool), call.get_promoted(true_value), call.get_promoted(false_value)
    )


@register_rule("masked_fill.Scalar masked_fill.Tensor")
def translate_masked_fill(call: OperatorCall, x: TensorValue, mask: TensorValue, fill_value: Any) -> RuleResult:
    return translate_where(call, mask, fill_value, x)


@register_rule("to.dtype to.dtype_layout to.device _to_copy clone contiguous alias detach detach_ lift_fresh_copy")
def translate_cast(call: OperatorCall, x: TensorValue) -> RuleResult:
    return x if x.torch_dtype == call.example.dtype else _apply_elementwise(call, lambda converted: converted, x)


@register_rule("type_as to.other")
def translate_type_as(call: OperatorCall, x: TensorValue, _template: torch.Tensor) -> RuleResult:
    return translate_cast(call, x)


@register_rule("dropout")
def translate_dropout(call: OperatorCall, x: TensorValue, probability: float, train: bool) -> RuleResult:
    call.require_supported(not (train and probability), "train=True")
    return x
