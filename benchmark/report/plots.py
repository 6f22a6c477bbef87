"""Plots for notebooks and papers. Each takes results and returns a matplotlib Figure; only `ok` cells are drawn.

Keyword arguments filter the results by column, as in `speedup(frame, model_name="gpt2", batch_size=1)`. If several
plots remain, the one for the first model at its largest shape and thread count is drawn, and its title identifies it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from matplotlib.figure import Figure

from benchmark.analysis.limits import Limits
from benchmark.analysis.rows import load_rows, normalize_model_name, select_latest_rows
from benchmark.core.errors import UsageError, format_suggestion
from benchmark.report import charts, plots_draw
from benchmark.report.slices import Palette, build_palette


@dataclass(frozen=True)
class Plot:
    chart_type: charts.ChartType
    draw: Callable[[charts.Chart, Palette], Figure]

    def __call__(self, results: Any, **filters: Any) -> Figure:
        rows = load_rows(results)
        engine_colors = build_palette(rows)
        for name, value in filters.items():
            if rows and name not in rows[0].to_dict():
                raise UsageError(f"results have no column {name}{format_suggestion(name, rows[0].to_dict())}")
            if name == "model_name":
                rows = [row for row in rows if normalize_model_name(row[name]) == normalize_model_name(str(value))]
            else:
                rows = [row for row in rows if row[name] == value]
        rows = rows if self.chart_type is charts.HISTORY else select_latest_rows(rows)
        if not (chart := next(iter(self.chart_type.build_charts(rows, Limits())), None)):
            raise UsageError(f"these results have too few ok cells for the plot '{self.chart_type.title}'")
        return self.draw(chart, engine_colors)


latency_by_length = Plot(charts.LATENCY_BY_LENGTH, plots_draw.draw_latency)
latency_by_batch = Plot(charts.LATENCY_BY_BATCH, plots_draw.draw_latency)
latency_by_load = Plot(charts.LATENCY_BY_LOAD, plots_draw.draw_load)
thread_scaling = Plot(charts.THREAD_SCALING, plots_draw.draw_latency)
speedup = Plot(charts.SPEEDUP, plots_draw.draw_speedup)
error_against_latency = Plot(charts.ERROR, plots_draw.draw_error)
history = Plot(charts.HISTORY, plots_draw.draw_history)
