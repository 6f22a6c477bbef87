"""Grouping of rows into plots, and engine colors."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from benchmark.analysis.rows import HOST_FIELDS, get_problem_label
from benchmark.core.config import CONFIG_FIELDS, EAGER, PROBLEM_FIELDS, PROBLEM_KEY, format_label
from benchmark.report.load_columns import remove_request_rate
from benchmark.results.grouping import group_rows
from benchmark.results.row import Row

# The Okabe-Ito palette, which stays distinct under the common types of color blindness.
EAGER_COLOR = "#d55e00"
ENGINE_COLORS = ("#0072b2", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#808080", "#8e63c7", "#a8702a", "#7a8b00")
FIXED_FIELDS = ("threads", "sequence_length", "batch_size", "device", "device_id")
"""Fields that are constant within one plot, except for the plot's x_field."""
FIELD_LABEL_FORMATS = {
    "batch_size": "batch {}",
    "sequence_length": "length {}",
    "threads": "threads {}",
    "device": "{}",
    "device_id": "GPU {}",
}

Palette = dict[str, str]
"""Maps an engine name to its color."""


def build_palette(rows: Sequence[Row]) -> Palette:
    other_engines = sorted({row.config.engine for row in rows} - {EAGER})
    return dict(zip(other_engines, itertools.cycle(ENGINE_COLORS))) | {EAGER: EAGER_COLOR}


@dataclass(frozen=True)
class PlotSlice:
    """The rows of one plot. `x_field` is the column that varies within it, or "" if there is none."""

    rows: list[Row]
    x_field: str
    shows_host: bool
    series_fields: tuple[str, ...] = ()
    """Those of FIXED_FIELDS that differ between the plot's series."""

    @property
    def title(self) -> str:
        row = self.rows[0]
        return get_problem_label(remove_request_rate(row) if self.x_field == "request_rate" else row)

    @property
    def subtitle(self) -> str:
        first_row = self.rows[0]
        labels = [
            template.format(first_row[name])
            for name, template in FIELD_LABEL_FORMATS.items()
            if name not in (self.x_field, *self.series_fields) and first_row[name]
        ]
        return ", ".join([*labels, f"on {first_row.host}"] if self.shows_host else labels)

    def group_by_config(self, label_threads: bool = False) -> dict[str, list[Row]]:
        """Return the rows of each Config by label, sorted. With `label_threads`, labels include the thread count."""
        fields = [name for name in CONFIG_FIELDS if label_threads or name != self.x_field]
        title_fields = (*PROBLEM_FIELDS, "device", "device_id", *(() if label_threads else ("threads",)))
        groups = group_rows(self.rows, fields).values()
        return dict(sorted((format_label(rows[0].config, excluded_fields=title_fields), rows) for rows in groups))


def split_into_slices(
    rows: Sequence[Row],
    x_field: str,
    is_plottable: Callable[[Sequence[Row]], bool],
    host_fields: Sequence[str] = HOST_FIELDS,
    series_fields: tuple[str, ...] = (),
) -> list[PlotSlice]:
    """Split rows into one PlotSlice per plot, keeping those for which is_plottable is true.

    Each model's slices are sorted by descending thread count and shape, and the models are interleaved: every model's
    first slice precedes any model's second.
    """
    problem_key = [name for name in PROBLEM_KEY if name != x_field]
    rows_by_model = group_rows((row for row in rows if not row.config.environment), (*problem_key, *host_fields))
    shows_host = "host" in host_fields and len({key[len(problem_key) :] for key in rows_by_model}) > 1
    fixed_fields = [name for name in FIXED_FIELDS if name not in (x_field, *series_fields)]
    ranked: list[tuple[int, PlotSlice]] = []
    for model_rows in rows_by_model.values():
        groups = sorted(group_rows(model_rows, fixed_fields).items(), reverse=True)
        plottable_groups = (group for _, group in groups if is_plottable(group))
        ranked += enumerate(PlotSlice(group, x_field, shows_host, series_fields) for group in plottable_groups)
    return [plot_slice for _, plot_slice in sorted(ranked, key=lambda pair: pair[0])]
