"""OpenVINO's capabilities and build steps."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmark.core.config import Config
from benchmark.core.sweep import Sweep
from benchmark.engines.entry import Bundler, Entry, build_graph_spec
from exporters.cache.store import BuildStep
from exporters.cache.versions import get_versions
from exporters.data.base import DataSource
from exporters.onnx.steps import ONNX_WORKER_IMPORTS, graph_steps
from exporters.precision.policy import QUANTIZED_PRECISIONS
from exporters.spec import DECODE, Device, ModelSpec, Precision

NAME = "openvino"
ANY_SHAPE = "any_shape"
"""The `compile_mode` that compiles one model for all input shapes. By default each shape is compiled separately."""
GENERATION_BUILDER = "exporters.onnx.openvino.build:build_generation_graph"


class OpenVinoEntry(Entry):
    def expand_configs(self, config: Config, sweep: Sweep) -> list[Config]:
        """Return one Config per recipe.

        With `config.data`, use `ANY_SHAPE`: padding rows to a few shapes would cost more than per-shape compilation
        saves. A decoder uses it too, since one compiled model serves its prompt and its later steps.
        """
        compile_mode = ANY_SHAPE if config.data or config.is_generation else ""
        return [
            replace(config, recipe=recipe, compile_mode=compile_mode)
            for recipe in sweep.compute.get_recipes(config.precision)
        ]

    def build_steps(self, config: Config, model: ModelSpec, calibration: DataSource) -> list[BuildStep]:
        """Return the steps for an unoptimized graph: OpenVINO does its own fusion, and derives bf16 from fp32.

        A decoder, and any model in int4, start from ONNX Runtime's graph. For generation, a last step rewrites
        that graph. It is then the only step returned, because the generator cannot load the others.
        """
        spec = replace(build_graph_spec(config, "standard"), optimizer="no_opt")
        if config.precision not in QUANTIZED_PRECISIONS:
            spec = replace(spec, precision=Precision.FP32)
        if model.stage == DECODE:
            spec = replace(spec, target=Device.CPU, optimizer="by_script")
        elif config.precision == Precision.INT4:
            spec = replace(spec, target=Device.CPU)
        steps = graph_steps(model, spec, calibration)
        if not model.stage or spec.target != Device.CPU:
            return steps
        source = steps[-1]
        label, key = f"{source.label}_{NAME}", get_versions("onnx", "onnx-ir")
        return [BuildStep(source.group, label, key, GENERATION_BUILDER, (), (source,), ONNX_WORKER_IMPORTS)]

    def needs_calibration(self, config: Config) -> bool:
        return config.precision in QUANTIZED_PRECISIONS and super().needs_calibration(config)

    def cannot_run(self, config: Config) -> str:
        if config.device != Device.CPU:
            return "the OpenVINO engine supports only the CPU: omit -g"
        return "OpenVINO supports only fp32, bf16, int8, int4 and mixed" if config.precision == Precision.FP16 else ""

    def get_packing_unsupported_reason(self, config: Config) -> str:
        if config.is_generation:
            return "only encoders are packed: to generate, use --batching sorted or arrival"
        return "OpenVINO runs no packed graph in int4" if config.precision == Precision.INT4 else ""

    def get_bundle_config(self, config: Config) -> Config | None:
        return replace(config, compile_mode=ANY_SHAPE)

    def is_precision_emulated(self, config: Config) -> bool:
        return False

    def needs_reload_per_shape(self, config: Config) -> bool:
        return config.compile_mode != ANY_SHAPE

    def get_probe_targets(self) -> dict[str, dict[str, Any]]:
        return {"cpu": {}}


TARGET = "benchmark.engines.openvino.runtime:OpenVino"
GENERATOR = "benchmark.engines.openvino.generator:OpenVinoGenerator"
BUNDLER = Bundler("benchmark.engines.openvino.runtime:write_bundle", Path(__file__).with_name("session.py"))
ENGINES = {NAME: OpenVinoEntry(TARGET, NAME, "onnx", preload=(NAME,), extra=NAME, bundler=BUNDLER, generator=GENERATOR)}
