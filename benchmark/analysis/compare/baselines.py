"""The baseline of a column that has one value for each run, such as an error or a count."""

from collections.abc import Callable, Sequence
from statistics import median_low
from typing import NamedTuple

from benchmark.analysis.compare.settings import MIN_LASTING_RUNS


class Baseline(NamedTuple):
    value: float
    run_count: int
    onset_index: int
    """The index from which every earlier value is worse than `value`. Their count if the last one is not."""


def find_baseline(values: Sequence[float], is_worse: Callable[[float, float], bool], max_run_count: int) -> Baseline:
    """Return the baseline in the earlier runs' `values`: the median of the first ones, or of a lasting improvement.

    `is_worse(baseline, value)` tells whether `value` is a regression. Such a value never joins the baseline.
    """
    samples, level, improvements, onset_index = [values[0]], values[0], [], 1
    for index, value in enumerate(values[1:], 1):
        if value != level and is_worse(value, level):
            improvements.append(value)
            if len(improvements) == MIN_LASTING_RUNS:
                samples, level, improvements = improvements, median_low(improvements), []
        else:
            improvements = []
            if value != level and is_worse(level, value):
                continue
            if len(samples) < max_run_count:
                samples.append(value)
                level = median_low(samples)
        onset_index = index + 1
    return Baseline(level, len(samples), onset_index)
