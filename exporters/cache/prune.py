"""List the entries of the artifact cache with their sizes, and remove them by time of last use."""

import contextlib
import json
import re
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from filelock import Timeout

from exporters.cache import privacy
from exporters.cache.store import MANIFEST_FILENAME, create_artifact_lock
from exporters.cache.usage import CacheUsage

ARTIFACT_PATTERN = re.compile(r".+_[0-9a-f]{12}")
PARTIAL_PATTERN = re.compile(rf"\.({ARTIFACT_PATTERN.pattern})\.partial")
COMPILE_CACHES = ("compiled/inductor",)
"""Directories that a framework manages, and that have no manifest."""
DATASET_ARTIFACT_PATTERN = re.compile(r"(?:^|_)(?:data_[0-9]+|generate_[0-9]+|(calibration))_[0-9a-f]{12}$")
"""The names that releases up to 0.3.0 gave to the artifacts that can hold a user's rows."""


@dataclass(frozen=True)
class CachedArtifact:
    """One cache directory. `files` lists only the files that the cache owns."""

    directory: Path
    files: tuple[Path, ...]
    size_bytes: int
    last_use: float


def iter_cache_entries(root: Path) -> Iterator[CachedArtifact]:
    """Yield the cache entries under `root`. Skip symlinks and anything that the cache does not own."""
    for directory in sorted(root.glob("*/*")):
        if not directory.is_symlink() and not directory.parent.is_symlink() and (entry := _read_entry(root, directory)):
            yield entry


def prune_cache(root: Path, cutoff_time: float) -> list[CachedArtifact]:
    """Remove and return the entries not used after `cutoff_time`, except those that a job or a plan uses."""
    stale_entries = [entry for entry in iter_cache_entries(root) if entry.last_use <= cutoff_time]
    return [entry for entry in stale_entries if remove_if_unused(root, entry.directory, cutoff_time)]


def remove_if_unused(root: Path, directory: Path, cutoff_time: float) -> bool:
    """Remove `directory` and return True, unless a job or a plan uses it, or it was used after `cutoff_time`.

    All of that is checked under the artifact's lock, because a job may have used the entry since it was listed.
    """
    final_directory = (
        directory.with_name(match[1]) if (match := PARTIAL_PATTERN.fullmatch(directory.name)) else directory
    )
    with contextlib.suppress(Timeout, PermissionError), create_artifact_lock(final_directory).acquire(timeout=0):
        if (entry := _read_entry(root, directory)) and entry.last_use <= cutoff_time and not _is_in_use(root, entry):
            _remove_entry(entry)
            return True
    return False


def restrict_legacy_artifacts(root: Path) -> None:
    """Make this user's artifacts private if they hold a dataset's rows, and an earlier release left them readable."""
    for directory in root.glob("[!.]*/*"):
        if match := DATASET_ARTIFACT_PATTERN.search(directory.name):
            with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
                metadata = json.loads((directory / MANIFEST_FILENAME).read_bytes())["facts"]
                has_user_rows = "shape" not in metadata if match[1] else "rows" in metadata
                if has_user_rows and not directory.is_symlink() and privacy.is_accessible_to_others(directory):
                    privacy.restrict_to_owner(directory)


def _is_in_use(root: Path, entry: CachedArtifact) -> bool:
    usage = CacheUsage.from_directory(root)
    # A framework does not record when it reads its compile cache, so any active run may be using that.
    is_compile_cache = entry.directory.relative_to(root).as_posix() in COMPILE_CACHES
    last_use = time.time() if is_compile_cache else entry.last_use
    return entry.directory in usage.pinned_directories or last_use >= usage.earliest_run_start


def _read_entry(root: Path, directory: Path) -> CachedArtifact | None:
    try:
        if not directory.is_dir():
            return None
        if PARTIAL_PATTERN.fullmatch(directory.name):  # Left over from a killed build.
            return _measure_entry(directory, _list_files(directory), 0)
        if directory.relative_to(root).as_posix() in COMPILE_CACHES:
            files = _list_files(directory)
            use_times = [max(stat.st_atime, stat.st_mtime) for stat in map(Path.lstat, files)]
            return _measure_entry(directory, files, max(use_times, default=0))
        if ARTIFACT_PATTERN.fullmatch(directory.name):
            manifest_path = directory / MANIFEST_FILENAME
            manifest = json.loads(manifest_path.read_bytes())
            if {"key", "facts", "files"} <= set(manifest):
                files = [
                    file
                    for file in _list_files(directory)
                    if file.relative_to(directory).as_posix() in manifest["files"]
                ]
                return _measure_entry(directory, [*files, manifest_path], manifest_path.stat().st_mtime)
    except (OSError, ValueError, TypeError):
        pass
    return None


def _list_files(directory: Path) -> list[Path]:
    return [file for file in directory.rglob("*") if file.is_symlink() or file.is_file()]


def _measure_entry(directory: Path, files: list[Path], last_use: float) -> CachedArtifact:
    return CachedArtifact(directory, tuple(files), sum(file.lstat().st_size for file in files), last_use)


def _remove_entry(entry: CachedArtifact) -> None:
    for file in entry.files:  # The manifest is last, so that the next prune can finish an interrupted one.
        file.unlink(missing_ok=True)
    if not _list_files(entry.directory):
        shutil.rmtree(entry.directory)
