"""Rules for operators that rearrange a tensor. Most need only the result shape, which the captured graph records."""

from typing import Any

import tensorflow as tf

from exporters.tensorflow.rule_registry import OperatorCall, RuleResult, register_rule
from exporters.tensorflow.sizes import Size
from exporters.tensorflow.values import LayoutTensor, TensorLayout, TensorValue


@register_rule("view reshape _unsafe_view view_as reshape_as squeeze.dim squeeze.dims")
def translate_reshape(call: OperatorCall, x: TensorValue, _sizes: Any) -> RuleResult:
    if x.sizes == call.sizes:
        return x
    if (
        call.builder.matmul_layout is TensorLayout.ROWS
        and min(x.rank, len(call.sizes)) > 1
        and x.sizes[-1] == call.sizes[-1]
    ):
        return LayoutTensor(call.get_tensor(x, TensorLayout.ROWS), TensorLayout.ROWS)
    return call.builder.reshape_tensor(call.get_tensor(x), call.sizes)


@register_rule("flatten.using_ints unflatten.int")
def translate_flatten(call: OperatorCall, x: TensorValue, _axis: int, _extent: Any) -> RuleResult:
    return translate_reshape(call, x, call.sizes)


@register_rule("unsqueeze")
def translate_unsqueeze(call: OperatorCall, x: TensorValue, axis: int) -> RuleResult:
    return tf.expand_dims(call.get_tensor(x), axis)


@register_rule("permute")
def translate_permute(call: OperatorCall, x: TensorValue, axes: list[int]) -> RuleResult:
    order = [axis % x.rank for axis in axes]
    if x.layout is TensorLayout.CHANNELS_LAST and order == [0, *range(2, x.rank), 1]:
        return call.get_tensor(x, TensorLayout.CHANNELS_LAST)
    return tf.transpose(call.get_tensor(x), order)


@register_rule("transpose.int")
def translate_transpose(call: OperatorCall, x: TensorValue, first_axis: int, second_axis: int) -> RuleResult:
    order = list(range(x.rank))
    order[first_axis], order[second_axis] = order[second_axis], order[first_axis]
    return translate_permute(call, x, order)


@register_rule("expand expand_as")
def translate_expand(call: OperatorCall, x: TensorValue, _sizes: Any) -> RuleResult:
    return x if x.sizes == call.sizes else tf.broadcast_to(call.get_tensor(x), call.shape)


@register_rule("copy")
def translate_copy(call: OperatorCall, _destination: TensorValue, x: TensorValue) -> RuleResult:
    return tf.broadcast_to(call.get_promoted(x), call.shape)


@register_rule("repeat")
def translate_repeat(call: OperatorCall, x: TensorValue, counts: list[Size]) -> RuleResult:
    padded = call.builder.reshape_tensor(call.get_tensor(x), (1,) * (len(counts) - x.rank) + x.sizes)
    return tf.tile(padded, call.builder.sizes.get_vector(counts))


@register_rule("cat")
def translate_cat(call: OperatorCall, operands: list[TensorValue], axis: int) -> RuleResult:
    """Skip empty 1-D operands, which PyTorch accepts among operands of any rank."""
    non_empty = [operand for operand in operands if operand.sizes != (0,)]
    if len(non_empty) == 1 and non_empty[0].torch_dtype == call.example.dtype:
        return non_empty[0]
    return tf.concat([call.get_promoted(operand) for operand in non_empty], axis)


@register_rule("stack")
def translate_stack(call: OperatorCall, operands: list[TensorValue], axis: int) -> RuleResult:
    return tf.stack([call.get_promoted(operand) for operand in operands], axis)


@register_rule("pad")
def translate_pad(
    call: OperatorCall, x: TensorValue, pad_widths: list[Size], mode: str, fill_value: float | None
) -> RuleResult:
    call.require_supported(mode == "constant", f"mode={mode}")
    return translate_constant_pad(call, x, pad_widths, fill_value)


@register_rule("constant_pad_nd")
def translate_constant_pad(
    call: OperatorCall, x: TensorValue, pad_widths: list[Size], fill_value: float | None
) -> RuleResult:
    call.require_supported(not any(isinstance(width, int) and width < 0 for width in pad_widths), f"pad={pad_widths}")
    if x.sizes == call.sizes:
        return x
    all_widths = [*map(call.get_scalar, pad_widths), *[0] * (2 * x.rank - len(pad_widths))]
    pairs = [all_widths[start : start + 2] for start in reversed(range(0, len(all_widths), 2))]
    return tf.pad(call.get_tensor(x), pairs, constant_values=call.get_promoted(fill_value or 0))


@register_rule("roll")
def translate_roll(call: OperatorCall, x: TensorValue, shifts: list[Size], axes: list[int]) -> RuleResult:
    call.require_supported(bool(axes), "no dims")
    return tf.roll(call.get_tensor(x), [call.get_scalar(shift) for shift in shifts], [axis % x.rank for axis in axes])


@register_rule("flip")
def translate_flip(call: OperatorCall, x: TensorValue, axes: list[int]) -> RuleResult:
    return tf.reverse(call.get_tensor(x), list(axes))
