"""The int8 and int4 weight arithmetic: rounding, smoothing and rotation."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from exporters.onnx import int4
from exporters.precision import int8


def make_matrix(row_count, column_count, seed, scale):
    return (np.random.default_rng(seed).normal(size=(row_count, column_count)) * scale).astype(np.float32)


MATRICES = st.builds(
    make_matrix, st.integers(1, 70), st.integers(1, 9), st.integers(0, 99), st.sampled_from([0, 1e-6, 1, 1e4])
)


def unpack_nibbles(packed):
    """Split each byte of the last axis into its low and high 4 bits."""
    return np.stack([packed & 15, packed >> 4], -1).reshape(*packed.shape[:-1], -1).astype(int)


@settings(derandomize=True, deadline=None)
@given(MATRICES, st.booleans(), st.booleans())
def test_int8_quantize_matrix_error_is_at_most_half_a_step(matrix, per_column, reduce_range):
    values, scales = int8.quantize_matrix(matrix, per_column, reduce_range)
    assert (np.abs(values * scales - matrix) <= 0.501 * scales).all()


@settings(derandomize=True, deadline=None)
@given(MATRICES)
def test_int4_pack_asymmetric_error_is_at_most_that_of_round_to_nearest(matrix):
    values, scales, zero_points = int4.pack_asymmetric(matrix, np.ones(len(matrix), np.float32))
    levels = unpack_nibbles(values) - unpack_nibbles(zero_points)[:, : scales.shape[1], None]
    dequantized = (levels * scales[..., None]).reshape(matrix.shape[1], -1)[:, : len(matrix)].T
    error = np.abs(dequantized - matrix)
    for start in range(0, len(matrix), int4.BLOCK_SIZE):
        block_rows = slice(start, start + int4.BLOCK_SIZE)
        block = matrix[block_rows].astype(float)
        low, high = np.minimum(block.min(0), 0), np.maximum(block.max(0), 0)
        step = np.maximum((high - low) / 15, 1e-20)
        zero_point = np.rint(-low / step)
        baseline = np.clip(np.rint(block / step), -zero_point, 15 - zero_point) * step
        actual_error = np.square(error[block_rows]).sum(0)
        baseline_error = np.square(baseline - block).sum(0)
        assert (actual_error <= baseline_error * 1.001 + 1e-6 * np.square(block).sum(0) + 1e-30).all()


@settings(derandomize=True, deadline=None)
@given(MATRICES)
def test_int4_pack_symmetric_error_is_at_most_that_of_round_to_nearest(matrix):
    values, scales = int4.pack_symmetric(matrix)
    levels = unpack_nibbles(values).reshape(*scales.shape, -1) - 8
    dequantized = (levels * scales[..., None]).reshape(matrix.shape[1], -1)[:, : len(matrix)].T
    for start in range(0, len(matrix), int4.BLOCK_SIZE):
        block_rows = slice(start, start + int4.BLOCK_SIZE)
        block = matrix[block_rows]
        step = np.maximum(np.abs(block).max(0), 1e-20) / 7
        baseline = np.rint(block / step) * step
        actual_error = np.linalg.norm(dequantized[block_rows] - block, axis=0)
        baseline_error = np.linalg.norm(baseline - block, axis=0)
        assert (actual_error <= baseline_error + 1e-5 * step).all()


def test_smoothing_factors_are_bounded_for_all_zero_channel():
    channel_maxima = np.array([1.0, 2.0, 0.0])
    magnitude = int8.ChannelStatistics(channel_maxima, channel_maxima**2).compute_magnitude()
    factors = int8.compute_smoothing_factors(magnitude, [np.ones((3, 4))])
    assert factors.max() / factors.min() == pytest.approx(10)


def test_balanced_smoothing_factors_are_invariant_to_query_key_and_value_scales():
    query, key, value = np.random.default_rng(0).lognormal(size=(3, 8, 8)).astype(np.float32)
    magnitude = np.ones(8, np.float32)
    expected = int8.compute_balanced_smoothing_factors(magnitude, [query, key, value])
    actual = int8.compute_balanced_smoothing_factors(magnitude, [np.hstack([query * 10, key * 10, value / 100])])
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


def test_rotate_matrix_preserves_product_with_rotated_activations():
    rng = np.random.default_rng(0)
    activations, matrix = rng.normal(size=(3, 48)), rng.normal(size=(48, 5))
    rotated = (activations.reshape(-1, int8.ROTATION_BLOCK_SIZE) @ int8.ROTATION_MATRIX).reshape(activations.shape)
    np.testing.assert_allclose(rotated @ int8.rotate_matrix(matrix), activations @ matrix)
