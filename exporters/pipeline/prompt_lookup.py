"""Prompt lookup: drafts that continue the passage of the prompt or the reply that best matches the reply's end."""

import bisect
from collections.abc import Collection, Sequence

import numpy as np

from .speculation import StepCosts

MATCH_DECAY, MISMATCH_DECAY, INSERTION_DECAY = 0.9, 0.4, 0.2
"""Each token of the reply scales the score of an alignment: if it matches, replaces a token, or is inserted."""
SCORE_LIMITS = (0.9, 1.5, 2.3, 3.2, 4.5, 6.5, 8.5)
"""The upper limits of all but the last score bucket."""
PRIOR_ACCEPTANCE = (0.06, 0.25, 0.5, 0.6, 0.73, 0.87, 0.92, 0.96)
"""By score bucket, from the greedy replies of SmolLM2-135M-Instruct to prompts of several kinds."""
PRIOR_WEIGHT = 6
"""The number of observed tokens that the prior acceptance of a bucket counts as."""
MIN_SPEEDUP = 1.03
"""A draft must be expected to yield tokens at this multiple of the rate of plain decoding."""
EXTRA_COST_FACTOR = 1.4
"""Scales what a draft adds to the cost of a step, so that a draft that would barely pay is not run."""


class PromptLookup:
    """The `Drafter` of one request. Its drafts depend only on its tokens and on `step_costs`.

    `scores[i]` is how well the text before `tokens[i]` matches the reply's end: a decayed count of matching n-gram
    tokens. It survives a replaced or inserted token, so that a copy with edits is still followed. Every token of the
    reply shows whether the best alignment predicted it, drafted or not, which gives the acceptance rate by score.
    """

    def __init__(
        self, prompt: Sequence[int], step_costs: StepCosts, end_tokens: Collection[int], searches_reply: bool = True
    ) -> None:
        self.tokens, self.scores = np.array(prompt, np.int64), np.zeros(len(prompt) + 1, np.float32)
        self.step_costs = {width: 1 + EXTRA_COST_FACTOR * (cost - 1) for width, cost in step_costs.items()}
        self.end_tokens, self.searches_reply = end_tokens, searches_reply
        self.accepted_counts = [PRIOR_WEIGHT * rate for rate in PRIOR_ACCEPTANCE]
        self.observed_counts = [PRIOR_WEIGHT] * len(PRIOR_ACCEPTANCE)
        self.best_index, self.best_score = 0, 0.0
        self.has_ended = False

    def append_token(self, token: int) -> None:
        self.has_ended = self.has_ended or token in self.end_tokens
        if self.best_score:
            bucket = bisect.bisect(SCORE_LIMITS, self.best_score)
            self.observed_counts[bucket] += 1
            self.accepted_counts[bucket] += int(self.tokens[self.best_index]) == token
        previous = self.scores[: len(self.tokens)]
        advanced = np.where(self.tokens == token, previous * MATCH_DECAY + 1, previous * MISMATCH_DECAY)
        self.scores = np.append(previous * INSERTION_DECAY, np.float32(0))
        np.maximum(self.scores[1:], advanced, out=self.scores[1:])
        if self.searches_reply:
            self.tokens = np.append(self.tokens, token)
        if len(self.tokens):
            self.best_index = int(self.scores[: len(self.tokens)].argmax())
            self.best_score = float(self.scores[self.best_index])

    def propose_draft(self, max_count: int) -> list[int]:
        """Return the draft with the most expected tokens per unit of step cost. After an end token it is empty."""
        if self.has_ended or not self.best_score:
            return []
        max_count = min(max_count, max(self.step_costs) - 1)
        draft = self.tokens[self.best_index : self.best_index + max_count].tolist()
        if self.searches_reply:  # A copy that reaches the reply's end continues with its own tokens.
            draft = (draft * max_count)[:max_count]
        best_count, best_rate = 0, MIN_SPEEDUP
        score, probability, expected_count = self.best_score, 1.0, 1.0
        for count, token in enumerate(draft, 1):
            bucket = bisect.bisect(SCORE_LIMITS, score)
            probability *= (
                0 if token in self.end_tokens else self.accepted_counts[bucket] / self.observed_counts[bucket]
            )
            expected_count += probability
            score = score * MATCH_DECAY + 1
            if (cost := self.step_costs.get(count + 1)) and expected_count / cost > best_rate:
                best_count, best_rate = count, expected_count / cost
        return draft[:best_count]
