"""File modes that keep whatever derives from a user's rows private to that user."""

import os
import stat
from pathlib import Path

PRIVATE_DIRECTORY_MODE, PRIVATE_FILE_MODE = 0o700, 0o600


def get_user_id() -> int:
    """Return the effective user ID, or 0 on Windows, which has none."""
    return os.geteuid() if os.name == "posix" else 0


def create_private_directory(parent_directory: Path) -> Path:
    """Return this user's subdirectory of `parent_directory`, which no other user can enter. Create it if missing."""
    directory = parent_directory / f"private-{get_user_id()}"
    directory.mkdir(PRIVATE_DIRECTORY_MODE, parents=True, exist_ok=True)
    return directory


def restrict_to_owner(directory: Path) -> None:
    """Remove all access of other users to `directory` and its files, so that a copy of a file is private too."""
    for path in (directory, *directory.rglob("*")):
        if not path.is_symlink():
            path.chmod(PRIVATE_DIRECTORY_MODE if path.is_dir() else PRIVATE_FILE_MODE)


def is_accessible_to_others(path: Path) -> bool:
    return bool(path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO))
