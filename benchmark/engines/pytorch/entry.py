"""The options, capabilities and build steps of the PyTorch engines."""

import itertools
import os
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from benchmark.core.config import EAGER, FORWARD, Config
from benchmark.core.options import Options, option
from benchmark.core.sweep import ENGINE, Sweep
from benchmark.engines.entry import Bundler, Entry
from exporters import steps
from exporters.cache.store import BuildStep
from exporters.data.base import DataSource
from exporters.precision.policy import INT8_PRECISIONS
from exporters.spec import Device, ModelSpec, Precision


@dataclass(frozen=True)
class CompileOptions(Options):
    # fmt: off
    compile_mode: tuple[str, ...] = option(ENGINE, str, ("default",), "for torch2: one or both of %(choices)s",
        choices=("default", "max-autotune"), metavar="MODE")
    # fmt: on


@dataclass(frozen=True)
class TorchEntry(Entry):
    library: str = "torch"
    preload: tuple[str, ...] = steps.TORCH_PRELOAD

    def expand_configs(self, config: Config, sweep: Sweep) -> list[Config]:
        return [replace(config, recipe=recipe) for recipe in sweep.compute.get_recipes(config.precision)]

    def get_bundle_config(self, config: Config) -> Config | None:
        """Return None for int8 layers and for the KV cache: they need this project's code, which a bundle lacks."""
        return (
            None
            if config.precision in INT8_PRECISIONS or config.workload != FORWARD
            else super().get_bundle_config(config)
        )

    def needs_calibration(self, config: Config) -> bool:
        return config.recipe == "per_token" or config.precision == Precision.MIXED

    def build_steps(self, config: Config, model: ModelSpec, calibration: DataSource) -> list[BuildStep]:
        """Return the step that builds the mix, or that measures the activation ranges for int8 layers, if needed."""
        if config.precision == Precision.MIXED:
            return [steps.make_mix_step(model, calibration, config.target_error)]
        if not self.needs_calibration(config):
            return []
        needs = (steps.make_calibration_step(model, calibration),)
        return [steps.from_model(model, "torch_ranges", "exporters.torch.quantization:measure_ranges", needs=needs)]


class CompiledEntry(TorchEntry):
    def expand_configs(self, config: Config, sweep: Sweep) -> list[Config]:
        use_cuda_graph = config.device == Device.CUDA and not sweep.compute.disable_cuda_graph
        pairs = itertools.product(super().expand_configs(config, sweep), sweep.get_options(CompileOptions).compile_mode)
        return [replace(recipe_config, compile_mode=mode, cuda_graph=use_cuda_graph) for recipe_config, mode in pairs]

    def get_host_warning(self) -> str:
        return get_missing_compiler_message("torch2")


def get_missing_compiler_message(engine_name: str) -> str:
    """Return a message with the remedy if Inductor's C++ compiler is not installed, or else an empty string."""
    compiler = os.environ.get("CXX", "cl" if psutil.WINDOWS else "clang++" if psutil.MACOS else "g++")
    remedy = "install it, or set CXX"
    return "" if shutil.which(compiler) else f"{engine_name} needs a C++ compiler, and {compiler} is missing: {remedy}"


BUNDLER = Bundler(
    "benchmark.engines.pytorch.bundle_writer:write_bundle", Path(__file__).with_name("session.py"), converts_model=True
)
ENGINES = {
    EAGER: TorchEntry(
        "benchmark.engines.pytorch.eager:Eager",
        bundler=BUNDLER,
        generator="benchmark.engines.pytorch.generator:EagerGenerator",
    ),
    "torchscript": TorchEntry(
        "benchmark.engines.pytorch.torchscript:TorchScript", keeps_shapes=True, serves_one_shape=True
    ),
    "torch2": CompiledEntry(
        "benchmark.engines.pytorch.compiled:Compiled",
        options=(CompileOptions,),
        slow_start=True,
        keeps_shapes=True,
        generator="benchmark.engines.pytorch.compiled_generator:CompiledGenerator",
    ),
}
