"""Rules for operators that index, slice or scatter into a tensor."""

import itertools
import math
from typing import Any

import tensorflow as tf
import torch

from exporters.tensorflow.rule_registry import OperatorCall, RuleResult, register_rule
from exporters.tensorflow.sizes import Size, get_sizes
from exporters.tensorflow.values import TensorValue

MAX_SLICE_END = tf.int32.max
"""Slice bounds are clamped to this value: PyTorch represents an open end as the maximum int64."""


def _slice_axis(call: OperatorCall, tensor: tf.Tensor, axis: int, *bounds: Size | None) -> tf.Tensor:
    """Slice tensor along axis. `bounds` are the arguments of a Python slice."""
    scalars = [None if bound is None else call.get_scalar(bound) for bound in bounds]
    scalars = [min(bound, MAX_SLICE_END) if isinstance(bound, int) else bound for bound in scalars]
    return tensor[(*[slice(None)] * axis, slice(*scalars))]


@register_rule("slice.Tensor")
def translate_slice(
    call: OperatorCall, x: TensorValue, axis: int, start: Size | None, end: Size | None, step: int
) -> RuleResult:
    return x if x.sizes == call.sizes else _slice_axis(call, call.get_tensor(x), axis % x.rank, start, end, step)


@register_rule("select.int")
def translate_select(call: OperatorCall, x: TensorValue, axis: int, index: Size) -> RuleResult:
    position = index + x.sizes[axis] if isinstance(index, int) and index < 0 else index
    return tf.gather(call.get_tensor(x), call.get_scalar(position), axis=axis % x.rank)


@register_rule("split.Tensor split_with_sizes chunk tensor_split.indices")
def translate_split(call: OperatorCall, x: TensorValue, _sections: Any, axis: int) -> RuleResult:
    lengths = [get_sizes(part)[axis] for part in call.example]
    return tf.split(call.get_tensor(x), call.builder.sizes.get_vector(lengths), axis % x.rank, num=len(lengths))


@register_rule("unbind.int")
def translate_unbind(call: OperatorCall, x: TensorValue, axis: int) -> RuleResult:
    return tf.unstack(call.get_tensor(x), len(call.example), axis)


@register_rule("slice_scatter")
def translate_slice_scatter(
    call: OperatorCall, x: TensorValue, update: TensorValue, axis: int, start: Size | None, end: Size | None, step: int
) -> RuleResult:
    if update.sizes == x.sizes:
        return call.get_promoted(update)
    destination, axis = call.get_promoted(x), axis % x.rank
    if step != 1:  # Select each element from the destination, or from the update that is appended to it.
        size = call.get_scalar(x.sizes[axis])
        targets = _slice_axis(call, tf.range(size), 0, start, end, step)
        indices = tf.tensor_scatter_nd_update(tf.range(size), targets[:, None], size + tf.range(tf.size(targets)))
        return tf.gather(tf.concat([destination, call.get_promoted(update)], axis), indices, axis=axis)
    before = [] if start in (None, 0) else [_slice_axis(call, destination, axis, None, start)]
    after = [] if end is None else [_slice_axis(call, destination, axis, end, None)]
    return tf.concat([*before, call.get_promoted(update), *after], axis)


@register_rule("select_scatter")
def translate_select_scatter(
    call: OperatorCall, x: TensorValue, update: TensorValue, axis: int, index: Size
) -> RuleResult:
    axis, size = axis % x.rank, call.get_scalar(x.sizes[axis])
    is_selected = tf.reshape(tf.equal(tf.range(size), call.get_scalar(index) % size), [-1, *[1] * (x.rank - axis - 1)])
    return tf.where(is_selected, tf.expand_dims(call.get_promoted(update), axis), call.get_promoted(x))


@register_rule("index_put")
def translate_index_put(
    call: OperatorCall, x: TensorValue, indices: list[TensorValue | None], fill_value: TensorValue
) -> RuleResult:
    mask = indices[0]
    is_masked_fill = (
        mask is not None and mask.torch_dtype == torch.bool and mask.rank == x.rank and fill_value.rank == 0
    )
    call.require_supported(is_masked_fill, "arguments other than one mask and one scalar")
    return tf.where(call.builder.get_tensor(mask, tf.bool), call.get_promoted(fill_value), call.get_promoted(x))


