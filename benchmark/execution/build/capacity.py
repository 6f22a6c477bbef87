"""Refusal of a Task whose model cannot fit in memory or on disk, before any step that takes long.

Each requirement counts the weights only. It is thus a lower bound, and refuses no model that fits.
"""

import shutil
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from benchmark.core.config import Config
from benchmark.execution.build.artifacts import ArtifactResolver, get_engine_build_steps
from benchmark.execution.workers.failures import FailureType, WorkerError
from benchmark.grid.tasks import Task
from benchmark.measure import available_memory, gpu
from benchmark.workloads.registry import get_config_workload
from exporters.cache.store import ArtifactCache, BuildStep, sanitize_filename
from exporters.models.layout import has_weights, is_onnx_file
from exporters.spec import ModelError, ModelSize, ModelSpec, Precision
from exporters.steps import TORCH_PRELOAD, make_description_step

BYTES_PER_PARAMETER: dict[str, float] = {
    Precision.FP32: 4,
    Precision.FP16: 2,
    Precision.BF16: 2,
    Precision.INT8: 1,
    Precision.INT4: 0.5,
    Precision.MIXED: 0.5,
}
FP32_GRAPH_BUILDERS = ("export_model", "build_onnx_model", "build_fused_graph")
"""The builders whose graph has fp32 weights, whatever precision a later step gives it."""


class Requirement(NamedTuple):
    required_bytes: float
    available_bytes: float
    resource: str
    remedy: str


class CapacityChecker:
    """Checks the Tasks of one model. Its methods raise WorkerError, with the required and the available size."""

    def __init__(self, resolver: ArtifactResolver) -> None:
        self.resolver = resolver
        self.reserved_disk_bytes: dict[Path, float] = {}
        """The size of each artifact that an accepted Task has yet to build, by its directory."""

    def check_before_loading(self, task: Task) -> None:
        """Check a model that has never been loaded, by its config. Its weights are neither downloaded nor hashed."""
        if is_onnx_file(task.config.model) or self._has_description(task):
            return
        model = self.resolver.get_model_spec(replace(task, config=replace(task.config, random_weights=True)))
        try:
            lacks_weights = not task.config.random_weights and not has_weights(Path(model.directory))
        except ModelError:
            return  # Locating the weights reports the damaged index.
        if lacks_weights and model.directory in dict(model.stamps):
            return  # A local directory has nothing to download, and locating it reports the missing weights.
        try:
            size = self.resolver.estimate_model_size(task, model)
        except WorkerError:
            return  # Loading the model gives the reason, or succeeds if only the meta device was the cause.
        download = (Path(model.directory), size.checkpoint_bytes if lacks_weights else 0)
        artifact_bytes = _estimate_artifact_bytes(task, size, _list_engine_steps(task, model))
        _require_all(task.config, size, self._list_requirements(task, size, True, artifact_bytes, download))

    def check_before_building(self, task: Task, model: ModelSpec) -> None:
        """Check the engine's artifacts that are not cached, together with those of the Tasks accepted before."""
        size = ModelSize(*self.resolver.get_model_info(model, task.sweep).size)
        cache, engine_steps = ArtifactCache(Path(task.sweep.run.onnx_dir)), _list_engine_steps(task, model)
        missing_steps = _find_missing_steps(cache, engine_steps[-1:])
        loads_model = not engine_steps or any(step.preload == TORCH_PRELOAD for step in missing_steps)
        artifact_bytes = self.reserved_disk_bytes | _estimate_artifact_bytes(task, size, missing_steps)
        _require_all(task.config, size, self._list_requirements(task, size, loads_model, artifact_bytes))
        self.reserved_disk_bytes = artifact_bytes

    def _has_description(self, task: Task) -> bool:
        cache = ArtifactCache(Path(task.sweep.run.onnx_dir))
        description_directories = (cache.root / sanitize_filename(task.config.model)).glob("[!.]*_description_*")
        if not any(("random_" in path.name) == task.config.random_weights for path in description_directories):
            return False  # The exact lookup needs the identity of the weights.
        class_fields = tuple(name for name in task.unresolved_fields if name == "model_class")
        model = self.resolver.get_model_spec(
            self.resolver.resolve_defaults(replace(task, unresolved_fields=class_fields))
        )
        return cache.find_artifact(make_description_step(model)) is not None

    def _list_requirements(
        self,
        task: Task,
        size: ModelSize,
        loads_model: bool,
        artifact_bytes: dict[Path, float],
        download: tuple[Path, float] | None = None,
    ) -> Iterator[Requirement]:
        config, engine_bytes = task.config, _get_weight_bytes(task.config, size, task.config.precision)
        runs_on_gpu = task.is_timed and config.is_on_local_gpu
        host_bytes = available_memory.get_available_bytes() + self.resolver.get_build_worker_bytes()
        if loads_model:
            fp32_bytes = size.parameter_count * BYTES_PER_PARAMETER[Precision.FP32]
            remedy = "use a larger host, or fewer layers with --force_num_layers"
            yield Requirement(fp32_bytes, host_bytes, "host memory to load in fp32", remedy)
        elif not runs_on_gpu and not config.is_remote:
            remedy = "use a larger host, or a smaller precision"
            yield Requirement(engine_bytes, host_bytes, f"host memory to run in {config.precision}", remedy)
        if runs_on_gpu:
            remedy = "use a smaller precision, or export without running with -b 0"
            yield Requirement(engine_bytes, gpu.get_max_free_bytes(), f"GPU memory in {config.precision}", remedy)
        cache_root, cache_bytes = Path(task.sweep.run.onnx_dir), sum(artifact_bytes.values())
        cache_root = next(path for path in (cache_root, *cache_root.absolute().parents) if path.exists())
        resource, remedy = "disk space for its artifacts", "run doctor --prune 0, or move --onnx_dir"
        if download and download[1]:
            download_directory, download_bytes = download
            free_bytes = shutil.disk_usage(download_directory).free
            yield Requirement(download_bytes, free_bytes, "disk space for its download", "name another disk with -c")
            if download_directory.stat().st_dev == cache_root.stat().st_dev:
                cache_bytes, resource = cache_bytes + download_bytes, "disk space for its download and its artifacts"
        yield Requirement(cache_bytes, shutil.disk_usage(cache_root).free, resource, remedy)


