"""The check of the responses that were served under load."""

import math

import pytest

from benchmark.workloads.serving.response_check import check_digests, check_texts
from exporters.data.response_digest import compute_digest

RESPONSES = [{"label": f"class{index % 3}", "probability": 0.4 + index / 100} for index in range(50)]


def check_responses(served, tolerance=1e-4, without_load=RESPONSES):
    expected, engine = (dict(enumerate(map(compute_digest, responses))) for responses in (RESPONSES, without_load))
    return check_digests(list(enumerate(map(compute_digest, served))), expected, tolerance, lambda: engine)


def scale_probabilities(factor):
    return [response | {"probability": response["probability"] * factor} for response in RESPONSES]


def test_rounding_and_one_tie_pass():
    assert check_responses([{"label": "class1", "probability": 0.4}, *scale_probabilities(1.00001)[1:]]) == ""


def test_shifted_responses_fail_at_any_precision():
    assert "the responses to 50 of 50 requests differ" in check_responses(RESPONSES[1:] + RESPONSES[:1], 0.35)


def test_one_swap_between_equal_labels_fails_in_fp32():
    served = [RESPONSES[3], *RESPONSES[1:3], RESPONSES[0], *RESPONSES[4:]]
    assert "differ from the reference's by" in check_responses(served)


def test_nan_fails():
    assert "nan" in check_responses(scale_probabilities(math.nan), 0.35)


@pytest.mark.parametrize(("factor_without_load", "passes"), [(1.2, True), (1.01, False)])
def test_error_above_tolerance_passes_only_if_engine_has_it_without_load(factor_without_load, passes):
    reason = check_responses(scale_probabilities(1.25), 0.15, scale_probabilities(factor_without_load))
    assert (reason == "") == passes


def test_digest_is_bounded_and_separates_structure_from_values():
    digest = compute_digest({"entities": [{"start": 1, "score": 0.5}], "embedding": [0.25] * 4096})
    other_values = compute_digest({"entities": [{"start": 1, "score": 0.7}], "embedding": [0.5] * 4096})
    other_offset = compute_digest({"entities": [{"start": 2, "score": 0.5}], "embedding": [0.25] * 4096})
    assert len(digest.values) <= 128
    assert digest.discrete_hash == other_values.discrete_hash
    assert digest.discrete_hash != other_offset.discrete_hash


def test_generated_texts_may_diverge_late_only_below_fp32():
    expected = [f"word{index} and more" for index in range(8)]
    diverged = [text.replace("more", "less") for text in expected]
    assert check_texts(diverged, expected, 0.15) == ""
    assert "8 of 8 texts differ" in check_texts(diverged, expected, 1e-4)
    assert "8 of 8 texts differ" in check_texts(expected[::-1], expected, 0.15)
