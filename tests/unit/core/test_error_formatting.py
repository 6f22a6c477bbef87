"""Conversion of a multi-line error message to a one-line reason."""

from hypothesis import given, settings
from hypothesis import strategies as st

from benchmark.core.errors import format_one_line
from benchmark.execution.workers.failures import FailureType, classify_error
from exporters.spec import Unsupported


@settings(derandomize=True)
@given(st.lists(st.integers(1, 120), min_size=1, max_size=8))
def test_reason_is_truncated_only_at_sentence_boundary(word_counts):
    sentences = [" ".join(["Word"] * word_count) + "." for word_count in word_counts]
    message = "\n".join(sentences)
    assert format_one_line(message) in [" ".join(sentences[: index + 1]) for index in range(len(sentences))]
    failure_type, reason = classify_error(Unsupported(message))
    assert failure_type == FailureType.UNSUPPORTED
    assert reason == " ".join(sentences)
