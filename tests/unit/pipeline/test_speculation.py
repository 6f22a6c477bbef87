"""Speculative decoding and prompt lookup, with fake decoders and simulated step costs."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from exporters.pipeline import speculation
from exporters.pipeline.decoding import generate_tokens
from exporters.pipeline.prompt_lookup import PromptLookup
from exporters.pipeline.speculation import SpeculativeDecoder, get_step_widths, measure_step_costs

END_TOKEN = 0
WIDTHS = get_step_widths(15)
FLAT_COSTS = dict.fromkeys(WIDTHS, 1.0)
CPU_COSTS = {width: 1 + 0.15 * (width - 1) for width in WIDTHS}
LINEAR_COSTS = {width: float(width) for width in WIDTHS}
TEXT = list(range(100, 220))


class FakeDecoder:
    """Predicts `predict_token` of the tokens in its KV cache. Its only logit is that prediction."""

    def __init__(self, predict_token, capacity):
        self.predict_token, self.cache, self.widths = predict_token, np.full(capacity, -1), []

    def advance(self, tokens, positions, lengths):
        self.predictions = self.verify_tokens(tokens, positions, lengths)[:, -1]
        return self.predictions

    def verify_tokens(self, tokens, positions, lengths):
        assert lengths[0] == positions[0, -1] + 1
        self.widths += [tokens.shape[1]] if positions[0, 0] else []
        self.cache[positions[0]] = tokens[0]
        self.predictions = np.array([self.predict_token(self.cache[: end + 1].tolist()) for end in positions[0]])
        return self.predictions[None]

    def logits(self):
        return self.predictions[:, None]


def make_inputs(prompt):
    return {"input_ids": np.array([prompt]), "attention_mask": np.ones((1, len(prompt)), int)}


def replay_reply(prompt, reply, step_costs, searches_reply=True):
    """Decode with a model that always gives `reply`, and return the width of each step."""
    decoder = FakeDecoder(lambda tokens: reply[max(0, len(tokens) - len(prompt))], len(prompt) + len(reply))
    drafter = PromptLookup(prompt, step_costs, [END_TOKEN], searches_reply)
    steps = generate_tokens(SpeculativeDecoder(decoder, drafter, len(reply)), make_inputs(prompt), None, len(reply))
    assert np.concatenate(list(steps)).tolist() == reply
    return decoder.widths


def compute_speedup(prompt, reply, step_costs):
    return (len(reply) - 1) / sum(step_costs[width] for width in replay_reply(prompt, reply, step_costs))


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 4), min_size=1, max_size=12), st.integers(1, 30), st.integers(1, 4), st.integers(2, 30))
def test_speculative_decoder_gives_predictions_and_logits_of_plain_loop(prompt, token_count, context_length, period):
    def predict_token(tokens):
        return sum(tokens[-context_length:]) % 4 + 1

    sequence, expected = list(prompt), []
    for step in range(token_count):
        expected.append(predict_token(sequence))
        sequence.append(1 if step % period == 1 else expected[-1])  # A rule overrides some predictions.

    inner_decoder = FakeDecoder(predict_token, len(prompt) + token_count - 1)
    decoder = SpeculativeDecoder(inner_decoder, PromptLookup(prompt, FLAT_COSTS, []), token_count)
    predictions, logits = [], []

    def select_tokens(tokens):
        predictions.append(tokens.item())
        logits.append(decoder.logits().item())
        return np.array([sequence[len(prompt) + len(predictions) - 1]])

    list(generate_tokens(decoder, make_inputs(prompt), None, token_count, select_tokens=select_tokens))
    assert predictions == expected
    assert logits == expected
    assert decoder.step_count == len(inner_decoder.widths)
    assert set(inner_decoder.widths) <= set(WIDTHS)


@pytest.mark.parametrize(("step_costs", "min_speedup"), [(CPU_COSTS, 1.5), (FLAT_COSTS, 2)])
def test_prompt_lookup_follows_copy_with_replaced_inserted_and_deleted_tokens(step_costs, min_speedup):
    reply = []
    for index, token in enumerate(TEXT):
        reply += {7: [1000 + index], 15: [2000 + index, token], 23: []}.get(index % 24, [token])
    assert compute_speedup(TEXT, reply, step_costs) >= min_speedup


@pytest.mark.parametrize("vocabulary_size", [5, 30, 300])
def test_prompt_lookup_loses_at_most_3_percent_on_unpredictable_reply(vocabulary_size):
    prompt, reply = np.random.default_rng(0).integers(1, vocabulary_size + 1, (2, 200)).tolist()
    assert compute_speedup(prompt, reply, CPU_COSTS) >= 0.97


def test_prompt_lookup_drafts_nothing_if_wide_step_saves_no_time():
    assert set(replay_reply(TEXT, TEXT, LINEAR_COSTS)) == {1}


def test_prompt_lookup_drafts_nothing_after_end_token():
    assert set(replay_reply(TEXT, [END_TOKEN, *TEXT], FLAT_COSTS)) == {1}


def test_prompt_lookup_drafts_repetition_only_if_it_searches_reply():
    reply = [1, 2, 3] * 20
    assert len(replay_reply(TEXT, reply, FLAT_COSTS)) < 20
    assert set(replay_reply(TEXT, reply, FLAT_COSTS, searches_reply=False)) == {1}


def test_get_step_widths_ends_with_longest_draft():
    assert get_step_widths(1) == [1, 2]
    assert get_step_widths(6) == [1, 2, 3, 4, 6, 7]


def test_measure_step_costs_ignores_first_calls_and_widths_beyond_capacity(monkeypatch):
    decoder = FakeDecoder(sum, capacity=7)

    def read_clock():
        return sum(3 + width for width in decoder.widths) + 100 * len(set(decoder.widths))

    monkeypatch.setattr(speculation.time, "perf_counter", read_clock)
    assert measure_step_costs(decoder, [1, 2, 6, 8], 7) == {1: 1, 2: 5 / 4, 6: 9 / 4}
