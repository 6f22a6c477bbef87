"""The torch.compile engine: Inductor with frozen weights, one full graph per shape, and no fallback to eager."""

import contextlib
import logging
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch._dynamo
import torch._inductor.config
from torch._dynamo.utils import counters
from torch.utils._triton import has_triton
from transformers.utils.logging import warning_once

from benchmark.core.config import Config
from benchmark.core.errors import Unavailable
from benchmark.engines.base import CAPTURE_RUNS, Job
from benchmark.engines.process_settings import ProcessSetting
from benchmark.engines.pytorch.eager import Eager, TorchBase
from benchmark.engines.pytorch.entry import get_missing_compiler_message
from benchmark.engines.pytorch.inductor_cache import enable_packed_weight_caching
from benchmark.engines.pytorch.inductor_paths import set_inductor_cache_directory
from benchmark.measure.host import is_amd
from exporters.error_messages import translate_export_errors
from exporters.models.model_wrapper import ModelWrapper
from exporters.spec import Device
from exporters.torch.program import make_compilable

IGNORED_LOGGER_METHODS = (logging.Logger.warning, warning_once)
"""Logger methods omitted from the graph. Some models log warnings in `forward`, for example when they pad inputs."""


class CompiledBase(TorchBase):
    """Configures Inductor, and compiles the model for one shape at a time."""

    captures_graph = True

    @classmethod
    def check(cls, config: Config) -> None:
        if os.name == "posix" and (message := get_missing_compiler_message("torch.compile")):
            raise Unavailable(message)
        super().check(config)
        if config.device == Device.CUDA and not has_triton():
            raise Unavailable("torch.compile on CUDA needs the triton package and a GPU that it supports")

    @classmethod
    def get_process_settings(cls, config: Config) -> list[ProcessSetting]:
        return super().get_process_settings(config) + [
            ProcessSetting.from_attribute(torch, path) for path in _get_compiler_settings(config)
        ]

    @classmethod
    def create_scope(cls) -> contextlib.AbstractContextManager[Any]:
        return torch.compiler.set_stance("default")

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        set_inductor_cache_directory(job.scratch / "inductor")
        enable_packed_weight_caching()
        for path, value in _get_compiler_settings(self.config).items():
            ProcessSetting.from_attribute(torch, path).set(value)
        self.cuda_graph_used_by_shape: dict[tuple[Any, ...], bool] = {}

    def compile_model(self, wrapper: ModelWrapper, arguments: tuple[torch.Tensor, ...]) -> Callable[..., Any]:
        """Compile `wrapper` for the shapes of `arguments`, run it, and record whether it uses a CUDA graph."""
        initial_graph_count, initial_counters = counters["stats"]["unique_graphs"], counters["inductor"].copy()
        torch.compiler.set_stance("default")
        on_amd_cpu = self.config.device == Device.CPU and is_amd()
        with (
            translate_export_errors("torch.compile"),
            _use_onednn_for_linear_layers() if on_amd_cpu else contextlib.nullcontext(),
        ):
            compiled_model = torch.compile(make_compilable(wrapper, arguments), fullgraph=True, dynamic=False)
            for _ in range(CAPTURE_RUNS if self.config.cuda_graph else 1):
                compiled_model(*arguments)
        torch.compiler.set_stance("fail_on_recompile")
        if counters["stats"]["unique_graphs"] == initial_graph_count:
            raise RuntimeError(
                "torch.compile ran the model eagerly: unset TORCHDYNAMO_DISABLE and TORCH_COMPILE_DISABLE"
            )
        # Inductor does not count every CUDA graph that it skips, so only a recording proves that one is used.
        counter_deltas = counters["inductor"] - initial_counters
        self.cuda_graph_used_by_shape[self.input_shapes] = (
            counter_deltas["cudagraph_recorded_non_static_inputs"] > 0 and not counter_deltas["cudagraph_skips"]
        )
        return compiled_model

    def facts(self) -> dict[str, Any]:
        return super().facts() | {"cuda_graph_used": self.cuda_graph_used_by_shape[self.input_shapes]}


class Compiled(CompiledBase, Eager):
    def prepare_forward(self, arguments: tuple[torch.Tensor, ...]) -> Callable[..., Any]:
        return self.compile_model(self.wrapper, arguments)


def _get_compiler_settings(config: Config) -> dict[str, Any]:
    autotune = config.compile_mode == "max-autotune"
    return {
        "_inductor.config.freezing": True,
        "_inductor.config.compile_threads": 1,  # A compiler process pool would stay alive during timing.
        "_inductor.config.max_autotune": autotune,
        "_inductor.config.coordinate_descent_tuning": autotune,
        "_inductor.config.triton.cudagraphs": config.cuda_graph,
        "_dynamo.config.suppress_errors": False,
        "_dynamo.config.ignore_logger_methods": {*torch._dynamo.config.ignore_logger_methods, *IGNORED_LOGGER_METHODS},
        "_dynamo.config.recompile_limit": 1 << 20,
        "_dynamo.config.accumulated_recompile_limit": 1 << 20,
    }


@contextlib.contextmanager
def _use_onednn_for_linear_layers() -> Iterator[None]:
    """Allow TF32 during compilation, so that Inductor uses oneDNN for fp32 linear layers.

    Otherwise Inductor uses MKL, which is slow on AMD CPUs. These CPUs have no TF32, and TF32 is disabled again before
    the graph is timed, so the arithmetic stays fp32.
    """
    matmul = torch.backends.mkldnn.matmul
    previous_precision, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        yield
    finally:
        matmul.fp32_precision = previous_precision
