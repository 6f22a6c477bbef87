"""The OpenVINO engine."""

import json
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import openvino as ov

from benchmark.core.config import Config
from benchmark.core.errors import format_one_line
from benchmark.engines.base import Engine, Job, OperatorTimes
from benchmark.engines.entry import copy_graph
from benchmark.engines.openvino.entry import ANY_SHAPE
from benchmark.engines.openvino.session import OpenVinoSession, compile_graph, has_bf16
from benchmark.measure.host import get_cpu_features
from exporters.precision.policy import QUANTIZED_PRECISIONS
from exporters.spec import Arrays, Precision, Unsupported

MATMUL_LAYER_TYPES = ("FullyConnected", "MatMul", "Convolution")
MATMUL_TYPES_BY_PRECISION: dict[str, set[str]] = {
    Precision.FP32: {"f32"},
    Precision.BF16: {"bf16"},
    Precision.INT8: {"u8", "i8"},
    Precision.INT4: {"u4"},
    Precision.MIXED: {"u8", "i8", "f32"},
}
"""For each precision, the element types of which the compiled model's matmuls must use at least one."""
PROVIDER = "OpenVINO:CPU"
ACTIVATION_GROUP_SIZE = 32
"""In generation with quantized weights, the input channels of a linear layer that share an 8-bit scale."""
VNNI_FEATURES = {"avx512_vnni", "avx_vnni"}


class OpenVino(Engine):
    @classmethod
    def check(cls, config: Config) -> None:
        if config.precision == Precision.BF16 and not has_bf16(ov.Core()):
            raise Unsupported("this CPU has no bf16 instructions, so OpenVINO would compute in fp32")

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.input_shapes: dict[str, Any] = {}
        self.session: Any = None
        if self.config.compile_mode == ANY_SHAPE:
            self._compile_model()

    def _compile_model(self, enable_profiling: bool = False) -> None:
        self.session = None  # Frees the previous shape's copy of the weights.
        model = compile_job(self.job, self.input_shapes, enable_profiling)
        if not self.job.is_intermediate:
            count_types = count_weight_types if self.config.precision == Precision.INT4 else count_matmul_types
            require_precision(self.config.precision, count_types(model))
        self.session = OpenVinoSession(model, list(self.job.output_names))

    def bind(self, inputs: Arrays) -> None:
        input_shapes = {name: value.shape for name, value in inputs.items()}
        if self.config.compile_mode != ANY_SHAPE and input_shapes != self.input_shapes:
            self.input_shapes = input_shapes
            self._compile_model()
        self.feed = inputs
        self.session.bind(inputs)

    def run(self) -> None:
        self.session.run()

    def outputs(self) -> list[Any]:
        return self.session.get_outputs()

    def profile_operators(self, call_count: int, trace_path: Path) -> OperatorTimes:
        """Profile `call_count` calls. OpenVINO reports each operator's mean time, so the trace shows one mean call."""
        self._compile_model(enable_profiling=True)
        self.bind(self.feed)
        for _ in range(call_count):
            self.run()
        events, operator_times, start_us = [], [], 0.0
        for node in self.session.request.profiling_info:
            microseconds = node.real_time.total_seconds() * 1e6
            events.append({"name": node.node_type, "ph": "X", "ts": start_us, "dur": microseconds, "pid": 0, "tid": 0})
            operator_times.append((node.node_type, PROVIDER, microseconds * call_count / 1000))
            start_us += microseconds
        trace_path.write_text(json.dumps({"traceEvents": events}))
        return operator_times

    def facts(self) -> dict[str, Any]:
        return {"providers": PROVIDER}


def compile_job(job: Job, input_shapes: Mapping[str, Any] = {}, enable_profiling: bool = False) -> Any:
    """Compile the artifact of `job`. Raise `Unsupported` for an unknown operator, or if the thread count differs."""
    assert job.artifact
    try:
        model = compile_graph(job.artifact, _build_settings(job), input_shapes, enable_profiling)
    except Exception as error:
        if match := re.search(r"No conversion rule found for operations?: (.+)", str(error)):
            raise Unsupported(f"OpenVINO cannot read the operator {match[1]}") from error
        raise RuntimeError(format_one_line(str(error).strip().rpartition("\n")[2])) from error
    if (actual_threads := model.get_property("INFERENCE_NUM_THREADS")) != job.config.threads:
        raise Unsupported(
            f"OpenVINO uses {actual_threads} threads on this host, not the requested {job.config.threads}"
        )
    return model


def count_matmul_types(model: Any) -> Counter[str]:
    """Count the matrix multiplications of the compiled `model` by element type."""
    nodes = (node.get_rt_info() for node in model.get_runtime_model().get_ops())
    return Counter(
        node["runtimePrecision"].astype(str) for node in nodes if node["layerType"].astype(str) in MATMUL_LAYER_TYPES
    )


def count_weight_types(model: Any) -> Counter[str]:
    """Count the linear layers of the compiled `model` by the element type in which their weights are stored."""
    return Counter(
        node.get_input_element_type(1).get_type_name()
        for node in model.get_runtime_model().get_ops()
        if node.get_rt_info()["layerType"].astype(str) == "FullyConnected"
    )


def require_precision(precision: str, matmul_types: Counter[str]) -> None:
    if matmul_types and not MATMUL_TYPES_BY_PRECISION[precision] & set(matmul_types):
        raise Unsupported(f"OpenVINO multiplies this graph in {', '.join(matmul_types)}, and not {precision}")


def write_bundle(job: Job, bundle_directory: Path) -> dict[str, Any]:
    """Copy the graphs of `job` to `bundle_directory`, and return the settings for session.py."""
    graph_file = copy_graph(job, bundle_directory)
    if not job.model.stage:
        return {"file": graph_file, **_build_settings(job)}
    encoder_file = job.encoder and f"encoder/{copy_graph(job.encoder, bundle_directory / 'encoder')}"
    return {"graphs": [graph_file, encoder_file], **_build_settings(job)}


def _build_settings(job: Job) -> dict[str, Any]:
    config = job.config
    settings = {"compute_type": "bf16" if config.precision == Precision.BF16 else "f32", "threads": config.threads}
    return settings | {"activation_group_size": get_activation_group_size(config)}


def get_activation_group_size(config: Config) -> int:
    """Return 0 if OpenVINO must not quantize activations by itself.

    It can do so only with VNNI. A bundle that was measured without VNNI thus has the same accuracy on a CPU with it.
    """
    has_compressed_weights = config.is_generation and config.precision in QUANTIZED_PRECISIONS
    return ACTIVATION_GROUP_SIZE if has_compressed_weights and get_cpu_features() & VNNI_FEATURES else 0
