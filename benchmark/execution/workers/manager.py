"""Parent-side handles for worker processes. Every call blocks, so the parent is idle while a worker runs."""

import contextlib
import operator
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

import psutil

from benchmark.core.config import Config
from benchmark.execution.workers import environment_variables
from benchmark.execution.workers.failures import FailureType, WorkerError
from benchmark.measure import gpu

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

PROJECT_ROOT = Path(__file__).parents[3]
CONTROL_MODULES = ("benchmark.measure.control", "benchmark.measure.cpu_control")
GPU_QUERY_TIMEOUT_SECONDS = 300
CELL_RUNNER_MODULE = "benchmark.execution.workers.cell_runner"


class _ForkServerClient:
    """A handle on one fork server process."""

    def __init__(self, python: str, preload: tuple[str, ...], environment: Mapping[str, str], verbose: bool) -> None:
        self.recorded_variables = environment_variables.format_recorded_variables(environment)
        self.process = subprocess.Popen(
            [python, "-P", "-m", "benchmark.execution.workers.fork_server", str(os.getpid()), *preload],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=None if verbose else subprocess.DEVNULL,
            env=environment,
            start_new_session=True,  # Ctrl-C must reach only the parent, which saves the results.
        )
        self.is_alive = True

    def send_request(self, *request: Any) -> Any:
        """Call the ForkServer method named `request[0]` with the remaining arguments. Raise WorkerError on failure."""
        assert self.process.stdin and self.process.stdout
        try:
            pickle.dump(request, self.process.stdin)
            self.process.stdin.flush()
            failure_type, value = pickle.load(self.process.stdout)
        except (EOFError, OSError, ValueError, pickle.UnpicklingError) as error:
            self.close()
            raise WorkerError(
                FailureType.FAILED, "the worker's parent process died: --verbose shows its last messages"
            ) from error
        except BaseException:
            self.close()
            raise
        if failure_type:
            raise WorkerError(failure_type, value)
        return value

    def close(self) -> None:
        if not self.is_alive:
            return
        self.is_alive = False
        with contextlib.suppress(OSError, psutil.Error):
            if sys.platform != "win32":
                os.killpg(self.process.pid, signal.SIGKILL)
            else:
                for child in psutil.Process(self.process.pid).children(recursive=True):
                    child.kill()
        self.process.kill()
        with contextlib.suppress(OSError), self.process:  # Closes the pipes and waits for the process to exit.
            pass


