"""CSV with any separator, TSV, and plain text with one text per line."""

import csv
import itertools
from collections.abc import Collection, Iterator
from typing import Any

from exporters.data.csv_dialect import SEPARATORS, Dialect, detect_separator
from exporters.data.data_file import MAX_FILE_BYTES, DataFile
from exporters.data.table import (
    SAMPLE_RECORD_COUNT,
    Header,
    Table,
    TableRow,
    detect_header,
    detect_single_column_header,
    remove_trailing_empty_cells,
)
from exporters.spec import DataError

NO_SEPARATOR = "\x1f"
"""The delimiter for a single-column file, whose texts may contain any separator."""
PLAIN_TEXT_SUFFIXES = (".txt", ".text")


class QuotingError(DataError):
    """A quoted field has no closing quotation mark at its end."""


def open_delimited(file: DataFile, known_names: Collection[str]) -> Table:
    csv.field_size_limit(MAX_FILE_BYTES)
    is_plain_text = file.suffix in PLAIN_TEXT_SUFFIXES
    separators = "\t" if is_plain_text else "\t" + SEPARATORS.replace("\t", "")  # A tab wins a tie.
    headers = {
        separator: header
        for separator in separators
        if (header := detect_header(_read_leading_records(file, separator), known_names))
    }
    if separator := detect_separator(lambda separator: headers[separator].confidence, headers):
        header = headers[separator]
        if not is_plain_text or header.is_named or not header.last_row_number:
            return _create_table(file, header, separator, _detect_quoting(file, separator))
    if is_plain_text:
        return _create_table(file, Header(["1"], False, 0), NO_SEPARATOR, csv.QUOTE_NONE)
    if header := detect_single_column_header(_read_leading_records(file, NO_SEPARATOR), known_names):
        return _create_table(file, header, NO_SEPARATOR, _detect_quoting(file, NO_SEPARATOR))
    remedy = "add a header such as text,label and use one separator throughout, or use .txt for one text per line"
    raise DataError(f"{file.path} has no header that names its columns: {remedy}")


def _create_table(file: DataFile, header: Header, separator: str, quoting: Any) -> Table:
    def iter_rows() -> Iterator[TableRow]:
        remedy = f"put a text that contains {separator!r} in double quotes"
        return header.iter_data_rows(_iter_records(file, separator, quoting), f"{file.path}, line", remedy)

    return Table(file.path, header.names, iter_rows, header.is_named)


def _read_leading_records(file: DataFile, separator: str) -> list[TableRow]:
    return list(itertools.islice(_iter_records(file, separator, strict=False), SAMPLE_RECORD_COUNT))


def _detect_quoting(file: DataFile, separator: str) -> Any:
    """Return QUOTE_NONE if the table is malformed under quoting, and otherwise QUOTE_MINIMAL.

    Many TSV files, including GLUE's, contain literal quotation marks. Parsing those as quoting merges rows.
    """
    if separator not in ("\t", NO_SEPARATOR):
        return csv.QUOTE_MINIMAL
    try:
        cells = (cell for row in _iter_records(file, separator) for cell in row.cells)
        return csv.QUOTE_NONE if any("\t" in cell and "\n" in cell for cell in cells) else csv.QUOTE_MINIMAL
    except QuotingError:
        return csv.QUOTE_NONE


def _iter_records(
    file: DataFile, separator: str, quoting: Any = csv.QUOTE_MINIMAL, strict: bool = True
) -> Iterator[TableRow]:
    """Yield the non-empty records, with trailing empty cells removed."""
    dialect = Dialect(separator, quoting, strict, skipinitialspace=True)
    line_number = 1
    try:
        for last_line_number, record in dialect.iter_records(file.iter_lines()):
            if cells := remove_trailing_empty_cells([cell.strip() for cell in record]):
                yield TableRow(line_number, cells)
            line_number = last_line_number + 1
    except csv.Error as error:
        remedy = 'inside a quoted text, write each " as ""'
        problem = "a quotation mark is not closed at the end of its field"
        raise QuotingError(f"{file.path}, line {line_number}: {problem}: {remedy}") from error
