"""Convert the rows that a `Predictor` is called with to requests."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from .request import Request, RequestError, TextRole

ROW_FORMATS = 'a text, a pair of texts, a path, a list of chat messages or {"words": [...]}'


def parse_row(row: Any, role: TextRole = "", raw: bool = False) -> Request:
    """Raise `RequestError` unless `row` is one of `ROW_FORMATS`."""
    if role not in ("", "query", "document"):
        raise ValueError(f'role must be "query" or "document", not {role!r}')
    if isinstance(row, str | os.PathLike):
        return Request((os.fspath(row),), role=role, raw=raw)
    if isinstance(row, Mapping) and row.keys() == {"words"} and _is_list_of(row["words"], str):
        return Request(words=tuple(row["words"]), role=role, raw=raw)
    if _is_list_of(row, Mapping):
        if not all(isinstance(message.get("role"), str) for message in row):
            raise RequestError('has a chat message with no "role"')
        return Request(messages=tuple(map(dict, row)), role=role, raw=raw)
    if _is_list_of(row, str):
        if len(row) > 2:
            raise RequestError(f"has {len(row)} texts: expected {ROW_FORMATS}")
        return Request(tuple(row), role=role, raw=raw)
    raise RequestError(f"has an unsupported value of type {type(row).__name__}: expected {ROW_FORMATS}")


def _is_list_of(value: Any, element_type: type) -> bool:
    is_list = isinstance(value, Sequence) and not isinstance(value, str) and len(value) > 0
    return is_list and all(isinstance(element, element_type) for element in value)
