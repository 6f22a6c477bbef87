"""GPTQ (Frantar et al., 2022), in the variant that needs one Cholesky factorization.

Each weight row is rounded so that it compensates for the rounding errors of the preceding rows.
"""

from typing import Any

import numpy as np
import torch

from exporters.precision import int8

DAMPING = 0.3
"""The fraction of the mean variance added to each channel's. Calibration may have fewer tokens than channels."""
CHUNK_ROWS = 64


def quantize_gptq(matrix: Any, gram_matrix: Any) -> tuple[Any, Any]:
    """Return int8 values and per-column scales like `int8.quantize_matrix`. `gram_matrix` is X'X of the inputs X."""
    scales = int8.compute_column_scales(matrix, per_column=True, reduce_range=True)
    unrounded = matrix / scales
    feedback = _compute_error_feedback(torch.from_numpy(gram_matrix)).numpy()
    rounded, errors = np.empty(unrounded.shape, np.int8), np.empty(unrounded.shape, np.float32)
    for start in range(0, len(unrounded), CHUNK_ROWS):
        end = min(start + CHUNK_ROWS, len(unrounded))
        corrections = (torch.from_numpy(feedback[start:end, :start]) @ torch.from_numpy(errors[:start])).numpy()
        # Single-threaded NumPy: on a busy host, threads would wait for each other at every row.
        for row in range(start, end):
            chunk_correction = np.einsum("i,ij->j", feedback[row, start:row], errors[start:row])
            row_values = np.rint(unrounded[row] + corrections[row - start] + chunk_correction)
            if row % 2:
                previous_row = rounded[row - 1].astype(np.float32)
                row_values = np.clip(row_values, -int8.MAX_PAIR_SUM - previous_row, int8.MAX_PAIR_SUM - previous_row)
            rounded[row] = np.clip(row_values, -int8.INT8_MAX, int8.INT8_MAX)
            errors[row] = unrounded[row] - rounded[row]
    return rounded, scales


def _compute_error_feedback(gram_matrix: torch.Tensor) -> torch.Tensor:
    """Return a matrix whose element [i, j], for j < i, is the fraction of row j's error that is added to row i."""
    damped = gram_matrix.flip(0, 1)
    damped.diagonal().add_(DAMPING * damped.diagonal().mean() + int8.MIN_MAGNITUDE)
    cholesky_factor = torch.linalg.cholesky(damped)
    return (cholesky_factor / cholesky_factor.diagonal()).flip(0, 1).T.contiguous()
