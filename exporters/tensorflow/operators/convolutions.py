"""Rules for convolution and pooling. Results stay channels-last until an operator needs PyTorch's axis order."""

from typing import Any

import tensorflow as tf
import torch

from exporters.tensorflow.rule_registry import OperatorCall, RuleResult, register_rule
from exporters.tensorflow.values import LayoutTensor, TensorLayout, TensorValue

CHANNELS_LAST = TensorLayout.CHANNELS_LAST


@register_rule("conv1d conv2d")
def translate_convolution(
    call: OperatorCall,
    x: TensorValue,
    weight: TensorValue,
    bias: TensorValue | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
) -> RuleResult:
    call.require_supported(weight.constant is not None, "a weight that is not constant")
    call.require_supported(x.rank == weight.rank, "no batch axis")
    assert weight.constant is not None
    image, kernel = call.get_promoted(x, CHANNELS_LAST), weight.constant
    if x.rank == 3:  # Treat a 1-D input as an image of height 1.
        image, kernel = tf.expand_dims(image, 1), kernel.unsqueeze(2)
        stride, padding, dilation = [1, *stride], [0, *padding], [1, *dilation]
    image = _pad_image(image, padding, call.get_promoted(0))
    result = _emit_convolution(
        call, image, kernel.permute(2, 3, 1, 0), groups, _expand_to_pair(stride), _expand_to_pair(dilation)
    )
    if bias:
        result = tf.nn.bias_add(result, call.get_promoted(bias))
    return LayoutTensor(tf.squeeze(result, [1]) if x.rank == 3 else result, CHANNELS_LAST)


def _emit_convolution(
    call: OperatorCall, image: tf.Tensor, kernel: torch.Tensor, groups: int, stride: list[int], dilation: list[int]
) -> tf.Tensor:
    if groups > 1 and kernel.shape[2] == 1 and stride[0] == stride[1] and dilation == [1, 1]:
        filters = call.get_promoted(TensorValue.from_constant(kernel.reshape(*kernel.shape[:2], groups, -1)))
        return tf.nn.depthwise_conv2d(image, filters, [1, *stride, 1], "VALID")
    # One convolution per group: not every CPU kernel supports grouped convolution.
    parts = zip(tf.split(image, groups, 3) if groups > 1 else [image], kernel.chunk(groups, 3))
    results = [
        tf.nn.conv2d(x, call.get_promoted(TensorValue.from_constant(part)), stride, "VALID", dilations=dilation)
        for x, part in parts
    ]
    return tf.concat(results, 3) if groups > 1 else results[0]


@register_rule("batch_norm")
def translate_batch_norm(
    call: OperatorCall,
    x: TensorValue,
    weight: TensorValue | None,
    bias: TensorValue | None,
    mean: TensorValue,
    variance: TensorValue,
    training: bool,
    momentum: float,
    eps: float,
) -> RuleResult:
    call.require_supported(not training, "training=True")
    return translate_inference_batch_norm(call, x, weight, bias, mean, variance, momentum, eps)[0]


@register_rule("_native_batch_norm_legit_no_training")
def translate_inference_batch_norm(
    call: OperatorCall,
    x: TensorValue,
    weight: TensorValue | None,
    bias: TensorValue | None,
    mean: TensorValue,
    variance: TensorValue,
    _momentum: float,
    eps: float,
) -> RuleResult:
    """Return the normalized tensor and two more outputs, which are empty outside training."""
    scale = weight or TensorValue.from_constant(torch.ones(mean.sizes))
    shift = bias or TensorValue.from_constant(torch.zeros(mean.sizes))
    vectors = [call.builder.get_tensor(vector, tf.float32) for vector in (scale, shift, mean, variance)]
    data = call.get_tensor(x, CHANNELS_LAST)
    if x.rank == 4:
        result = tf.compat.v1.nn.fused_batch_norm(data, *vectors, epsilon=eps, is_training=False)[0]
    else:
        result = tf.nn.batch_normalization(data, vectors[2], vectors[3], vectors[1], vectors[0], eps)
    return [LayoutTensor(result, CHANNELS_LAST), *[TensorValue.from_constant(torch.empty(0))] * 2]


@register_rule("max_pool2d")
def translate_max_pool(
    call: OperatorCall, x: TensorValue, window: list[int], stride: list[int], padding: list[int], dilation: Any
) -> RuleResult:
    call.require_supported(x.rank == 4, "no batch axis")
    call.require_supported(_expand_to_pair(dilation) == [1, 1], f"dilation={dilation}")
    image = _pad_image(call.get_promoted(x, CHANNELS_LAST), padding, call.get_promoted(torch.finfo(torch.float32).min))
    return LayoutTensor(
        tf.nn.max_pool2d(image, _expand_to_pair(window), _expand_to_pair(stride or window), "VALID"), CHANNELS_LAST
    )


@register_rule("adaptive_avg_pool1d adaptive_avg_pool2d")
def translate_global_average_pool(call: OperatorCall, x: TensorValue, output_size: list[int]) -> RuleResult:
    call.require_supported(set(output_size) == {1}, f"output_size={output_size}")
    call.require_supported(x.rank == len(output_size) + 2, "no batch axis")
    mean = tf.reduce_mean(
        call.builder.get_tensor(x, tf.float32, CHANNELS_LAST), list(range(1, x.rank - 1)), keepdims=True
    )
    return LayoutTensor(tf.cast(mean, call.dtype), CHANNELS_LAST)


def _expand_to_pair(sizes: list[int]) -> list[int]:
    return list(sizes) * (2 // len(sizes))


def _pad_image(image: tf.Tensor, padding: list[int], fill_value: tf.Tensor) -> tf.Tensor:
    if not any(padding):
        return image
    paddings = [[0, 0], *([size, size] for size in _expand_to_pair(padding)), [0, 0]]
    # TensorFlow fuses padding into a convolution only for Pad, which has no fill value operand.
    return tf.pad(image, paddings, constant_values=fill_value if tf.get_static_value(fill_value) else 0)
