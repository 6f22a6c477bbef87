"""Regressions in status, accuracy and fusion, and metadata changes between the baseline and the new run."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from benchmark.analysis.compare.baselines import find_baseline
from benchmark.analysis.compare.cell_history import RUN_INDEX, STATUS, SUCCESS, CellHistory
from benchmark.analysis.compare.pairs import CellPair
from benchmark.analysis.compare.settings import MIN_LASTING_RUNS
from benchmark.analysis.limits import MIN_SCORE
from benchmark.core.status import Status
from benchmark.results.row import Row

MAX_ERROR_GROWTH = 1.25
ERROR_FLOOR = 0.1
"""An error increase below this fraction of the precision's tolerance is treated as rounding."""
METADATA_COLUMNS = ("checkpoint", "host", "cpu", "gpu", "providers", "task_metric")


class Regression(NamedTuple):
    description: str
    onset_run_indices: tuple[int, ...]
    """The run in which it began, and any in which it grew by a step."""


def find_regressions(pair: CellPair, nights: int) -> list[Regression]:
    """Return each regression of the cell's latest row, other than in latency or `--metric`."""
    history = pair.history.select_since_acceptance()
    if history.get_column(SUCCESS)[-1]:
        return list(_iter_column_regressions(pair, nights))
    if not len(success_indices := _find_baseline_successes(history)):
        return []
    index, row = success_indices[-1], pair.latest_row
    description = f"was {history.get_column(STATUS)[index]}, is {row.status}: {row.reason}".removesuffix(": ")
    return [Regression(description, (int(history.get_column(RUN_INDEX)[index + 1]),))]


def get_baseline_status(pair: CellPair) -> str:
    """Return the cell's last successful status since the last acceptance, or else its previous status."""
    history = pair.history.select_since_acceptance()
    if not history.get_column(SUCCESS)[-1] and len(success_indices := _find_baseline_successes(history)):
        return str(history.get_column(STATUS)[success_indices[-1]])
    return pair.previous_row.status.value if pair.previous_row else ""


def _find_baseline_successes(history: CellHistory) -> np.ndarray:
    """Return the indices of the successful rows, unless a rate that is usually overloaded was held only by chance."""
    is_success, statuses = history.get_column(SUCCESS), history.get_column(STATUS)
    if statuses[0] == statuses[-1] == Status.OVERLOADED:
        is_held = np.isin(statuses, [Status.OK, Status.UNCHECKED])
        if np.convolve(is_held, np.ones(MIN_LASTING_RUNS)).max() < MIN_LASTING_RUNS:
            return np.empty(0, int)
    return np.flatnonzero(is_success)


def _iter_column_regressions(pair: CellPair, nights: int) -> Iterator[Regression]:
    error_floor = ERROR_FLOOR * pair.config.tolerance
    score_template = "the share of fp32's {metric} that it keeps fell from {0:.3f} to {1:.3f}"
    rules: dict[str, tuple[Callable[[float, float], bool], str]] = {
        "relative_error": (
            lambda old, new: new > max(MAX_ERROR_GROWTH * old, old + error_floor),
            "relative error rose from {0:.2g} to {1:.2g}",
        ),
        "score_kept": (lambda old, new: new < old * MIN_SCORE, score_template),
        "attention_fused": (lambda old, new: new < old, "fused attentions fell from {0:.0f} to {1:.0f}"),
        "fusable_operators": (lambda old, new: new < old, "fused operators fell from {0:.0f} to {1:.0f}"),
    }
    for name, (is_worse, template) in rules.items():
        history = pair.history.select_measured(name, SUCCESS)
        values = history.get_column(name).tolist()
        if len(values) > 1 and any(is_worse(extreme, values[-1]) for extreme in (min(values), max(values))):
            baseline = find_baseline(values[:-1], is_worse, nights)
            if is_worse(baseline.value, values[-1]):
                description = template.format(baseline.value, values[-1], metric=pair.latest_row.task_metric)
                yield Regression(description, (int(history.get_column(RUN_INDEX)[baseline.onset_index]),))


def find_metadata_changes(old_row: Row | None, new_row: Row | None) -> list[str]:
    """Describe each metadata change between two rows of one cell. A value that either lacks is ignored."""
    if not old_row or not new_row:
        return []
    old_metadata, new_metadata = _get_metadata(old_row), _get_metadata(new_row)
    return [
        f"{name}: {old_metadata[name]} -> {new_metadata[name]}"
        for name in old_metadata
        if name in new_metadata and old_metadata[name] != new_metadata[name]
    ]


def _get_metadata(row: Row) -> dict[str, str]:
    versions = row.library_versions
    column_values = {name: row[name] for name in METADATA_COLUMNS if row.host and row[name] != "none"}
    if row.host and (row.average_latency_ms or row.median_latency_ms):
        column_values["variables"] = row.variables or "none"
    engine_version = {row.config.engine: row.version} if row.config.engine in versions or not versions else {}
    return {name: value for name, value in (engine_version | versions | column_values).items() if value}
