"""Queries on result rows: selecting the current ones, grouping those that compete, and labelling them."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any

from benchmark.core.config import (
    CHECKPOINT_DERIVED_FIELDS,
    CONFIG_FIELDS,
    DEFAULTS,
    PROBLEM_FIELDS,
    PROBLEM_KEY,
    Config,
    format_label,
)
from benchmark.core.errors import UsageError, format_suggestion
from benchmark.core.status import Status
from benchmark.results.grouping import get_row_key, group_rows
from benchmark.results.migrations import COLUMNS_IN_ALL_RELEASES
from benchmark.results.row import Row
from exporters.spec import Shape

if TYPE_CHECKING:
    import pandas as pd

HOST_FIELDS = ("host", "cpu", "host_gpus")
CANDIDATE_GROUP_FIELDS = (*PROBLEM_KEY, *HOST_FIELDS, *Shape._fields)
"""Rows that are equal in these fields are candidates for the same decision."""
LOAD_TIME_FIELDS = (*CHECKPOINT_DERIVED_FIELDS, "component")
REQUEST_FIELDS = tuple(name for name in CONFIG_FIELDS if name not in LOAD_TIME_FIELDS)


def load_rows(results: Any) -> list[Row]:
    """Return Rows with normalized statuses from `results`: a frame, or any source that `load` accepts."""
    [frame] = load_frames(results)
    return convert_frame_to_rows(frame)


def load_frames(*results: Any) -> list["pd.DataFrame"]:
    """Return a frame for each of `results`. Equivalent model paths get the same `model_name` in all frames."""
    from benchmark.results.frame import to_frame

    frames = [to_frame(source) for source in results]
    for frame in frames:
        if missing_columns := [name for name in COLUMNS_IN_ALL_RELEASES if name not in frame]:
            raise UsageError(f"these results have no {missing_columns[0]} column: pass what benchmark.load gives")
    names = sorted({name for frame in frames for name in frame["model_name"].unique()}, key=len)
    shortest_names: dict[str, str] = {}
    canonical_names = {name: shortest_names.setdefault(normalize_model_name(name), name) for name in names}
    return [frame.assign(model_name=frame["model_name"].map(canonical_names)) for frame in frames]


def normalize_model_name(name: str) -> str:
    """Return a key that is equal for `dir`, `dir/` and `./dir`."""
    return str(PurePosixPath(name))


def filter_by_models(rows: list[Row], names: Sequence[str] | None) -> list[Row]:
    """Return the rows of the models in `names`, or all rows if `names` is empty or None.

    A checkpoint's name also selects the ONNX files that compete with it.
    """
    normalized_names = {
        name: normalize_model_name(name) for row in rows for name in (row.config.model, row.config.model_name)
    }
    for name in names or ():
        if normalize_model_name(name) not in normalized_names.values():
            raise UsageError(f"the results have no model {name}{format_suggestion(name, normalized_names)}")
    requested_names = set(map(normalize_model_name, names or normalized_names))
    matching_names = {name for name, normalized in normalized_names.items() if normalized in requested_names}
    return [row for row in rows if {row.config.model, row.config.model_name} & matching_names]


def convert_frame_to_rows(frame: "pd.DataFrame") -> list[Row]:
    """Return the rows of `frame`, each with its status under the current rules."""
    frame = frame.assign(datetime=frame["datetime"].astype(str).where(frame["datetime"].notna()))
    columns = {
        str(name): [None if is_missing else value for value, is_missing in zip(series.tolist(), series.isna().tolist())]
        for name, series in frame.items()
    }
    config_fields = [name for name in CONFIG_FIELDS if name in columns]
    configs: dict[tuple[Any, ...], Config] = {}
    rows = []
    for key, values in zip(zip(*(columns[name] for name in config_fields)), zip(*columns.values())):
        row = Row.from_dict(dict(zip(columns, values)), configs.get(key))
        configs[key] = row.config
        rows.append(row.normalize_status())
    return rows


def select_latest_rows(rows: Iterable[Row]) -> list[Row]:
    """Return each cell's latest row, regardless of its status, for each model's latest checkpoint."""
    sorted_rows = sorted(rows, key=lambda row: row.timestamp)
    model_fields = ("model_name", "revision", "random_weights", "host")
    latest_checkpoints = {get_row_key(row, model_fields): row.checkpoint for row in sorted_rows if row.checkpoint}
    current_rows = (
        row for row in sorted_rows if row.checkpoint in ("", latest_checkpoints.get(get_row_key(row, model_fields)))
    )
    latest_rows = drop_superseded_rows(list(current_rows), HOST_FIELDS)
    return list({(row.config, row.shape, get_row_key(row, HOST_FIELDS)): row for row in latest_rows}.values())


def drop_superseded_rows(rows: Sequence[Row], group_fields: Sequence[str] = ()) -> list[Row]:
    """Return `rows`, which must be in time order, without those that a later run supersedes.

    Only rows that are equal in `group_fields` supersede each other. A load failure supersedes the cells that it
    matches, and a later result for one of those cells supersedes the failure.
    """
    superseded = set()
    for group in group_rows(rows, (*REQUEST_FIELDS, *group_fields)).values():
        failures = {(row.run_id, *get_row_key(row, LOAD_TIME_FIELDS)): row for row in group if is_load_failure(row)}
        for failure in failures.values():
            matching_rows = [row for row in group if matches_load_failure(failure, row)]
            latest_row = matching_rows[-1]
            for row in matching_rows:
                if row.run_id != latest_row.run_id and (is_load_failure(latest_row) or is_load_failure(row)):
                    superseded.add(row)
    return [row for row in rows if row not in superseded]


def is_load_failure(row: Row) -> bool:
    """Return whether the model could not be found or read. Such a row has the grid's Shape, not the model's."""
    return row.status in (Status.FAILED, Status.UNSUPPORTED) and not row.modality


def matches_load_failure(failure: Row, row: Row) -> bool:
    """Return whether the load failure `failure` could be the cell of `row`. They must be equal in `REQUEST_FIELDS`."""
    return all(failure[name] in (row[name], DEFAULTS[name]) for name in LOAD_TIME_FIELDS)


def sort_by_latency(rows: Iterable[Row]) -> list[Row]:
    """Return the timed rows, fastest first."""
    return sorted((row for row in rows if row.is_timed), key=lambda row: row.latency)


def find_first_eager(rows: Iterable[Row]) -> Row | None:
    return next((row for row in rows if row.config.is_eager), None)


def get_config_label(row: Row, excluded_fields: Sequence[str] = ()) -> str:
    """Return the label of the row's Config without `excluded_fields` and the problem fields, which candidates share."""
    return format_label(row.config, excluded_fields=(*PROBLEM_FIELDS, *excluded_fields))


def get_problem_label(row: Row) -> str:
    other_fields = tuple(name for name in CONFIG_FIELDS if name not in PROBLEM_FIELDS)
    return format_label(replace(row.config, model_name=row.config.model), excluded_fields=other_fields)
