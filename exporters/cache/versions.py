"""Library versions and source hashes, for artifact keys and run records."""

import contextlib
import hashlib
import importlib.util
import threading
from collections.abc import Iterator
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from exporters.cache.package_hash import hash_package

BUILD_LIBRARIES = (
    *("onnxruntime", "torch", "transformers", "tensorflow", "tf2onnx", "onnx", "onnx-ir", "onnxscript", "numpy"),
    *("openvino", "tensorrt"),
)
"""The libraries that build or compile artifacts."""
MODEL_LIBRARIES = ("torch", "transformers", "tokenizers")
"""The libraries that load every model."""
_HASH_LOCK = threading.Lock()


def get_versions(*libraries: str) -> dict[str, Any]:
    """Return the part of a cache key that identifies `exporters`, NumPy and `libraries`, by version and content."""
    identities = {name: [get_library_version(name), hash_library(name)] for name in ("numpy", *libraries)}
    return {"exporters": _hash_exporters_source()} | identities


def refresh_libraries() -> None:
    """Read the libraries again, since a process such as a notebook can outlive a change to them.

    Those of every model's key are hashed in a thread, while the caller waits for its workers to start.
    """
    with _HASH_LOCK:
        for function in (get_library_version, _hash_library, hash_module_source):
            function.cache_clear()
    threading.Thread(target=get_versions, args=MODEL_LIBRARIES, daemon=True).start()


def hash_library(name: str) -> str:
    """Hash the code that importing the library `name` would run. Return an empty string if it is not installed."""
    with _HASH_LOCK:
        return _hash_library(name)


@cache
def _hash_library(name: str) -> str:
    try:
        spec = importlib.util.find_spec(name.replace("-", "_"))
    except ValueError:  # The module is in `sys.modules` without a spec.
        return ""
    if not spec or not spec.origin or spec.submodule_search_locations is None:
        return ""
    # Not `submodule_search_locations`: some libraries add to that as they are imported, which would change the key.
    distribution = find_distribution(name)
    return hash_package(Path(spec.origin).parent, metadata.distribution(distribution) if distribution else None)


@cache
def get_library_version(name: str) -> str:
    """Return the version installed under any of the library's distribution names, or an empty string."""
    distribution = find_distribution(name)
    return distribution and metadata.version(distribution)


def find_distribution(library: str) -> str:
    for name in _iter_distribution_names(library):
        with contextlib.suppress(metadata.PackageNotFoundError):
            metadata.distribution(name)
            return name
    return ""


def _iter_distribution_names(library: str) -> Iterator[str]:
    """Yield the common names first, because searching all distributions (for onnxruntime-openvino, say) is slow."""
    yield from (library, f"{library}-gpu")
    if importlib.util.find_spec(library.replace("-", "_")):
        yield from metadata.packages_distributions().get(library, ())


@cache
def _hash_exporters_source() -> str:
    """Hash the source of `exporters`, so that any change, such as a bug fix, invalidates all artifacts."""
    files = sorted(file for file in Path(__file__).parents[1].rglob("*") if file.suffix in (".py", ".txt"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:12]


@cache
def hash_module_source(module_name: str) -> str:
    """Hash the source of a module without importing it."""
    spec = importlib.util.find_spec(module_name)
    return hashlib.sha256(Path(spec.origin).read_bytes()).hexdigest()[:12] if spec and spec.origin else ""
