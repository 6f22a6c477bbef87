"""The ONNX Runtime engine."""

import platform
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from benchmark.core.config import Config
from benchmark.core.errors import Unavailable
from benchmark.engines.base import CAPTURE_RUNS, Engine, InputShapes, Job, OperatorTimes
from benchmark.engines.onnxruntime import profiling, providers
from benchmark.engines.onnxruntime.diagnostics import (
    capture_attention_kernels,
    compute_provider_share,
    get_operator_placement,
    load_with_capture_fallback,
    probe_provider,
)
from benchmark.engines.onnxruntime.fixed_shape import FixedShapeGraph
from benchmark.engines.onnxruntime.providers import CPU, CUDA, DML, MIGRAPHX
from benchmark.engines.onnxruntime.session import (
    add_packing_inputs,
    get_packing_input_names,
    open_session,
    prepare_process,
)
from benchmark.engines.onnxruntime.settings import build_session_settings, enable_cuda_graph
from exporters.spec import Arrays, Device, Unsupported

ATTENTION_OPERATORS = {"Attention", "MultiHeadAttention", "PackedMultiHeadAttention"}
FLOAT_MATMUL_OPERATORS = {
    "MatMul",
    "Gemm",
    "FusedMatMul",
    "Conv",
    "MatMulNBits",
    "GroupQueryAttention",
    *ATTENTION_OPERATORS,
}


