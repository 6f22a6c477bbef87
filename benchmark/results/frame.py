"""`benchmark.load`: records and detail CSVs as one typed DataFrame."""

from collections.abc import Collection, Iterator, Sequence
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import pandas as pd

from benchmark.core.config import DEFAULTS, Config
from benchmark.results import migrations, record
from benchmark.results.columns import get_detail_columns
from benchmark.results.row import BUILT_IN_COLUMNS, CELL_COLUMNS
from benchmark.results.stored_runs import Columns, Source, StoredRun, list_runs, sort_runs

ColumnArrays = dict[str, np.ndarray]

SAMPLES_COLUMN = "samples_ms"
CELL_ID_COLUMN = "cell_id"
"""An integer that `build_frame` adds on request. Within one frame, it is equal for the rows of the same cell."""
EMPTY_RUN_ATTRIBUTE = "empty_run"
"""The key in `DataFrame.attrs` for the latest run's id, if it was refused or stopped early and has no row."""

_DTYPES: dict[type, Any] = {str: str, bool: bool, int: "Int64", float: float}


def load(*sources: Source, samples: bool = False) -> pd.DataFrame:
    """Load `sources` into a frame with one row for each run and cell.

    A source is a record, a detail CSV (this project's or upstream's), a directory, or an iterable of these. Missing
    text is "" and a missing flag is False; only measurements can be NaN. `datetime` is in UTC. With `samples`, the
    column `samples_ms` lists the time of every call. It is empty for rows from a CSV.
    """
    runs = list_runs(sources)
    frame = build_frame(runs, samples=samples)
    for latest_run in sort_runs(runs)[-1:]:
        is_empty = not (frame["run_id"] == latest_run.run_id).any()
        if is_empty and not (frame["datetime"] > latest_run.start_time).any():  # An older run may have been resumed.
            frame.attrs[EMPTY_RUN_ATTRIBUTE] = latest_run.run_id
    return frame


def to_frame(source: "pd.DataFrame | Source") -> pd.DataFrame:
    """Return `source` if it is a DataFrame, and otherwise load it."""
    return source if isinstance(source, pd.DataFrame) else load(source)


def build_frame(
    runs: Sequence[StoredRun], columns: Collection[str] | None = None, samples: bool = False
) -> pd.DataFrame:
    """Return the rows of `runs`, in order.

    With `columns`, which may include CELL_ID_COLUMN, only those are parsed, and text columns are categorical.
    """
    column_types = {name: column.kind for name, column in get_detail_columns().items()}
    stored_names, cell_index = None, _CellIndex()
    if columns is not None:
        has_derived_column = not set(migrations.DERIVED_COLUMNS).isdisjoint(columns)
        names = {*columns, *(migrations.DERIVATION_COLUMNS if has_derived_column else ())}
        column_types = {name: kind for name, kind in column_types.items() if name in names}
        stored_names = names | set(CELL_COLUMNS if CELL_ID_COLUMN in names else ())

    def build_table(stored_columns: Columns) -> ColumnArrays:
        table = _to_arrays(stored_columns, column_types, columns)
        if columns and CELL_ID_COLUMN in columns:
            table[CELL_ID_COLUMN] = cell_index.assign_ids(stored_columns)
        return table

    tables = [] if runs else [build_table({"run_id": []})]
    for run in runs:
        with record.report_corruption(run.path):
            tables.append(build_table(stored_columns := run.read_columns(stored_names)))
            if samples:
                tables[-1][SAMPLES_COLUMN] = np.fromiter(_read_samples(run, stored_columns), object)
    return _concatenate_tables(tables, column_types, is_categorical=columns is not None)


