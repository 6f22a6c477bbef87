"""Random sampling of the next token."""

import math
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np


@dataclass(frozen=True)
class SamplingOptions:
    temperature: float = 0.0
    """0 selects greedy decoding, which takes none of the other options."""
    top_p: float = 1.0
    top_k: int = 0
    """0 keeps every token."""
    seed: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.temperature, Real) or not 0 <= float(self.temperature) < math.inf:
            raise ValueError(f"temperature is {self.temperature!r}: expected a finite number of at least 0")
        if not isinstance(self.top_p, Real) or not 0 < float(self.top_p) <= 1:
            raise ValueError(f"top_p is {self.top_p!r}: expected a number above 0 and at most 1")
        for name, value in (("top_k", self.top_k), ("seed", 0 if self.seed is None else self.seed)):
            if not isinstance(value, Integral) or int(value) < 0:
                raise ValueError(f"{name} is {value!r}: expected an integer of at least 0")
        if not self.temperature and (self.top_p < 1 or self.top_k):
            raise ValueError("top_p and top_k apply only to sampling: pass a temperature above 0")

    def compute_probabilities(self, logits: Any) -> Any:
        """Return the distribution over the vocabulary, after `temperature`, then `top_k`, then `top_p`."""
        weights = np.exp((logits.astype(np.float64) - logits.max()) / self.temperature)
        if 0 < self.top_k < len(logits):
            weights[logits < np.partition(logits, -self.top_k)[-self.top_k]] = 0
        if self.top_p < 1:
            candidates = np.flatnonzero(weights)
            candidates = candidates[np.argsort(-weights[candidates])]
            cumulative = weights[candidates].cumsum()
            weights[candidates[np.searchsorted(cumulative, self.top_p * cumulative[-1]) + 1 :]] = 0
        return weights / weights.sum()


GREEDY = SamplingOptions()


def validate_token_count(max_new_tokens: int) -> None:
    if not isinstance(max_new_tokens, int | np.integer) or max_new_tokens < 1:
        raise ValueError(f"max_new_tokens is {max_new_tokens!r}: expected an integer of at least 1")


@dataclass(frozen=True)
class DecodingOptions:
    """The options of a request for generation. Requests share a batch only if theirs are equal."""

    max_new_tokens: int
    sampling: SamplingOptions = GREEDY

    def __post_init__(self) -> None:
        validate_token_count(self.max_new_tokens)