class OnnxRuntime(Engine):
    """Runs an ONNX graph. One session serves all shapes, unless it is compiled or captured: then each has its own."""

    @classmethod
    def check(cls, config: Config) -> None:
        probe_provider(config)
        if config.fast_math and platform.machine() != "aarch64":
            raise Unavailable("--enable_arm64_bfloat16_fastmath_mlas_gemm needs Linux on an Arm CPU")
        providers.require_precision(config, config.provider)

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        if job.serving and job.config.provider == CPU:  # IO binding would only add a copy of each input and output.
            self.config = replace(job.config, io_binding=False)
        config = self.config
        self.settings = build_session_settings(config)
        prepare_process(self.settings)
        self.device = ("cuda", config.device_id) if config.device == Device.CUDA else ("cpu", 0)
        self.output_names = list(job.output_names)
        self.has_session_per_shape = providers.has_session_per_shape(config)
        self.fixed_shape_graph: FixedShapeGraph | None = None
        self.input_shapes: InputShapes = {}
        self.uses_cuda_graph, self.capture_error = False, ""
        self.session: Any = None
        self.binding: Any = None
        self.trace_path: Path | None = None
        self.packing_input_names: list[str] = []
        if not self.has_session_per_shape:
            self._load_session()
            if config.is_packed:
                self.packing_input_names = get_packing_input_names(self.session)

    def create_session(self) -> Any:
        assert self.job.artifact
        settings = self.fixed_shape_graph.prepare_settings() if self.fixed_shape_graph else self.settings
        if self.uses_cuda_graph:
            settings = enable_cuda_graph(settings)
        start_time = time.perf_counter()
        session = open_session(self.job.artifact, settings, self.trace_path)
        self.load_time_s = time.perf_counter() - start_time
        return session

    def _close_session(self) -> None:
        """Release the session and its copy of the weights. The next `bind` opens a new session."""
        self.binding = self.session = None
        self.input_shapes = {}

    def _load_session(self) -> None:
        self._close_session()
        self.session = self.create_session()
        self.operator_placement = get_operator_placement(self.session)
        require_on_device(self.config, self.operator_placement)

    def bind(self, inputs: Arrays) -> None:
        self.load_time_s = 0.0
        inputs = add_packing_inputs(inputs, self.packing_input_names)
        # Copy to contiguous arrays: ONNX Runtime ignores strides, and on the CPU reads the array's buffer directly.
        self.feed = {name: np.array(value, order="C") for name, value in inputs.items()}
        if (input_shapes := {name: value.shape for name, value in self.feed.items()}) != self.input_shapes:
            self.fixed_shape_graph = FixedShapeGraph(self.job, self.feed) if self.has_session_per_shape else None
            _, self.capture_error = load_with_capture_fallback(self._prepare_session, self.config.cuda_graph)
            self.input_shapes = input_shapes
        elif self.config.io_binding:
            for name, value in self.feed.items():
                self.bound_inputs[name].update_inplace(value)  # A CUDA graph requires fixed addresses.
            self._bind_inputs()

    def _prepare_session(self, use_cuda_graph: bool) -> None:
        self.uses_cuda_graph = use_cuda_graph
        if self.has_session_per_shape or self.session is None:
            self._load_session()
        if not self.config.io_binding:
            return
        self.binding = self.session.io_binding()
        self.bound_inputs = {
            name: ort.OrtValue.ortvalue_from_numpy(value, *self.device) for name, value in self.feed.items()
        }
        for name in self.output_names:  # The first run allocates the outputs, and later runs reuse them.
            self.binding.bind_output(name, *self.device)
        self._bind_inputs()
        if self.uses_cuda_graph:
            self._capture_cuda_graph()

    def _bind_inputs(self) -> None:
        """Bind the inputs. Call after each update: an input that another device reads is copied now, not per run."""
        for name, value in self.bound_inputs.items():
            self.binding.bind_ortvalue_input(name, value)
        if self.config.device != Device.CPU:
            self.binding.synchronize_inputs()

    def _capture_cuda_graph(self) -> None:
        uncaptured_options = ort.RunOptions()
        uncaptured_options.add_run_config_entry("gpu_graph_id", "-1")
        self.session.run_with_iobinding(self.binding, uncaptured_options)  # Allocates the outputs.
        for _ in range(CAPTURE_RUNS):
            self.run()

    def run(self) -> None:
        if self.config.io_binding:
            self.session.run_with_iobinding(self.binding)
        else:
            self.results = self.session.run(self.output_names, self.feed)

    def synchronize(self) -> None:
        if self.config.device == Device.CUDA and self.binding:  # Outputs in host memory are ready when `run` returns.
            self.binding.synchronize_outputs()

    def outputs(self) -> list[Any]:
        return (
            [np.array(output) for output in self.binding.copy_outputs_to_cpu()]
            if self.config.io_binding
            else self.results
        )

    def profile_operators(self, call_count: int, trace_path: Path) -> OperatorTimes:
        if self.config.provider in (DML, MIGRAPHX):
            raise Unsupported(f"ONNX Runtime's profiler times only the launches on {self.config.provider}")
        self.trace_path = trace_path  # Profiling can only be enabled when a session is created.
        self._reopen_without_cuda_graph()
        self.trace_path = None
        profile_function = profiling.profile_on_cuda if self.config.device == Device.CUDA else profiling.profile_on_host
        return profile_function(self.session, self.run, call_count, trace_path)

    def collect_extra_metadata(self) -> dict[str, Any]:
        if not ATTENTION_OPERATORS & set(self.operator_placement.get(CUDA, ())):
            return {}
        with capture_attention_kernels() as kernel_names:
            self._reopen_without_cuda_graph()
            self.run()
        self._close_session()  # This session would keep printing kernel names during the timed calls.
        return {"attention_kernel": " ".join(sorted(kernel_names))}

    def _reopen_without_cuda_graph(self) -> None:
        """Reopen the session without a CUDA graph, because a replayed graph reports no operators."""
        self._close_session()
        self._prepare_session(use_cuda_graph=False)

    def facts(self) -> dict[str, Any]:
        tensorrt_cuda_graph = providers.get_requested_options(self.config).get("trt_cuda_graph_enable", "")
        return {
            "providers": " ".join(name for name in self.session.get_providers() if name in self.operator_placement),
            "provider_share": compute_provider_share(self.operator_placement, self.config.provider),
            "cuda_graph_used": self.uses_cuda_graph or tensorrt_cuda_graph.lower() in ("true", "1"),
            "note": "; ".join(self._collect_notes()),
        }

    def _collect_notes(self) -> list[str]:
        config = self.config
        notes = []
        if self.capture_error:
            notes.append(f"no CUDA graph: {self.capture_error}")
        if cpu_operators := _get_cpu_matmul_operators(config, self.operator_placement):
            notes.append(f"some {', '.join(sorted(cpu_operators))} ran on the CPU")
        if config.device != Device.CPU and (self.device[0] == "cpu" or not config.io_binding):
            notes.append("copies between host and device are timed too")
        if config.provider not in providers.PROVIDERS_BY_ALIAS.values():
            reported_options = self.session.get_provider_options().get(config.provider, {})
            if unconfirmed_keys := [
                key for key in providers.get_requested_options(config) if key not in reported_options
            ]:
                notes.append(f"the provider does not confirm that it read {', '.join(unconfirmed_keys)}")
        return notes


def require_on_device(config: Config, operator_placement: dict[str, Counter[str]]) -> None:
    """Raise `Unsupported` if `config.provider` runs no operator, or CUDA leaves a matmul operator type to the CPU."""
    if config.provider not in operator_placement:
        raise Unsupported(f"{config.provider} was assigned none of this graph's operators")
    if config.provider == CUDA and (
        cpu_only_operators := _get_cpu_matmul_operators(config, operator_placement) - set(operator_placement[CUDA])
    ):
        raise Unsupported(f"CUDA has no {config.precision} kernel for {', '.join(sorted(cpu_only_operators))}")


def _get_cpu_matmul_operators(config: Config, operator_placement: dict[str, Counter[str]]) -> set[str]:
    return FLOAT_MATMUL_OPERATORS & set(operator_placement.get(CPU, ())) if config.provider != CPU else set()