@register_rule("masked_scatter")
def translate_masked_scatter(call: OperatorCall, x: TensorValue, mask: TensorValue, source: TensorValue) -> RuleResult:
    destination = call.get_promoted(x)
    is_selected = tf.broadcast_to(call.builder.get_tensor(mask, tf.bool), tf.shape(destination))
    indices = tf.maximum(tf.cumsum(tf.cast(tf.reshape(is_selected, [-1]), tf.int32)) - 1, 0)
    values = tf.gather(tf.reshape(call.get_promoted(source), [-1]), indices)
    return tf.where(is_selected, tf.reshape(values, tf.shape(destination)), destination)


@register_rule("scatter.value")
def translate_scatter_value(
    call: OperatorCall, x: TensorValue, axis: int, positions: TensorValue, fill_value: float
) -> RuleResult:
    call.require_supported(axis % x.rank == x.rank - 1 and positions.sizes[:-1] == x.sizes[:-1], f"dim={axis}")
    indices = tf.expand_dims(call.builder.get_tensor(positions, tf.int32), -1)
    is_selected = tf.reduce_any(tf.equal(indices, tf.range(call.get_scalar(x.sizes[-1]))), -2)
    return tf.where(is_selected, call.get_promoted(fill_value), call.get_promoted(x))


@register_rule("upsample_nearest2d.vec")
def translate_upsample_nearest(call: OperatorCall, x: TensorValue, _sizes: list[Size]) -> RuleResult:
    result = call.get_tensor(x)
    for axis in (2, 3):
        input_size, output_size = call.get_scalar(x.sizes[axis]), call.get_scalar(call.sizes[axis])
        result = tf.gather(result, tf.range(output_size) * input_size // output_size, axis=axis)
    return result


@register_rule("diff")
def translate_diff(
    call: OperatorCall, x: TensorValue, order: int, axis: int, prepend: TensorValue | None, append: TensorValue | None
) -> RuleResult:
    call.require_supported(order == 1 and call.dtype != tf.bool, f"n={order} on {x.torch_dtype}")
    concatenated = tf.concat([call.get_promoted(part) for part in (prepend, x, append) if part], axis)
    later, earlier = (_slice_axis(call, concatenated, axis % x.rank, *bounds) for bounds in ((1, None), (None, -1)))
    return later - earlier


@register_rule("index_select")
def translate_index_select(call: OperatorCall, x: TensorValue, axis: int, positions: TensorValue) -> RuleResult:
    call.require_supported(positions.rank == 1, "a scalar index")
    return tf.gather(call.get_tensor(x), call.get_tensor(positions), axis=axis % x.rank)


@register_rule("index.Tensor")
def translate_index(call: OperatorCall, x: TensorValue, indices: list[TensorValue | None]) -> RuleResult:
    indices_by_axis = {axis: positions for axis, positions in enumerate(indices) if positions}
    call.require_supported(
        all(value.torch_dtype in (torch.int32, torch.int64) for value in indices_by_axis.values()), "a Boolean index"
    )
    call.require_supported(
        all(right == left + 1 for left, right in itertools.pairwise(indices_by_axis)),
        "indices on axes that are not adjacent",
    )
    # Flatten the indexed axes into one, and combine the indices into one offset along it.
    first, last = min(indices_by_axis), max(indices_by_axis) + 1
    offset = None
    for axis, positions in indices_by_axis.items():
        size, axis_indices = (call.builder.get_tensor(operand, tf.int64) for operand in (x.sizes[axis], positions))
        axis_indices = tf.where(axis_indices < 0, axis_indices + size, axis_indices)
        offset = axis_indices if offset is None else offset * size + axis_indices
    merged = call.builder.reshape_tensor(
        call.get_tensor(x), (*x.sizes[:first], math.prod(x.sizes[first:last]), *x.sizes[last:])
    )
    return tf.gather(merged, offset, axis=first)


@register_rule("gather")
def translate_gather(call: OperatorCall, x: TensorValue, axis: int, positions: TensorValue) -> RuleResult:
    """Gather from the flattened tensor: an element's offset uses its own coordinates, and `positions` on `axis`."""
    stride = _get_stride(x, axis % x.rank)
    offset = call.builder.get_tensor(positions, tf.int64) * call.builder.get_tensor(stride, tf.int64)
    for other_axis, size in enumerate(positions.sizes):
        if other_axis != axis % x.rank and size != 1:
            steps = tf.cast(tf.range(call.get_scalar(size)) * call.get_scalar(_get_stride(x, other_axis)), tf.int64)
            offset += tf.reshape(steps, [-1, *[1] * (x.rank - other_axis - 1)])
    return tf.gather(tf.reshape(call.get_tensor(x), [-1]), offset)


def _get_stride(x: TensorValue, axis: int) -> Size:
    return math.prod(x.sizes[axis + 1 :])
