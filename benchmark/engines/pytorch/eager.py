"""The base class of all PyTorch engines and generators, and the eager engine."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from benchmark.core.config import Config
from benchmark.core.errors import Unavailable, format_one_line
from benchmark.engines.base import BaseEngine, Engine, Job, OperatorTimes
from benchmark.engines.process_settings import ProcessSetting
from benchmark.engines.pytorch.session import TorchSession
from exporters.models import components, loading
from exporters.models.model_snapshot import ModelSnapshot
from exporters.precision.policy import INT8_PRECISIONS
from exporters.spec import Arrays, Device, Precision, Unsupported
from exporters.torch import casting, quantization


class TorchBase(BaseEngine):
    """Loads the model on its device, in its precision."""

    result: tuple[torch.Tensor, ...]
    """The outputs of the last call."""
    captures_graph = False
    """True if a compiler or tracer captures the model, whose layers must then use only operators that it supports."""

    @classmethod
    def check(cls, config: Config) -> None:
        if config.device == Device.MPS and config.device_id:
            raise Unavailable("MPS has one device: omit --device_id")
        try:
            (torch.ones(1, device=_get_device(config)) + 1).item()
        except (RuntimeError, AssertionError) as error:
            remedy = "it needs a GPU, its driver and a build of torch for it (docs/devices.md)"
            raise Unavailable(
                f"PyTorch cannot use {_get_device(config)}: {remedy}. {format_one_line(error)}"
            ) from error
        if config.precision == Precision.INT4:
            raise Unsupported("int4 is for -e onnxruntime")
        if config.precision in INT8_PRECISIONS and config.device != Device.CPU:
            raise Unsupported("PyTorch has dynamic int8 kernels on the CPU only: on a GPU use fp16 or bf16")

    @classmethod
    def get_process_settings(cls, config: Config) -> list[ProcessSetting]:
        settings = [
            ProcessSetting(torch.get_num_threads, torch.set_num_threads),
            ProcessSetting(torch.is_grad_enabled, torch.set_grad_enabled),
            ProcessSetting(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
            ProcessSetting.from_attribute(torch.backends, "cudnn.allow_tf32"),
            ProcessSetting.from_attribute(torch.backends, "cudnn.benchmark"),
        ]
        if config.device == Device.CUDA:
            settings.append(ProcessSetting(torch.cuda.current_device, torch.cuda.set_device))
        return settings

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        config = job.config
        self.session = TorchSession(build_session_settings(config))
        self.device, self.float_type = self.session.device, self.session.float_type
        torch.set_grad_enabled(False)  # Tracing and compilation do not run in inference mode.
        self.wrapper = loading.load_model(job.model)
        self.size_bytes = 0
        if config.precision == Precision.INT8:
            range_paths = [stage.artifact for stage in (job.encoder, job) if stage and stage.artifact]
            self.size_bytes = quantization.quantize_model(
                self.wrapper, range_paths, reduce_range=True, eager=not self.captures_graph
            )
        elif config.precision == Precision.MIXED:
            assert job.artifact
            self.size_bytes = quantization.apply_mix(self.wrapper, job.artifact.parent, not self.captures_graph)
        elif config.precision != Precision.FP32:
            casting.cast_model(self.wrapper, Precision(config.precision))
        self.size_bytes += sum(parameter.nbytes for parameter in self.wrapper.parameters())
        self.wrapper.to(self.device)
        self.input_shapes: tuple[Any, ...] = ()
        self.forward_by_shape: dict[tuple[Any, ...], Callable[..., Any]] = {}

    def synchronize(self) -> None:
        if self.config.device != Device.CPU:
            torch.accelerator.synchronize(self.device)

    def facts(self) -> dict[str, Any]:
        return {"providers": self.result[0].device.type, "size_mb": self.size_bytes / 1e6}


class Eager(TorchBase, Engine):
    initial_state: ModelSnapshot | None = None
    part_engines: Sequence[Engine] = ()

    def delegate_parts(self, parts: Mapping[str, Engine]) -> None:
        """Delegate each submodule in `parts` to its engine. Each transfer happens inside `run`, so it is timed."""
        self.part_engines = list(parts.values())
        components.replace_submodules(self.wrapper, {name: part.run_inference for name, part in parts.items()})

    def prepare_forward(self, arguments: tuple[torch.Tensor, ...]) -> Callable[..., Any]:
        """Return the forward callable for the shapes of `arguments`."""
        return self.session.prepare_forward(self.wrapper)

    def bind(self, inputs: Arrays) -> None:
        self.arguments = tuple(self.session.to_device(inputs[name]) for name in self.wrapper.input_names)
        if (input_shapes := tuple(tensor.shape for tensor in self.arguments)) != self.input_shapes:
            self._restore_initial_state()
            self.input_shapes = input_shapes
        if input_shapes not in self.forward_by_shape:
            self.forward_by_shape[input_shapes] = self.prepare_forward(self.arguments)
        self.forward = self.forward_by_shape[input_shapes]

    def _restore_initial_state(self) -> None:
        """Restore the model's state as loaded, so that a self-modifying model starts each shape from the same state."""
        if self.initial_state:
            self.initial_state.restore_attributes()
        else:  # Snapshot on the first `bind`, after a plan has replaced its submodules.
            self.initial_state = ModelSnapshot(self.wrapper.model)

    def run(self) -> None:
        self.result = self.forward(*self.arguments)

    def outputs(self) -> list[Any]:
        return [self.session.to_array(tensor) for tensor in self.result]

    def profile_operators(self, call_count: int, trace_path: Path) -> OperatorTimes:
        if self.config.device == Device.MPS:
            raise Unsupported(
                "PyTorch's profiler does not support MPS: it would report only each operator's launch time"
            )
        with torch.profiler.profile() as profiler:
            for _ in range(call_count):
                self.run()
            self.synchronize()
        profiler.export_chrome_trace(str(trace_path))
        # A GPU kernel is listed twice: on its own, and in the device time of the operator that launched it.
        operator_events = [
            event for event in profiler.key_averages() if event.device_type == torch.autograd.DeviceType.CPU
        ]
        if self.config.device == Device.CPU:
            return [(event.key, "cpu", event.self_cpu_time_total / 1000) for event in operator_events]
        if not any(event.self_device_time_total for event in operator_events):
            raise Unsupported("PyTorch's profiler recorded no GPU times: it needs CUPTI, and no other profiler running")
        return [(event.key, "cuda", event.self_device_time_total / 1000) for event in operator_events]

    def facts(self) -> dict[str, Any]:
        if not self.part_engines:
            return super().facts()
        providers = [name for part in self.part_engines for name in part.facts()["providers"].split()]
        return {"providers": " ".join(dict.fromkeys([self.result[0].device.type, *providers]))}


def build_session_settings(config: Config) -> dict[str, Any]:
    float_type = casting.HALF_DTYPES.get(Precision(config.precision), torch.float32)
    return {
        "threads": config.threads,
        "tf32": config.tf32,
        "device": str(_get_device(config)),
        "float_type": str(float_type).removeprefix("torch."),
    }


def _get_device(config: Config) -> torch.device:
    return torch.device("cpu") if config.device == Device.CPU else torch.device(config.device, config.device_id)
