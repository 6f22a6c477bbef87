"""Comparison of a metric that has one value for each run."""

import math
from dataclasses import dataclass
from itertools import pairwise
from statistics import median_low

from scipy.special import stdtrit

from benchmark.analysis.compare.baselines import find_baseline
from benchmark.analysis.compare.cell_history import RUN_INDEX, USABLE
from benchmark.analysis.compare.noise import MEDIAN_DIFFERENCE
from benchmark.analysis.compare.pairs import CellPair
from benchmark.analysis.compare.timing import SAME, TOO_NOISY
from benchmark.core.columns import Better, Metric

WORSE, BETTER, NOT_MEASURED = "worse", "better", "not measured"
FAMILY_ALPHA = 0.01
"""The probability of a false `worse` in any cell of one comparison."""
MIN_BASELINE_RUNS = 3
"""Fewer runs do not give an estimate of a metric's variance."""


@dataclass(frozen=True)
class MetricChange:
    metric: Metric
    baseline: float
    new: float | None
    degradation: float
    """The change for the worse as a fraction of `baseline`. Negative for an improvement."""
    verdict: str
    onset_run_index: int

    @classmethod
    def from_pair(
        cls, pair: CellPair, metric: Metric, threshold: float, nights: int, cell_count: int
    ) -> "MetricChange | None":
        """Return the change of `metric` in the latest row of `pair`, or None if either side has no usable row.

        To count as worse or better, a change must exceed both `threshold` and the baseline's prediction interval.
        """
        history = pair.history.select_measured(metric.name, USABLE)
        values, new = history.get_column(metric.name).tolist(), pair.latest_row[metric.name]
        values = values if new is None else values[:-1]
        if not values or not pair.latest_row.status.is_usable:
            return None
        sign = -1 if metric.better is Better.HIGHER else 1

        def compute_degradation(old_value: float, new_value: float) -> float:
            return sign * (new_value - old_value) / (abs(old_value) or math.ulp(0))

        baseline = find_baseline(values, lambda old, value: compute_degradation(old, value) > threshold, nights)
        if new is None:
            return cls(metric, baseline.value, None, math.inf, NOT_MEASURED, 0)
        degradation = compute_degradation(baseline.value, new)
        margin = _compute_prediction_margin(values, baseline.run_count, metric, FAMILY_ALPHA / cell_count)
        if abs(degradation) <= threshold:
            verdict = SAME
        elif abs(new - baseline.value) <= margin:
            verdict = TOO_NOISY
        else:
            verdict = WORSE if degradation > 0 else BETTER
        return cls(
            metric, baseline.value, new, degradation, verdict, history.get_column(RUN_INDEX)[baseline.onset_index]
        )

    def __str__(self) -> str:
        baseline, new = map(self.metric.format_value, (self.baseline, self.new))
        return f"{self.metric.name} went from {baseline} to {new}"


def _compute_prediction_margin(values: list[float], baseline_run_count: int, metric: Metric, alpha: float) -> float:
    """Return the one-sided prediction margin of one more run, at significance `alpha`.

    The noise is that between consecutive `values`, so that a step does not count as noise.
    """
    if len(values) < MIN_BASELINE_RUNS:
        return 0 if metric.steady else math.inf
    stdev = median_low(abs(later - earlier) for earlier, later in pairwise(values)) / MEDIAN_DIFFERENCE
    return float(stdtrit(len(values) - 1, 1 - alpha)) * stdev * math.sqrt(1 + 1 / baseline_run_count)
