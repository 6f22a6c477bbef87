"""`max_request_rate`: the highest measured `--request_rate` that a Config holds within a p99 limit."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from benchmark.analysis.limits import Limits
from benchmark.core.status import Status
from benchmark.results.grouping import group_values
from benchmark.results.row import PERCENTILES, Row

MAX_REQUEST_RATE, P99_MS = "max_request_rate", "p99_ms"
"""The columns that a decision under `--max_p99_ms` adds to its rows."""


def get_p99_ms(row: Row) -> float | None:
    """Return the p99 of `row`, or None if it has no reliable latency or too few requests."""
    return row.get_percentile(99) if row.is_timed else None


def get_load_failure(row: Row, max_p99_ms: float) -> str:
    """Return why `row` shows that its request rate is too high, or "". A row that shows nothing also gives ""."""
    if row.status is Status.OVERLOADED or row.status.is_failure:
        return f"its status is {row.status}"
    if not row.is_timed:
        return ""
    # A lower percentile is a lower bound on a p99 that the request count does not support.
    for percent, latency_ms in reversed([(50, row.latency), *zip(PERCENTILES, map(row.get_percentile, PERCENTILES))]):
        if latency_ms and latency_ms > max_p99_ms:
            return f"its p{percent} of {latency_ms:.4g} ms is over {max_p99_ms:g} ms"
    return ""


@dataclass(frozen=True)
class LoadCurve:
    """The rows of one Config and Shape in ascending order of request rate, evaluated against `max_p99_ms`."""

    rows: Sequence[Row]
    max_p99_ms: float

    @property
    def first_failure(self) -> Row | None:
        return next((row for row in self.rows if get_load_failure(row, self.max_p99_ms)), None)

    @property
    def failure_rate(self) -> float:
        return self.first_failure.config.request_rate if self.first_failure else math.inf

    @property
    def passed_rows(self) -> list[Row]:
        """The rows with a p99 within the limit, below the lowest rate that fails."""
        failure_rate = self.failure_rate
        rows = itertools.takewhile(lambda row: row.config.request_rate < failure_rate, self.rows)
        return list(filter(get_p99_ms, rows))

    def find_best_row(self, limits: Limits, rate_cap: float = math.inf) -> Row | None:
        """Return the passed row with the highest rate up to `rate_cap` that satisfies the other `limits`."""
        rows = (row for row in reversed(self.passed_rows) if row.config.request_rate <= rate_cap)
        return next((row for row in rows if not limits.get_violation(row)), None)


def build_load_curves(rows: Iterable[Row], max_p99_ms: float) -> list[LoadCurve]:
    sorted_rows = sorted(rows, key=lambda row: row.config.request_rate)
    groups = group_values(((row.config.reset_request_rate(), row.shape), row) for row in sorted_rows)
    return [LoadCurve(curve_rows, max_p99_ms) for curve_rows in groups.values()]


def get_capacity_sort_key(row: Row) -> tuple[float, float]:
    """Order passed rows by descending request rate, and then by ascending p99."""
    return -row.config.request_rate, get_p99_ms(row) or math.inf
