"""Decoding, separator detection and record parsing, for both `--data` tables and results CSVs."""

import csv
import io
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from exporters.spec import DataError

SEPARATORS = ",;\t|"
DECIMAL_COMMA_SEPARATORS = (";", "\t")
"""The separators that a spreadsheet writes in a locale whose decimal mark is a comma."""


class EncodingError(DataError):
    """The file is not UTF-8."""


class Dialect(NamedTuple):
    """The formatting parameters of `csv.reader`, under its names."""

    delimiter: str
    quoting: Any = csv.QUOTE_MINIMAL
    strict: bool = False
    skipinitialspace: bool = False

    def iter_records(self, lines: Iterable[str]) -> Iterator[tuple[int, list[str]]]:
        """Yield the number of each record's last line, and its cells. Raise csv.Error for malformed `lines`."""
        reader = csv.reader(lines, **self._asdict())
        return ((reader.line_num, cells) for cells in reader)


def iter_lines(path: Path, newline: str | None = None) -> Iterator[str]:
    """Yield the lines of the UTF-8 file at `path`, without any byte order mark. `newline` is as in `open`."""
    with path.open("rb") as stream:
        yield from decode_lines(stream, path, newline)


def decode_lines(stream: IO[bytes], path: Path, newline: str | None = None) -> Iterator[str]:
    """Yield the lines of `stream` as `iter_lines` does, and close it. `path` is for the error message."""
    try:
        with io.TextIOWrapper(stream, encoding="utf-8-sig", newline=newline) as text_stream:
            yield from text_stream
    except UnicodeError as error:
        raise EncodingError(f"{path} is not UTF-8: save it as UTF-8") from error


def detect_separator(compute_score: Callable[[str], Any], separators: Iterable[str] = SEPARATORS) -> str | None:
    """Return the first of `separators` with the highest score, or None if `compute_score` is false for all."""
    scores = {separator: score for separator in separators if (score := compute_score(separator))}
    return max(scores, key=scores.__getitem__, default=None)
