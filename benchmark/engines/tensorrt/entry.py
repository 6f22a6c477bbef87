"""TensorRT's capabilities and build steps."""

from dataclasses import replace
from typing import Any

from benchmark.core.config import Config
from benchmark.core.sweep import Sweep
from benchmark.engines.entry import Entry, build_graph_spec
from benchmark.engines.onnxruntime import entry as onnxruntime
from exporters.cache.store import BuildStep
from exporters.data.base import DataSource
from exporters.onnx.steps import graph_steps
from exporters.spec import Device, ModelSpec, Precision

NAME = "tensorrt"


class TensorRtEntry(Entry):
    def expand_configs(self, config: Config, sweep: Sweep) -> list[Config]:
        return [replace(config, cuda_graph=config.device == Device.CUDA and not sweep.compute.disable_cuda_graph)]

    def cannot_run(self, config: Config) -> str:
        if config.device != Device.CUDA:
            return "TensorRT runs on an NVIDIA GPU only: on a host that has one, add -g"
        return "" if config.precision in (Precision.FP32, Precision.FP16) else "TensorRT supports only fp32 and fp16"

    def build_steps(self, config: Config, model: ModelSpec, calibration: DataSource) -> list[BuildStep]:
        """Return the steps for an unoptimized graph: TensorRT does its own fusion, and uses the graph's dtypes."""
        return graph_steps(model, replace(build_graph_spec(config, "standard"), optimizer="no_opt"), calibration)

    def get_generation_unsupported_reason(self, config: Config) -> str:
        return "generation is not implemented for TensorRT: use -e onnxruntime"

    def to_cpu_config(self, config: Config) -> Config:
        """Return an ONNX Runtime Config, which checks the graph on the CPU."""
        return onnxruntime.ENGINES[onnxruntime.NAME].to_cpu_config(replace(config, engine=onnxruntime.NAME))

    def get_probe_targets(self) -> dict[str, dict[str, Any]]:
        return {"cuda": {"use_gpu": True}}


TARGET = "benchmark.engines.tensorrt.runtime:TensorRt"
ENGINES = {NAME: TensorRtEntry(TARGET, NAME, "onnx", extra=NAME, serves_one_shape=True)}
