"""Rendering of a `Chart` as a matplotlib Figure."""

import math
from statistics import geometric_mean

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmark.report.charts import Chart, RunTimeline, Series
from benchmark.report.plots_style import (
    GREY,
    add_legend,
    create_figure,
    get_series_styles,
    set_log_scale,
    truncate_middle,
)
from benchmark.report.slices import Palette

MAX_SERIES = 10
LOAD_MARKER_KEY = "filled: median, hollow: p99, top cross: overloaded"
LINEAR_ERROR_THRESHOLD = 0.003
"""The error axis is linear below this value, so that near-zero errors do not compress the other points."""


def draw_latency(chart: Chart, engine_colors: Palette) -> Figure:
    figure, axes = _draw_lines(chart, engine_colors)
    set_log_scale(axes, "x", chart.x_label, sorted({point.x for series in chart.series for point in series.points}))
    return figure


def draw_load(chart: Chart, engine_colors: Palette) -> Figure:
    selected_series, subtitle = _select_series(chart)
    names = [series.name for series in selected_series]
    figure, axes = create_figure(chart.plot_slice.title, f"{subtitle}; {LOAD_MARKER_KEY}", names)
    handles = []
    for index, (series, style) in enumerate(zip(selected_series, get_series_styles(selected_series, engine_colors))):
        rates = [point.x for point in series.points]
        handles += axes.plot(rates, [point.y or math.nan for point in series.points], linewidth=1.4, **style)
        p99_values = [point.p99 or math.nan for point in series.points]
        axes.plot(rates, p99_values, linewidth=0.8, markerfacecolor="white", **style)
        overloaded_rates = [point.x for point in series.points if point.y is None]
        heights = [0.96 - 0.04 * index] * len(overloaded_rates)  # In axes coordinates.
        axes.plot(overloaded_rates, heights, "x", color=style["color"], transform=axes.get_xaxis_transform())
    axes.margins(y=0.15)
    set_log_scale(axes, "y", chart.y_label)
    set_log_scale(axes, "x", chart.x_label, sorted({point.x for series in chart.series for point in series.points}))
    add_legend(figure, handles, names)
    return figure


def draw_history(chart: Chart, engine_colors: Palette) -> Figure:
    figure, axes = _draw_lines(chart, engine_colors)
    labels = [label.replace(" ", "\n") + " UTC" for label in RunTimeline(chart.plot_slice.rows).labels]
    step = math.ceil(len(labels) / 4)
    axes.set_xticks(range(0, len(labels), step), labels[::step], size=8)
    axes.margins(x=0.1)
    return figure


def draw_speedup(chart: Chart, engine_colors: Palette) -> Figure:
    selected_series, subtitle = _select_series(chart)
    ranked = sorted(selected_series, key=lambda series: -series.points[0].row.latency)
    figure, axes = create_figure(chart.plot_slice.title, subtitle, height=0.27 * len(ranked) + 0.1)
    max_extent = 1.0
    for index, series in enumerate(ranked):
        speedup, interval = series.points[0].x, series.points[0].interval
        extent = min(interval[1], 3 * speedup) if interval else speedup
        axes.barh(index, speedup, 0.66, color=engine_colors[series.config.engine])
        if interval:
            axes.plot([interval[0], extent], [index, index], color="black", linewidth=1)
        axes.annotate(f"{speedup:.2f}x", (extent, index), (3, 0), textcoords="offset points", va="center", size=9)
        max_extent = max(max_extent, extent)
    names = [truncate_middle(series.name, 32) for series in ranked]
    axes.set_yticks(range(len(ranked)), names, parse_math=False)
    left, box = 0.03 + 0.0145 * max(map(len, names)), axes.get_position()
    axes.set_position((left, box.y0, 0.97 - left, box.height))
    axes.axvline(1, color=GREY, linewidth=0.8)
    axes.grid(False, axis="y")
    axes.set_xlim(0, max_extent * 1.28)
    axes.set_xlabel(chart.x_label, size=9)
    return figure


def draw_error(chart: Chart, engine_colors: Palette) -> Figure:
    selected_series, subtitle = _select_series(chart)
    names, max_error = [series.name for series in selected_series], chart.limit or 0
    figure, axes = create_figure(chart.plot_slice.title, subtitle, names)
    handles = []
    for series, style in zip(selected_series, get_series_styles(selected_series, engine_colors)):
        [point] = series.points
        style.update(linestyle="", markersize=7, markerfacecolor=style["color"] if point.y <= max_error else "white")
        handles += axes.plot(point.x, point.y, **style)
        if point.interval:
            axes.plot(point.interval, [point.y, point.y], color=style["color"], linewidth=1, zorder=1)
    axes.axhline(max_error, color=GREY, linestyle="--", linewidth=0.8)
    transform = axes.get_yaxis_transform()
    axes.text(1, max_error, f"limit {max_error:g}", transform=transform, ha="right", va="bottom", size=8)
    set_log_scale(axes, "x", chart.x_label)
    y_max = 2 * max(LINEAR_ERROR_THRESHOLD, max_error, *(series.points[0].y for series in chart.series))
    axes.set_yscale("symlog", linthresh=LINEAR_ERROR_THRESHOLD, linscale=0.4)
    ticks = [tick for tick in (0, 0.003, 0.01, 0.03, 0.1, 0.3, 1) if tick < y_max]
    axes.set_yticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.minorticks_off()
    axes.set_ylim(-LINEAR_ERROR_THRESHOLD / 3, y_max)
    axes.set_ylabel(chart.y_label, size=9)
    add_legend(figure, handles, names)
    return figure


def _select_series(chart: Chart) -> tuple[list[Series], str]:
    """Return the series and the subtitle. Above MAX_SERIES, keep eager and the fastest, as the subtitle notes."""
    if len(chart.series) <= MAX_SERIES:
        return chart.series, chart.plot_slice.subtitle

    def get_rank(series: Series) -> tuple[bool, float]:
        latencies = [point.row.latency for point in series.points if point.row.is_timed]
        return not series.config.is_eager, geometric_mean(latencies) if latencies else math.inf

    selected_series = sorted(sorted(chart.series, key=get_rank)[:MAX_SERIES], key=lambda series: series.name)
    return selected_series, f"{chart.plot_slice.subtitle}; {MAX_SERIES} of {len(chart.series)} Configs"


def _draw_lines(chart: Chart, engine_colors: Palette) -> tuple[Figure, Axes]:
    selected_series, subtitle = _select_series(chart)
    names = [series.name for series in selected_series]
    figure, axes = create_figure(chart.plot_slice.title, subtitle, names)
    handles = []
    for series, style in zip(selected_series, get_series_styles(selected_series, engine_colors)):
        points = series.points
        handles += axes.plot([point.x for point in points], [point.y for point in points], linewidth=1.4, **style)
        # One line with NaN gaps draws all confidence intervals of a Config.
        x_values = [x for point in points if point.interval for x in (point.x, point.x, math.nan)]
        y_values = [y for point in points if point.interval for y in (*point.interval, math.nan)]
        axes.plot(x_values, y_values, color=style["color"], linewidth=1, marker="_", markersize=5, alpha=0.6)
    set_log_scale(axes, "y", chart.y_label)
    add_legend(figure, handles, names)
    return figure, axes
