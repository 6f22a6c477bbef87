"""The interface of everything that generates in a comparison, and the one timer of its requests."""

import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

SPIN_SECONDS = 0.15
"""The pause before a request, in which the previous runtime's threads stop spinning."""


class Runtime(ABC):
    name: str
    step_count = 0
    """The forward passes of the last request after its prompt. It is set once the request's iterator is closed."""

    @abstractmethod
    def start_request(self, prompt: Sequence[int], max_new_tokens: int, can_end: bool) -> Iterator[int]:
        """Allocate the KV cache, and return a generator of greedy tokens that has not yet run the prompt.

        Unless `can_end`, the model's end token must not stop it.
        """

    @abstractmethod
    def describe_accuracy(self) -> str:
        """Return the KL divergence from PyTorch fp32, on the positions that the benchmark checks."""


class Reply(NamedTuple):
    tokens: list[int]
    first_token_seconds: float
    decode_seconds: float
    step_count: int

    @property
    def tokens_per_s(self) -> float:
        return (len(self.tokens) - 1) / self.decode_seconds


def time_request(
    runtime: Runtime, prompt: Sequence[int], max_new_tokens: int, end_tokens: Collection[int] = ()
) -> Reply:
    """Generate up to and including the first of `end_tokens`. Allocating the KV cache is not timed."""
    token_iterator = runtime.start_request(prompt, max_new_tokens, bool(end_tokens))
    time.sleep(SPIN_SECONDS)
    tokens, timestamps = [], [time.perf_counter()]
    for token in token_iterator:
        timestamps.append(time.perf_counter())
        tokens.append(token)
        if token in end_tokens or len(tokens) == max_new_tokens:
            break
    token_iterator.close()
    return Reply(tokens, timestamps[1] - timestamps[0], timestamps[-1] - timestamps[1], runtime.step_count)


def warm_up_runtime(runtime: Runtime) -> None:
    time_request(runtime, range(100, 116), 4)
