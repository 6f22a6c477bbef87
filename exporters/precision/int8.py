"""The arithmetic of int8 linear layers, shared by all engines.

`per_token` scales each token by its maximum magnitude at run time. Before that, each input channel is divided by a
smoothing factor that is multiplied into the weights, so that a few outlier channels do not take up the entire range. A
rotated layer of a mix also applies a block Hadamard rotation to the channels, and its inverse to the weights.
`per_tensor` is the conventional recipe: one scale for all activations and one for all weights.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

INT8_MAX = 127
ZERO_POINT = 128
"""x86 multiplies unsigned activations by signed weights, so the zero point is the middle of the uint8 range."""
MAX_PAIR_SUM = 128
"""Without VNNI, x86 sums the products of two adjacent rows in 16 bits, which hold 255 times this sum of weights."""
MIN_CHANNEL_FRACTION = 0.01
"""The minimum magnitude of a channel relative to the largest. A channel inactive in calibration may be active later."""
MIN_MAGNITUDE = 1e-20
ROTATION_BLOCK_SIZE = 16
ROTATION_MATRIX = reduce(np.kron, [np.array([[1, 1], [1, -1]], np.float32)] * 4) / 4
"""The Hadamard matrix for a block of channels. It is its own inverse, and spreads one outlier over 16 channels."""


@dataclass(frozen=True)
class ChannelStatistics:
    """The maximum magnitude and the mean square of each input channel of a layer during calibration."""

    max_abs: Any
    mean_square: Any

    @classmethod
    def from_batches(cls, batches: Sequence["ChannelStatistics"]) -> "ChannelStatistics":
        max_abs = np.max([batch.max_abs for batch in batches], 0)
        return cls(max_abs, np.mean([batch.mean_square for batch in batches], 0))

    def compute_magnitude(self) -> Any:
        """Return the geometric mean of each channel's maximum magnitude and its root mean square.

        The maximum determines the quantization step, and the root mean square determines the error of a coarse step.
        """
        magnitude = np.sqrt(self.max_abs * np.sqrt(self.mean_square))
        return np.maximum(magnitude, max(MIN_CHANNEL_FRACTION * magnitude.max(), MIN_MAGNITUDE))


def compute_smoothing_factors(activation_magnitude: Any, matrices: Sequence[Any]) -> Any:
    """Return the factor for each input channel that balances its range with the rows of `matrices`, each [in, out]."""
    row_statistics = [
        ChannelStatistics(
            max_abs=np.maximum(matrix.max(1), -matrix.min(1)),
            mean_square=np.einsum("ij,ij->i", matrix, matrix) / matrix.shape[1],
        )
        for matrix in matrices
    ]
    weight_magnitude = ChannelStatistics.from_batches(row_statistics).compute_magnitude()
    return np.sqrt(activation_magnitude / weight_magnitude).astype(np.float32)


def compute_balanced_smoothing_factors(activation_magnitude: Any, matrices: Sequence[Any]) -> Any:
    """Return the geometric mean of each projection's factors, so that large queries and keys do not outweigh values.

    This lowers the error of a forward pass. For a generator's next token, `compute_smoothing_factors` is more accurate.
    """
    smoothing_factors = [
        compute_smoothing_factors(activation_magnitude, [projection])
        for matrix in matrices
        for projection in _split_projections(matrix)
    ]
    return np.exp(np.log(smoothing_factors).mean(0))


def _split_projections(matrix: Any) -> list[Any]:
    """Split a packed query, key and value matrix into three. Any other `matrix` is returned as the only element."""
    in_features, out_features = matrix.shape
    return np.split(matrix, 3, 1) if out_features == 3 * in_features else [matrix]


def can_rotate(channel_count: int) -> bool:
    return channel_count % ROTATION_BLOCK_SIZE == 0


def rotate_rows(rows: Any) -> Any:
    return (rows.reshape(-1, ROTATION_BLOCK_SIZE) @ ROTATION_MATRIX).reshape(rows.shape)


def rotate_matrix(matrix: Any) -> Any:
    """Return the [in, out] matrix that gives the same product as `matrix` from rotated inputs."""
    return (ROTATION_MATRIX @ matrix.reshape(-1, ROTATION_BLOCK_SIZE, matrix.shape[1])).reshape(matrix.shape)


def compute_column_scales(matrix: Any, per_column: bool, reduce_range: bool) -> Any:
    """Return a scale for each column. `reduce_range` keeps the quantized sum of each row pair within `MAX_PAIR_SUM`."""
    max_abs = np.maximum(matrix.max(0), -matrix.min(0))
    if reduce_range:
        pair_sums = matrix[:-1:2] + matrix[1::2]
        max_abs = np.maximum(max_abs, np.abs(pair_sums).max(0, initial=0))
    max_abs = max_abs if per_column else np.full_like(max_abs, max_abs.max())
    return (np.maximum(max_abs, MIN_MAGNITUDE) / INT8_MAX).astype(np.float32)


def quantize_matrix(matrix: Any, per_column: bool, reduce_range: bool) -> tuple[Any, Any]:
    """Return the symmetric int8 values of `matrix`, and a scale for each column."""
    scales = compute_column_scales(matrix, per_column, reduce_range)
    return np.rint(matrix / scales).astype(np.int8), scales


class Int8Weights(NamedTuple):
    """The quantized weights of one int8 layer."""

    values: Any
    scales: Any
    factors: Any = None
    """The smoothing factors that the inputs are divided by. None for `per_tensor`."""
    is_rotated: bool = False

    @classmethod
    def from_matrix(cls, matrix: Any, factors: Any, reduce_range: bool) -> "Int8Weights":
        if factors is None:
            return cls(*quantize_matrix(matrix, False, reduce_range))
        return cls(*quantize_matrix(matrix * factors[:, None], True, reduce_range), factors)
