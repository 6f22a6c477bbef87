"""Speculative decoding: a decoder that verifies a draft in one step, and the measured cost of each step width."""

import math
import time
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from .decoding import CachedDecoder

STEP_WIDTHS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48)
"""Few widths are used, because an engine binds, compiles or captures each of them."""
COST_SAMPLE_COUNT = 4
"""Per width. The first two calls may compile the step or capture a CUDA graph."""
StepCosts = Mapping[int, float]
"""The duration of a step by its width in tokens, as a multiple of the duration of a single-token step."""


class VerifyingDecoder(CachedDecoder, Protocol):
    def verify_tokens(self, tokens: Any, positions: Any, lengths: Any) -> Any:
        """Like `advance`, for several tokens at positions past 0. Return the next token after each of them."""


class Drafter(Protocol):
    def append_token(self, token: int) -> None:
        """Record the next token of the reply."""

    def propose_draft(self, max_count: int) -> list[int]:
        """Return at most `max_count` tokens that may follow the reply."""


class SpeculativeDecoder:
    """The `CachedDecoder` of one request of one row, which calls `advance` at most `token_count` times.

    Each step also runs the tokens that `drafter` proposes. While the caller continues with those tokens, `advance`
    returns the results of that step. So the caller sees the predictions and logits of plain decoding, however it
    selects its tokens. A rejected token needs no rollback: the next step overwrites it in the KV cache.
    """

    def __init__(self, decoder: VerifyingDecoder, drafter: Drafter, token_count: int) -> None:
        self.decoder, self.drafter, self.remaining_count = decoder, drafter, token_count
        self.step_count = 0
        """The steps that `decoder` has run after the prompt."""
        self.has_started = False
        self.draft: list[int] = []
        self.accepted_count = 0
        self.predictions: Any = None
        """The next token after each token of the last step with a draft."""
        self.step_logits: Any = None

    def allocate(self, rows: int, capacity: int) -> None:
        self.decoder.allocate(rows, capacity)

    def encode(self, inputs: Mapping[str, Any]) -> None:
        self.decoder.encode(inputs)

    def advance(self, tokens: Any, positions: Any, lengths: Any) -> Any:
        self.remaining_count -= 1
        if not positions[0, 0]:
            if self.has_started:  # The decode loop runs all tokens again at its `rescale_length`.
                self.drafter.append_token(int(tokens[0, -1]))
                self.step_count += 1
            self.has_started = True
            self.draft, self.accepted_count, self.step_logits = [], 0, None
            return self.decoder.advance(tokens, positions, lengths)
        token = int(tokens[0, 0])
        self.drafter.append_token(token)
        if self.draft[self.accepted_count : self.accepted_count + 1] == [token]:
            self.accepted_count += 1
            return self.predictions[:, self.accepted_count]
        self.step_count += 1
        self.draft, self.accepted_count, self.step_logits = self.drafter.propose_draft(self.remaining_count), 0, None
        if not self.draft:
            return self.decoder.advance(tokens, positions, lengths)
        self.predictions = _run_step(self.decoder, [token, *self.draft], int(positions[0, 0]))
        return self.predictions[:, 0]

    def logits(self) -> Any:
        if self.step_logits is None:
            self.step_logits = self.decoder.logits()
        return self.step_logits[self.accepted_count : self.accepted_count + 1]


def get_step_widths(max_draft_length: int) -> list[int]:
    return [*(width for width in STEP_WIDTHS if width <= max_draft_length), max_draft_length + 1]


def measure_step_costs(decoder: VerifyingDecoder, widths: Sequence[int], capacity: int) -> StepCosts:
    """Time a step of each of `widths`, which start with 1, halfway through a one-row KV cache of `capacity` tokens.

    This also warms up every width, and overwrites the KV cache. An encoder must have run.
    """
    min_seconds = {width: math.inf for width in widths if width < capacity}
    for _ in range(COST_SAMPLE_COUNT):
        for width in min_seconds:
            start_time = time.perf_counter()
            # The tokens differ, so that a mixture of experts does not route all of them to the same experts.
            _run_step(decoder, [index % 32 for index in range(width)], max(1, (capacity - width) // 2))
            min_seconds[width] = min(min_seconds[width], time.perf_counter() - start_time)
    return {width: max(1.0, seconds / min_seconds[1]) for width, seconds in min_seconds.items()}


def _run_step(decoder: VerifyingDecoder, tokens: list[int], position: int) -> Any:
    run = decoder.verify_tokens if len(tokens) > 1 else decoder.advance
    length = position + len(tokens)
    return run(np.array([tokens], np.int64), np.arange(position, length)[None], np.array([length], np.int32))
