"""Reading and writing of result CSVs, including those that upstream wrote or a spreadsheet saved."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from benchmark.core.errors import UsageError
from benchmark.results.columns import FUSION_COLUMNS
from benchmark.results.file_io import get_intact_path, open_for_replace
from benchmark.results.migrations import redact_row
from benchmark.results.row import BUILT_IN_COLUMNS
from exporters.data import csv_dialect
from exporters.data.csv_dialect import SEPARATORS, Dialect

MAX_TITLE_LINES, MAX_HEADER_LENGTH = 50, 100_000
HEADER_PATTERN = re.compile(r"\0\s*model[ _-]+(file)?name\s*\0")
FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")
SHAPE_COLUMNS_PLACEHOLDER = "b*_s*"
"""In a list of columns, the placeholder for the summary CSV's columns, one for each Shape."""
NUMERIC_COLUMNS = {name for name, column in BUILT_IN_COLUMNS.items() if column.kind in (int, float)}
KNOWN_COLUMNS = (*BUILT_IN_COLUMNS, *FUSION_COLUMNS, SHAPE_COLUMNS_PLACEHOLDER)
SHAPE_COLUMN_PATTERN = re.compile(r"b\d+(_s\d+)?")
DECIMAL_COMMA_PATTERN = re.compile(r"-?\d+,\d+([eE][-+]?\d+)?")
DECIMAL_POINT_PATTERN = re.compile(r"-?\d+\.\d+")
NUMBER_PATTERN = re.compile(r"[-+]?\d+(\.\d*)?([eE][-+]?\d+)?")


class NotResultsCsvError(UsageError):
    """The file is not a results CSV."""


class RawCell(str):
    """The name or a value of a column that the user added. It is written back unchanged."""


def read_csv(path: Path, excluded_run_ids: Container[str] = ()) -> tuple[list[str], list[dict[str, str]]]:
    """Return the column names and the rows as text. Secrets that an older release stored are redacted."""
    columns, rows = read_for_rewrite(path, KNOWN_COLUMNS, excluded_run_ids)
    return columns, [redact_row(row) for row in rows]


def read_for_rewrite(
    path: Path, managed_columns: Sequence[str], excluded_run_ids: Container[str] = ()
) -> tuple[list[str], list[dict[str, str]]]:
    """Return the column names and the rows, unredacted. A repeated header applies to the rows below it.

    Names and values outside `managed_columns` are `RawCell`s.
    """
    columns: dict[str, None] = {}
    header: list[str] = []
    rows = []
    separator = ""
    for line_number, separator, values in _iter_records(path):  # noqa: B007
        if _is_header(values):
            header = _parse_header(path, values, managed_columns)
            columns |= dict.fromkeys(filter(None, header))
            run_id_slice = slice(header.index("run_id"), header.index("run_id") + 1) if "run_id" in header else slice(0)
        elif header and "".join(values[run_id_slice]) not in excluded_run_ids and any(map(str.strip, values)):
            if any(value.strip() for name, value in itertools.zip_longest(header, values, fillvalue="") if not name):
                raise UsageError(f"{path}, line {line_number}: a value has no column name above it")
            rows.append({name: _parse_cell(name, value) for name, value in zip(header, values) if name})
    if separator in csv_dialect.DECIMAL_COMMA_SEPARATORS:
        _convert_decimal_commas(path, rows)
    return list(columns), rows


def read_first_header(path: Path) -> list[str]:
    """Return the first header, which identifies the type of CSV, without reading the entire file."""
    headers = (values for _, _, values in _iter_records(path) if _is_header(values))
    return _parse_header(path, next(headers, []), KNOWN_COLUMNS)


def read_title(path: Path) -> str:
    """Return the lines above the header, or "" if they contain only separators and white space."""
    header_line_number, _, _ = next(_iter_records(path))
    text = "".join(itertools.islice(csv_dialect.iter_lines(get_intact_path(path)), max(0, header_line_number - 1)))
    return text if text.strip(f"{SEPARATORS} \n") else ""


