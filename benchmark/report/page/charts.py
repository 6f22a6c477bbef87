"""Serialization of a `Chart` as the data that page.js draws."""

from collections.abc import Iterable
from typing import Any

from benchmark.report.charts import ERROR_LABEL, Chart, Series

SHORT_LABELS = {ERROR_LABEL: "error"}
"""The axis labels that the page abbreviates, to match the headings of its tables."""


def serialize_chart(chart: Chart) -> dict[str, Any]:
    """Return the data of `chart`. The page's filter also matches "words", which is formatted as in the tables."""
    plot_slice = chart.plot_slice
    search_terms = {str(row.shape) for row in plot_slice.rows}
    if plot_slice.x_field != "threads" or chart.kind == "lines":
        search_terms |= {f"threads={row.config.threads}" for row in plot_slice.rows}
    data = {
        "kind": chart.kind,
        "title": plot_slice.title,
        "detail": plot_slice.subtitle,
        "words": " ".join(sorted(search_terms)),
        "x": chart.x_label,
        "y": SHORT_LABELS.get(chart.y_label, chart.y_label),
        "series": [_serialize_series(chart, series) for series in chart.series],
    }
    return data if chart.limit is None else data | {"limit": chart.limit}


def _serialize_series(chart: Chart, series: Series) -> dict[str, Any]:
    data: dict[str, Any] = {"name": series.name, "engine": series.config.engine, "precision": series.config.precision}
    data["x"] = _round_values(point.x for point in series.points)
    if chart.kind != "bars":
        data["y"] = _round_values(point.y for point in series.points)
    if chart.has_intervals and chart.kind != "points":  # page.js draws no whiskers on a scatter plot.
        data["low"], data["high"] = map(
            _round_values, zip(*(point.interval or (None, None) for point in series.points))
        )
    if chart.kind == "load":
        data["p99"] = _round_values(point.p99 for point in series.points)
        data["notes"] = {index: point.note for index, point in enumerate(series.points) if point.note}
    if chart.kind == "history":
        notes = {index: point.note for index, point in enumerate(series.points) if point.note}
        data |= {"notes": notes, "regressed": series.is_regressed}
    return data


def _round_values(values: Iterable[float | None]) -> list[float | None]:
    """Round measurements to 4 significant digits. Integers, such as a batch size, are unchanged."""
    return [float(f"{value:.4g}") if isinstance(value, float) else value for value in values]
