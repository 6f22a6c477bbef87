"""Blockwise int4 weight quantization. Each block has a scale and, on the CPU, a zero point."""

from typing import Any

import numpy as np
import onnx_ir as ir

from exporters.onnx.fusions.context import RewriteContext
from exporters.onnx.linear_groups import LinearGroup
from exporters.onnx.smoothing import smooth_input
from exporters.precision import int8
from exporters.spec import DECODE, Device

BLOCK_SIZE, DECODE_BLOCK_SIZE = 32, 64
CLIP_RATIOS = (1.0, 0.94, 0.88, 0.82)
"""Candidates for the fraction of a block's range that its 16 levels cover. Values outside it are clipped."""
MIN_IMPORTANCE = 1e-9
MAX_LEVEL = 15
SYMMETRIC_ZERO_POINT = 8
PEAK_LEVELS = (7.0, 7.5, 8.0, 8.25, 8.5, 9.0)
"""Candidates for the distance, in levels, from the zero point to a block's largest weight. Above 8 it is clipped."""
INT8_ACCURACY_LEVEL = 4
"""MatMulNBits' `accuracy_level` at which the CPU multiplies in int8."""


def quantize_group(context: RewriteContext, group: LinearGroup, channel_stats: int8.ChannelStatistics) -> None:
    """Quantize `group` to int4. Smoothing scales up the weight rows of large input channels, for finer rounding."""
    factors = int8.compute_smoothing_factors(channel_stats.compute_magnitude(), group.get_matrices())
    is_cpu = context.spec.target == Device.CPU
    block_size = DECODE_BLOCK_SIZE if is_cpu and context.spec.stage == DECODE else BLOCK_SIZE

    def build_matmul(rows: ir.Value, matrix: Any) -> ir.Value:
        matrix = matrix * factors[:, None]
        packed = (
            pack_asymmetric(matrix, channel_stats.mean_square / factors**2, block_size)
            if is_cpu
            else pack_symmetric(matrix)
        )
        return context.add_op(
            "com.microsoft::MatMulNBits",
            rows,
            *packed,
            accuracy_level=INT8_ACCURACY_LEVEL if is_cpu else 0,
            K=matrix.shape[0],
            N=matrix.shape[1],
            bits=4,
            block_size=block_size,
        )

    group.replace_matmuls(context, smooth_input(context, group, factors), build_matmul)


def pack_asymmetric(matrix: Any, importance: Any, block_size: int = BLOCK_SIZE) -> tuple[Any, Any, Any]:
    """Return the values, scales and zero points of an [in, out] matrix, in MatMulNBits' layout.

    Each block uses the clip ratio that minimizes the layer's output error. `importance` is the mean square of each
    input channel.
    """
    blocks = _split_into_blocks(matrix, block_size)
    relative_importance = np.maximum(importance / max(importance.max(), int8.MIN_MAGNITUDE), MIN_IMPORTANCE)
    error_weights = _split_into_blocks(relative_importance[:, None], block_size)
    weighted_blocks = blocks * error_weights
    low, high = np.minimum(blocks.min(-1, keepdims=True), 0), np.maximum(blocks.max(-1, keepdims=True), 0)
    full_range_scales = np.maximum((high - low) / MAX_LEVEL, int8.MIN_MAGNITUDE)
    zero_points = np.rint(-low / full_range_scales)

    def round_to_levels(clip_ratio: Any) -> Any:
        return np.clip(np.rint(blocks / (full_range_scales * clip_ratio)), -zero_points, MAX_LEVEL - zero_points)

    scales, error_reductions = [], []
    for clip_ratio in CLIP_RATIOS:  # Least squares gives the best scale for these levels, and its error reduction.
        levels = round_to_levels(clip_ratio)
        inner_product = np.einsum("obi,obi->ob", levels, weighted_blocks)
        squared_norm = np.einsum("obi,obi->ob", levels * error_weights, levels)
        scales.append(inner_product / np.maximum(squared_norm, int8.MIN_MAGNITUDE))
        error_reductions.append(scales[-1] * inner_product)
    best_indices = np.argmax(error_reductions, 0)
    values = round_to_levels(np.array(CLIP_RATIOS, np.float32)[best_indices, None]) + zero_points
    return _pack_nibbles(values), np.choose(best_indices, scales).astype(np.float32), _pack_nibbles(zero_points[..., 0])


def pack_symmetric(matrix: Any) -> tuple[Any, Any]:
    """Return the values and scales for a zero point of 8. With any other, CUDA dequantizes before it multiplies.

    There are eight levels below the zero point and seven above, so each scale has the sign that maps its block's
    largest weight below. Each block uses the candidate from `PEAK_LEVELS` with the lowest squared error.
    """
    blocks = _split_into_blocks(matrix)
    peaks = np.take_along_axis(blocks, np.abs(blocks).argmax(-1, keepdims=True), -1)
    peaks = np.where(np.abs(peaks) < int8.MIN_MAGNITUDE, int8.MIN_MAGNITUDE, peaks)

    def round_to_levels(scales: Any) -> Any:
        return np.clip(np.rint(blocks / scales), -SYMMETRIC_ZERO_POINT, MAX_LEVEL - SYMMETRIC_ZERO_POINT)

    candidates = np.stack([-peaks / peak_level for peak_level in PEAK_LEVELS])
    errors = np.stack(
        [np.square(round_to_levels(scales) * scales - blocks).sum(-1, keepdims=True) for scales in candidates]
    )
    [best_scales] = np.take_along_axis(candidates, errors.argmin(0, keepdims=True), 0)
    return _pack_nibbles(round_to_levels(best_scales) + SYMMETRIC_ZERO_POINT), best_scales[..., 0].astype(np.float32)


def _split_into_blocks(matrix: Any, block_size: int = BLOCK_SIZE) -> Any:
    """Reshape an [in, out] matrix to [out, blocks, block_size], padding the last block with zeros."""
    return np.pad(matrix.T, ((0, 0), (0, -len(matrix) % block_size))).reshape(matrix.shape[1], -1, block_size)


def _pack_nibbles(values: Any) -> Any:
    padded = np.pad(values.astype(np.uint8), [(0, 0)] * (values.ndim - 1) + [(0, values.shape[-1] % 2)])
    return padded[..., 0::2] | padded[..., 1::2] << 4
