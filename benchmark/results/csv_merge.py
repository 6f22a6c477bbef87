"""Merging of a run's rows into a CSV that may contain other runs, previous rows of this run, and user columns."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from benchmark.core.config import CHECKPOINT_DERIVED_FIELDS
from benchmark.core.redaction import redact_message, redact_value
from benchmark.results import csvfile
from benchmark.results.columns import NEVER_BLANK_COLUMNS, NONE_TEXT
from benchmark.results.file_io import annotate_write_errors, create_file_lock
from benchmark.results.grouping import get_row_key, group_values

CsvRow = dict[str, Any]
"""One row of any CSV, by column name."""
LOCK_TIMEOUT_SECONDS = 120
"""Another run holds the lock only while it saves, unless it was suspended during the save."""
DERIVED_COLUMN_GROUPS = (CHECKPOINT_DERIVED_FIELDS, ("sequence_length",))
"""Columns whose values come from the model. They change when a model that failed to load is retried."""


def append_rows(
    path: Path, columns: Sequence[str], key_columns: Sequence[str], rows: list[CsvRow], run_id: str
) -> None:
    """Merge `rows` of the run `run_id` into the CSV at `path`.

    `columns` are the columns that this project writes. `key_columns` identify a row within one run.
    """
    with annotate_write_errors(path):
        lock = create_file_lock(path).acquire(LOCK_TIMEOUT_SECONDS)
    with lock:
        existing_columns, stored_rows = csvfile.read_for_rewrite(path, columns) if path.exists() else ([], [])
        # Lines above the header are moved to a separate file, because pandas would parse them as the header.
        if existing_columns and (title := csvfile.read_title(path)):
            with path.with_name(f"{path.name}.title.txt").open("a", encoding="utf-8") as stream:
                stream.write(title)
        header = _order_columns(columns, existing_columns, rows)
        csvfile.write_csv(path, header, _merge_rows(stored_rows, rows, key_columns, run_id))


def _order_columns(columns: Sequence[str], existing_columns: list[str], rows: list[CsvRow]) -> list[str]:
    """Return the header: `columns` in their standard order, with each user column after the one that it followed."""
    managed_columns = [name for name in existing_columns if not isinstance(name, csvfile.RawCell)]
    shape_columns = {
        name for names in (managed_columns, *rows) for name in names if csvfile.SHAPE_COLUMN_PATTERN.fullmatch(name)
    }
    names: list[str] = []
    for name in columns:
        names += sorted(shape_columns, key=_parse_shape_column) if name == csvfile.SHAPE_COLUMNS_PLACEHOLDER else [name]
    for index, name in enumerate(existing_columns):
        if name not in names:
            names.insert(names.index(existing_columns[index - 1]) + 1 if index else 0, name)
    return names


def _parse_shape_column(column: str) -> list[int]:
    return [int(size) for size in column.removeprefix("b").split("_s")]


def _merge_rows(stored_rows: list[CsvRow], rows: list[CsvRow], key_columns: Sequence[str], run_id: str) -> list[CsvRow]:
    """Merge `rows` into `stored_rows`. A previous row of `run_id` is updated in place and keeps its user values."""
    previous_keys = {
        index: _normalize_key(row, key_columns) for index, row in enumerate(stored_rows) if row.get("run_id") == run_id
    }
    replacements = _match_replacements(previous_keys, [_normalize_key(row, key_columns) for row in rows], key_columns)
    merged = []
    for index, row in enumerate(stored_rows):
        user_values = {name: value for name, value in row.items() if isinstance(value, csvfile.RawCell)}
        if index in replacements:
            merged.append(rows[replacements[index]] | user_values)
        elif row.get("run_id") != run_id or any(user_values.values()):
            merged.append(row)
    merged_indices = set(replacements.values())
    return merged + [row for index, row in enumerate(rows) if index not in merged_indices]


def _match_replacements(
    previous_rows: dict[int, CsvRow], rows: list[CsvRow], key_columns: Sequence[str]
) -> dict[int, int]:
    """Map each index in `previous_rows` to the index of the row in `rows` that replaces it, if there is one.

    The rows of both must be normalized by `_normalize_key`.
    """
    replacements: dict[int, int] = {}
    for ignored_columns in ((), *DERIVED_COLUMN_GROUPS):
        key_columns = [name for name in key_columns if name not in ignored_columns]
        matched_indices = set(replacements.values())
        unmatched_by_key = group_values(
            (get_row_key(row, key_columns), index) for index, row in enumerate(rows) if index not in matched_indices
        )
        for index, row in previous_rows.items():
            if index not in replacements and (candidates := unmatched_by_key.get(get_row_key(row, key_columns))):
                replacements[index] = candidates.pop(0)
    return replacements


def _normalize_key(row: CsvRow, key_columns: Iterable[str]) -> CsvRow:
    return {name: _normalize_value(name, row.get(name)) for name in key_columns}


def _normalize_value(name: str, value: Any) -> Any:
    """Return the same key for `value` and for its text, however a spreadsheet or an older release formatted it."""
    text = "" if value is None else str(value).encode(errors="backslashreplace").decode().strip()
    if text.lower() in ("", "false", "true") or (name in NEVER_BLANK_COLUMNS and text.lower() == NONE_TEXT):
        return float(text.lower() == "true")
    if name == "prompt":  # It is never redacted.
        return text
    return float(text) if csvfile.NUMBER_PATTERN.fullmatch(text) else redact_message(redact_value(name, text))
