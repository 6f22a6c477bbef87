"""Parsing of a detail CSV, from this project or from upstream, into the typed values that a record stores."""

import contextlib
import re
from collections.abc import Callable, Container
from datetime import datetime
from pathlib import Path
from typing import Any

from dateutil import parser as dates

from benchmark.core.columns import Column
from benchmark.core.config import UNKNOWN_THREADS
from benchmark.core.errors import UsageError
from benchmark.core.status import Status
from benchmark.results import csvfile, upstream
from benchmark.results.columns import NEVER_BLANK_COLUMNS, NONE_TEXT, get_detail_columns
from benchmark.results.csv_merge import CsvRow
from benchmark.results.latency_series import BURSTS_PATTERN

REQUIRED_COLUMNS = ("model_name", "engine", "batch_size", "sequence_length", "average_latency_ms")
BOOLEAN_VALUES = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
LOWERCASE_COLUMNS = ("status", "device", "precision", "optimizer", "engine")
YEAR_OR_MONTH_PATTERN = re.compile(r"\d{4}\D|\D\d{4}|[A-Za-z]{3}")


def read_columns(path: Path, excluded_run_ids: Container[str], required: bool) -> dict[str, list[Any]] | None:
    """Return the detail table at `path` by column, without the rows of `excluded_run_ids`.

    If the file is not a detail CSV, raise UsageError if `required` is true, and otherwise return None. A file with
    `batch_size` that lacks a required column always raises, unless it is a profile CSV.
    """
    try:
        header = csvfile.read_first_header(path)
    except csvfile.NotResultsCsvError:
        if required:
            raise
        return None
    if missing_columns := [name for name in REQUIRED_COLUMNS if name not in header]:
        if required or ("batch_size" in header and "operator" not in header):  # A profile CSV has it too.
            raise UsageError(f"{path} is not a detail CSV: it has no {missing_columns[0]} column")
        return None
    _, raw_rows = csvfile.read_csv(path, excluded_run_ids)
    columns = get_detail_columns()
    try:
        rows = [_parse_row(raw_row, columns) for raw_row in raw_rows]
        _normalize_dates(rows)
        upstream.convert_rows([row for row in rows if row["status"] is None])
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from error
    return {name: [row[name] for row in rows] for name in columns}


def _parse_row(raw_row: dict[str, str], columns: dict[str, Column]) -> CsvRow:
    is_native_row = raw_row.get("run_id") or raw_row.get("median_latency_ms")
    for name in ("model_name", "engine", "batch_size", *(("status", "run_id") if is_native_row else ())):
        if not raw_row.get(name):
            row_prefix = ",".join(list(raw_row.values())[:8])
            raise UsageError(f"the row that starts {row_prefix!r} has no {name}: fill it in, or remove the row")
    row = {name: _parse_value(name, column.kind, raw_row.get(name, "")) for name, column in columns.items()}
    if row["threads"] is None or row["threads"] < 1:  # Upstream first lacked this column, and later allowed -1.
        row["threads"] = UNKNOWN_THREADS
    return row


def _parse_value(name: str, value_type: type, text: str) -> Any:
    if not text or (name in NEVER_BLANK_COLUMNS and text.lower() == NONE_TEXT):
        return None
    if name == "round_medians_ms" and ("#" in text or not _are_positive_times(text)):
        raise UsageError(f"{name} holds {text!r}: write numbers above 0 with a decimal point, and spaces between")
    if name.endswith("bursts_ms") and not (re.fullmatch(BURSTS_PATTERN, text) and _are_positive_times(text)):
        raise UsageError(f"{name} holds {text[:40]!r}, which is not as it was written: restore it, or empty it")
    if name == "status" and text.lower() not in list(Status):
        raise UsageError(f"{text!r} is not a status: it is one of {', '.join(Status)}")
    parse, expected_format = _PARSERS[value_type]
    try:
        return text.lower() if name in LOWERCASE_COLUMNS else parse(text)
    except (ValueError, KeyError):
        raise UsageError(f"{name} holds {text!r}: write {expected_format}") from None


def _are_positive_times(text: str) -> bool:
    parts = (part for part in text.split() if not part.startswith("#"))
    return all(csvfile.NUMBER_PATTERN.fullmatch(part) and float(part) > 0 for part in parts)


def _parse_integer(text: str) -> int:
    if not (value := float(text)).is_integer() or re.fullmatch(r"[1-9]\d{0,2}\.000", text):  # 1.000 may be 1000.
        raise ValueError
    return int(value)


_PARSERS: dict[type, tuple[Callable[[str], Any], str]] = {
    str: (str, "text"),
    int: (_parse_integer, "an integer, with no separators"),
    float: (float, "a number with a decimal point, and no unit or thousands separator"),
    bool: (lambda text: BOOLEAN_VALUES[text.lower()], "True or False"),
}


def _normalize_dates(rows: list[CsvRow]) -> None:
    """Convert each row's `datetime` to ISO 8601 in place.

    A spreadsheet may have reformatted the dates. One order of day and month must fit the entire file.
    """
    texts = {row["datetime"] for row in rows} - {None}
    parsed_dates: dict[str | None, datetime] = {}
    for text in texts:
        with contextlib.suppress(ValueError):
            parsed_dates[text] = datetime.fromisoformat(text)
    if non_iso_texts := sorted(texts - set(parsed_dates)):
        interpretations = [
            parsed for day_first in (True, False) if (parsed := _parse_localized_dates(non_iso_texts, day_first))
        ]
        if not interpretations or interpretations[0] != interpretations[-1]:
            problem = "could have the day or the month first" if interpretations else "is not a date"
            raise UsageError(f"datetime {non_iso_texts[0]!r} {problem}: format that column as YYYY-MM-DD hh:mm:ss")
        parsed_dates |= dict(zip(non_iso_texts, interpretations[0]))
    for row in rows:
        parsed_date = parsed_dates.get(row["datetime"])
        row["datetime"] = parsed_date and parsed_date.astimezone().isoformat(" ", "seconds")  # A naive time is local.


def _parse_localized_dates(texts: list[str], day_first: bool) -> list[datetime]:
    """Parse `texts` in the order that `day_first` selects. Return an empty list if any text does not fit it."""
    parsed_dates = []
    for text in texts:
        numeric_match = re.match(r"(\d\d?)([./-])(\d\d?)\2\d\d", text)
        if not numeric_match and not YEAR_OR_MONTH_PATTERN.search(text):  # Only a time, or a serial number.
            return []
        try:
            parsed_date = dates.parse(text, dayfirst=day_first and bool(numeric_match))
        except (ValueError, OverflowError):
            return []
        if numeric_match and (
            parsed_date.day != int(numeric_match[1 if day_first else 3]) or (numeric_match[2] == "." and not day_first)
        ):
            return []
        parsed_dates.append(parsed_date)
    return parsed_dates
