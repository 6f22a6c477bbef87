"""Conversion of a table's rows to dataset items."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from exporters.data import columns, values
from exporters.data.dataset import DatasetItem, Label
from exporters.data.formats.detection import open_table
from exporters.data.table import NUMBER_PATTERN, normalize_name
from exporters.spec import DataError

TOTALS_ROW_NAMES = ("total", "totals", "grandtotal", "sum", "average")


class TableReader:
    """Opens the table at path, and selects its text and label columns."""

    def __init__(self, path: Path, text_columns: Sequence[str], label_column: str) -> None:
        requested_names = {normalize_name(name) for name in (*text_columns, label_column) if name}
        self.table = open_table(path, columns.KNOWN_COLUMN_NAMES | requested_names)
        self.selection = columns.select_columns(self.table, text_columns, label_column)
        text_indices, label_index, has_list_literals = self.selection
        label_name = "" if label_index is None else self.table.names[label_index]
        has_word_name = normalize_name(self.table.names[text_indices[0]]) in columns.WORD_COLUMN_NAMES
        has_tag_name = normalize_name(label_name) in columns.TAG_COLUMN_NAMES
        self.class_names = self.table.class_names.get(label_name, ())
        self.is_word_column = has_word_name or bool(self.table.default_text_column)
        self.splits_strings = has_word_name and has_tag_name and not has_list_literals
        """Whether a string of words or of tags is a space-separated list."""
        self.omitted_count = 0
        self.first_omitted_location = ""

    def iter_items(self) -> Iterator[tuple[str, DatasetItem]]:
        """Yield (location, item) for each row that has all its texts. A location is a string such as "line 3"."""
        directory, has_file_paths = self.table.path.parent, None
        last_item = None
        for row_number, row in enumerate(self.table.iter_rows(), 1):
            location = self.table.format_location(row)
            item = self._convert_row(row_number, row.cells, location)
            if not (item.words or item.messages or (item.sources and all(item.sources))):
                self.omitted_count += 1
                self.first_omitted_location = self.first_omitted_location or location
                continue
            if has_file_paths is None:
                has_file_paths = len(item.sources) == 1 and _is_media_path(directory, item.sources[0])
            if has_file_paths and item.sources:
                item = item._replace(sources=(str((directory / item.sources[0]).absolute()),))
            last_item = location, item
            yield location, item
        if last_item and _is_totals_row(last_item[1]):
            raise DataError(
                f"{self.table.path}, {last_item[0]} looks like a row of totals: remove it, or move it up if it is data"
            )

    def format_summary(self) -> str:
        """Return the selected columns, and the number of rows that `iter_items` has omitted."""
        summary = self.selection.format_summary(self.table)
        if self.omitted_count:
            summary += (
                f"; rows omitted for an empty text: {self.omitted_count:,}, first at {self.first_omitted_location}"
            )
        return summary

    def _convert_row(self, row_number: int, cells: list[Any], location: str) -> DatasetItem:
        text_indices, label_index, has_list_literals = self.selection
        sources: tuple[str, ...] = ()
        words: tuple[str, ...] = ()
        messages: tuple[dict[str, Any], ...] = ()
        label: Label = ""
        try:
            for index in text_indices:
                cell = values.parse_literal(cells[index]) if has_list_literals else cells[index]
                if self.splits_strings and isinstance(cell, str):
                    cell = cell.split()
                if not isinstance(cell, list) or len(text_indices) > 1:
                    sources += (values.to_text(cell),)
                elif values.is_chat(cell):
                    messages = values.to_messages(cell)
                else:
                    words = values.to_words(cell, self.is_word_column)
            if label_index is not None:
                index = label_index
                label = self._convert_label(cells[index], words)
        except values.CellError as error:
            raise DataError(f"{self.table.path}, {location}: column {self.table.names[index]} {error}") from error
        return DatasetItem(row_number, sources, label, words, messages)

    def _convert_label(self, cell: Any, words: tuple[str, ...]) -> Label:
        label = values.to_label(cell)
        if self.splits_strings and label and isinstance(label, str):
            label = tuple(label.split())
        if words and isinstance(label, tuple) and len(label) != len(words):
            raise values.CellError(f"has {len(label)} tags for {len(words)} words")
        return label


def _is_totals_row(item: DatasetItem) -> bool:
    has_total_name = len(item.sources) == 1 and normalize_name(item.sources[0]) in TOTALS_ROW_NAMES
    return has_total_name and isinstance(item.label, str) and bool(NUMBER_PATTERN.fullmatch(item.label))


def _is_media_path(directory: Path, text: str) -> bool:
    """Distinguish a path from a sentence that ends in a media file name."""
    if not columns.is_media_file(text):
        return False
    return " " not in text or os.path.isfile(directory / text)  # noqa: PTH113  Path raises on a name that is too long.
