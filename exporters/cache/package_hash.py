"""A content hash of an installed package that reads only the files that changed after its installation."""

import base64
import hashlib
import os
import re
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

CODE_SUFFIXES = (".py", ".so", ".pyd", ".dll", ".dylib")
SKIPPED_DIRECTORIES = frozenset(("__pycache__", "include", "tests"))
RECORD_NAME_PATTERN = re.compile(r"\n([^/\n]+\.dist-info/RECORD),")
MAX_HASHED_BYTES = 1 << 20
"""A larger file that the installer did not hash, such as a locally built library, is identified by size and mtime."""


def hash_package(directory: Path, distribution: metadata.Distribution | None) -> str:
    """Hash the code files in a package's `directory`. Installations of one wheel have the same hash on any host.

    A file's hash comes from the RECORD of `distribution`, unless that does not list it, as with an editable install,
    or lists another size, or is older than the file.
    """
    recorded_files, installation_time_ns = _read_record(distribution, directory) if distribution else ({}, 0)
    file_hashes, prefix = [], str(directory)
    for file in _iter_code_files(prefix):
        relative_path, stat = file.path.removeprefix(prefix).replace(os.sep, "/"), file.stat()
        file_hash, _, size = recorded_files.get(relative_path, "").partition(",")
        if not file_hash or size != str(stat.st_size) or stat.st_mtime_ns > installation_time_ns:
            file_hash = _hash_file(file.path, stat)
        file_hashes.append(f"{relative_path},{file_hash}")
    return hashlib.sha256(os.fsencode("\n".join(sorted(file_hashes)))).hexdigest()[:12]


def _read_record(distribution: metadata.Distribution, directory: Path) -> tuple[dict[str, str], int]:
    """Return `hash,size` for each installed file of `directory`, by relative path, and the mtime of RECORD.

    `Distribution.files` takes twenty times as long for a library of torch's size.
    """
    record, root = distribution.read_text("RECORD") or "", Path(str(distribution.locate_file("")))
    record_name = RECORD_NAME_PATTERN.search(f"\n{record}")
    if not record_name or directory.parent != root:  # An editable install, or a copy that shadows this one.
        return {}, 0
    entry_pattern = rf"\n{re.escape(directory.name)}(/(?!include/)[^,\n]+),([^\r\n]+)"
    return dict(re.findall(entry_pattern, f"\n{record}")), (root / record_name[1]).stat().st_mtime_ns


def _iter_code_files(directory: str) -> Iterator[os.DirEntry[str]]:
    with os.scandir(directory) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                if entry.name not in SKIPPED_DIRECTORIES:
                    yield from _iter_code_files(entry.path)
            elif (entry.name.endswith(CODE_SUFFIXES) or ".so." in entry.name) and entry.is_file():
                yield entry


def _hash_file(path: str, stat: os.stat_result) -> str:
    """Return the hash in RECORD's format, so that a file that was only touched keeps its hash."""
    if stat.st_size > MAX_HASHED_BYTES:
        return f"{stat.st_size}@{stat.st_mtime_ns}"
    digest = hashlib.sha256(Path(path).read_bytes()).digest()
    return f"sha256={base64.urlsafe_b64encode(digest).decode().rstrip('=')}"
