"""File writes and locks that preserve existing contents on failure, across concurrent runs and across users."""

import contextlib
import hashlib
import io
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from filelock import BaseFileLock, FileLock

from benchmark.core.errors import UsageError
from benchmark.results.write_journal import WriteJournal

LOCK_DIRECTORY_NAME = ".shared-locks"


def resolve_path(path: Path) -> Path:
    """Return `path` with symbolic links resolved. The file need not exist. Raise UsageError for a link loop."""
    resolved_path = Path(os.path.realpath(path))
    if os.path.islink(resolved_path):  # noqa: PTH114  Path.is_symlink raises without search permission.
        raise UsageError(f"cannot write {path}: it is a symbolic link loop")
    return resolved_path


def require_writable(path: Path, description: str) -> None:
    """Raise UsageError unless `path` can be written as a regular file. `description` names it in the message.

    Missing parent directories are created.
    """
    resolved_path = resolve_path(path)
    try:
        if path.exists() and not path.is_file():  # Replacing a device, such as /dev/null, would destroy it.
            raise UsageError(f"cannot write {description} at {path}: it is not a regular file")
        if os.access(resolved_path, os.W_OK):
            return
        resolved_path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=resolved_path.parent).close()
    except OSError as error:
        raise UsageError(f"cannot write {description} in {path.parent}: {error.strerror}") from error
    if resolved_path.exists():
        raise UsageError(f"cannot write {description} at {path}: it is read-only for this user")


@contextlib.contextmanager
def open_for_replace(path: Path) -> Iterator[TextIO]:
    """Yield a text buffer, and replace the contents of `path` with it on exit.

    A full disk or a kill loses none of the old contents. The file keeps its owner.
    """
    stream = io.StringIO(newline="")
    yield stream
    data = stream.getvalue().encode(errors="backslashreplace")
    resolved_path = resolve_path(path)
    with annotate_write_errors(path):
        journal = WriteJournal(resolved_path, _get_lock_path(path))
        journal.repair_file()
        try:
            _replace_atomically(resolved_path, data)
        except PermissionError:  # Only root can create a file that another user owns.
            _create_lock_directory(journal.prefix.parent)
            journal.overwrite_file(data)


def _replace_atomically(path: Path, data: bytes) -> None:
    """Write `data` to a temporary file, then rename it to `path`."""
    temporary_path = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with temporary_path.open("xb") as stream:
            if path.exists():
                _copy_ownership(path, temporary_path)
            stream.write(data)
            stream.flush()
            os.fsync(stream)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def _copy_ownership(source: Path, target: Path) -> None:
    source_stat, target_stat = source.stat(), target.stat()
    shutil.copystat(source, target)  # Copies the mode and any access control list.
    if (target_stat.st_uid, target_stat.st_gid) != (source_stat.st_uid, source_stat.st_gid):
        os.chown(target, source_stat.st_uid, source_stat.st_gid, follow_symlinks=False)


@contextlib.contextmanager
def annotate_write_errors(path: Path) -> Iterator[None]:
    """Add `path` to the message of any OSError: a failed write, as on a full disk, does not name its file."""
    try:
        yield
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror or error}") from error


def create_file_lock(path: Path) -> BaseFileLock:
    """Return an unacquired lock for `path`. The lock file is in a hidden directory next to it."""
    return create_shared_lock(_get_lock_path(path))


def get_intact_path(path: Path) -> Path:
    """Return the file to read for the contents of `path`: its journal if a kill interrupted a write, else `path`."""
    journal = WriteJournal(resolve_path(path), _get_lock_path(path))
    return journal.new_path if journal.is_file_torn() else path


def create_shared_lock(path: Path) -> BaseFileLock:
    """Return a lock at `path` that any user can acquire. A missing parent directory is created world-writable."""
    _create_lock_directory(path.parent)
    return FileLock(path, mode=0o666)


def _get_lock_path(path: Path) -> Path:
    resolved_path = resolve_path(path)
    return resolved_path.parent / LOCK_DIRECTORY_NAME / hashlib.sha256(os.fsencode(resolved_path.name)).hexdigest()[:16]


def _create_lock_directory(directory: Path) -> None:
    with contextlib.suppress(FileExistsError):
        directory.mkdir()
        directory.chmod(0o777)  # No sticky bit: it could stop other users from opening these lock files.
