"""A worker's memory costs and contention, on the CPU and the GPU."""

import time
from collections.abc import Collection
from dataclasses import replace

from benchmark.core.config import Config
from benchmark.measure.contention import ContentionTracker
from benchmark.measure.gpu import GpuUsageTracker
from benchmark.results.row import Costs


class ResourceTracker:
    """Measures the resources that `config` uses on this host. Create it before the engine loads."""

    def __init__(self, config: Config, external_gpu_pids: Collection[int] | None) -> None:
        self.is_remote = config.is_remote
        self.gpu_tracker = GpuUsageTracker(external_gpu_pids) if config.is_on_local_gpu else None

    def resume_gpu_tracking(self) -> None:
        """Exclude the GPU memory that other workers allocated since the last measurement."""
        if self.gpu_tracker:
            self.gpu_tracker.resume_tracking()

    def measure_gpu_memory_mb(self) -> float | None:
        return self.gpu_tracker.measure_memory_mb() if self.gpu_tracker else None

    def complete_costs(self, costs: Costs, peak_memory_mb: float | None) -> Costs:
        """Return `costs` with `peak_memory_mb` and the current GPU memory."""
        if self.is_remote:  # These would describe the client, and be mistaken for the server's.
            return replace(costs, load_s=None, peak_memory_mb=None)
        return replace(costs, peak_memory_mb=peak_memory_mb, peak_gpu_memory_mb=self.measure_gpu_memory_mb())

    def measure_contention(
        self, cpu_tracker: ContentionTracker, start_time: float, active_fraction: float = 1.0
    ) -> float | None:
        """Return the larger of the CPU's contention and the GPU's external utilization since `start_time`.

        `start_time` is from `time.monotonic`. Return None for a remote Config, whose server would count as contention.
        """
        if self.is_remote:
            return None
        cpu_contention = cpu_tracker.measure_contention(active_fraction)
        if not self.gpu_tracker:
            return cpu_contention
        return max(cpu_contention or 0, self.gpu_tracker.measure_external_utilization(time.monotonic() - start_time))
