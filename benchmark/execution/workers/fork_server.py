"""The fork server: a process that imports a framework once, then forks a new worker on each request.

It reads requests from stdin and writes responses to stdout. It kills a worker that exceeds its timeout, and kills all
workers when its parent process exits. Where `fork` is not used, each worker repeats the imports.
"""

import contextlib
import ctypes
import gc
import importlib
import multiprocessing
import os
import pickle
import signal
import sys
import time
import traceback
from multiprocessing.connection import wait
from pathlib import Path
from typing import IO, Any

import psutil

from benchmark.core.garbage_collection import GC_THRESHOLD
from benchmark.execution.workers.failures import OUT_OF_MEMORY_HINT, FailureType, classify_error

PR_SET_PDEATHSIG = 1
PARENT_POLL_INTERVAL_SECONDS = 0.5
Response = tuple[FailureType | None, Any]
"""`(None, result)` on success, or `(failure_type, reason)`."""


def serve_calls(connection: Any, inherited_streams: list[Any]) -> None:
    """Run a worker's main loop: execute requests from `connection` until it closes."""
    for stream in inherited_streams:
        stream.close()
    with contextlib.suppress(OSError):  # Makes the Linux OOM killer choose this process first.
        Path("/proc/self/oom_score_adj").write_text("1000")
    if sys.platform == "linux":  # A suspended worker cannot detect that the fork server has exited.
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    remote_object = None
    while True:
        try:
            request_type, pickled_action = connection.recv()
        except EOFError:
            return
        try:
            action = pickle.loads(pickled_action)
            result = action(remote_object) if request_type == "method" else action()
            if request_type == "hold":
                remote_object, result = result, None
            connection.send((None, pickle.dumps(result)))
        except Exception as error:
            traceback.print_exc()
            connection.send(classify_error(error))


class ForkServer:
    """Starts, calls and stops worker processes. A request on stdin names one of these methods."""

    def __init__(self, streams: list[IO[bytes]], parent_pid: int) -> None:
        self.streams = streams
        self.parent = psutil.Process(parent_pid)
        self.uses_fork = sys.platform == "linux"
        self.context: Any = multiprocessing.get_context("fork" if self.uses_fork else "spawn")
        self.workers: dict[int, tuple[Any, Any]] = {}

    def handle_ping(self) -> Response:
        return None, None

    def start_worker(self) -> Response:
        server_connection, worker_connection = self.context.Pipe()
        inherited_streams = [*self.streams, server_connection, *(connection for _, connection in self.workers.values())]
        process = self.context.Process(
            target=serve_calls, args=(worker_connection, inherited_streams if self.uses_fork else [])
        )
        process.start()
        worker_connection.close()
        self.workers[process.pid] = (process, server_connection)
        return None, process.pid

    def call_worker(self, pid: int, request: Any, timeout: float) -> Response:
        process, connection = self.workers[pid]
        deadline = time.monotonic() + timeout
        with contextlib.suppress(EOFError, OSError):
            connection.send(request)
            while not wait(
                [connection, process.sentinel], min(PARENT_POLL_INTERVAL_SECONDS, max(0, deadline - time.monotonic()))
            ):
                if not self.parent.is_running() or self.parent.status() == psutil.STATUS_ZOMBIE:
                    raise SystemExit
                if time.monotonic() >= deadline:
                    self.stop_worker(pid)
                    return FailureType.FAILED, f"timed out after {timeout:g} s: raise --timeout, or use a smaller shape"
            if connection.poll():
                return connection.recv()
        process.join(1)
        exit_code = process.exitcode
        self.stop_worker(pid)
        if exit_code == -9:
            return (
                FailureType.OUT_OF_MEMORY,
                f"the worker was killed, most likely for lack of memory: {OUT_OF_MEMORY_HINT}",
            )
        cause = signal.Signals(-exit_code).name if exit_code and exit_code < 0 else f"exit code {exit_code}"
        return FailureType.FAILED, f"the worker crashed with {cause}: --verbose shows its last messages"

    def stop_worker(self, pid: int) -> Response:
        if pid in self.workers:
            process, connection = self.workers.pop(pid)
            with contextlib.suppress(psutil.Error):
                for child in psutil.Process(pid).children(recursive=True):  # For example, compiler subprocesses.
                    child.kill()
            process.kill()
            process.join()
            connection.close()
        return None, None


def main(parent_pid: int, preload: list[str]) -> None:
    request_stream, response_stream = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # Output that a library prints must not corrupt the response stream.
    fork_server = ForkServer([request_stream, response_stream], parent_pid)
    gc.disable()
    for module in preload if fork_server.uses_fork else []:
        with contextlib.suppress(Exception):  # The worker that needs the module reports the import error.
            importlib.import_module(module)
    gc.freeze()
    gc.set_threshold(GC_THRESHOLD)
    gc.enable()
    try:
        with contextlib.suppress(EOFError, BrokenPipeError):
            while True:
                method_name, *arguments = pickle.load(request_stream)
                pickle.dump(getattr(fork_server, method_name)(*arguments), response_stream)
                response_stream.flush()
    finally:
        for pid in list(fork_server.workers):
            fork_server.stop_worker(pid)
    os._exit(0)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