def _require_all(config: Config, size: ModelSize, requirements: Iterator[Requirement]) -> None:
    shortages = [
        f"at least {_format_bytes(required_bytes)} of {resource}, and {_format_bytes(available_bytes)} "
        f"is available: {remedy}"
        for required_bytes, available_bytes, resource, remedy in requirements
        if required_bytes > available_bytes
    ]
    if shortages:
        subject = f"this model has {size.parameter_count:,} parameters"
        raise WorkerError(FailureType.FAILED, f"{subject}, so it needs {'. It also needs '.join(shortages)}")


def _list_engine_steps(task: Task, model: ModelSpec) -> Sequence[BuildStep]:
    return get_engine_build_steps(task, replace(model, stage=get_config_workload(task.config).stage))


def _find_missing_steps(cache: ArtifactCache, steps: Sequence[BuildStep]) -> list[BuildStep]:
    """Return the steps that building `steps` would run. A cached step needs none of its dependencies."""
    missing_steps = [step for step in steps if not cache.find_artifact(step)]
    return missing_steps + [
        dependency for step in missing_steps for dependency in _find_missing_steps(cache, step.dependencies)
    ]


def _estimate_artifact_bytes(task: Task, size: ModelSize, steps: Sequence[BuildStep]) -> dict[Path, float]:
    """Return the size of each ONNX graph among `steps`, by its directory."""
    cache, bytes_by_directory = ArtifactCache(Path(task.sweep.run.onnx_dir)), {}
    for step in steps:
        module_name, _, function_name = step.builder.partition(":")
        if (is_fp32 := function_name in FP32_GRAPH_BUILDERS) or module_name.startswith("exporters.onnx."):
            precision = Precision.FP32 if is_fp32 else task.config.precision
            bytes_by_directory[cache.get_directory(step)] = _get_weight_bytes(task.config, size, precision)
    return bytes_by_directory


def _get_weight_bytes(config: Config, size: ModelSize, precision: str) -> float:
    """Return the size of the weights that the engine runs, or 0 if they are an unknown part of the model's."""
    if config.component or is_onnx_file(config.model_name):
        return 0
    parameter_count = size.generation_parameter_count if config.is_generation else size.parameter_count
    return parameter_count * BYTES_PER_PARAMETER[precision]


def _format_bytes(byte_count: float) -> str:
    return f"{byte_count / 1e9:,.1f} GB" if byte_count >= 1e9 else f"{byte_count / 1e6:.1f} MB"