def write_csv(path: Path, columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> None:
    with open_for_replace(path) as stream:
        writer = csv.writer(stream)
        writer.writerow(map(_format_cell, columns))
        writer.writerows([_format_cell(row.get(name)) for name in columns] for row in rows)


def _iter_records(path: Path) -> Iterator[tuple[int, str, list[str]]]:
    """Yield each record's last line number, separator and values, starting at the first header."""
    try:
        lines = csv_dialect.iter_lines(get_intact_path(path), newline="")
        title_line_count, header_line, separator = _find_header(path, lines)
        for line_number, values in Dialect(separator).iter_records(itertools.chain([header_line], lines)):
            yield title_line_count + line_number, separator, values
    except csv_dialect.EncodingError as error:
        raise UsageError(f"{path} is not UTF-8: save it as CSV UTF-8") from error
    except csv.Error as error:
        raise UsageError(f"{path} cannot be read as CSV: {error}") from error
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error


def _find_header(path: Path, lines: Iterable[str]) -> tuple[int, str, str]:
    """Return the number of lines above the header, the header line and its separator. An empty file's header is ""."""
    is_empty = True
    for line_index, line in enumerate(itertools.islice(lines, MAX_TITLE_LINES)):
        is_empty = is_empty and not line.strip()
        if separator := csv_dialect.detect_separator(partial(_is_header_line, line)):
            return line_index, line, separator
    if is_empty:
        return 0, "", SEPARATORS[0]
    raise NotResultsCsvError(f"{path} is not a results CSV: no header names model_name or model_filename")


def _is_header_line(line: str, separator: str) -> bool:
    return any(_is_header(values) for _, values in Dialect(separator).iter_records([line[:MAX_HEADER_LENGTH]]))


def _is_header(values: list[str]) -> bool:
    return len(values) > 1 and bool(HEADER_PATTERN.search("\0".join(["", *values, ""]).lower()))


def _parse_header(path: Path, values: list[str], managed_columns: Sequence[str]) -> list[str]:
    """Return the column names in `values`, restoring any of `managed_columns` that a spreadsheet reformatted.

    If the exact name is also present, the variant is a user column: `Note` next to `note`, for example.
    """
    names_by_lowercase = {name.lower(): name for name in managed_columns}
    names: list[str] = []
    for value in values:
        normalized = re.sub(r"[ -]+", "_", value.strip().lower())
        is_shape_column = SHAPE_COLUMNS_PLACEHOLDER in names_by_lowercase and SHAPE_COLUMN_PATTERN.fullmatch(normalized)
        name = normalized if is_shape_column else names_by_lowercase.get(normalized)
        if not normalized:
            names.append("")
        elif name and (name == value or name not in values):
            names.append(name)
        else:
            names.append(RawCell(value))
    if duplicates := [name for name, count in Counter(names).items() if name and count > 1]:
        raise UsageError(f"{path} has two columns named {duplicates[0]}: remove one")
    return names


def _convert_decimal_commas(path: Path, rows: list[dict[str, str]]) -> None:
    """Replace decimal commas in `rows`. Raise UsageError if points occur too, as they may be thousands separators."""
    managed_cells = [(row, name) for row in rows for name in row if not isinstance(name, RawCell)]
    comma_cells = [(row, name) for row, name in managed_cells if DECIMAL_COMMA_PATTERN.fullmatch(row[name])]
    numbers = (row[name] for row, name in managed_cells if name in NUMERIC_COLUMNS)
    if comma_cells and (point_value := next(filter(DECIMAL_POINT_PATTERN.fullmatch, numbers), None)):
        row, name = comma_cells[0]
        raise UsageError(f"{path} has both {row[name]} and {point_value}: use one decimal mark, and none for thousands")
    for row, name in comma_cells:
        row[name] = row[name].replace(",", ".")


def _parse_cell(column: str, value: str) -> str:
    if isinstance(column, RawCell):
        return RawCell(value)
    value = value.strip()
    return value[1:] if value.startswith("'") and value.lstrip("'").startswith(FORMULA_PREFIXES) else value


def _format_cell(value: Any) -> str:
    """Return `value` as CSV text. Text that a spreadsheet would evaluate as a formula gets a leading apostrophe."""
    if isinstance(value, RawCell):
        return value
    if isinstance(value, float):
        return f"{value:.6g}"
    text = "" if value is None else str(value)
    return f"'{text}" if text.lstrip("'").startswith(FORMULA_PREFIXES) and not NUMBER_PATTERN.fullmatch(text) else text
