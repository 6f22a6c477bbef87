"""Comparison of the responses that were served under load with the expected responses."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from benchmark.core.config import TOLERANCES
from exporters.data.response_digest import ResponseDigest
from exporters.spec import Precision

TIE_FRACTION = 0.01
"""Rounding may decide a tie between two labels or tokens either way, in this fraction of the requests, or in one."""
ENGINE_ERROR_FACTOR = 2
"""Served responses may differ from fp32's by the tolerance plus this multiple of the engine's error without load."""
MAX_DIVERGED_FRACTION = 0.75
"""Below fp32, a batch's other rows affect rounding, which may change the first word of this fraction of the texts."""


class ResponseError(NamedTuple):
    different_count: int
    """The number of distinct requests with a response whose labels, texts or structure differ."""
    relative_error: float
    """The error of the floating-point values of the other responses."""


def compute_response_error(
    actual_digests: Iterable[tuple[int, ResponseDigest]], expected_digests: Mapping[int, ResponseDigest]
) -> ResponseError:
    """Both parameters identify a digest by the index of its request."""
    different_indices, squared_diff_sum, expected_squared_sum = set(), 0.0, 0.0
    for index, actual in actual_digests:
        expected = expected_digests[index]
        if actual.discrete_hash != expected.discrete_hash:
            different_indices.add(index)
            continue
        squared_diff_sum += float(np.square(actual.values - expected.values, dtype=np.float64).sum())
        expected_squared_sum += float(np.square(expected.values, dtype=np.float64).sum())
    return ResponseError(len(different_indices), math.sqrt(squared_diff_sum / (expected_squared_sum or 1)))


def check_digests(
    served_digests: Sequence[tuple[int, ResponseDigest]],
    expected_digests: Mapping[int, ResponseDigest],
    tolerance: float,
    get_engine_digests: Callable[[], Mapping[int, ResponseDigest]],
) -> str:
    """Return why the served responses are wrong, or "".

    `tolerance` is for a model's outputs, and postprocessing can amplify their error. So responses that exceed it are
    compared with those that `get_engine_digests` returns: the engine's responses from the reference's batches.
    """
    request_count = len({index for index, _ in served_digests})
    max_different_count = math.ceil(request_count * max(TIE_FRACTION, tolerance))
    error = compute_response_error(served_digests, expected_digests)
    if error.different_count <= max_different_count and error.relative_error <= tolerance:
        return ""
    engine_digests = get_engine_digests()
    engine_error = compute_response_error(((i, engine_digests[i]) for i, _ in served_digests), expected_digests)
    if error.different_count > max_different_count + ENGINE_ERROR_FACTOR * engine_error.different_count:
        return (
            f"under load, the responses to {error.different_count} of {request_count} requests differ from the "
            f"reference's; without load, {engine_error.different_count} do"
        )
    if not error.relative_error <= tolerance + ENGINE_ERROR_FACTOR * engine_error.relative_error:
        return (
            f"under load, the responses differ from the reference's by {error.relative_error:.3g}; without load, by "
            f"{engine_error.relative_error:.3g}; the tolerance is {tolerance:g}"
        )
    return ""


def check_texts(served_texts: Sequence[str], expected_texts: Sequence[str], tolerance: float) -> str:
    """Return why the generated `served_texts` are wrong, or "". `expected_texts` are from each request alone."""
    pairs = list(zip(served_texts, expected_texts, strict=True))
    if tolerance <= TOLERANCES[Precision.FP32]:
        different_count, max_fraction = sum(served != expected for served, expected in pairs), TIE_FRACTION
    else:
        different_count = sum(served.split()[:1] != expected.split()[:1] for served, expected in pairs)
        max_fraction = MAX_DIVERGED_FRACTION
    if different_count <= math.ceil(len(pairs) * max_fraction):
        return ""
    return f"under load, {different_count} of {len(pairs)} texts differ from those that each request generates alone"
