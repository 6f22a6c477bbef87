"""Table, which every file format is read as, and the detection of a header row."""

import datetime
import decimal
import json
import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from exporters.spec import DataError

SAMPLE_RECORD_COUNT = 200
"""The number of records used to detect the separator, the header and the kind of each column."""
MAX_TITLE_LINES = 5
MAX_NAME_LENGTH, MAX_NAME_WORDS = 40, 3
NUMBER_PATTERN = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE)


class ErrorCell:
    """The value of a spreadsheet cell that shows an error, such as #N/A."""


class TableRow(NamedTuple):
    number: int
    """The 1-based position in the file, in the table's `row_unit`."""
    cells: list[Any]
    """A scalar is a stripped string, and a missing value is "". A structured value, such as a list, is unchanged."""


@dataclass(frozen=True)
class Table:
    path: Path
    names: list[str]
    """The column names. Without a header, columns are numbered from 1."""
    iter_rows: Callable[[], Iterator[TableRow]]
    """Yields the data rows, with one cell per column. Each call starts from the first row."""
    has_header: bool = True
    row_unit: str = "line"
    default_text_column: str = ""
    default_label_column: str = ""
    """Set by a format that defines the meaning of its columns."""
    class_names: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """By column name, the class names that the file declares for the column's integers."""

    def format_location(self, row: TableRow) -> str:
        return f"{self.row_unit} {row.number}"


class Header(NamedTuple):
    names: list[str]
    is_named: bool
    """False if the file has no header row, and `names` are column numbers."""
    last_row_number: int
    """The number of the last row before the data."""
    confidence: tuple[int, ...] = ()

    def iter_data_rows(self, rows: Iterable[TableRow], location: str, remedy: str) -> Iterator[TableRow]:
        """Yield the rows below the header, padded to one cell per column. A row with more cells raises DataError."""
        column_count = len(self.names)
        for number, cells in rows:
            if number <= self.last_row_number or (self.is_named and column_count > 1 and cells == self.names):
                continue
            if len(cells) > column_count:
                raise DataError(f"{location} {number}: {len(cells)} values for {column_count} columns: {remedy}")
            yield TableRow(number, cells + [""] * (column_count - len(cells)))


def normalize_name(name: str) -> str:
    """Return a key that is equal for `Sentence 1`, `sentence_1` and `sentence1`."""
    return re.sub(r"[\W_]+", "", name).casefold()


def make_column_numbers(column_count: int) -> list[str]:
    return [str(column_number) for column_number in range(1, column_count + 1)]


def to_cell(value: Any) -> Any:
    """Return a value of a typed format as an element of `TableRow.cells`."""
    if isinstance(value, str):
        return replace_surrogates(value.replace("\r\n", "\n")).strip()
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, int | float):
        return json.dumps(value)
    if isinstance(value, decimal.Decimal | datetime.date | datetime.time | datetime.timedelta):
        return str(value)
    return value


def replace_surrogates(text: str) -> str:
    """Replace unpaired surrogates, which JSON can escape and tokenizers reject."""
    return text.encode(errors="replace").decode()


def remove_trailing_empty_cells(cells: list[Any]) -> list[Any]:
    while cells and cells[-1] == "":
        cells.pop()
    return cells


def detect_header(rows: Sequence[TableRow], known_names: Collection[str]) -> Header | None:
    """Return the header of a table with several columns, or None if its leading `rows` are not such a table.

    `known_names` are normalized names that identify a header row. `rows` have no trailing empty cells.
    """
    if not rows:
        return None
    [(column_count, matching_row_count)] = Counter(len(row.cells) for row in rows).most_common(1)
    for row in rows[: MAX_TITLE_LINES + 1]:
        if len(row.cells) >= max(2, column_count) and _is_header(row.cells):
            other_cells = {cell for other_row in rows if other_row.cells != row.cells for cell in other_row.cells}
            # A cell that also occurs in other rows is data: a label can be `review`.
            known_count = sum(_is_known_name(cell, known_names) and cell not in other_cells for cell in row.cells)
            if known_count:
                return Header(row.cells, True, row.number, (2, known_count, len(row.cells)))
    start = next(index for index, row in enumerate(rows) if len(row.cells) == column_count)
    body = rows[start:]
    if column_count == 1 or matching_row_count < len(body) or start > MAX_TITLE_LINES:
        return None
    # A header above the body indicates a single column whose texts contain the separator.
    if any(_is_known_name(row.cells[0], known_names) for row in rows[:start]):
        return None
    if _is_header(body[0].cells) and not any(set(body[0].cells) & set(row.cells) for row in body[1:]):
        return Header(body[0].cells, True, body[0].number, (1, 0, column_count))
    return Header(
        make_column_numbers(column_count), False, rows[start - 1].number if start else 0, (0, 0, column_count)
    )


def detect_single_column_header(rows: Sequence[TableRow], known_names: Collection[str]) -> Header | None:
    header_rows = (row for row in rows[: MAX_TITLE_LINES + 1] if _is_known_name(row.cells[0], known_names))
    return next((Header(row.cells, True, row.number) for row in header_rows), None)


def _is_known_name(cell: Any, known_names: Collection[str]) -> bool:
    return isinstance(cell, str) and len(cell) <= MAX_NAME_LENGTH and normalize_name(cell) in known_names


def _is_header(cells: list[Any]) -> bool:
    return all(
        isinstance(cell, str)
        and len(cell) <= MAX_NAME_LENGTH
        and len(cell.split()) <= MAX_NAME_WORDS
        and not NUMBER_PATTERN.fullmatch(cell)
        for cell in cells
    )
