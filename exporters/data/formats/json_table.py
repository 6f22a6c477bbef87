"""JSON Lines, and JSON documents: arrays of objects, SQuAD, and each orientation of `DataFrame.to_json`."""

import functools
import itertools
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from exporters.data.columns import CHAT_COLUMN_NAMES, WORD_COLUMN_NAMES
from exporters.data.data_file import DataFile
from exporters.data.table import Table, TableRow, make_column_numbers, normalize_name, to_cell
from exporters.spec import DataError

JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
JSON_START_PATTERN = re.compile(rb'(\xef\xbb\xbf)?\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
PREFIX_BYTE_COUNT = 4096
MAX_COLUMN_COUNT = 1000
NESTED_RECORD_KEYS = ("paragraphs", "qas")
"""SQuAD nests questions in paragraphs, and paragraphs in articles."""

Record = dict[str, Any]
_normalize_key = functools.lru_cache(MAX_COLUMN_COUNT)(normalize_name)


def is_json(file: DataFile) -> bool:
    has_json_suffix = file.suffix in (".json", *JSON_LINES_SUFFIXES)
    return has_json_suffix or bool(JSON_START_PATTERN.match(file.read_prefix(PREFIX_BYTE_COUNT)))


def open_json(file: DataFile, known_names: Collection[str]) -> Table:
    leading_lines = list(itertools.islice(filter(str.strip, file.iter_lines()), 2))
    if not leading_lines or (len(leading_lines) == 2 and _parse_object(leading_lines[0]) is not None):
        return _create_table(file, lambda: _iter_line_records(file), "line")
    try:
        document = json.loads("".join(file.iter_lines()))
    except (ValueError, RecursionError) as error:
        location = f", line {error.lineno}" if isinstance(error, json.JSONDecodeError) else ""
        raise DataError(f"{file.path}{location}: expected one JSON document, or one JSON object per line") from error
    records = _get_document_records(file, document, known_names)
    return _create_table(file, lambda: enumerate(records, 1), "record")


def _create_table(file: DataFile, iter_records: Callable[[], Iterable[tuple[int, Record]]], row_unit: str) -> Table:
    """Return a table with a column for each key of any record. Spellings of a key in different records are merged."""

    def iter_flat_records() -> Iterator[tuple[int, Record]]:
        return ((number, flat) for number, record in iter_records() for flat in _flatten_record(record))

    names: dict[str, str] = {}
    for _, record in iter_flat_records():
        for key, name in _index_names(record).items():
            names.setdefault(key, name)
        if len(names) > MAX_COLUMN_COUNT:
            raise DataError(f"{file.path} has more than {MAX_COLUMN_COUNT:,} keys: write one object per row")

    def iter_rows() -> Iterator[TableRow]:
        for number, record in iter_flat_records():
            cells = {key: to_cell(record[name]) for key, name in _index_names(record).items()}
            yield TableRow(number, [cells.get(key, "") for key in names])

    return Table(file.path, list(names.values()), iter_rows, row_unit=row_unit)


def _index_names(record: Record) -> dict[str, str]:
    """Map a unique key to each name in `record`. It is the normalized name, unless two names share that."""
    names: dict[str, str] = {}
    for name in sorted(record) if len(set(map(_normalize_key, record))) < len(record) else record:
        key = _normalize_key(name)
        names[f"{key} {name}" if key in names else key] = name
    return names


def _flatten_record(record: Record) -> Iterator[Record]:
    """Yield one record per question of a SQuAD article or paragraph, or else `record` itself."""
    key = next((key for key in NESTED_RECORD_KEYS if _is_list_of(record.get(key), dict)), None)
    if key is None:
        yield record
        return
    parent = {name: value for name, value in record.items() if name != key}
    for child in record[key]:
        yield from _flatten_record(parent | child)


def _iter_line_records(file: DataFile) -> Iterator[tuple[int, Record]]:
    for line_number, line in enumerate(file.iter_lines(), 1):
        if line.isspace():
            continue
        if (record := _parse_object(line)) is None:
            expected = 'one JSON object per line, such as {"text": "..."}'
            raise DataError(f"{file.path}, line {line_number}: expected {expected}")
        yield line_number, record


def _parse_object(line: str) -> Record | None:
    try:
        value = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def _get_document_records(file: DataFile, document: Any, known_names: Collection[str]) -> list[Record]:
    if isinstance(document, dict):
        document = _get_object_rows(file, document, known_names)
    if _is_list_of(document, dict):
        return document
    if _is_list_of(document, str):
        return [{"text": text} for text in document]
    if _is_list_of(document, list) and len(set(map(len, document))) == 1:
        return [dict(zip(make_column_numbers(len(row)), row)) for row in document]
    raise DataError(f'{file.path}: expected an array with one object per row, such as [{{"text": "..."}}]')


def _get_object_rows(file: DataFile, document: Record, known_names: Collection[str]) -> list[Any]:
    """Return the rows of a document that is an object. It may be the only row of a JSON Lines file."""
    values: list[Any] = list(document.values())
    rows: Any = document.get("data")
    if _is_list_of(rows, list) and isinstance(names := document.get("columns"), list):  # orient="split"
        if any(len(row) != len(names) for row in rows):
            raise DataError(f"{file.path}: each row of `data` must have one value for each of `columns`")
        return [dict(zip(map(str, names), row)) for row in rows]
    has_known_names = any(normalize_name(name) in known_names for name in document)
    if _is_list_of(rows, dict) and not has_known_names:  # SQuAD, and orient="table"
        return rows
    if all(map(str.isdigit, document)) and _is_list_of(values, str):  # Series.to_json
        return values
    if _is_list_of(values, dict):
        index = list(dict.fromkeys(key for value in values for key in value))
        if _rank_as_names(index, known_names) > _rank_as_names(document, known_names):  # orient="index"
            return values
        return [{name: column.get(key) for name, column in document.items()} for key in index]  # orient="columns"
    if file.suffix in JSON_LINES_SUFFIXES or any(itertools.starmap(_is_row_value, document.items())):
        return [document]
    record_lists = [value for value in values if value and _is_list_of(value, dict)]
    if len(record_lists) == 1 and not has_known_names:
        return record_lists[0]
    if _is_list_of(values, list):  # DataFrame.to_dict("list")
        if len(set(map(len, values))) > 1:
            raise DataError(f"{file.path}: the lists of its columns differ in length")
        return [dict(zip(document, row)) for row in zip(*values)]
    return [document]


def _rank_as_names(keys: Collection[str], known_names: Collection[str]) -> tuple[bool, bool]:
    """Return a value that is greater if `keys` are column names than if they are a DataFrame's index."""
    return any(normalize_name(key) in known_names for key in keys), not all(map(str.isdigit, keys))


def _is_row_value(name: str, value: Any) -> bool:
    """Return whether value is the words or the messages of one row, as opposed to a column of them."""
    is_list_column = normalize_name(name) in (*WORD_COLUMN_NAMES, *CHAT_COLUMN_NAMES)
    return is_list_column and isinstance(value, list) and not _is_list_of(value, list)


def _is_list_of(value: Any, element_type: type) -> bool:
    return isinstance(value, list) and all(isinstance(element, element_type) for element in value)
