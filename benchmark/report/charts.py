"""The description of each chart: its series, labels and axes. `plots_draw` and `page.charts` render it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from operator import attrgetter
from typing import Any, Literal, NamedTuple

from benchmark.analysis.limits import Limits
from benchmark.analysis.rows import find_first_eager
from benchmark.core.config import CONFIG_FIELDS, PROBLEM_FIELDS, Config, format_label
from benchmark.report.load_columns import is_load_result
from benchmark.report.slices import PlotSlice, split_into_slices
from benchmark.results.grouping import group_rows, group_values
from benchmark.results.ratios import compute_latency_ratio
from benchmark.results.row import Row

LATENCY_LABEL, THROUGHPUT_LABEL = "median latency, ms", "items per second"
ERROR_LABEL, RUN_LABEL = "relative error", "run, UTC"


class Point(NamedTuple):
    """One row in a chart. A coordinate is a number, or None if it was not measured. A bar has only `x`."""

    row: Row
    x: Any
    y: Any = None
    interval: tuple[float, float] | None = None
    """The 95% interval of the coordinate that is a latency or a speed-up."""
    note: str = ""
    p99: float | None = None
    """In a load chart, where `y` is the median, and is None for an overloaded rate."""


class Series(NamedTuple):
    """The points of one Config, in ascending order of `x`."""

    name: str
    points: list[Point]
    is_regressed: bool = False

    @property
    def config(self) -> Config:
        return self.points[0].row.config


@dataclass(frozen=True)
class Chart:
    kind: Literal["lines", "bars", "points", "history", "load"]
    plot_slice: PlotSlice
    series: list[Series]
    x_label: str
    y_label: str = ""
    has_intervals: bool = False
    limit: float | None = None
    """The value of `y` that separates acceptable points from the others."""


def _is_timed_without_load(row: Row) -> bool:
    return row.is_timed and not row.config.request_rate


class ChartType(NamedTuple):
    title: str
    caption: str
    iter_charts: Callable[[Sequence[Row], Limits], Iterator[Chart]]
    """Yields the charts of the accepted rows, in the order of `split_into_slices`."""
    accepts_row: Callable[[Row], bool] = _is_timed_without_load

    def build_charts(self, rows: Sequence[Row], limits: Limits) -> list[Chart]:
        return list(self.iter_charts(list(filter(self.accepts_row, rows)), limits))


class RunTimeline:
    """The index and the label of each run, in chronological order."""

    def __init__(self, rows: Sequence[Row]) -> None:
        runs = group_rows(rows, ["run_id"]).items()
        start_times = {run_id: min(row.timestamp for row in run_rows) for (run_id,), run_rows in runs}
        self.indices = {run_id: index for index, run_id in enumerate(sorted(start_times, key=start_times.__getitem__))}
        self.labels = [f"{datetime.fromtimestamp(start_times[run_id], UTC):%Y-%m-%d %H:%M}" for run_id in self.indices]


def _build_series(
    plot_slice: PlotSlice, get_point: Callable[[Row], Point], label_threads: bool = False
) -> list[Series]:
    return [
        Series(name, sorted(map(get_point, rows), key=lambda point: point.x))
        for name, rows in plot_slice.group_by_config(label_threads).items()
    ]


def _has_multiple_points(x_field: str, rows: Sequence[Row]) -> bool:
    """Return whether any Config has at least two distinct values of `x_field`."""
    groups = group_rows(rows, [name for name in CONFIG_FIELDS if name != x_field]).values()
    return any(len({row[x_field] for row in config_rows}) > 1 for config_rows in groups)


def _iter_latency_charts(x_field: str, x_label: str, rows: Sequence[Row], _: Limits) -> Iterator[Chart]:
    for plot_slice in split_into_slices(rows, x_field, partial(_has_multiple_points, x_field)):
        series = _build_series(plot_slice, lambda row: Point(row, row[x_field], row.latency, row.interval))
        yield Chart("lines", plot_slice, series, x_label, LATENCY_LABEL, has_intervals=True)


def _iter_load_charts(rows: Sequence[Row], _: Limits) -> Iterator[Chart]:
    """Yield charts with a series for each Config and maximum batch size. At least one rate of a chart is held."""
    for plot_slice in split_into_slices(
        rows, "request_rate", lambda group: any(row.is_timed for row in group), series_fields=("threads", "batch_size")
    ):
        labels = (format_label(row.config, (*PROBLEM_FIELDS, "device", "device_id")) for row in plot_slice.rows)
        points_by_name = group_values(
            (f"{label} batch={row.shape.batch_size}", _get_load_point(row))
            for label, row in zip(labels, plot_slice.rows)
        )
        series = [
            Series(name, sorted(points, key=lambda point: point.x)) for name, points in sorted(points_by_name.items())
        ]
        yield Chart("load", plot_slice, series, "requests per second", "latency, ms")


def _get_load_point(row: Row) -> Point:
    if not row.is_timed:
        return Point(row, row.config.request_rate, note=f"{row.status}: {row.reason}")
    return Point(row, row.config.request_rate, row.latency, p99=row.get_percentile(99))


def _iter_history_charts(rows: Sequence[Row], _: Limits) -> Iterator[Chart]:
    """Yield the history of timed cells. The page adds failures and regressions, in `page.history`."""
    for plot_slice in split_into_slices(rows, "run_id", partial(_has_multiple_points, "run_id")):
        series = _build_series(plot_slice, partial(_get_history_point, RunTimeline(plot_slice.rows)))
        yield Chart("history", plot_slice, series, RUN_LABEL, LATENCY_LABEL, has_intervals=True)


def _get_history_point(timeline: RunTimeline, row: Row) -> Point:
    return Point(row, timeline.indices[row.run_id], row.latency, row.interval)


def _iter_speedup_charts(rows: Sequence[Row], _: Limits) -> Iterator[Chart]:
    for plot_slice in split_into_slices(rows, "", lambda group: len(group) > 1 and bool(find_first_eager(group))):
        eager = find_first_eager(plot_slice.rows)
        assert eager
        series = _build_series(plot_slice, partial(_get_speedup_point, eager))
        yield Chart("bars", plot_slice, series, "speed-up over eager fp32", has_intervals=True)


def _get_speedup_point(eager: Row, row: Row) -> Point:
    speedup = compute_latency_ratio(eager, row)
    return Point(row, speedup.value, interval=None if row is eager else speedup.interval)


def _iter_generation_charts(rows: Sequence[Row], _: Limits) -> Iterator[Chart]:
    for plot_slice in split_into_slices([row for row in rows if row.ttft_ms], "threads", bool):
        yield _build_bar_chart(plot_slice, "first token, ms", lambda row: Point(row, row.ttft_ms))
        if any(row.tokens_per_s for row in plot_slice.rows):
            yield _build_bar_chart(plot_slice, "later tokens per second", lambda row: Point(row, row.tokens_per_s))


def _iter_throughput_charts(rows: Sequence[Row], _: Limits) -> Iterator[Chart]:
    for plot_slice in split_into_slices(
        rows, "threads", lambda group: any(row.has_distinct_throughput for row in group)
    ):
        yield _build_bar_chart(plot_slice, THROUGHPUT_LABEL, lambda row: Point(row, row.throughput))


def _build_bar_chart(plot_slice: PlotSlice, x_label: str, get_point: Callable[[Row], Point]) -> Chart:
    return Chart("bars", plot_slice, _build_series(plot_slice, get_point, label_threads=True), x_label)


def _iter_score_charts(rows: Sequence[Row], limits: Limits) -> Iterator[Chart]:
    for plot_slice in split_into_slices([row for row in rows if row.score_kept is not None], "threads", bool):
        series = _build_series(plot_slice, lambda row: Point(row, row.throughput, row.score_kept), label_threads=True)
        y_label = f"share of fp32's {plot_slice.rows[0].task_metric}"
        yield Chart("points", plot_slice, series, THROUGHPUT_LABEL, y_label, limit=limits.min_score)


def _iter_error_charts(rows: Sequence[Row], limits: Limits) -> Iterator[Chart]:
    for plot_slice in split_into_slices(rows, "", _has_relative_errors):
        series = _build_series(plot_slice, lambda row: Point(row, row.latency, row.relative_error, row.interval))
        yield Chart(
            "points", plot_slice, series, LATENCY_LABEL, ERROR_LABEL, has_intervals=True, limit=limits.error_limit
        )


def _has_relative_errors(rows: Sequence[Row]) -> bool:
    return len(rows) > 1 and all(row.relative_error is not None for row in rows)


def _define_latency_chart(title: str, x_field: str, x_label: str) -> ChartType:
    caption = "Lower is better. Both axes are logarithmic, and whiskers are 95% intervals."
    return ChartType(title, caption, partial(_iter_latency_charts, x_field, x_label))


LATENCY_BY_LENGTH = _define_latency_chart("Latency by sequence length", "sequence_length", "sequence length")
LATENCY_BY_BATCH = _define_latency_chart("Latency by batch size", "batch_size", "batch size")
THREAD_SCALING = _define_latency_chart("Thread scaling", "threads", "threads")
SPEEDUP = ChartType(
    "Speed-up over eager", "Against PyTorch eager fp32 on the same device and threads.", _iter_speedup_charts
)
ERROR = ChartType("Error against latency", "Left and low is better.", _iter_error_charts)
HISTORY = ChartType(
    "History",
    "Median latency in each run. A cross is a run in which the cell has no measurement. "
    "A hollow point is one in which the host itself was over 10% slower than its median.",
    _iter_history_charts,
    attrgetter("is_timed"),
)
LATENCY_BY_LOAD = ChartType(
    "Latency under load",
    "From a request's arrival to its response. Filled markers are medians, hollow ones are p99, "
    "and a cross at the top is an overloaded rate.",
    _iter_load_charts,
    is_load_result,
)
LATEST_RESULT_CHART_TYPES = (
    LATENCY_BY_LOAD,
    LATENCY_BY_LENGTH,
    LATENCY_BY_BATCH,
    SPEEDUP,
    ChartType("Generation", "Time to first token, and the rate of the later tokens.", _iter_generation_charts),
    ChartType("Throughput", "Texts, images or requests per second, over all instances.", _iter_throughput_charts),
    ChartType("Task score against throughput", "Right and high is better.", _iter_score_charts),
    ERROR,
    THREAD_SCALING,
)
