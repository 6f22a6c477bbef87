"""int8 quantization of a decoder's linear layers for the CPU."""

import numpy as np
import onnx_ir as ir

from exporters.onnx import per_token
from exporters.onnx.decoder_kernels import DecoderKernel
from exporters.onnx.fusions.context import RewriteContext
from exporters.onnx.graph import get_producer
from exporters.onnx.linear_groups import LinearGroup, describe_layer
from exporters.onnx.serialization import ATTENTION_OPS
from exporters.onnx.smoothing import smooth_input
from exporters.precision import int8


def quantize_group(
    kernel: DecoderKernel, context: RewriteContext, group: LinearGroup, channel_stats: int8.ChannelStatistics
) -> None:
    factors = int8.compute_smoothing_factors(channel_stats.compute_magnitude(), group.get_matrices())
    # Attention outputs are averages, with no outliers that would justify an extra smoothing operator.
    if get_producer(group.source, *ATTENTION_OPS):
        factors, rows = np.ones_like(factors), group.source
    else:
        rows = smooth_input(context, group, factors)

    is_rotated = describe_layer(group.matmuls[0]).is_down_projection and kernel.should_rotate(len(factors))
    if is_rotated:
        rows = per_token.add_rotation(context, rows, len(group.source.shape), len(factors))

    def build_matmul(rows: ir.Value, matrix: np.ndarray) -> ir.Value:
        matrix = matrix * factors[:, None]
        matrix = int8.rotate_matrix(matrix) if is_rotated else matrix
        return kernel.add_product(rows, *int8.quantize_matrix(matrix, True, kernel.can_saturate))

    group.merge_matmuls(context, rows, build_matmul)
