"""Excel workbooks, through python-calamine."""

from collections.abc import Collection, Iterator
from typing import Any

from exporters.data.data_file import DataFile
from exporters.data.table import (
    SAMPLE_RECORD_COUNT,
    ErrorCell,
    Header,
    Table,
    TableRow,
    detect_header,
    detect_single_column_header,
    normalize_name,
    remove_trailing_empty_cells,
    to_cell,
)
from exporters.spec import DataError

SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls")
ZIP_MAGIC = b"PK\x03\x04"


def is_spreadsheet(file: DataFile) -> bool:
    return file.suffix in SUFFIXES or file.read_prefix(len(ZIP_MAGIC)) == ZIP_MAGIC


def open_spreadsheet(file: DataFile, known_names: Collection[str]) -> Table:
    """Open the only visible sheet that has a table, or else the only one whose header has one of `known_names`."""
    sheets = _read_sheets(file)
    headers = {name: header for name, rows in sheets.items() if (header := _detect_sheet_header(rows, known_names))}
    if not headers:
        raise DataError(f"{file.path} has no header that names its columns: add a row such as text, label")
    sheet_names = [
        name for name, header in headers.items() if any(normalize_name(cell) in known_names for cell in header.names)
    ] or list(headers)
    if len(sheet_names) > 1:
        raise DataError(f"{file.path}: the sheets {', '.join(sheet_names)} each have a table: keep or show only one")
    header, rows = headers[sheet_names[0]], sheets[sheet_names[0]]

    def iter_rows() -> Iterator[TableRow]:
        return header.iter_data_rows(rows, f"{file.path}, row", "name every column in the header")

    return Table(file.path, header.names, iter_rows, header.is_named, row_unit="row")


def _detect_sheet_header(rows: list[TableRow], known_names: Collection[str]) -> Header | None:
    leading_rows = rows[:SAMPLE_RECORD_COUNT]
    return detect_header(leading_rows, known_names) or detect_single_column_header(leading_rows, known_names)


def _read_sheets(file: DataFile) -> dict[str, list[TableRow]]:
    import python_calamine as calamine

    try:
        with file.open_binary() as stream, calamine.load_workbook(stream) as workbook:
            return {
                sheet.name: _read_rows(workbook.get_sheet_by_name(sheet.name, load_merged_cells=True))
                for sheet in workbook.sheets_metadata
                if sheet.visible == calamine.SheetVisibleEnum.Visible and sheet.typ == calamine.SheetTypeEnum.WorkSheet
            }
    except calamine.CalamineError as error:
        raise DataError(f"{file.path} is not a readable workbook ({type(error).__name__}): save it as CSV") from error


def _read_rows(sheet: Any) -> list[TableRow]:
    """Return the non-empty rows. The value of a merged range is repeated in each of its rows."""
    from python_calamine import CellError

    def convert_value(value: Any) -> Any:
        if isinstance(value, CellError):
            return ErrorCell()
        # A workbook stores every number as a float.
        return to_cell(int(value) if isinstance(value, float) and value.is_integer() else value)

    values = sheet.to_python(skip_empty_area=False, preserve_errors=True)
    for (top, left), (bottom, _) in sheet.merged_cell_ranges:
        for row_values in values[top + 1 : bottom + 1]:
            row_values[left : left + 1] = values[top][left : left + 1]
    first_column = sheet.start[1] if sheet.start else 0
    rows = (remove_trailing_empty_cells(list(map(convert_value, row[first_column:]))) for row in values)
    return [TableRow(number, cells) for number, cells in enumerate(rows, 1) if cells]
