"""Moving a finished bundle to its destination, without losing any file that was there."""

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from benchmark.core.errors import UsageError, format_list
from benchmark.engines.bundled import SETTINGS_FILENAME
from benchmark.results.file_io import require_writable

STAGING_SUFFIX, LOCK_FILENAME, BACKUP_DIRECTORY_NAME = ".bundling", ".lock", ".previous"


def require_replaceable(destination: str | os.PathLike[str]) -> Path:
    """Return `destination` as an absolute path. Raise UsageError if it is unwritable or contains unrelated files."""
    # abspath gives `.` a name and, unlike resolve, does not follow a symlink.
    directory = Path(os.path.abspath(Path(destination).expanduser()))  # noqa: PTH100
    require_writable(directory.with_name(f".{directory.name}"), "--bundle")
    if not directory.exists():
        return directory
    if not directory.is_dir() or directory == Path.cwd():
        raise UsageError(f"--bundle {directory} is a file or the current directory: name a new directory")
    bundle_files = {"__pycache__"}
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        bundle_files |= {SETTINGS_FILENAME, *json.loads((directory / SETTINGS_FILENAME).read_bytes())["files"]}
    if unrelated_files := sorted({file.name for file in directory.iterdir()} - bundle_files):
        raise UsageError(
            f"--bundle {directory} contains {format_list(unrelated_files, 3)}, which would be lost: "
            "name another directory"
        )
    return directory


@contextlib.contextmanager
def open_staging_directory(destination: Path) -> Iterator[Path]:
    """Yield a new hidden directory next to `destination`, and remove it on exit.

    Its lock distinguishes it from those of killed processes, which are cleaned up first.
    """
    for lock_path in sorted(destination.parent.glob(f".*{STAGING_SUFFIX}/{LOCK_FILENAME}")):
        with contextlib.suppress(Timeout, OSError), FileLock(lock_path, timeout=0):
            _remove_staging_directory(lock_path.parent)
    staging_directory = Path(tempfile.mkdtemp(STAGING_SUFFIX, f".{destination.name}.", destination.parent))
    try:
        with FileLock(staging_directory / LOCK_FILENAME):
            yield staging_directory
    finally:
        _remove_staging_directory(staging_directory)


def replace_directory(new_directory: Path, destination: Path) -> None:
    """Rename `new_directory` to `destination`. If that fails, restore the previous `destination`."""
    with open_staging_directory(destination) as staging_directory:
        if destination.exists():
            (staging_directory / BACKUP_DIRECTORY_NAME).mkdir()
            destination.rename(staging_directory / BACKUP_DIRECTORY_NAME / destination.name)
        new_directory.rename(destination)


def _remove_staging_directory(staging_directory: Path) -> None:
    """Restore a previous bundle that nothing has replaced, then remove `staging_directory`.

    If the restoration fails, the backup remains, and the error has its path.
    """
    for backup_path in staging_directory.glob(f"{BACKUP_DIRECTORY_NAME}/*"):
        if not os.path.lexists(destination := staging_directory.with_name(backup_path.name)):
            backup_path.rename(destination)
    shutil.rmtree(staging_directory, ignore_errors=True)
