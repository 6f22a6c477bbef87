"""Hash the contents of a local model directory, and detect changes to its files."""

import contextlib
import hashlib
import json
from collections.abc import Iterable
from pathlib import Path

from exporters.models.layout import (
    CONFIG_FILE_PATTERNS,
    MODULE_FILE_PATTERNS,
    NON_WEIGHT_PATTERNS,
    TOKENIZER_EXTRA_PATTERNS,
    WEIGHT_FILE_PATTERNS,
)
from exporters.spec import ModelError, ModelSpec


def compute_content_hash(directory: Path, include_weights: bool, hash_cache_directory: Path) -> str:
    """Hash the model files in `directory`. sentence-transformers modules append a second hash after a plus sign."""
    patterns = CONFIG_FILE_PATTERNS + WEIGHT_FILE_PATTERNS if include_weights else CONFIG_FILE_PATTERNS
    hashes = [hash_files(directory, find_matching_files(directory, patterns), hash_cache_directory)]
    if module_files := find_matching_files(directory, MODULE_FILE_PATTERNS):
        hashes.append(hash_files(directory, module_files, hash_cache_directory))
    return "+".join(hashes)


def hash_tokenizer_extras(spec: ModelSpec) -> list[str]:
    """Hash each tokenizer file that `spec.identity` does not cover."""
    directories = dict.fromkeys((Path(spec.directory), spec.requested_directory))
    files = [file for directory in directories for file in find_matching_files(directory, TOKENIZER_EXTRA_PATTERNS)]
    return [hashlib.sha256(file.read_bytes()).hexdigest()[:24] for file in files]


def compute_stamp(path: Path) -> str:
    """Hash the stat fields of the model's files. Any write changes the result, even if the contents are restored."""
    patterns = NON_WEIGHT_PATTERNS + WEIGHT_FILE_PATTERNS + MODULE_FILE_PATTERNS
    return hash_file_stats([path] if path.is_file() else find_matching_files(path, patterns))


def require_unchanged(spec: ModelSpec) -> None:
    """Raise `ModelError` if a file was written since `spec.identity` was computed.

    Call it after reading the model: only then does it prove that the data read matches the identity.
    """
    for path, expected_stamp in spec.stamps:
        if compute_stamp(Path(path)) != expected_stamp:
            raise ModelError(f"{path} changed while it was being read: run again once it is saved")


def find_matching_files(directory: Path, patterns: Iterable[str]) -> list[Path]:
    return sorted({file for pattern in patterns for file in directory.glob(pattern) if file.is_file()})


def hash_file_stats(files: list[Path]) -> str:
    stats = [
        (str(file), stat.st_size, stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns)
        for file, stat in zip(files, map(Path.stat, files))
    ]
    return hashlib.sha256(json.dumps(stats).encode()).hexdigest()[:24]


def hash_files(directory: Path, files: list[Path], hash_cache_directory: Path) -> str:
    """Hash the relative paths and contents of `files`. The result is cached until a size, inode or time changes."""
    cache_file = hash_cache_directory / hash_file_stats(files)
    digest = hashlib.sha256()
    with contextlib.suppress(OSError):
        if len(cached_digest := cache_file.read_bytes()) == digest.digest_size:
            return "sha256:" + cached_digest.hex()[:24]
    for file in files:
        with file.open("rb") as stream:
            file_digest = hashlib.file_digest(stream, "sha256").digest()
        digest.update(file.relative_to(directory).as_posix().encode() + file_digest)
    with contextlib.suppress(OSError):  # Caching is optional, and a deployed plan's cache may be read-only.
        hash_cache_directory.mkdir(parents=True, exist_ok=True)
        cache_file.write_bytes(digest.digest())
    return "sha256:" + digest.hexdigest()[:24]
