"""Whether a directory's next run is overdue, judging by the intervals between its earlier runs."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from itertools import pairwise

from benchmark.analysis.compare.history import Run

MIN_INTERVAL_COUNT, MAX_INTERVAL_COUNT = 2, 30
USUAL_INTERVAL_FACTOR = 3.5
"""Allows for a weekend after the first days of a daily schedule."""
LONG_INTERVAL_FACTOR = 1.5
"""Applies to the second longest interval, so that a recurring gap is expected and a single outage is not."""
MIN_OVERDUE_AGE = timedelta(days=1)


def get_overdue_reason(runs: Sequence[Run], now: datetime) -> str:
    """Return why the newest of `runs` is too old to pass, or ""."""
    start_times = sorted({run.start_time for run in runs if run.start_time})[-MAX_INTERVAL_COUNT - 1 :]
    intervals = sorted(later - earlier for earlier, later in pairwise(start_times))
    if len(intervals) < MIN_INTERVAL_COUNT:
        return ""
    usual_interval, age = intervals[len(intervals) // 2], now - start_times[-1]
    if age <= max(USUAL_INTERVAL_FACTOR * usual_interval, LONG_INTERVAL_FACTOR * intervals[-2], MIN_OVERDUE_AGE):
        return ""
    return (
        f"the next run is overdue: the last began {_format_duration(age)} ago, and runs are usually "
        f"{_format_duration(usual_interval)} apart. Check the job that starts the sweep"
    )


def _format_duration(duration: timedelta) -> str:
    hours = duration / timedelta(hours=1)
    return f"{hours / 24:.0f} days" if hours >= 48 else f"{hours:.2g} h"
