"""`Entry`, which describes an engine without importing its framework, and helpers for its subclasses."""

import pkgutil
import shutil
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from benchmark.core.config import Config
from benchmark.core.options import Options, serialize_combinations
from benchmark.core.sweep import Sweep
from benchmark.engines.base import Job
from benchmark.measure.host import supports_precision
from exporters.cache.store import BuildStep
from exporters.cache.versions import get_library_version
from exporters.data.base import DataSource
from exporters.onnx.steps import graph_steps
from exporters.spec import Device, GraphSpec, ModelSpec, Precision


class GraphExport(NamedTuple):
    """A directory to which each ONNX graph of a run is copied, in the layout of an inference server."""

    writer: str
    """The `module:function` that takes a Job and the directory, and writes the Job's graph."""
    directory: str
    flag: str


class Bundler(NamedTuple):
    """Describes how an engine is packaged in a bundle."""

    writer: str
    """A `module:function` that takes a Job and the bundle directory, saves the model and returns runtime settings."""
    runtime: Path
    """A module that depends only on the engine's library.

    Its `load(bundle_directory, settings)` returns a function from inputs to outputs, which one thread calls at a time.
    For generation, its `load_generator(bundle_directory, settings)` returns an object with the methods of `Generator`.
    Each request calls `allocate` on a shallow copy of that object, which must give the copy its own KV cache.
    """
    converts_model: bool = False
    """The writer converts the model to another form than the one that was timed, so every bundle is timed again."""


@dataclass(frozen=True)
class Entry:
    """An engine's options, capabilities and build steps. A subclass overrides the defaults that do not apply."""

    target: str
    """`module:Class` of an `Engine`."""
    library: str
    """The distribution that must be installed. Result rows report its version."""
    artifact: Literal["onnx"] | None = None
    """`onnx` builds the exported graph unchanged. For any other artifact, override `build_steps`."""
    options: tuple[type[Options], ...] = ()
    preload: tuple[str, ...] = ()
    """Modules to import once, before workers are forked. Engines with the same list share that process."""
    slow_start: bool = False
    """Compiles in every new process, so its worker is reused between rounds when that is safe."""
    extra: str = ""
    """The optional dependency group that installs it."""
    keeps_shapes: bool = False
    """Retains memory, such as a copy of the weights, for every Shape that it has run."""
    serves_one_shape: bool = False
    """Reloads whenever the input shape changes."""
    compiles: bool = False
    """Compiles code for each shape, so dataset rows are padded to a few shapes."""
    bundler: Bundler | None = None
    generator: str = ""
    """`module:Class` of its `Generator`."""

    @property
    def supports_onnx_files(self) -> bool:
        return self.artifact == "onnx"

    def expand_configs(self, config: Config, sweep: Sweep) -> list[Config]:
        """Return one copy of `config` per combination of the engine's options in `sweep`."""
        return [
            replace(config, engine_options=engine_options)
            for engine_options in serialize_combinations(map(sweep.get_options, self.options))
        ]

    def build_steps(self, config: Config, model: ModelSpec, calibration: DataSource) -> list[BuildStep]:
        """Return the build steps. The engine loads the last step's artifact; with `-v` it checks the others too."""
        if self.artifact != "onnx":
            return []
        return graph_steps(
            model, build_graph_spec(config, Device.CUDA if config.device == Device.CUDA else Device.CPU), calibration
        )

    def needs_calibration(self, config: Config) -> bool:
        """Return whether the artifact for `config` depends on the calibration data."""
        return self.supports_onnx_files and config.precision != Precision.FP32 and config.recipe != "per_tensor"

    def cannot_run(self, config: Config) -> str:
        """Return why no host can run the device or precision of `config`, or an empty string.

        Called before the engine's library is imported.
        """
        return ""

    def get_generation_unsupported_reason(self, config: Config) -> str:
        """Return why `config` cannot generate, or an empty string."""
        return "" if self.generator else "this engine keeps no KV cache between calls, so it does not generate"

    def get_packing_unsupported_reason(self, config: Config) -> str:
        """Return why `config` cannot run with `--batching packed`, or an empty string."""
        return "this engine runs no packed graphs: use -e onnxruntime or -e openvino"

    def get_bundle_config(self, config: Config) -> Config | None:
        """Return `config` as a bundle runs it, or None if it cannot be bundled."""
        return replace(config, cuda_graph=False) if self.bundler else None

    def get_exports(self, sweep: Sweep) -> list[GraphExport]:
        """Return the graph exports that `sweep` requests. Called on every engine, whether or not it is in the run."""
        return []

    def validate_config(self, config: Config) -> None:
        """Raise `UsageError` if `config` must stop the run before any model loads."""

    def get_missing_requirement(self, config: Config) -> str:
        """Return what this host lacks to run `config`, or an empty string. Starts no worker, so it may miss some."""
        return get_missing_library_message(self.library, self.extra)

    def is_explicitly_selected(self, config: Config, sweep: Sweep) -> bool:
        """Return whether the engine's options explicitly select `config`, in which case `-e all` must not skip it."""
        return False

    def to_cpu_config(self, config: Config) -> Config:
        """Return the CPU Config on which `-b 0` checks the outputs of `config`."""
        return replace(config, device=Device.CPU, device_id=0, cuda_graph=False, tf32=False)

    def is_precision_emulated(self, config: Config) -> bool:
        """Return whether `config` stores values in 16 bits but computes in 32 bits."""
        return (
            config.device == Device.CPU
            and config.precision in (Precision.FP16, Precision.BF16)
            and not supports_precision(config.precision)
        )

    def needs_reload_per_shape(self, config: Config) -> bool:
        return self.serves_one_shape

    def needs_shape_bucketing(self, config: Config) -> bool:
        return self.compiles or self.keeps_shapes or self.needs_reload_per_shape(config)

    def get_probe_targets(self) -> dict[str, dict[str, Any]]:
        """Return the targets that `doctor` probes, as a mapping from target name to the options that select it."""
        return {Device.CPU: {}, get_gpu_device(): {"use_gpu": True}}

    def get_host_warning(self) -> str:
        """Return a warning, with its remedy, about a host problem that affects this engine, or an empty string."""
        return ""


def build_graph_spec(config: Config, target: str) -> GraphSpec:
    return GraphSpec(
        source=config.model_source,
        target=target,
        optimizer=config.optimizer,
        switches=tuple(config.switches.split()),
        precision=Precision.FP32 if config.fast_math else Precision(config.precision),
        recipe=config.recipe,
        target_error=config.target_error,
        is_packed=config.is_packed,
    )


def copy_graph(job: Job, output_directory: Path) -> str:
    """Copy the graph of `job` and its weights to `output_directory`, and return the graph's file name."""
    assert job.artifact
    output_directory.mkdir(exist_ok=True)
    for source_path in job.artifact.parent.glob(f"{job.artifact.stem}.*"):
        shutil.copyfile(source_path, output_directory / source_path.name)
    return job.artifact.name


def call_by_name(qualified_name: str, *arguments: Any) -> Any:
    """Import and call a `module:function`. Pass this to a worker, so that the parent does not import the module."""
    return pkgutil.resolve_name(qualified_name)(*arguments)


def get_gpu_device() -> Device:
    return Device.MPS if sys.platform == "darwin" else Device.CUDA


def get_missing_library_message(library: str, extra: str) -> str:
    """Return a message with the install command if `library` is not installed, or else an empty string."""
    install_command = f'pip install ".[{extra}]" in a clone of this project' if extra else f"pip install {library}"
    return "" if get_library_version(library) else f"{library} is not installed: run {install_command}"
