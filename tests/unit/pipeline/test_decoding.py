"""The greedy decoding loop, with a fake decoder."""

import sys

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from exporters.pipeline import decoding


class SummingDecoder:
    """A fake decoder whose next token is the sum of the tokens in its cache."""

    def __init__(self, batch_size):
        self.cache = np.full((batch_size, 32), sys.maxsize // 64)

    def advance(self, tokens, positions, lengths):
        np.put_along_axis(self.cache, positions, tokens, 1)
        return np.array([row[:length].sum() for row, length in zip(self.cache, lengths)])


@settings(max_examples=100, derandomize=True)
@given(st.lists(st.lists(st.integers(1, 9), min_size=1, max_size=8), min_size=1, max_size=4), st.booleans())
def test_generate_tokens_ignores_left_and_right_padding(prompts, is_left_padded):
    max_length = max(map(len, prompts))
    tokens = np.array([np.pad(row, (max_length - len(row), 0)[:: 1 if is_left_padded else -1]) for row in prompts])
    inputs = {"input_ids": np.where(tokens > 0, tokens, 99), "attention_mask": (tokens > 0).astype(int)}
    steps = list(decoding.generate_tokens(SummingDecoder(len(prompts)), inputs, None, 3))
    assert np.array(steps).T.tolist() == [[sum(row), 2 * sum(row), 4 * sum(row)] for row in prompts]


def test_collect_until_eos_ends_rows_independently_and_stops_after_last_eos():
    steps = iter(np.array([[5, 6], [2, 7], [8, 2], [9, 9]]))
    assert decoding.collect_until_eos(steps, [2]) == [[5], [6, 7]]
    assert len(list(steps)) == 1
