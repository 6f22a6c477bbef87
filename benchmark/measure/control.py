"""The control: a fixed, model-like computation that uses no engine, so that its latency depends only on the host."""

import statistics
from typing import NamedTuple

from benchmark.core.config import Config
from benchmark.measure import timing
from benchmark.measure.cuda_control import CudaControlKernel
from exporters.spec import Device, Shape

MAX_TOKENS = 128
TIMED_CALLS = 2


class ControlLoad(NamedTuple):
    """The parameters of a cell that the control replicates."""

    device: str
    device_id: int
    threads: int
    token_count: int

    @classmethod
    def from_config(cls, config: Config, shape: Shape) -> "ControlLoad | None":
        """Return the load for `config` at `shape`, or None if the device is remote or is neither `cpu` nor `cuda`."""
        if config.device not in (Device.CPU, Device.CUDA) or config.is_remote:
            return None
        token_count = shape.batch_size * (shape.sequence_length or MAX_TOKENS)
        return cls(config.device, config.device_id, config.threads * config.instances, min(token_count, MAX_TOKENS))


class Control:
    """Times the control computation. Runs in a dedicated worker."""

    def __init__(self) -> None:
        self.cuda_kernels: dict[int, CudaControlKernel] = {}

    def run_burst(self, load: ControlLoad) -> tuple[str, int]:
        """Return the computation's name and the nanoseconds per call. Runs are comparable only if the names match."""
        if load.device == Device.CUDA:
            if load.device_id not in self.cuda_kernels:
                self.cuda_kernels[load.device_id] = CudaControlKernel(load.device_id, MAX_TOKENS)
            kernel = self.cuda_kernels[load.device_id]
            return "cuda", _measure_median_ns(lambda: kernel.launch_kernels(load.token_count), kernel.synchronize)
        from benchmark.measure import cpu_control

        with cpu_control.THREAD_POOLS.limit(limits=load.threads):
            run_layers = cpu_control.CpuControlKernel(load.token_count).run_layers
            return cpu_control.CONTROL_NAME, _measure_median_ns(run_layers, lambda: None)


def _measure_median_ns(run: timing.Action, synchronize: timing.Action) -> int:
    """Return the median latency of `run`, excluding the first call, which only wakes the threads."""
    _, *samples = timing.time_calls(run, synchronize, lambda call_count, _: call_count > TIMED_CALLS)
    return round(statistics.median(samples))
