"""Describe the first difference between our values and the library's. An empty string means that there is none."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from exporters.parity.reference import ModelCall
from exporters.pipeline.request import Arrays, Window

RELATIVE_TOLERANCE = 1e-3
"""Of the L2 error. Padding and a KV cache change the order of fp32 sums, which gives errors of about 1e-6."""
ABSOLUTE_TOLERANCE = 2e-5
"""Per value, for outputs near zero, such as a single logit."""
RESPONSE_TOLERANCE = 1e-5


def compute_error_ratio(actual: Any, expected: Any) -> float:
    """Return the L2 error as a multiple of the tolerance. A non-finite value must be the same on both sides."""
    is_finite = np.isfinite(expected)
    if not np.array_equal(actual[~is_finite], expected[~is_finite], equal_nan=True):
        return math.inf
    if not is_finite.all():
        actual, expected = actual[is_finite], expected[is_finite]
    tolerance = RELATIVE_TOLERANCE * np.linalg.norm(expected) + ABSOLUTE_TOLERANCE * math.sqrt(expected.size or 1)
    return float(np.nan_to_num(np.linalg.norm(actual - expected) / tolerance, nan=math.inf))


def describe_error(name: str, error_ratio: float) -> str:
    if error_ratio <= 1:
        return ""
    return f"{name} has relative error {error_ratio * RELATIVE_TOLERANCE:.2g} (tolerance {RELATIVE_TOLERANCE})"


def compare_arrays(name: str, actual: Any, expected: Any) -> str:
    actual, expected = np.atleast_1d(actual, expected)
    if actual.shape != expected.shape:
        return f"{name} has shape {list(actual.shape)}, expected {list(expected.shape)}"
    if expected.dtype.kind == "f":
        return describe_error(name, compute_error_ratio(actual, expected))
    for index in np.flatnonzero(actual != expected):
        return f"{name}[{index}] is {actual.flat[index]}, expected {expected.flat[index]}"
    return ""


def compare_named_arrays(actual: Arrays, expected: Arrays) -> str:
    """Compare the arrays that both sides have."""
    if not (names := [name for name in expected if name in actual]):
        return f"it has {', '.join(actual)}, expected {', '.join(expected)}"
    return next(filter(None, (compare_arrays(name, actual[name], expected[name]) for name in names)), "")


def compare_windows(windows: Sequence[Window], calls: Sequence[ModelCall]) -> str:
    if len(windows) != len(calls):
        return f"the window count is {len(windows)}, expected {len(calls)}"
    differences = (compare_named_arrays(window.inputs, call.inputs) for window, call in zip(windows, calls))
    return next(filter(None, differences), "")


def compare_values(path: str, actual: Any, expected: Any) -> str:
    """Compare JSON values. `actual` may have keys that `expected` lacks."""
    if isinstance(expected, dict) and isinstance(actual, dict):
        children = [(f"{path}.{key}", actual.get(key), value) for key, value in expected.items()]
    elif isinstance(expected, list) and isinstance(actual, list):
        if len(actual) != len(expected):
            return f"{path} has length {len(actual)}, expected {len(expected)}"
        children = [(f"{path}[{index}]", *values) for index, values in enumerate(zip(actual, expected))]
    else:
        is_equal = actual == expected
        if isinstance(expected, float) and isinstance(actual, float):
            is_equal = np.isclose(actual, expected, RELATIVE_TOLERANCE, RESPONSE_TOLERANCE, equal_nan=True)
        return "" if is_equal else f"{path} is {actual!r:.80}, expected {expected!r:.80}"
    return next(filter(None, (compare_values(*child) for child in children)), "")
