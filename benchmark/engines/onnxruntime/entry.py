"""ONNX Runtime's options and capabilities."""

import itertools
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path
from typing import Any

from benchmark.core.config import Config
from benchmark.core.errors import UsageError
from benchmark.core.options import Options, define_switch, option
from benchmark.core.redaction import get_unredacted, redact_secrets
from benchmark.core.sweep import ENGINE, Sweep
from benchmark.engines.entry import Bundler, get_gpu_device
from benchmark.engines.onnxruntime import providers
from benchmark.engines.onnxruntime.graph_entry import GraphEntry, GraphOptions
from benchmark.engines.onnxruntime.providers import COREML, CPU, CUDA
from benchmark.measure.host import is_x86
from exporters.spec import Device, Precision

NAME = "onnxruntime"
WHEELS = [NAME + suffix for suffix in ("", "-gpu", "-directml", "-migraphx", "-rocm", "-openvino", "-training")]
"""Distributions that all install into the same package directory."""


@dataclass(frozen=True)
class SessionOptions(Options):
    # fmt: off
    provider: tuple[str, ...] = option(ENGINE, str, (),
        "ONNX Runtime providers: cpu, cuda, tensorrt, dml, migraphx, coreml, or a full name", metavar="NAME")
    provider_options: tuple[str, ...] = option(ENGINE, str, (),
        "sets of provider options to compare, each as KEY=VALUE,KEY=VALUE", metavar="SET")
    disable_ort_io_binding: bool = define_switch(ENGINE, "pass NumPy arrays to ONNX Runtime on every call")
    enable_arm64_bfloat16_fastmath_mlas_gemm: bool = define_switch(ENGINE,
        "let ONNX Runtime multiply in bf16 on Arm CPUs")
    # fmt: on

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set_frozen_field("provider", tuple(dict.fromkeys(map(providers.resolve_provider_name, self.provider))))
        for options in self.provider_options:
            try:
                providers.parse_options(get_unredacted(options))
            except UsageError as error:
                raise UsageError(redact_secrets(str(error), options)) from None

    def check_conflicts(self, sweep: Sweep, is_applicable: bool) -> None:
        if sweep.compute.use_gpu and CPU in self.provider:
            raise UsageError("-g cannot be used with --provider cpu: to compare the two, omit -g")

    def uses_cuda(self) -> bool:
        return Device.CUDA in map(providers.get_provider_device, self.provider)


class OnnxRuntimeEntry(GraphEntry):
    def expand_configs(self, config: Config, sweep: Sweep) -> list[Config]:
        options = sweep.get_options(SessionOptions)
        gpu_provider = CUDA if get_gpu_device() == Device.CUDA else COREML
        selected_providers = options.provider or [gpu_provider if sweep.compute.use_gpu else CPU]
        io_binding = not options.disable_ort_io_binding
        fast_math = options.enable_arm64_bfloat16_fastmath_mlas_gemm
        # A CUDA graph needs fixed shapes, and the token count of a packed batch varies.
        allows_cuda_graph = io_binding and not sweep.compute.disable_cuda_graph and not config.is_packed
        session_configs = []
        axes = super().expand_configs(config, sweep), selected_providers, options.provider_options or [""]
        for graph_config, provider, provider_options in itertools.product(*axes):
            if provider not in (CPU, CUDA):  # These providers do their own fusion, on the unoptimized graph.
                graph_config = replace(graph_config, optimizer="no_opt", switches="")
            # A request's inputs and outputs are new host arrays, so under load the session runs as in a bundle.
            is_served = bool(config.request_rate) and provider in (CPU, CUDA) and not config.is_generation
            session_config = replace(
                sweep.compute.assign_device(graph_config, providers.get_provider_device(provider)),
                provider=provider,
                provider_options=provider_options,
                io_binding=io_binding and not is_served,
                cuda_graph=provider == CUDA and allows_cuda_graph and not is_served,
                fast_math=fast_math and provider == CPU and config.precision in (Precision.FP32, Precision.BF16),
            )
            session_configs.append(session_config)
        return session_configs

    def validate_config(self, config: Config) -> None:
        providers.get_requested_options(config)
        super().validate_config(config)

    def get_generation_unsupported_reason(self, config: Config) -> str:
        if config.provider not in (CPU, CUDA):
            return "ONNX Runtime has cached attention on the CPU and CUDA providers only"
        if config.model_source == "tf":
            return "a graph with a KV cache is exported from PyTorch: omit --model_source"
        return "" if config.io_binding else "the KV cache needs IO binding: omit --disable_ort_io_binding"

    def get_packing_unsupported_reason(self, config: Config) -> str:
        if config.is_generation:
            return "only encoders are packed: to generate, use --batching sorted or arrival"
        return "" if config.provider in (CPU, CUDA) else "packed graphs run on the CPU and CUDA providers only"

    def get_bundle_config(self, config: Config) -> Config | None:
        if config.provider == CUDA and not config.is_generation:  # A bundle copies inputs and outputs on every call.
            config = replace(config, io_binding=False)
        return super().get_bundle_config(config) if config.provider in (CPU, CUDA) else None

    def is_explicitly_selected(self, config: Config, sweep: Sweep) -> bool:
        return config.provider in sweep.get_options(SessionOptions).provider

    def to_cpu_config(self, config: Config) -> Config:
        return replace(super().to_cpu_config(config), provider=CPU, provider_options="")

    def is_precision_emulated(self, config: Config) -> bool:
        is_half = config.precision in (Precision.FP16, Precision.BF16)
        return (config.device == Device.CPU and is_half and is_x86()) or super().is_precision_emulated(config)

    def needs_reload_per_shape(self, config: Config) -> bool:
        return providers.has_session_per_shape(config)

    def get_probe_targets(self) -> dict[str, dict[str, Any]]:
        return {name: {"provider": name} for name in providers.PROVIDERS_BY_ALIAS} | {
            "coreml": {"provider": COREML, "device_id": 0}
        }

    def get_host_warning(self) -> str:
        installed_wheels = [name for name in WHEELS if any(metadata.distributions(name=name))]
        if len(installed_wheels) < 2:
            return ""
        remedy = f"run pip uninstall {' '.join(installed_wheels)}, then install one of them"
        return f"{' and '.join(installed_wheels)} overwrite each other's files: {remedy}"


TARGET = "benchmark.engines.onnxruntime.runtime:OnnxRuntime"
GENERATOR = "benchmark.engines.onnxruntime.generator:OnnxGenerator"
BUNDLER = Bundler("benchmark.engines.onnxruntime.settings:write_bundle", Path(__file__).with_name("session.py"))
ENGINES = {
    NAME: OnnxRuntimeEntry(
        TARGET, NAME, options=(GraphOptions, SessionOptions), preload=(NAME,), bundler=BUNDLER, generator=GENERATOR
    )
}
