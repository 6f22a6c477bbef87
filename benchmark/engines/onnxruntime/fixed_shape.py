"""ONNX Runtime sessions specialized for one shape, and the cache of what providers compile for that shape."""

import ctypes
import sys
from pathlib import Path
from typing import Any

import onnxruntime as ort

from benchmark.engines.base import Job
from benchmark.engines.compile_cache import get_compiled_directory
from benchmark.engines.onnxruntime.providers import CACHE_OPTION_BY_PROVIDER, TENSORRT, build_provider_list, has_profile
from benchmark.engines.onnxruntime.session import SessionSettings, open_session
from benchmark.engines.onnxruntime.settings import build_session_settings
from exporters.spec import Arrays, Precision

MAX_PACKED_INT4_TOKENS = 32
"""Up to this many tokens per batch, CUDA multiplies by packed int4 weights. Above it, unpacking them is faster."""


class FixedShapeGraph:
    """A Job's graph, specialized for the input shapes of one cell."""

    def __init__(self, job: Job, inputs: Arrays) -> None:
        assert job.artifact
        self.job = job
        self.graph_path = job.artifact
        self.inputs = inputs
        # An optimization profile is a range over the dynamic axes, so they stay dynamic and shapes share one engine.
        self.dynamic_axes = {} if has_profile(job.config) else _get_dynamic_axes(self.graph_path)
        self.input_shapes = {name: inputs[name].shape for name in self.dynamic_axes}

    def _build_settings(self, cache_directory: Path | None = None) -> SessionSettings:
        """Fix the size of each dynamic axis, so that shape arithmetic is constant-folded at load time."""
        config = self.job.config
        axis_sizes = {
            axis: self.input_shapes[name][index]
            for name, axes in self.dynamic_axes.items()
            for index, axis in axes.items()
        }
        settings = build_session_settings(config)
        if config.precision == Precision.INT4 and self._is_small_token_batch():
            settings.entries["ep.cuda.fpa_intb_gemm"] = "1"
        return settings._replace(providers=build_provider_list(config, cache_directory), axis_sizes=axis_sizes)

    def _is_small_token_batch(self) -> bool:
        """Return whether each input has at most `MAX_PACKED_INT4_TOKENS` tokens. False for image and audio inputs."""
        return all(value.dtype.kind == "i" and value.size <= MAX_PACKED_INT4_TOKENS for value in self.inputs.values())

    def prepare_settings(self) -> SessionSettings:
        """Return the session's settings. If the provider caches compiled models, compile first on a cache miss."""
        provider = self.job.config.provider
        if provider not in CACHE_OPTION_BY_PROVIDER:
            return self._build_settings()
        label = provider.removesuffix("ExecutionProvider").lower()
        return self._build_settings(get_compiled_directory(self.job, label, self.get_cache_key(), self._compile_graph))

    def get_cache_key(self) -> dict[str, Any]:
        """Return the compile cache key. The providers' own caches do not detect changed weights or shapes."""
        config = self.job.config
        return {
            "sizes": self.input_shapes,
            "providers": build_provider_list(config),
            "onnxruntime": ort.__version__,
            "tensorrt": _get_tensorrt_version() if config.provider == TENSORRT else 0,
        }

    def _compile_graph(self, cache_directory: Path) -> None:
        session = open_session(self.graph_path, self._build_settings(cache_directory))
        # A subgraph with data-dependent input shapes is compiled only on its first run. With a profile there is no
        # such subgraph, and a cell outside the profile's range must not fail the build that the other cells share.
        if not has_profile(self.job.config):
            session.run(None, self.inputs)


def _get_dynamic_axes(graph_path: Path) -> dict[str, dict[int, str]]:
    """Return `{input name: {axis index: axis name}}` for each input that has dynamic axes."""
    import onnx  # A module-level import would add to the measured memory of every other session.

    axes_by_input = {
        graph_input.name: {
            index: axis.dim_param for index, axis in enumerate(graph_input.type.tensor_type.shape.dim) if axis.dim_param
        }
        for graph_input in onnx.load(graph_path, load_external_data=False).graph.input
    }
    return {name: dynamic_axes for name, dynamic_axes in axes_by_input.items() if dynamic_axes}


def _get_tensorrt_version() -> int:
    try:
        return ctypes.CDLL("nvinfer_10.dll" if sys.platform == "win32" else "libnvinfer.so.10").getInferLibVersion()
    except (OSError, AttributeError):
        return 0
