"""The `table` line of a record. It is derived from the events, so no data is lost if it is corrupt."""

import json
import re
import zlib
from collections.abc import Container, Iterator
from functools import lru_cache
from typing import Any

from benchmark.results.migrations import predates_checksum

PREFIX = b'{"type":"table"'
CHECKSUM_MARKER = b',"crc32":'
"""Precedes the checksum at the end of the line. The checksum covers all bytes before this marker."""
FIRST_KEY_PATTERN = re.compile(rb'\{"type":"table","columns":\{"([^",\]]+)":(?=\[)')
NEXT_KEY_PATTERN = re.compile(rb'\],"([^",\]]+)":(?=\[)')
"""The end of one column's list and the next column's key. It cannot occur in a JSON string, which escapes quotes."""


def encode_columns(columns: dict[str, list[Any]]) -> bytes:
    line = json.dumps({"type": "table", "columns": columns}, separators=(",", ":")).encode()
    return append_checksum(line.removesuffix(b"}"))


def append_checksum(body: bytes) -> bytes:
    """Return the table line `body` followed by its CRC-32 and the closing brace."""
    return b"%b%b%d}" % (body, CHECKSUM_MARKER, zlib.crc32(body))


def parse_columns(line: bytes, names: Container[str] | None) -> dict[str, list[Any]] | None:
    """Return the columns in `line`, or None unless it is a valid table. Those not in `names` may be omitted."""
    if not line.startswith(PREFIX):
        return None
    body_size = line.rfind(CHECKSUM_MARKER)
    stored_checksum = line[body_size + len(CHECKSUM_MARKER) :].rstrip()
    is_intact = stored_checksum == b"%d}" % zlib.crc32(memoryview(line)[:body_size])
    try:
        if is_intact and names is not None and FIRST_KEY_PATTERN.match(line):
            spans = _iter_column_spans(line, body_size - len(b"}"))
            return {name: list(_parse_values(line[start:end])) for name, start, end in spans if name in names}
        table = json.loads(line)
        return table["columns"] if is_intact or predates_checksum(table) else None
    except (ValueError, KeyError):
        return None


def _iter_column_spans(line: bytes, end: int) -> Iterator[tuple[str, int, int]]:
    """Yield each column's name and the byte range of its list. The last list ends at `end`."""
    key = FIRST_KEY_PATTERN.match(line)
    assert key
    position = key.end()
    while (position := line.find(b"]", position + 1, end)) >= 0:  # Many times faster than a regular expression search.
        if next_key := NEXT_KEY_PATTERN.match(line, position):
            yield key[1].decode(), key.end(), position + 1
            key = next_key
    yield key[1].decode(), key.end(), end


@lru_cache(maxsize=128)
def _parse_values(text: bytes) -> tuple[Any, ...]:
    """Parse one column. Most are the same in consecutive runs of a sweep."""
    return tuple(json.loads(text))
