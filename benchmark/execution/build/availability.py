"""Checks of which engines, devices and precisions this host supports, made before any model loads."""

from dataclasses import replace
from pathlib import Path

from benchmark.core.config import Config, Role
from benchmark.core.errors import UsageError
from benchmark.engines import registry
from benchmark.execution.build.baseline_environment import BaselineEnvironment, open_baseline_environment
from benchmark.execution.workers.cell_runner import check_engine
from benchmark.execution.workers.failures import FailureType, WorkerError
from benchmark.execution.workers.manager import CONTROL_MODULES, WorkerManager
from benchmark.grid.tasks import Task
from benchmark.measure.gpu import get_driver_error
from benchmark.measure.host import get_max_threads
from benchmark.results.file_io import require_writable
from exporters.cache.versions import refresh_libraries
from exporters.spec import Device

PROBE_TIMEOUT_SECONDS = 300
AMD_DRIVER = Path("/dev/kfd")
"""The ROCm builds of PyTorch and TensorFlow also use the device name `cuda` for an AMD GPU."""


def to_cpu_config(config: Config) -> Config:
    return registry.get_entry(config.engine).to_cpu_config(config)


class AvailabilityChecker:
    """Determines whether a Config can run on this host, and memoizes the result."""

    def __init__(self, workers: WorkerManager) -> None:
        if not workers.fork_servers:  # Running fork servers keep the libraries that they imported.
            refresh_libraries()
        self.workers = workers
        self.errors: dict[Config, WorkerError | None] = {}
        self.gpu_names: dict[Config, str] = {}
        self.baseline: BaselineEnvironment | None = None

    def get_error(self, config: Config) -> WorkerError | None:
        """Return why the engine cannot run on the device and in the precision of `config`, or None if it can.

        A worker is started only if the static checks are inconclusive.
        """
        if (key := _get_cache_key(config)) not in self.errors:
            self.errors[key] = _get_unsupported_error(key) or _get_missing_driver_error(key) or self.probe_engine(key)
        return self.errors[key]

    def get_gpu_name(self, config: Config) -> str:
        """Return the name of the NVIDIA GPU that `config` runs on, or an empty string."""
        return "" if config.device != Device.CUDA or self.get_error(config) else self.gpu_names[_get_cache_key(config)]

    def start_fork_servers(self, tasks: list[Task]) -> None:
        """Start the fork servers that `tasks` need, without waiting for their imports."""
        for config in {_get_cache_key(task.config) for task in tasks if task.is_timed}:
            entry = registry.get_entry(config.engine)
            if not (
                _get_unsupported_error(config)
                or _get_missing_driver_error(config)
                or entry.get_missing_requirement(config)
            ):
                self.workers.get_fork_server(entry.preload)
                self.workers.get_fork_server(CONTROL_MODULES)

    def require_available(self, tasks: list[Task]) -> None:
        """Raise UsageError if an explicitly requested engine or device is missing. `-e all` uses the available ones."""
        _require_cpus(tasks)
        for cache_directory in {task.sweep.run.onnx_dir for task in tasks}:
            require_writable(Path(cache_directory) / "artifact", "--onnx_dir")
        for task in tasks:
            registry.get_entry(task.config.engine).validate_config(task.config)
        if python := tasks[0].sweep.timing.baseline_python:
            libraries = sorted({registry.get_entry(task.config.engine).library for task in tasks})
            self.baseline = open_baseline_environment(python, self.workers, libraries)
        usage_errors = []
        unsupported_count = sum(bool(_get_unsupported_error(task.config)) for task in tasks if task.is_timed)
        # Accelerators come first, because they are the most likely to be missing.
        for task in sorted(tasks, key=lambda task: task.config.device == Device.CPU):
            config = task.config if task.is_timed else to_cpu_config(task.config)
            if (error := self.get_error(config)) and error.failure_type is not FailureType.UNSUPPORTED:
                hint = "" if config.device == Device.CPU else ". To export and check without a GPU, add -b 0"
                prefix = "under --baseline_python, " if config.environment else ""
                usage_errors.append(UsageError(f"{prefix}{error}{hint}"))
                if _is_explicitly_requested(task):
                    raise usage_errors[-1]
        if usage_errors and len(usage_errors) + unsupported_count == len(tasks):
            raise usage_errors[0]

    def probe_engine(self, config: Config) -> WorkerError | None:
        """Run the engine's device check in a worker. Return the error, or None on success."""
        entry = registry.get_entry(config.engine)
        if missing_reason := entry.get_missing_requirement(config):
            return WorkerError(FailureType.UNAVAILABLE, missing_reason)
        try:
            with self.workers.get_for_config(config).open_worker(entry.preload, PROBE_TIMEOUT_SECONDS) as worker:
                self.gpu_names[config] = worker.call_function(check_engine, config)
        except WorkerError as error:
            return error
        return None


def _require_cpus(tasks: list[Task]) -> None:
    """Reject oversubscription, which would be reported as one CPU per thread. Remote Configs use the server's CPUs."""
    threads = max((task.config.threads for task in tasks if task.is_timed and not task.config.is_remote), default=0)
    if threads > (max_threads := get_max_threads()):
        raise UsageError(
            f"-n {threads} is more threads than this process can run at once: its CPUs, affinity and container quota "
            f"allow at most -n {max_threads}"
        )


def _get_cache_key(config: Config) -> Config:
    """Return `config` with the fields that do not affect availability reset."""
    return replace(config.reset_roles(Role.PROBLEM, Role.BUILD), threads=1, instances=1)


def _is_explicitly_requested(task: Task) -> bool:
    """Return whether the user requested this engine or device by name, rather than through `all`."""
    is_named = task.config.engine in task.sweep.get_options(registry.EngineSelection).engines
    return is_named or registry.get_entry(task.config.engine).is_explicitly_selected(task.config, task.sweep)


def _get_unsupported_error(config: Config) -> WorkerError | None:
    reason = registry.get_entry(config.engine).cannot_run(config)
    return WorkerError(FailureType.UNSUPPORTED, reason) if reason else None


def _get_missing_driver_error(config: Config) -> WorkerError | None:
    """Detect a missing NVIDIA driver without importing a framework, which would take seconds."""
    if not config.is_on_local_gpu or not get_driver_error() or AMD_DRIVER.exists():
        return None
    cause = f"{config.provider or config.engine} cannot use CUDA: {get_driver_error()}"
    return WorkerError(FailureType.UNAVAILABLE, f"{cause}. It needs an NVIDIA GPU and its driver (docs/devices.md)")
