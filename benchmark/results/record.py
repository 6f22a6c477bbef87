"""The record: one run's events as JSON Lines, appended as the work finishes."""

import contextlib
import json
import mmap
import os
import re
import secrets
from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from benchmark.core.errors import UsageError, format_one_line
from benchmark.core.sweep import OutputOptions, Sweep
from benchmark.core.version import VERSION
from benchmark.results import table_line
from benchmark.results.aggregation import build_detail_rows
from benchmark.results.columns import get_detail_columns
from benchmark.results.file_io import annotate_write_errors, create_file_lock, require_writable, resolve_path
from benchmark.results.migrations import (
    MESSAGE_COLUMNS,
    STRING_OPTION_COLUMNS,
    RecordMigration,
    may_hold_secrets,
    redact_table,
)
from benchmark.results.output_files import OutputFiles
from benchmark.results.row import Row
from benchmark.results.run_state import Event, RunState, get_timestamp

FORMAT_VERSION = 2
REFUSAL_PREFIX = b'{"type":"refusal"'
ROW_EVENT_PATTERN = re.compile(rb'"type": ?"(round|status|table)"')


class Record(contextlib.AbstractContextManager["Record"]):
    """A record that is open for writing. It is locked against other processes."""

    def __init__(self, files: OutputFiles, run_state: RunState) -> None:
        self.files = files
        self.run_state = run_state
        self.lock = create_file_lock(files.record)
        try:
            self.lock.acquire(blocking=False)
        except TimeoutError:
            raise UsageError(f"{files.record} is being written by a run that is still in progress") from None
        self.stream = files.record.open("ab", buffering=0)

    @classmethod
    def create_new(cls, sweeps: Sequence[Sweep], output: OutputOptions | None = None) -> "Record":
        """Create the record of a new run of `sweeps`, and write its header. `output` defaults to that of the first."""
        files = OutputFiles.reserve_paths(output or sweeps[0].output)
        record = cls(files, RunState())
        header = {
            "type": "run",
            "format": FORMAT_VERSION,
            "release": VERSION,
            "run_id": f"{files.stamp}-{secrets.token_hex(3)}",
            "time": get_timestamp(),
            "folder": str(Path.cwd()),
            "files": {name: str(path) for name, path in asdict(files).items()},
            "sweeps": [sweep.to_stored_dict() for sweep in sweeps],
        }
        with contextlib.ExitStack() as on_failure:  # A file with no header could be neither resumed nor reused.
            on_failure.callback(resolve_path(files.record).unlink)
            on_failure.push(record)
            record.append_event(header)
            on_failure.pop_all()
        record.run_state.apply_event(header)
        return record

    @classmethod
    def open_existing(cls, path: Path) -> "Record":
        """Open the record at `path` to append to it, and remove any incomplete last line."""
        with report_corruption(path):
            build_detail_rows(run_state := read_run_state(path))  # Detects corruption before any measuring.
            stored_files = run_state.header["files"]
            paths = {name: Path(value) for name, value in stored_files.items() if name != "stamp"}
            files = OutputFiles(stored_files["stamp"], **paths)
        require_writable(path, "the record")
        record = cls(replace(files, record=path), RunState())
        record.run_state = read_run_state(path)  # Read again under the lock: no other run can append now.
        record.stream.truncate(path.read_bytes().rfind(b"\n") + 1)  # A kill or a full disk leaves a partial line.
        return record

    def append_event(self, event: Event) -> None:
        self._write_line(_encode_event(event))

    def append_refusal(self, reason: str) -> None:
        self.append_event({"type": "refusal", "reason": reason, "time": get_timestamp()})

    def _write_line(self, content: bytes) -> None:
        line = memoryview(content + b"\n")
        original_size = self.stream.seek(0, os.SEEK_END)
        try:
            with annotate_write_errors(self.files.record):
                while line:
                    line = line[self.stream.write(line) :]
        except BaseException:
            self.stream.truncate(original_size)
            raise

    def append_table(self, rows: list[Row]) -> None:
        """Append the detail table and sync the file. With the table, readers need not process the samples."""
        self._write_line(table_line.encode_columns(_to_columns(rows)))
        with annotate_write_errors(self.files.record):
            os.fsync(self.stream)

    def __exit__(self, *_: object) -> None:
        self.stream.close()
        self.lock.release()


