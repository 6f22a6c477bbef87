"""Deterministic sampling of rows."""

import random
from collections.abc import Iterable
from typing import Generic, TypeVar

SEED = 0

ValueT = TypeVar("ValueT")


class Reservoir(Generic[ValueT]):
    """A uniform sample of the values added so far, with a fixed seed. It keeps at most max_count values in memory."""

    def __init__(self, max_count: int) -> None:
        self.max_count, self.total_count = max_count, 0
        self.values: list[ValueT] = []
        self.rng = random.Random(SEED)

    def add_value(self, value: ValueT) -> None:
        self.total_count += 1
        if self.total_count <= self.max_count:
            self.values.append(value)
        # Only random() is stable across Python versions.
        elif (index := int(self.rng.random() * self.total_count)) < self.max_count:
            self.values[index] = value


def sample_values(values: Iterable[ValueT], max_count: int) -> list[ValueT]:
    """Return at most max_count of `values`, in their original order."""
    reservoir = Reservoir[tuple[int, ValueT]](max_count)
    for indexed_value in enumerate(values):
        reservoir.add_value(indexed_value)
    return [value for _, value in sorted(reservoir.values)]


def shuffle_values(values: Iterable[ValueT]) -> list[ValueT]:
    rng = random.Random(SEED)
    return sorted(values, key=lambda _: rng.random())
