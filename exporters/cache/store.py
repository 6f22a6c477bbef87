"""The artifact cache: one directory per build step, built once and atomically, and verified on every use."""

import contextlib
import hashlib
import json
import os
import pkgutil
import re
import shutil
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from filelock import FileLock

from exporters.cache import privacy

MANIFEST_FILENAME = "manifest.json"
MetadataT = TypeVar("MetadataT", bound=Mapping[str, Any], covariant=True)
"""One of the types in `exporters.cache.metadata`."""


@dataclass(frozen=True)
class BuildStep(Generic[MetadataT]):
    """The builder of one artifact, and the cache key that identifies it."""

    group: str
    label: str
    key: dict[str, Any]
    builder: str
    """`module:function`. It is called with the output directory, the artifacts of `dependencies`, then `arguments`,
    and returns the artifact's metadata."""
    arguments: tuple[Any, ...]
    dependencies: tuple["BuildStep", ...] = ()
    preload: tuple[str, ...] = ()
    """Modules that the builder uses and that are slow to import."""
    verify_sources: Callable[[], None] | None = None
    """Called after the builder returns. It raises if the files that were read may no longer match `key`."""
    shares_model: bool = False
    """The builder does not modify the loaded model, so one worker loads it once for all such steps."""
    reads_user_data: bool = False

    @property
    def is_private(self) -> bool:
        """Whether the artifact derives from the user's rows, so that only its owner may read it."""
        return self.reads_user_data or any(dependency.is_private for dependency in self.dependencies)

    @property
    def digest(self) -> str:
        dependency_names = [dependency.name for dependency in self.dependencies]
        identity = json.dumps([self.builder, self.key, dependency_names], sort_keys=True)
        return hashlib.sha256(identity.encode()).hexdigest()[:12]

    @property
    def name(self) -> str:
        return f"{sanitize_filename(self.label)}_{self.digest}"


@dataclass(frozen=True)
class Artifact(Generic[MetadataT]):
    directory: Path
    metadata: MetadataT
    size_bytes: int = 0

    @property
    def path(self) -> Path:
        """The file that an engine opens, or the directory if the metadata names no file."""
        return self.directory / self.metadata.get("file", "")


def sanitize_filename(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9.+-]+", "_", name).strip("._")[-80:] or "model"


class ArtifactCache:
    def __init__(self, root: Path) -> None:
        self.root = root.resolve()

    def get_directory(self, step: BuildStep) -> Path:
        """Return the directory in which this user builds `step`. Each user has a separate copy of a private one."""
        name = _format_private_name(step, str(privacy.get_user_id())) if step.is_private else step.name
        return self.root / sanitize_filename(step.group) / name

    def find_artifact(self, step: BuildStep[MetadataT]) -> Artifact[MetadataT] | None:
        """Return the artifact of `step`, or None if it is missing or corrupt."""
        directories = [self.get_directory(step)]
        if step.is_private:  # Another user's copy is readable if it was handed over, as with a plan's cache.
            with contextlib.suppress(OSError):
                directories += sorted(directories[0].parent.glob(_format_private_name(step, "*")))
        return next(filter(None, map(_open_artifact, directories)), None)

    def build_artifact(
        self, step: BuildStep[MetadataT], dependencies: list[Artifact], overwrite: bool = False
    ) -> Artifact[MetadataT]:
        """Build the artifact of `step`. Without `overwrite`, reuse one that another process built in the meantime."""
        directory = self.get_directory(step)
        partial_directory = directory.with_name(f".{directory.name}.partial")
        with create_artifact_lock(directory):
            if not overwrite and (cached := _read_artifact(directory)):
                _record_use(directory)
                return cached
            shutil.rmtree(partial_directory, ignore_errors=True)
            partial_directory.mkdir(privacy.PRIVATE_DIRECTORY_MODE if step.is_private else 0o777)
            try:
                metadata = pkgutil.resolve_name(step.builder)(partial_directory, *dependencies, *step.arguments)
                if step.verify_sources:
                    step.verify_sources()
                files = {
                    file.relative_to(partial_directory).as_posix(): _sync_and_stamp(file)
                    for file in partial_directory.rglob("*")
                    if file.is_file()
                }
                # The key itself is not saved, because it can contain an option's secret.
                manifest = {"key": step.digest, "facts": metadata, "files": files}
                manifest["seal"] = _compute_manifest_checksum(manifest)
                (partial_directory / MANIFEST_FILENAME).write_text(json.dumps(manifest, indent=1), encoding="utf-8")
                if step.is_private:
                    privacy.restrict_to_owner(partial_directory)
                shutil.rmtree(directory, ignore_errors=True)
                partial_directory.rename(directory)
            finally:
                shutil.rmtree(partial_directory, ignore_errors=True)
        return Artifact(directory, metadata, _sum_model_bytes(files))


def create_artifact_lock(directory: Path) -> FileLock:
    lock_directory = directory.parent / ".locks"
    lock_directory.mkdir(parents=True, exist_ok=True)
    return FileLock(lock_directory / directory.name)


def _format_private_name(step: BuildStep, user_id: str) -> str:
    return f"{sanitize_filename(step.label)}_u{user_id}_{step.digest}"


def _open_artifact(directory: Path) -> Artifact | None:
    """Record the use of `directory` and then read it. The lock orders that use with a concurrent removal."""
    if not os.access(directory / MANIFEST_FILENAME, os.R_OK):
        return None
    with contextlib.suppress(OSError), create_artifact_lock(directory):  # A deployed plan's cache may be read-only.
        _record_use(directory)
    return _read_artifact(directory)


def _record_use(directory: Path) -> None:
    with contextlib.suppress(OSError):
        os.utime(directory / MANIFEST_FILENAME)


def _read_artifact(directory: Path) -> Artifact | None:
    try:
        manifest = json.loads((directory / MANIFEST_FILENAME).read_bytes())
        file_checks = (_is_intact(directory / name, **stamp) for name, stamp in manifest["files"].items())
        if manifest["seal"] != _compute_manifest_checksum(manifest) or not all(file_checks):
            return None
        return Artifact(directory, manifest["facts"], _sum_model_bytes(manifest["files"]))
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None


def _sum_model_bytes(files: dict[str, dict[str, int]]) -> int:
    """Return the total size of the files that an engine loads, excluding stored example inputs."""
    return sum(stamp["size"] for name, stamp in files.items() if not name.startswith("examples."))


def _compute_manifest_checksum(manifest: dict[str, Any]) -> int:
    """Checksum the metadata and the file list. The metadata is copied into results, so it is verified like a file."""
    return zlib.crc32(json.dumps([manifest["facts"], manifest["files"]], sort_keys=True).encode())


def _sync_and_stamp(file: Path) -> dict[str, int]:
    # fsync now, so that a power loss cannot corrupt the file and kernel writeback does not disturb a measurement.
    with file.open("r+b") as stream:
        os.fsync(stream)
    stat = file.stat()
    return {"size": stat.st_size, "mtime_ns": stat.st_mtime_ns, "crc32": _compute_crc32(file)}


def _is_intact(file: Path, size: int, mtime_ns: int, crc32: int) -> bool:
    stat = file.stat()
    return stat.st_size == size and (stat.st_mtime_ns == mtime_ns or _compute_crc32(file) == crc32)


def _compute_crc32(file: Path) -> int:
    checksum = 0
    with file.open("rb") as stream:
        while block := stream.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
    return checksum
