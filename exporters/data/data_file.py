"""Repeatable reading of a data file, which may be gzip-compressed or a pipe."""

import contextlib
import gzip
import io
import os
import stat
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from exporters.data.csv_dialect import decode_lines
from exporters.spec import DataError

MAX_FILE_BYTES = 500_000_000
GZIP_MAGIC = b"\x1f\x8b"

_pipe_contents: dict[tuple[int, int, int], bytes] = {}
"""A pipe can be read once, but each table of a sweep file and each stage of `tune` loads it."""


@dataclass(frozen=True)
class DataFile:
    path: Path
    pipe_content: bytes | None = field(default=None, repr=False)
    is_compressed: bool = False

    @property
    def suffix(self) -> str:
        """The lowercase suffix of the file name, ignoring `.gz`."""
        return Path(self.path.name.lower().removesuffix(".gz")).suffix

    @contextlib.contextmanager
    def open_binary(self) -> Iterator[Any]:
        """Yield a seekable stream of the decompressed bytes."""
        with self.path.open("rb") if self.pipe_content is None else io.BytesIO(self.pipe_content) as stream:
            yield gzip.GzipFile(fileobj=stream) if self.is_compressed else stream

    def read_prefix(self, byte_count: int) -> bytes:
        with self.open_binary() as stream:
            return stream.read(byte_count)

    def iter_lines(self) -> Iterator[str]:
        with self.open_binary() as stream:
            for line_number, line in enumerate(decode_lines(stream, self.path), 1):
                if "\0" in line:
                    raise DataError(f"{self.path} is not UTF-8 text (NUL byte on line {line_number}): save it as UTF-8")
                yield line


def open_data_file(path: Path) -> DataFile:
    """Raise DataError unless path is a regular file or a pipe with at most MAX_FILE_BYTES, also when decompressed."""
    status = path.stat()
    if not stat.S_ISREG(status.st_mode) and not stat.S_ISFIFO(status.st_mode):
        raise DataError(f"{path} is not a regular file or a pipe")
    file = DataFile(path, _read_pipe(path, status) if stat.S_ISFIFO(status.st_mode) else None)
    _require_size_limit(file)
    if file.read_prefix(len(GZIP_MAGIC)) == GZIP_MAGIC:
        file = replace(file, is_compressed=True)
        try:
            _require_size_limit(file)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise DataError(f"{path} is a truncated or corrupt gzip file") from error
    return file


def _require_size_limit(file: DataFile) -> None:
    with file.open_binary() as stream:
        stream.seek(MAX_FILE_BYTES)
        if stream.read(1):
            raise DataError(
                f"{file.path} is larger than {MAX_FILE_BYTES // 10**6} MB: pass a file with a subset of its rows"
            )


def _read_pipe(path: Path, status: os.stat_result) -> bytes:
    """Return the pipe's content, or its previous content if it was read before and has no new writer."""
    previous_content = _pipe_contents.pop(_get_pipe_key(status), None)
    # Without O_NONBLOCK, reopening a named pipe would block until another writer opens it.
    with os.fdopen(os.open(path, os.O_RDONLY | (0 if previous_content is None else os.O_NONBLOCK)), "rb") as stream:
        os.set_blocking(stream.fileno(), True)
        content = stream.read(MAX_FILE_BYTES + 1) or previous_content or b""
        _pipe_contents[_get_pipe_key(os.fstat(stream.fileno()))] = content
    return content


def _get_pipe_key(status: os.stat_result) -> tuple[int, int, int]:
    """The change time distinguishes a new pipe that reuses the inode of a deleted one."""
    return status.st_dev, status.st_ino, status.st_ctime_ns
