"""Selection of a file's reader, by its content and its suffix."""

from collections.abc import Collection
from pathlib import Path

from exporters.data.data_file import open_data_file
from exporters.data.formats import conll, delimited, json_table, parquet, spreadsheet
from exporters.data.table import Table
from exporters.spec import DataError

UNSUPPORTED_SUFFIXES = (
    ".arrow", ".feather", ".pkl", ".pickle", ".zip", ".tar", ".tgz", ".bz2", ".xz", ".zst", ".xml", ".yaml", ".ods",
)  # fmt: skip


def open_table(path: Path, known_names: Collection[str]) -> Table:
    """Open the table at path. `known_names` are normalized names that identify a header row."""
    file = open_data_file(path)
    if file.suffix in UNSUPPORTED_SUFFIXES:
        raise DataError(f"{path}: {file.suffix} files are not supported: save it as CSV, JSON Lines or Parquet")
    if parquet.is_parquet(file):
        return parquet.open_parquet(file)
    if spreadsheet.is_spreadsheet(file):
        return spreadsheet.open_spreadsheet(file, known_names)
    if json_table.is_json(file):
        return json_table.open_json(file, known_names)
    if conll.is_conll(file):
        return conll.open_conll(file)
    return delimited.open_delimited(file, known_names)
