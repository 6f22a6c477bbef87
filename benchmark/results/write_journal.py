"""Overwriting a file in place, where it cannot be replaced by a rename, so that a kill loses nothing."""

import contextlib
import os
import stat
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class WriteJournal:
    """Copies of the old and the new contents of `path`, which exist while it is overwritten.

    The file is torn if a kill interrupted the write: it has the start of the new contents, then the rest of the old.
    """

    path: Path
    prefix: Path
    """The path of the copies, without their suffixes."""

    @property
    def old_path(self) -> Path:
        return self.prefix.with_suffix(".old")

    @property
    def new_path(self) -> Path:
        return self.prefix.with_suffix(".new")

    def overwrite_file(self, data: bytes) -> None:
        """Write `data` to the file. If that fails, as on a full disk, restore the old contents."""
        old_data = self.path.read_bytes()
        try:
            self._save_copy(self.old_path, old_data)
            self._save_copy(self.new_path, data)
        except BaseException:
            self._remove_copies()
            raise
        try:
            _write_in_place(self.path, data)
        except BaseException:
            _write_in_place(self.path, old_data)
            self._remove_copies()
            raise
        self._remove_copies()

    def repair_file(self) -> None:
        """Finish an interrupted write, if the file is torn, and remove the copies."""
        if self.is_file_torn():
            _write_in_place(self.path, self.new_path.read_bytes())
        with contextlib.suppress(PermissionError):
            self._remove_copies()

    def is_file_torn(self) -> bool:
        """Return whether the copies explain the file's contents. They do not if it was edited after the kill."""
        try:
            if not self._is_trusted(self.new_path.lstat()):
                return False
            old_data, new_data, data = (path.read_bytes() for path in (self.old_path, self.new_path, self.path))
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            return False
        if data in (old_data, new_data) or len(data) < len(old_data):
            return False
        written_size = len(os.path.commonprefix([data, _pad_data(new_data, len(old_data))]))  # noqa: RUF071  Bytes.
        return data[written_size:] == old_data[written_size:]

    def _is_trusted(self, copy_stat: os.stat_result) -> bool:
        """Return whether the copy's owner can write the file too. Any user can create files beside the copies."""
        file_stat = self.path.stat()
        return stat.S_ISREG(copy_stat.st_mode) and bool(
            copy_stat.st_uid in (file_stat.st_uid, os.getuid())
            or file_stat.st_mode & stat.S_IWOTH
            or (file_stat.st_mode & stat.S_IWGRP and copy_stat.st_gid == file_stat.st_gid)
        )

    def _save_copy(self, copy_path: Path, data: bytes) -> None:
        """Write `data` to a new file, which no user can read who cannot read the original."""
        with open(copy_path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as stream:
            file_stat = self.path.stat()
            mode = stat.S_IMODE(file_stat.st_mode) & 0o044 | 0o600
            try:
                os.fchown(stream.fileno(), -1, file_stat.st_gid)
            except PermissionError:  # This user is not in the file's group.
                mode = 0o644 if mode & stat.S_IROTH else 0o600
            os.fchmod(stream.fileno(), mode)
            stream.write(data)
            stream.flush()
            os.fsync(stream)

    def _remove_copies(self) -> None:
        for path in (self.new_path, self.old_path):
            path.unlink(missing_ok=True)


def _pad_data(data: bytes, size: int) -> bytes:
    return data.ljust(size, b"\n")


def _write_in_place(path: Path, data: bytes) -> None:
    """Overwrite `path` in one system call. Blank lines cover longer old contents until the file is truncated."""
    with path.open("r+b") as stream:
        stream.write(_pad_data(data, path.stat().st_size))
        stream.flush()
        stream.truncate(len(data))
        os.fsync(stream)