class Worker:
    """A handle on a new worker process, started by `fork_server`."""

    def __init__(self, fork_server: _ForkServerClient, timeout: float) -> None:
        self.fork_server = fork_server
        self.timeout = timeout
        self.pid: int = fork_server.send_request("start_worker")
        self.process_tree: list[psutil.Process] = []

    def call_function(
        self, function: Callable[Arguments, Result], *arguments: Arguments.args, **keywords: Arguments.kwargs
    ) -> Result:
        return self._send_action("call", partial(function, *arguments, **keywords))

    def create_object(
        self, factory: Callable[Arguments, object], *arguments: Arguments.args, **keywords: Arguments.kwargs
    ) -> None:
        """Call `factory` in the worker, and keep the result there as the target of `call_method`."""
        self._send_action("hold", partial(factory, *arguments, **keywords))

    def call_method(
        self,
        method: Callable[Concatenate[Any, Arguments], Result],
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> Result:
        """Call the method named `method.__name__` on the object from `create_object`."""
        return self._send_action("method", operator.methodcaller(method.__name__, *arguments, **keywords))

    def _send_action(self, request_type: str, action: Callable[..., Any]) -> Any:
        # Pickled twice, so that the fork server forwards the action without importing the modules that it references.
        return pickle.loads(
            self.fork_server.send_request("call_worker", self.pid, (request_type, pickle.dumps(action)), self.timeout)
        )

    @contextlib.contextmanager
    def resume_temporarily(self, may_spawn_children: bool = False) -> Iterator[None]:
        """Resume the process tree, and suspend it on exit so that no thread spins while another worker is timed."""
        for process in self.process_tree:
            with contextlib.suppress(psutil.Error):  # If the process has died, the next call reports it.
                process.resume()
        yield
        if may_spawn_children or not self.process_tree:  # Listing child processes takes milliseconds.
            with contextlib.suppress(psutil.Error):
                self.process_tree = [psutil.Process(self.pid), *psutil.Process(self.pid).children(recursive=True)]
        for process in self.process_tree:
            with contextlib.suppress(psutil.Error):
                process.suspend()

    def get_rss_megabytes(self) -> float:
        try:
            return sum(process.memory_info().rss for process in self.process_tree or [psutil.Process(self.pid)]) / 1e6
        except psutil.Error:
            return 0

    def close(self) -> None:
        if self.fork_server.is_alive:
            with contextlib.suppress(WorkerError):
                self.fork_server.send_request("stop_worker", self.pid)


class WorkerManager(contextlib.AbstractContextManager["WorkerManager"]):
    """Starts workers in one Python environment, and kills them all on `close`."""

    def __init__(self, verbose: bool = False, python: str | None = None) -> None:
        self.verbose = verbose
        self.python = python
        """The workers' interpreter, or None for this process's."""
        self.fork_servers: dict[tuple[str, ...], _ForkServerClient] = {}
        self.baseline: WorkerManager | None = None
        self.exclusive_by_device_id: dict[int, bool] = {}
        if python:  # Copy only this project's packages: PROJECT_ROOT may also contain this environment's libraries.
            self.source_directory = tempfile.TemporaryDirectory()
            for package in ("benchmark", "exporters"):
                shutil.copytree(PROJECT_ROOT / package, Path(self.source_directory.name, package))

    def add_baseline(self, python: str) -> "WorkerManager":
        if self.baseline:
            self.baseline.close()
        self.baseline = WorkerManager(self.verbose, python)
        return self.baseline

    def get_for_config(self, config: Config) -> "WorkerManager":
        """Return the manager for `config.environment`: this one, or the baseline's."""
        if not config.environment:
            return self
        assert self.baseline
        return self.baseline

    def get_fork_server(self, preload: tuple[str, ...]) -> _ForkServerClient:
        """Return the fork server for `preload`, starting it if needed, without waiting for its imports."""
        if preload not in self.fork_servers or not self.fork_servers[preload].is_alive:
            environment = environment_variables.get_worker_environment(
                os.environ, keep_tuning=preload != CONTROL_MODULES
            )
            paths = (
                [self.source_directory.name] if self.python else [str(PROJECT_ROOT), os.environ.get("PYTHONPATH", "")]
            )
            environment.update(PYTHONPATH=os.pathsep.join(filter(None, paths)), TOKENIZERS_PARALLELISM="0")
            environment.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # --device_id uses nvidia-smi's numbering.
            modules = preload if preload == CONTROL_MODULES else (CELL_RUNNER_MODULE, *preload)
            self.fork_servers[preload] = _ForkServerClient(
                self.python or sys.executable, modules, environment, self.verbose
            )
        return self.fork_servers[preload]

    def wait_for_imports(self) -> None:
        for fork_server in self.fork_servers.values():
            with contextlib.suppress(WorkerError):
                fork_server.send_request("handle_ping")
        if self.baseline:
            self.baseline.wait_for_imports()

    def start_worker(self, preload: tuple[str, ...], timeout: float) -> Worker:
        return Worker(self.get_fork_server(preload), timeout)

    @contextlib.contextmanager
    def open_worker(self, preload: tuple[str, ...], timeout: float) -> Iterator[Worker]:
        """Start a worker, and stop it on exit."""
        with contextlib.closing(self.start_worker(preload, timeout)) as worker:
            yield worker

    def is_gpu_exclusive(self, config: Config) -> bool:
        """Return whether `config` runs on a local GPU in EXCLUSIVE_PROCESS mode, which admits one worker at a time."""
        if not config.is_on_local_gpu:
            return False
        if config.device_id not in self.exclusive_by_device_id:
            with self.open_worker(CONTROL_MODULES, GPU_QUERY_TIMEOUT_SECONDS) as worker:
                is_exclusive = worker.call_function(gpu.is_exclusive_process, config.device_id)
            self.exclusive_by_device_id[config.device_id] = is_exclusive
        return self.exclusive_by_device_id[config.device_id]

    def close(self) -> None:
        for fork_server in self.fork_servers.values():
            fork_server.close()
        if self.baseline:
            self.baseline.close()
        if self.python:
            self.source_directory.cleanup()

    def __exit__(self, *_: object) -> None:
        self.close()
