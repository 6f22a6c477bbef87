"""Latency verdicts, and those of the two environments of one run."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from scipy.special import stdtr

from benchmark.analysis.compare.pairs import CellPair
from benchmark.results import ratios
from benchmark.results.grouping import group_values
from benchmark.results.statistics import MAX_LOG_HALF_WIDTH, get_t_critical_value

SLOWER, FASTER, SAME, TOO_NOISY = "slower", "faster", "same", "too noisy"
PAIRED_ALPHA = 0.005
"""The probability of a false `slower` in any Config, and in any cell, when two environments are compared."""


@dataclass(frozen=True)
class LatencyVerdict:
    """A latency ratio with its 95% interval and verdict. Ratios are new over baseline, so above 1 is slower."""

    ratio: float
    low: float | None
    high: float | None
    verdict: str
    host_ratio: float
    """The part of `ratio` that is attributed to the host."""


@dataclass(frozen=True)
class Slowdown:
    statistic: str
    """Such as `mean` or `p99`. Empty for the median."""
    is_config: bool
    """Whether it was shown across the Config's Shapes."""
    latency_verdict: LatencyVerdict
    onset_run_indices: tuple[int, ...] = ()

    def __str__(self) -> str:
        ratio, host_ratio = self.latency_verdict.ratio, self.latency_verdict.host_ratio
        scope = (f" in the {self.statistic}" if self.statistic else "") + " across its shapes" * self.is_config
        if abs(host_ratio - 1) <= 0.02:
            return f"{ratio - 1:.0%} slower{scope}"
        return f"{ratio / host_ratio - 1:.0%} slower{scope}, allowing for the host ({ratio - 1:+.0%} as measured)"


@dataclass(frozen=True)
class LatencyChange:
    baseline_ms: float
    new_ms: float
    cell: LatencyVerdict
    config: LatencyVerdict
    mean_ratio: float
    """The Config's ratio of mean latencies. It shows a regression that does not affect the fastest rounds or calls."""
    has_control: bool
    """Whether the host's part of the change was measured by a control, not estimated."""
    slowdown: Slowdown | None
    baseline_run_count: int = 1
    baseline_run_indices: tuple[int, ...] = ()
    """The first and the last run of the baseline."""


def compare_interleaved_latencies(pairs: Sequence[CellPair], threshold: float) -> dict[CellPair, LatencyChange]:
    """Return the latency change of each pair from the two environments of one run, whose bursts were interleaved."""
    timed_cells = [
        (pair, pair.previous_row, pair.new_row)
        for pair in pairs
        if pair.previous_row and pair.new_row and pair.previous_row.is_timed and pair.new_row.is_timed
    ]
    cells_by_config = group_values((cell[0].config, cell) for cell in timed_cells)
    results = {}
    for cells in cells_by_config.values():
        log_ratios = [ratios.compute_paired_log_ratios(new_row, baseline_row) for _, baseline_row, new_row in cells]
        # A Config's cells share their processes, so their iterations in one round are merged into one round.
        config_rounds = [list(itertools.chain(*cell_rounds)) for cell_rounds in zip(*filter(None, log_ratios))]
        config_verdict = _classify_rounds(config_rounds, threshold, PAIRED_ALPHA / len(cells_by_config))
        for (pair, baseline_row, new_row), cell_rounds in zip(cells, log_ratios):
            cell_verdict = _classify_rounds(cell_rounds, threshold, PAIRED_ALPHA / len(timed_cells))
            mean_ratio = (new_row.average_latency_ms or 1) / (baseline_row.average_latency_ms or 1)
            latencies_ms = baseline_row.latency, baseline_row.latency * cell_verdict.ratio
            slowdowns = (Slowdown("", True, config_verdict), Slowdown("", False, cell_verdict))
            slowdown = next((entry for entry in slowdowns if entry.latency_verdict.verdict == SLOWER), None)
            results[pair] = LatencyChange(*latencies_ms, cell_verdict, config_verdict, mean_ratio, True, slowdown)
    return results


def _classify_rounds(rounds: Sequence[Sequence[float]], threshold: float, alpha: float) -> LatencyVerdict:
    log_ratio = ratios.compute_mean_of_medians(rounds) if rounds else 0
    if len(rounds) < 2:
        return build_verdict(log_ratio, 0, None, TOO_NOISY)
    error, degrees_of_freedom = ratios.estimate_standard_error(rounds)
    half_width, log_threshold = get_t_critical_value(degrees_of_freedom) * error, math.log1p(threshold)
    if abs(log_ratio) > log_threshold and stdtr(degrees_of_freedom, -abs(log_ratio) / error) < alpha:
        return build_verdict(log_ratio, 0, half_width, SLOWER if log_ratio > 0 else FASTER)
    return build_verdict(log_ratio, 0, half_width, SAME if abs(log_ratio) + half_width <= log_threshold else TOO_NOISY)


def build_verdict(log_ratio: float, host_log_ratio: float, half_width: float | None, verdict: str) -> LatencyVerdict:
    if half_width is None:
        return LatencyVerdict(math.exp(log_ratio), None, None, verdict, math.exp(host_log_ratio))
    low, high = (math.exp(log_ratio + sign * min(half_width, MAX_LOG_HALF_WIDTH)) for sign in (-1, 1))
    return LatencyVerdict(math.exp(log_ratio), low, high, verdict, math.exp(host_log_ratio))
