"""The comparison of an engine's outputs with the reference outputs."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmark.workloads.output_check import OutputCheck
from exporters.data.examples import Example, ExpectedOutput

VALUES = np.random.default_rng(0).normal(size=(2, 5, 30))


def compare_outputs(expected, actual, name="last_hidden_state", row_indices=None, tolerance=0.1):
    """Return the error metrics and the mismatch reason. `row_indices` selects the sampled rows of `expected`."""
    expected_rows = expected.reshape(-1, expected.shape[-1])
    row_indices = np.arange(len(expected_rows)) if row_indices is None else row_indices
    expected_output = ExpectedOutput(expected.shape, expected_rows.shape[1], row_indices, expected_rows[row_indices])
    output_check = OutputCheck(vocabulary_outputs=["logits"])
    output_check.add_outputs(Example({}, {name: expected_output}), {name: actual})
    return output_check.get_result(tolerance)


@settings(derandomize=True, deadline=None)
@given(st.floats(0, 1), st.floats(1e-6, 1e6))
def test_relative_error_is_scale_invariant(error, scale):
    metrics, reason = compare_outputs(VALUES * scale, VALUES * scale * (1 + error), tolerance=0.123456)
    assert metrics.relative_error == pytest.approx(error, abs=1e-9)
    assert metrics.cosine == pytest.approx(1)
    assert bool(reason) == (error > 0.123456)


def test_common_offset_does_not_mask_incorrect_logits():
    logits = VALUES - 100
    constant_logits = np.broadcast_to(logits.mean(-1, keepdims=True), logits.shape)
    assert compare_outputs(logits, constant_logits)[0].relative_error < 0.02
    assert compare_outputs(logits, constant_logits, "logits")[0].relative_error == pytest.approx(1)


@pytest.mark.parametrize("non_finite_value", [np.nan, np.inf])
def test_non_finite_value_outside_sampled_rows_is_mismatch(non_finite_value):
    actual = VALUES.copy()
    actual[-1, -1, -1] = non_finite_value
    _, reason = compare_outputs(VALUES, actual, row_indices=np.arange(3), tolerance=1000)
    assert "not finite" in reason


def test_different_output_shape_is_mismatch():
    _, reason = compare_outputs(VALUES, VALUES.reshape(5, 2, 30))
    assert "has shape" in reason
