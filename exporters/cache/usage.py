"""The artifacts that running jobs and saved plans use. Neither eviction nor pruning removes them."""

import contextlib
import hashlib
import json
import math
import secrets
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

RUNS_DIRECTORY, PLANS_DIRECTORY = ".runs", ".plans"
MTIME_RESOLUTION_SECONDS = 2
"""Some file systems round a file's mtime down by up to this much."""


@dataclass(frozen=True)
class CacheUsage:
    pinned_directories: set[Path]
    earliest_run_start: float
    """The start time of the oldest active run, or infinity if there is none."""

    @classmethod
    def from_directory(cls, root: Path) -> "CacheUsage":
        pinned_directories = {root / name for _, pin in _iter_pins(root) for name in pin["artifacts"]}
        return cls(pinned_directories, _get_earliest_run_start(root))


@contextlib.contextmanager
def register_active_run(root: Path) -> Iterator[None]:
    """Hold a locked marker file for the duration of a job that uses the cache at `root`.

    Each use of an artifact updates its mtime, so every artifact used since the job's start is exempt from removal.
    """
    marker = root / RUNS_DIRECTORY / f"{time.time() - MTIME_RESOLUTION_SECONDS:.0f}-{secrets.token_hex(4)}"
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # A deployed plan's cache may be read-only.
            marker.parent.mkdir(parents=True, exist_ok=True)
            lock = FileLock(marker).acquire()
            stack.callback(marker.unlink, missing_ok=True)
            stack.enter_context(lock)
        yield


def pin_plan_artifacts(root: Path, plan_path: Path, pin_key: str, artifact_directories: Iterable[Path]) -> None:
    """Exempt `artifact_directories` from removal. Replace the pins of the same plan file for `pin_key`.

    A pin outlives the file at `plan_path`, because a moved plan cannot be distinguished from a deleted one.
    """
    pin: dict[str, Any] = {"plan": str(plan_path.resolve()), "digest": _hash_plan(plan_path)}
    pin_filename = hashlib.sha256(repr((pin, pin_key)).encode()).hexdigest()[:16]
    pin["artifacts"] = sorted({f"{directory.parent.name}/{directory.name}" for directory in artifact_directories})
    with contextlib.suppress(OSError):  # A deployed plan's cache may be read-only.
        (root / PLANS_DIRECTORY).mkdir(exist_ok=True)
        partial_file = root / PLANS_DIRECTORY / f".{secrets.token_hex(8)}.partial"
        partial_file.write_text(json.dumps(pin))
        partial_file.replace(partial_file.with_name(pin_filename))


@contextlib.contextmanager
def release_replaced_plan(root: Path, plan_path: Path) -> Iterator[None]:
    """Release the pins of the plan that is at `plan_path` now, once the context has replaced that file."""
    location = str(plan_path.resolve())
    pin_files = [file for file, pin in _iter_pins(root) if pin["plan"] == location and not _is_plan_missing(pin)]
    yield
    for pin_file in pin_files:
        with contextlib.suppress(OSError):
            pin_file.unlink()


def find_missing_plans(root: Path) -> dict[Path, str]:
    """Return the pin file and the last known path of each plan that was moved, deleted or edited since."""
    return {pin_file: pin["plan"] for pin_file, pin in _iter_pins(root) if _is_plan_missing(pin)}


def _is_plan_missing(pin: dict[str, Any]) -> bool:
    try:
        digest = _hash_plan(Path(pin["plan"]))
    except PermissionError:  # It belongs to another user of the cache.
        return False
    except OSError:
        return True
    return pin.get("digest", digest) != digest  # Releases up to 0.3.0 stored no digest.


def _hash_plan(plan_path: Path) -> str:
    return hashlib.sha256(plan_path.read_bytes()).hexdigest()[:16]


def _iter_pins(root: Path) -> Iterator[tuple[Path, dict[str, Any]]]:
    for pin_file in sorted((root / PLANS_DIRECTORY).glob("[!.]*")):
        with contextlib.suppress(OSError, ValueError):
            if isinstance(pin := json.loads(pin_file.read_bytes()), dict) and {"plan", "artifacts"} <= pin.keys():
                yield pin_file, pin


def _get_earliest_run_start(root: Path) -> float:
    """Return the start time of the oldest active run, or infinity. Delete the unlocked markers of killed runs."""
    start_times = []
    for marker in (root / RUNS_DIRECTORY).glob("[0-9]*-*"):
        try:
            with FileLock(marker, timeout=0):
                marker.unlink(missing_ok=True)
        except (Timeout, PermissionError):
            start_times.append(float(marker.name.partition("-")[0]))
    return min(start_times, default=math.inf)