def read_run_state(path: Path) -> RunState:
    """Return the state of the run that is recorded at `path`. Events of earlier releases are migrated."""
    run_state = RunState()
    migration = RecordMigration() if may_hold_secrets(read_header(path)) else None
    for line_number, line in _iter_event_lines(path):
        try:
            event = json.loads(line)
            run_state.apply_event(migration(event) if migration else event)
        except (ValueError, KeyError, TypeError) as error:
            raise UsageError(f"{path} is damaged at line {line_number}: remove that line to read the rest") from error
    return run_state


def read_columns(path: Path, names: Collection[str] | None = None) -> dict[str, list[Any]]:
    """Return the detail table by column: the record's last line if that is a valid table, else one from the events.

    Columns that are not in `names` may be omitted, which saves parsing them.
    """
    needs_redaction = may_hold_secrets(read_header(path))
    if needs_redaction and names is not None and not set(MESSAGE_COLUMNS).isdisjoint(names):
        names = {*names, *STRING_OPTION_COLUMNS}  # A message can quote an option's secret.
    with _map_file(path) as data:
        last_line = data[_find_last_line(data) :]
    if (columns := table_line.parse_columns(last_line, names)) is not None:
        return redact_table(columns) if needs_redaction else columns
    return _to_columns(build_detail_rows(read_run_state(path)))


def has_run_header(path: Path) -> bool:
    """Return whether `path` starts with a `run` event. `--record` accepts any file name, so the name cannot tell."""
    try:
        with path.open("rb") as stream:
            return stream.read(32).replace(b" ", b"").startswith(b'{"type":"run",')
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error


def remove_empty_record(path: Path) -> None:
    """Remove the record at `path` if its run was refused or killed before any result, so that the name is reusable."""
    if path.is_file() and has_run_header(path):
        with contextlib.suppress(OSError), create_file_lock(path).acquire(blocking=False):  # Includes TimeoutError.
            if not may_have_rows(path):
                resolve_path(path).unlink()


def read_refusal(path: Path) -> str:
    """Return why the run at `path` was refused, or "" if it was not or has been resumed since."""
    with _map_file(path) as data:
        start = _find_last_line(data)
        is_refused = data[start : start + len(REFUSAL_PREFIX)] == REFUSAL_PREFIX and data[-1:] == b"\n"
        return json.loads(data[start:])["reason"] if is_refused else ""


def may_have_rows(path: Path) -> bool:
    """Return whether the record at `path` has any event that a row can come from."""
    with _map_file(path) as data:
        return bool(ROW_EVENT_PATTERN.search(data))


@contextlib.contextmanager
def _map_file(path: Path) -> Iterator[mmap.mmap]:
    with path.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
        yield data


def _find_last_line(data: mmap.mmap) -> int:
    return data.rfind(b"\n", 0, len(data) - 1) + 1


@contextlib.contextmanager
def report_corruption(path: Path) -> Iterator[None]:
    """Convert errors from using the values of the record at `path` to UsageError. Corrupt data can be valid JSON."""
    try:
        yield
    except UsageError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise UsageError(
            f"{path} is damaged ({format_one_line(repr(error))}): move it away, and use its detail CSV"
        ) from error


def _encode_event(event: Event) -> bytes:
    return json.dumps(event, separators=(",", ":")).encode()


def _to_columns(rows: list[Row]) -> dict[str, list[Any]]:
    names = [*get_detail_columns(), *(name for row in rows for name in row.extra_columns)]
    return {name: [row[name] for row in rows] for name in dict.fromkeys(names)}


def read_header(path: Path) -> Event:
    """Return the record's first event, as stored. Raise UsageError if it has no format, or the format is too new."""
    try:
        with path.open("rb") as stream:
            header = json.loads(stream.readline())
        version = header["format"] = int(header["format"])
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, KeyError, TypeError):
        raise UsageError(f"{path} is not a benchmark record") from None
    if version > FORMAT_VERSION:
        raise UsageError(f"{path} has format {version}, and this release reads up to {FORMAT_VERSION}: upgrade it")
    return header


def _iter_event_lines(path: Path) -> Iterator[tuple[int, bytes]]:
    """Yield the number and the bytes of the header and of each complete line that is neither blank nor a table."""
    with path.open("rb") as stream:
        for line_number, line in enumerate(stream, 1):
            if (line_number == 1 or line.endswith(b"\n")) and line.strip() and not line.startswith(table_line.PREFIX):
                yield line_number, line
