"""Worker-side code that loads an engine, then checks and times one cell at a time."""

import itertools
import time
from collections import defaultdict
from collections.abc import Collection
from functools import partial
from pathlib import Path

from benchmark.core.config import Config
from benchmark.core.errors import Unavailable, format_one_line
from benchmark.engines import registry
from benchmark.engines.base import Generator, Job
from benchmark.execution.workers.reported_values import (
    collect_engine_metadata,
    get_accuracy_values,
    validate_reported_values,
)
from benchmark.execution.workers.resource_tracker import ResourceTracker
from benchmark.grid.tasks import UNTIMED
from benchmark.measure import contention, timing
from benchmark.measure.gpu import get_gpu_name
from benchmark.measure.instance_barrier import InstanceBarrier
from benchmark.measure.memory import get_peak_memory_mb
from benchmark.results.row import RATE_COLUMNS, Costs
from benchmark.results.run_state import OperatorTime, Round
from benchmark.workloads.registry import get_config_workload
from exporters.cache.store import Artifact
from exporters.spec import Device, Shape, Unsupported

PROFILED_CALL_COUNT = 5


def check_engine(config: Config) -> str:
    """Raise unless the engine can run on this host. Return the name of its NVIDIA GPU, or an empty string."""
    try:
        engine_type = registry.load_engine_class(config.engine)
    except Exception as error:
        hint = "install the versions in this project's constraints.txt"
        raise Unavailable(f"{config.engine} does not import: {hint} ({format_one_line(error)})") from error
    engine_type.check(config)
    return get_gpu_name(config.device_id) if config.is_on_local_gpu else ""


def get_server_version(config: Config) -> str:
    return registry.load_engine_class(config.engine).get_server_version(config)


class CellRunner:
    """Runs the cells of one Job inside a worker.

    For each cell, the parent calls `begin_cell`, then `run_burst` once per iteration, then `finish_cell`.
    """

    def __init__(
        self, job: Job, external_gpu_pids: Collection[int] | None = None, barrier: InstanceBarrier | None = None
    ) -> None:
        self.config = job.config
        self.barrier = barrier or InstanceBarrier()
        self.barrier.attach_instance()
        self.resources = ResourceTracker(job.config, external_gpu_pids)
        registry.load_engine_class(job.config.engine, job.config.is_generation)  # Excludes the import time from load_s.
        start_time = time.perf_counter()
        self.engine = registry.open_engine(job)
        self.load_s = time.perf_counter() - start_time

    def begin_cell(self, reference: Artifact, shape: Shape = UNTIMED) -> None:
        """Prepare the workload on the inputs of `reference`, and time the preparation and the first call."""
        engine = self.engine
        self.batch_size, self.item_count = shape.batch_size, 0.0
        self.resources.resume_gpu_tracking()
        workload = self.workload = get_config_workload(self.config)(engine, reference)
        prepare_s = timing.time_once(workload.prepare, workload.synchronize) / 1e9
        self.costs = Costs(load_s=self.load_s + engine.load_time_s, prepare_s=prepare_s - engine.load_time_s)
        self.costs.first_call_ms = timing.time_once(workload.step, workload.synchronize) / 1e6
        self.resources.measure_gpu_memory_mb()
        is_local_cpu = self.config.device == Device.CPU and not self.config.is_remote
        self.burst_timer = timing.BurstTimer(workload.step, workload.synchronize, is_local_cpu)
        # A generation request makes many engine calls, so the first request is a sufficient warm-up.
        self.burst_timer.skip_initial_warm_up = bool(workload.stage) and is_local_cpu
        self.contention_tracker = contention.ContentionTracker()
        self.series: dict[str, list[float]] = defaultdict(list)
        self.start_time = time.monotonic()

    def run_burst(self, call_indices: range | None) -> int:
        """Time one burst, and return the sum of its samples in nanoseconds.

        `call_indices` selects this burst's calls among the round's. It is None if the call count is not fixed.
        """
        workload = self.workload
        stages = workload.get_setup_actions(call_indices) if call_indices else []
        with self.contention_tracker.track_burst():
            samples = self.burst_timer.run_burst(
                len(call_indices) if call_indices else None, stages, self.barrier.wait_for_all
            )
        self.item_count += (
            workload.count_items(call_indices) if call_indices and stages else len(samples) * self.batch_size
        )
        for name, values in workload.series.items():
            self.series[name] += values[-len(samples) :]
        self.barrier.run_until_all_arrive(partial(timing.time_once, workload.step, workload.synchronize))
        return sum(samples)

    def finish_cell(self, tolerance: float, thorough: bool) -> Round:
        """Check the outputs and return the round.

        With `thorough`, check every example rather than only the timed one, and have the engine inspect what ran.
        """
        bursts = self.burst_timer.samples
        self.resources.resume_gpu_tracking()
        contention_fraction = (
            self.resources.measure_contention(self.contention_tracker, self.start_time) if bursts else None
        )
        peak_memory_mb = get_peak_memory_mb()  # Before the check allocates its arrays.
        accuracy, mismatch = self.workload.check(tolerance, thorough)
        costs = self.resources.complete_costs(self.costs, peak_memory_mb)

        observed = get_accuracy_values(accuracy) | collect_engine_metadata(self.engine, bool(bursts) and thorough)
        samples = list(itertools.chain(*bursts))
        if bursts:
            observed |= vars(costs) | {"items_per_s": self.item_count / sum(samples) * 1e9}
        series = {name: values for name, values in self.series.items() if values}
        validate_reported_values(
            {name: values[0] for name, values in series.items()}, RATE_COLUMNS, self.config.workload
        )
        return Round(samples, mismatch, observed, series, contention_fraction, bursts=list(map(len, bursts)))

    def check_outputs(self, reference: Artifact, tolerance: float) -> Round:
        """Check the outputs against `reference` without timing the cell."""
        self.begin_cell(reference)
        return self.finish_cell(tolerance, thorough=True)

    def profile_operators(self, reference: Artifact, trace_path: Path) -> list[OperatorTime]:
        """Return the time per call of each operator type and provider, in descending order."""
        if isinstance(self.engine, Generator):
            raise Unsupported("profiling is not supported for generation")
        workload = get_config_workload(self.config)(self.engine, reference)
        workload.prepare()
        workload.step()
        totals: dict[tuple[str, str], float] = defaultdict(float)
        for operator, provider, milliseconds in self.engine.profile_operators(PROFILED_CALL_COUNT, trace_path):
            totals[operator, provider] += milliseconds / PROFILED_CALL_COUNT
        operator_times = [OperatorTime(*key, milliseconds) for key, milliseconds in totals.items() if milliseconds]
        return sorted(operator_times, key=lambda operator_time: -operator_time.ms)
