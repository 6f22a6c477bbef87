"""Seeded schedules for `--request_rate`: when each request arrives, and which row it has."""

import itertools
import random
from collections.abc import Iterator, Sequence

STRATUM_COUNT = 32


def generate_arrival_times(request_rate: float, request_count: int, round_index: int) -> list[float]:
    """Return Poisson arrival times in seconds, which lie within `request_count / request_rate`.

    Given their count, a Poisson process's arrivals are uniform and independent. Fixing the count makes the realized
    rate equal `request_rate`, whereas 300 exponential intervals would miss it by 6% on average.
    """
    generator, duration = random.Random(f"arrivals {round_index}"), request_count / request_rate
    return sorted(generator.random() * duration for _ in range(request_count))


def iter_shuffled_indices(row_count: int, round_index: int) -> Iterator[int]:
    """Yield one random permutation of the indices below `row_count` after another."""
    generator = random.Random(f"rows {round_index}")
    return itertools.chain.from_iterable(generator.sample(range(row_count), row_count) for _ in itertools.count())


def iter_stratified_indices(sizes: Sequence[int]) -> Iterator[int]:
    """Yield random indices into `sizes` without end. Each block of STRATUM_COUNT covers the sizes evenly."""
    generator, indices_by_size = random.Random("strata"), sorted(range(len(sizes)), key=sizes.__getitem__)
    while True:
        for stratum in generator.sample(range(STRATUM_COUNT), STRATUM_COUNT):
            yield indices_by_size[int((stratum + generator.random()) / STRATUM_COUNT * len(sizes))]
