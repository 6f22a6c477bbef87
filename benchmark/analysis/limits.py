"""`Limits`: the constraints that a recommendation must satisfy, and the objective that ranks the candidates."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from benchmark.core.columns import Metric
from benchmark.core.errors import UsageError
from benchmark.results.columns import get_ranking_metric
from benchmark.results.ratios import Ratio, compute_latency_ratio, compute_throughput_ratio
from benchmark.results.row import Row

MAX_ERROR = 0.05
MAX_KL_DIVERGENCE = 0.01
"""Replaces `MAX_ERROR` for generation."""
MIN_SCORE = 0.99
LATENCY, THROUGHPUT = "latency", "throughput"
MAX_REQUIRED_ROWS = 1000
NUMERIC_LIMITS = ("max_error", "max_memory_mb", "max_latency_ms", "min_score", "max_p99_ms")
LIMIT_NAMES = (*NUMERIC_LIMITS, "objective")


def get_required_row_count(min_score: float) -> int:
    """Return the number of data rows needed to confirm `min_score`.

    By the rule of three, n rows with no error show at 95% confidence that the error rate is below 3/n.
    """
    return min(MAX_REQUIRED_ROWS, round(3 / (1 - min_score))) if min_score < 1 else MAX_REQUIRED_ROWS


def describe_score_kept(row: Row) -> str:
    """Describe `row.score_kept`, rounded down so that a score below the limit is never displayed as the limit."""
    return f"it keeps {math.floor(round((row.score_kept or 0) * 1000, 6)) / 1000:.3f} of fp32's {row.task_metric}"


@dataclass(frozen=True)
class Limits:
    max_error: float | None = None
    """If None, `MAX_ERROR` applies to the rows that have no usable task score or KL divergence."""
    max_memory_mb: float | None = None
    objective: str = LATENCY
    max_latency_ms: float | None = None
    min_score: float = MIN_SCORE
    max_p99_ms: float | None = None
    """If set, the objective is the highest request rate whose p99 is within it. `get_violation` does not check it."""
    get_unsupported_reason: Callable[[Row], str] = field(default=lambda _: "", compare=False)
    """Returns why a row cannot be used regardless of its metrics, or ""."""

    def __post_init__(self) -> None:
        for name in NUMERIC_LIMITS:
            value = getattr(self, name)
            if value is not None and (not isinstance(value, int | float) or not 0 <= value < math.inf):
                raise UsageError(f"--{name} takes a number from 0 up, not {value!r}")
        if self.min_score is None or self.min_score > 1:
            raise UsageError(f"--min_score takes the share of fp32's score to keep, from 0 to 1, not {self.min_score}")
        if self.max_p99_ms == 0:
            raise UsageError("--max_p99_ms takes a number of milliseconds above 0")
        if self.metric and self.max_p99_ms:
            raise UsageError(f"--max_p99_ms maximizes the request rate, so omit --objective {self.objective}")

    @property
    def error_limit(self) -> float:
        return MAX_ERROR if self.max_error is None else self.max_error

    @property
    def is_throughput_objective(self) -> bool:
        return str(self.objective).lower() in (THROUGHPUT, "items_per_s")

    @property
    def has_latency_limit(self) -> bool:
        return self.max_latency_ms is not None or self.max_p99_ms is not None

    @cached_property
    def metric(self) -> Metric | None:
        """The objective's Metric. None for latency and throughput, which are compared by their intervals."""
        if self.is_throughput_objective or str(self.objective).lower() in (LATENCY, "median_latency_ms"):
            return None
        return get_ranking_metric(self.objective, "--objective")

    def compute_speedup(self, row: Row, baseline: Row) -> Ratio:
        """Return the speed-up of `row` over `baseline`: in throughput if that is the objective, else in latency."""
        if self.is_throughput_objective:
            return compute_throughput_ratio(row, baseline)
        return compute_latency_ratio(baseline, row)

    def to_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in LIMIT_NAMES} | {"max_error": self.error_limit}

    def to_accuracy_limits(self) -> "Limits":
        """Return a copy without the latency and memory limits, which another thread count or batch size could meet."""
        return replace(self, max_latency_ms=None, max_memory_mb=None, max_p99_ms=None)

    def uses_task_score(self, row: Row) -> bool:
        """Return whether `row` has a task score from enough data rows to confirm `min_score`."""
        return row.score_kept is not None and (row.data_rows or 0) >= get_required_row_count(self.min_score)

    def get_violation(self, row: Row) -> str:
        """Return a description of the first limit that `row` violates, or "". A missing value is a violation."""
        error, memory_mb = row.relative_error, row.device_memory_mb
        if error is None:
            return "its error was not measured"
        if row.score_kept is not None and round(row.score_kept, 9) < self.min_score:
            return f"{describe_score_kept(row)}, and --min_score is {self.min_score:g}"
        has_other_rule = self.max_error is None and (self.uses_task_score(row) or row.kl_divergence is not None)
        if has_other_rule and not self.uses_task_score(row) and (row.kl_divergence or 0) > MAX_KL_DIVERGENCE:
            return f"its KL divergence {row.kl_divergence:.2g} is over {MAX_KL_DIVERGENCE:g}"
        if error > self.error_limit and not has_other_rule:
            return f"its error {error:.3g} is over {self.error_limit:g}"
        if self.max_latency_ms is not None and (row.median_latency_ms or math.inf) > self.max_latency_ms:
            return f"its {row.median_latency_ms or math.inf:.4g} ms is over {self.max_latency_ms:g} ms"
        if self.max_memory_mb is not None and memory_mb is None:
            return "its memory was not measured"
        if self.max_memory_mb is not None and memory_mb and memory_mb > self.max_memory_mb:
            return f"its {memory_mb:,.0f} MB is over {self.max_memory_mb:,g} MB"
        return self.get_unsupported_reason(row)