class _CellIndex:
    """Assigns one integer to each distinct cell, however a release or a CSV stored its columns."""

    def __init__(self) -> None:
        self.ids_by_stored_key: dict[tuple[Any, ...], int] = {}
        self.ids_by_cell: dict[tuple[Any, ...], int] = {}
        self.previous_columns: list[list[Any]] = []
        self.previous_ids = np.array([], int)

    def assign_ids(self, columns: Columns) -> np.ndarray:
        missing_values = [None] * len(columns["run_id"])
        cell_columns = [columns.get(name, missing_values) for name in CELL_COLUMNS]
        if cell_columns != self.previous_columns:
            keys = zip(*cell_columns, strict=True)
            self.previous_ids = np.array([self.ids_by_stored_key.get(key) or self._add_key(key) for key in keys], int)
            self.previous_columns = cell_columns
        return self.previous_ids

    def _add_key(self, key: tuple[Any, ...]) -> int:
        values = {name: _normalize_value(name, BUILT_IN_COLUMNS[name].kind, v) for name, v in zip(CELL_COLUMNS, key)}
        cell = tuple((values | {"model_name": PurePosixPath(values["model_name"])}).values())
        self.ids_by_stored_key[key] = self.ids_by_cell.setdefault(cell, len(self.ids_by_cell) + 1)
        return self.ids_by_stored_key[key]


def _read_samples(run: StoredRun, columns: Columns) -> Iterator[list[float]]:
    """Yield the samples of each row in `columns`, in milliseconds. A CSV has none."""
    if not run.is_record:
        yield from ([] for _ in columns["run_id"])
        return
    cells = record.read_run_state(run.path).cells.values()
    rounds_by_cell = {(cell.config, *cell.shape): cell.rounds for cell in cells}
    for row in (dict(zip(columns, values)) for values in zip(*columns.values())):
        cell_key = Config.from_dict(row), row["batch_size"], row["sequence_length"]
        rounds = rounds_by_cell[cell_key] if row["test_times"] else []
        yield [sample / 1e6 for cell_round in rounds for sample in cell_round.samples_ns]


def _to_arrays(columns: Columns, column_types: dict[str, type], names: Collection[str] | None) -> ColumnArrays:
    """Convert `columns` to NumPy arrays, so that a year of records is never in memory as Python objects.

    Keep only the columns in `names`, unless it is None.
    """
    row_count = len(columns["run_id"])
    table = {
        name: _to_array(name, value_type, columns.get(name) or [None] * row_count)
        for name, value_type in column_types.items()
    }
    for name in sorted(columns.keys() - table.keys()):  # From a later release, or a missing plug-in.
        if names is None or name in names:
            table[name] = np.fromiter(columns[name], object)
    if any(len(values) != row_count for values in table.values()):
        raise ValueError("its columns differ in length")
    if table.keys() >= set(migrations.DERIVATION_COLUMNS):
        migrations.fill_derived_columns(table)
    return {name: values for name, values in table.items() if names is None or name in names}


def _to_array(name: str, value_type: type, values: list[Any]) -> np.ndarray:
    if name == "datetime":
        return pd.to_datetime(values, utc=True, format="ISO8601").tz_localize(None).to_numpy("datetime64[s]")
    if value_type in (int, float) and name not in CELL_COLUMNS:
        return np.array(values, float)
    interned_values = {value: _normalize_value(name, value_type, value) for value in set(values)}
    dtype = object if value_type is str else value_type
    if len(interned_values) == 1:
        return np.array(list(interned_values.values()), dtype).repeat(len(values))
    return np.array([interned_values[value] for value in values], dtype)


def _normalize_value(name: str, value_type: type, value: Any) -> Any:
    return DEFAULTS.get(name, value_type()) if value is None else value_type(value)


def _concatenate_tables(
    tables: list[ColumnArrays], column_types: dict[str, type], is_categorical: bool
) -> pd.DataFrame:
    """Concatenate `tables` into a frame. Each column is removed from `tables` as it is used."""
    row_counts = [len(next(iter(table.values()))) for table in tables]
    columns = {}
    for name in dict.fromkeys(name for table in tables for name in table):
        parts = [
            table.pop(name) if name in table else np.full(row_count, None)
            for table, row_count in zip(tables, row_counts)
        ]
        values = np.concatenate(parts)
        series = pd.Series(values, dtype=values.dtype)
        if name == "datetime":
            columns[name] = series.dt.tz_localize("UTC")
        elif name not in column_types or (name in CELL_COLUMNS and column_types[name] is int):
            columns[name] = series.infer_objects()
        elif is_categorical and column_types[name] is str:
            codes, categories = pd.factorize(values, sort=True)
            columns[name] = pd.Series(pd.Categorical.from_codes(codes, pd.Index(categories)))
        else:
            columns[name] = series.astype(_DTYPES[column_types[name]])
    return pd.DataFrame(columns, copy=False)
