"""Per-core file locks that serialize runs sharing a core. Concurrent runs would inflate each other's latencies."""

import contextlib
import json
import math
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil
from filelock import BaseFileLock

from benchmark.measure.host import list_affinity_cores
from benchmark.results.file_io import create_shared_lock

LOCK_DIRECTORY_NAME = "transformer-inference-benchmark-cores"
POLL_INTERVAL_SECONDS = 1
REPORT_INTERVAL_SECONDS = 30
CONCURRENCY_HINT = "concurrent runs need separate cores, which taskset can assign"


@contextlib.contextmanager
def lock_cores(report_activity: Callable[[str], None], timeout: float) -> Iterator[None]:
    """Hold a lock on each of this process's cores. All runs acquire them in the same order, so they cannot deadlock.

    Wait indefinitely while the lock's owner is running, and for `timeout` seconds if it is stopped or not visible.
    """
    lock_directory = Path(tempfile.gettempdir()) / LOCK_DIRECTORY_NAME
    with contextlib.ExitStack() as stack:
        for core in list_affinity_cores():
            lock, owner_file = create_shared_lock(lock_directory / core), lock_directory / f"{core}.holder"
            _acquire_lock(lock, owner_file, report_activity, timeout)
            stack.callback(lock.release)
            _write_owner_file(owner_file)
            stack.callback(owner_file.unlink, missing_ok=True)
        yield


def _acquire_lock(lock: BaseFileLock, owner_file: Path, report_activity: Callable[[str], None], timeout: float) -> None:
    last_running_time, last_report_time = time.monotonic(), -math.inf
    while True:
        with contextlib.suppress(TimeoutError):
            lock.acquire(blocking=False)
            return
        owner, is_running = _describe_owner(owner_file)
        now = time.monotonic()
        if is_running:
            last_running_time = now
        elif now - last_running_time >= timeout:
            raise TimeoutError(f"timed out after {timeout:g} s of waiting for {owner}: resume or terminate it")
        if now - last_report_time >= REPORT_INTERVAL_SECONDS:
            report_activity(f"waiting for {owner}: {CONCURRENCY_HINT}")
            last_report_time = now
        time.sleep(POLL_INTERVAL_SECONDS)


def _write_owner_file(owner_file: Path) -> None:
    """Write this process's PID and start time. The command line is omitted, because it may contain a secret."""
    process = psutil.Process()
    owner_file.unlink(missing_ok=True)
    with owner_file.open("x") as stream:
        json.dump([process.pid, process.create_time()], stream)
    owner_file.chmod(0o644)


def _describe_owner(owner_file: Path) -> tuple[str, bool]:
    """Return a description of the run that owns the lock, and whether it is visible and running."""
    with contextlib.suppress(OSError, ValueError, psutil.Error):
        pid, start_time = json.loads(owner_file.read_bytes())
        process = psutil.Process(pid)
        if math.isclose(process.create_time(), start_time, rel_tol=0, abs_tol=2):  # Containers have separate PIDs.
            name = f"process {pid} of {process.username()}"
            if process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
                return f"another run on this host ({name}, which is stopped, as by Ctrl-Z)", False
            return f"another run on this host ({name})", True
    return "another run on this host", False
