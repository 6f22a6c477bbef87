"""The HTML report's history charts: each cell's latency across runs."""

import statistics
from collections.abc import Sequence

from benchmark.analysis.compare.comparison import Comparison
from benchmark.analysis.rows import HOST_FIELDS, REQUEST_FIELDS, is_load_failure, matches_load_failure
from benchmark.report.charts import LATENCY_LABEL, RUN_LABEL, Chart, Point, RunTimeline, Series
from benchmark.report.slices import split_into_slices
from benchmark.results.grouping import get_row_key, group_rows
from benchmark.results.row import Row

BUSY_HOST_RATIO = 1.1
"""A run is marked as busy if its control time exceeds the median control time by this factor."""


def build_history_charts(
    rows: Sequence[Row], timeline: RunTimeline, comparison: Comparison | None
) -> tuple[list[Chart], list[Chart]]:
    """Return two lists: the charts with a cell that regressed in `comparison`, and the other charts."""
    findings = comparison.findings if comparison else []
    regressed_cells = {(finding.pair.config, finding.pair.shape) for finding in findings if finding.regression_reasons}
    host_fields = _get_host_fields(rows)
    request_fields = (*REQUEST_FIELDS, *host_fields)
    load_failures = group_rows(filter(is_load_failure, rows), request_fields)
    loaded_rows = [row for row in rows if row.shape.batch_size and not is_load_failure(row)]
    regressed_charts: list[Chart] = []
    other_charts: list[Chart] = []
    for plot_slice in split_into_slices(loaded_rows, "run_id", bool, host_fields):
        series = []
        for name, series_rows in plot_slice.group_by_config().items():
            first_row = series_rows[0]
            request_failures = load_failures.get(get_row_key(first_row, request_fields), ())
            failures = [row for row in request_failures if matches_load_failure(row, first_row)]
            rows_by_run = {row.run_id: row for row in [*failures, *series_rows]}
            if len(rows_by_run) > 1 and any(row.is_timed for row in series_rows):
                is_regressed = (first_row.config, first_row.shape) in regressed_cells
                series.append(Series(name, _build_points(list(rows_by_run.values()), timeline), is_regressed))
        if series:
            target_charts = regressed_charts if any(entry.is_regressed for entry in series) else other_charts
            target_charts.append(Chart("history", plot_slice, series, RUN_LABEL, LATENCY_LABEL))
    return regressed_charts, other_charts


def _get_host_fields(rows: Sequence[Row]) -> Sequence[str]:
    """Return the fields that identify a host, without its name if no name occurs in more than one run.

    CI assigns a new host name to each run; hosts with the same hardware then share a history.
    """
    has_repeated_host = len(group_rows(rows, ["host", "run_id"])) > len(group_rows(rows, ["host"]))
    return HOST_FIELDS if has_repeated_host else HOST_FIELDS[1:]


def _build_points(rows: list[Row], timeline: RunTimeline) -> list[Point]:
    """Return a point for each of one cell's `rows` in run order, with a note if it is untimed or its host was busy."""
    median_control_ms = {
        control: statistics.median(row.control_ms or 0 for row in control_rows)
        for (control,), control_rows in group_rows((row for row in rows if row.control_ms), ["control"]).items()
    }
    points = []
    for row in sorted(rows, key=lambda row: timeline.indices[row.run_id]):
        note = "" if row.is_timed else f"{row.status}: {row.reason}"
        if not note and row.control_ms and row.control_ms > BUSY_HOST_RATIO * median_control_ms[row.control]:
            note = f"the host was {row.control_ms / median_control_ms[row.control] - 1:.0%} slower than its median"
        points.append(Point(row, timeline.indices[row.run_id], row.latency if row.is_timed else None, note=note))
    return points
