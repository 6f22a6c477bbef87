"""A `CachedDecoder` that compares each step's logits with the library's."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from exporters.parity.comparison import compute_error_ratio
from exporters.parity.reference import ModelCall
from exporters.pipeline.decoding import CachedDecoder


class MatchingDecoder:
    """Replaces each row of logits that matches one of `steps` with the library's, so that a near tie cannot flip.

    Rows are matched by value, so nothing is assumed about how the task orders its batches or feeds a prefix.
    """

    def __init__(self, decoder: CachedDecoder, steps: Sequence[ModelCall]) -> None:
        self.decoder, self.steps = decoder, steps
        self.error_ratios = np.full(len(steps), np.inf)
        """For each of `steps`, the smallest error of any row so far, as a multiple of the tolerance."""
        self.next_tokens: list[set[int]] = [set() for _ in steps]
        """For each of `steps`, the tokens that the task selected after logits that match it."""
        self.matches: list[list[int]] = []
        """The row and the index into `steps` of each match in the last call of `advance`."""

    def allocate(self, rows: int, capacity: int) -> None:
        self.decoder.allocate(rows, capacity)
        self.matches = []

    def encode(self, inputs: Mapping[str, Any]) -> None:
        self.decoder.encode(inputs)

    def advance(self, tokens: Any, positions: Any, lengths: Any) -> Any:
        for row, index in self.matches:
            self.next_tokens[index].add(int(tokens[row, -1]))
        next_tokens = np.array(self.decoder.advance(tokens, positions, lengths))
        self.last_logits = np.array(self.decoder.logits())
        ratios = np.empty((len(tokens), len(self.steps)))
        for (row, logits), (index, step) in itertools.product(enumerate(self.last_logits), enumerate(self.steps)):
            ratios[row, index] = compute_error_ratio(logits, step.outputs["logits"])
        self.error_ratios = np.minimum(self.error_ratios, ratios.min(0))
        self.matches = np.argwhere(ratios <= 1).tolist()
        for row in np.flatnonzero(ratios.min(1) <= 1).tolist():
            self.last_logits[row] = self.steps[ratios[row].argmin()].outputs["logits"]
            next_tokens[row] = self.last_logits[row].argmax()
        return next_tokens

    def logits(self) -> Any:
        return self.last_logits

    def find_model_error(self, step_indices: range) -> float:
        """Return the error ratio of the first of one request's steps that no row matched, or 0 if all matched.

        Also return 0 if the task had selected another token before that step, because the model is then not the cause.
        """
        for index in step_indices:
            if self.error_ratios[index] > 1:
                tokens = self.steps[index].inputs["tokens"].tolist()
                has_same_history = index == step_indices[0] or not self.next_tokens[index - 1].isdisjoint(tokens)
                return float(self.error_ratios[index]) if has_same_history else 0
        return 0
