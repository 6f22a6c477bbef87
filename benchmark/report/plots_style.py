"""Shared plot styling. Each engine has one color, and each precision one line style, in all plots."""

import math
import textwrap
from collections.abc import Sequence
from typing import Any

from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmark.report.charts import Series
from benchmark.report.slices import Palette
from exporters.spec import Precision

PRECISION_STYLES: dict[str, tuple[Any, str]] = {
    Precision.FP32: ("-", "o"),
    Precision.FP16: ("-.", "D"),
    Precision.BF16: ("--", "s"),
    Precision.INT8: (":", "^"),
    Precision.INT4: ((0, (5, 4)), "v"),
    Precision.MIXED: ((0, (3, 1, 1, 1, 1, 1)), "P"),
}
EXTRA_MARKERS = "X*<>ph"
GREY = "#555555"
FIGURE_WIDTH, PLOT_HEIGHT, LEGEND_ROW_HEIGHT, TITLE_LINE_HEIGHT, AXIS_HEIGHT = 4.8, 2.3, 0.19, 0.2, 0.52
"""In inches. Manual layout is several times faster than matplotlib's automatic layout."""
MAX_LINE_LENGTH = 56


def get_series_styles(all_series: Sequence[Series], palette: Palette) -> list[dict[str, Any]]:
    """Return one style per series. Additional Configs with the same engine and precision get distinct markers."""
    seen_keys: list[tuple[str, str]] = []
    styles = []
    for config in (series.config for series in all_series):
        line_style, marker = PRECISION_STYLES.get(config.precision, PRECISION_STYLES[Precision.FP32])
        repeat_count = seen_keys.count(key := (config.engine, config.precision))
        seen_keys.append(key)
        marker = EXTRA_MARKERS[(repeat_count - 1) % len(EXTRA_MARKERS)] if repeat_count else marker
        styles.append({"color": palette[config.engine], "linestyle": line_style, "marker": marker, "markersize": 5})
    return styles


def truncate_middle(text: str, max_length: int) -> str:
    """Truncate the middle of text to fit max_length, because names tend to differ at their ends."""
    head_length = max_length // 3
    return text if len(text) <= max_length else f"{text[:head_length]}…{text[head_length + 1 - max_length :]}"


def create_figure(
    title: str, subtitle: str, legend: Sequence[str] = (), height: float = PLOT_HEIGHT
) -> tuple[Figure, Axes]:
    """Create a figure and its axes, with margins for the title above and the legend below."""
    subtitle_lines = textwrap.wrap(subtitle, MAX_LINE_LENGTH + 8)
    top = TITLE_LINE_HEIGHT * (1 + len(subtitle_lines)) + 0.12
    bottom = AXIS_HEIGHT + LEGEND_ROW_HEIGHT * math.ceil(len(legend) / _count_legend_columns(legend)) + 0.06
    total_height = top + height + bottom
    figure = Figure(figsize=(FIGURE_WIDTH, total_height))
    axes = figure.add_axes((0.145, bottom / total_height, 0.81, height / total_height))
    text_options: dict[str, Any] = {"va": "top", "parse_math": False}
    title_y, subtitle_y = 1 - 0.04 / total_height, 1 - (0.04 + TITLE_LINE_HEIGHT) / total_height
    figure.text(0.01, title_y, truncate_middle(title, MAX_LINE_LENGTH - 8), weight="bold", size=10, **text_options)
    figure.text(0.01, subtitle_y, "\n".join(subtitle_lines), color=GREY, size=9, **text_options)
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(labelsize=9, length=0)
    axes.grid(color="#e4e4e4")
    axes.set_axisbelow(True)
    return figure, axes


def add_legend(figure: Figure, handles: Sequence[Any], names: Sequence[str]) -> None:
    if not names:
        return
    spacing = {"labelspacing": 0.4, "borderaxespad": 0.1, "handlelength": 2.8, "columnspacing": 1.2}
    labels = [truncate_middle(name, MAX_LINE_LENGTH) for name in names]
    legend = figure.legend(handles, labels, loc="lower left", ncols=_count_legend_columns(names), fontsize=9, **spacing)
    legend.set_frame_on(False)
    for text in legend.get_texts():
        text.set_parse_math(False)


def _count_legend_columns(names: Sequence[str]) -> int:
    return 2 if max(map(len, names), default=0) <= 24 else 1


def set_log_scale(axes: Axes, axis_name: str, title: str, ticks: Sequence[float] = ()) -> None:
    """Make axis `axis_name` ("x" or "y") logarithmic, with decimal labels. Call this after drawing.

    The labels are at `ticks` or, if it is empty, at as many round values as fit.
    """
    axis = getattr(axes, f"{axis_name}axis")
    getattr(axes, f"set_{axis_name}scale")("log")
    low, high = getattr(axes, f"get_{axis_name}lim")()
    if ticks:
        locator: ticker.Locator = ticker.FixedLocator(ticks, nbins=9)
    elif high / low < 4:
        locator = ticker.MaxNLocator(5)
    else:
        steps = (1, 2, 3, 5, 7) if high / low < 12 else (1, 2, 5) if high / low < 300 else (1,)
        locator = ticker.LogLocator(subs=steps, numticks=12)
    axis.set_major_locator(locator)
    axis.set_minor_locator(ticker.NullLocator())
    axis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
    axis.set_label_text(title, size=9)
