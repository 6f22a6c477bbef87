"""Worker-side code for `--request_rate`: it loads one Config's instances, then measures one rate at a time."""

import statistics
import time
from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple

from benchmark.engines import registry
from benchmark.engines.base import Job
from benchmark.execution.workers.reported_values import collect_engine_metadata, get_accuracy_values
from benchmark.execution.workers.resource_tracker import ResourceTracker
from benchmark.measure import arrivals, load, timing
from benchmark.measure.contention import ContentionTracker
from benchmark.measure.memory import get_peak_memory_mb
from benchmark.measure.overload import detect_overload
from benchmark.results.row import Costs, is_contended
from benchmark.results.run_state import Round
from exporters.cache.store import Artifact
from exporters.data.dataset import Dataset
from exporters.pipeline.request_queue import ResponseFuture
from exporters.spec import Shape

WARM_UP_SECONDS = 0.3
MIN_SATURATED_QUEUE_SIZE = 64
STAGES = ("preprocess", "model", "postprocess")


class LoadResult(NamedTuple):
    result: Round
    """It has no samples if `is_overloaded`."""
    is_overloaded: bool


class LoadRunner:
    """Serves one Job at one Shape. All rates share its engines, its batcher and its check of the reference."""

    def __init__(
        self, job: Job, reference: Artifact, shape: Shape, dataset: Dataset, external_gpu_pids: Collection[int] | None
    ) -> None:
        # Import lazily, so that the parent process does not import the pipeline's libraries.
        from benchmark.workloads.serving.instance import EngineInstance
        from benchmark.workloads.serving.services import ForwardService, GenerationService

        config = self.config = job.config
        self.resources = ResourceTracker(config, external_gpu_pids)
        registry.load_engine_class(config.engine, config.is_generation)  # Excludes the import time from load_s.
        start_time = time.perf_counter()
        self.instances = [EngineInstance(job) for _ in range(config.instances)]
        self.costs = Costs(load_s=(time.perf_counter() - start_time) / config.instances)
        service_type = GenerationService if config.is_generation else ForwardService
        self.service = service_type(self.instances, reference, dataset, shape.batch_size)
        for index, instance in enumerate(self.instances):
            instance.call_function(self._prepare_instance, index)
        self.batcher = self.service.open_batcher()
        self.concurrency = shape.batch_size * config.instances
        self.request_sizes = [len(repr(request)) for request in self.service.requests]
        self.unchecked_responses: list[load.ServedResponse] = []
        self.reference_values: dict[str, Any] | None = None
        self.reference_mismatch = ""
        self.saturation: tuple[float, float] | None = None
        """The duration and the result of the longest undisturbed measurement of the saturation throughput."""
        self._run_saturated(WARM_UP_SECONDS)
        self.resources.measure_gpu_memory_mb()

    def _prepare_instance(self, index: int) -> None:
        workload, start_time = self.service.workloads[index], time.perf_counter()
        self.service.prepare_instance(index)
        workload.synchronize()
        self.costs.prepare_s = self.costs.prepare_s or time.perf_counter() - start_time
        first_call_ms = timing.time_once(workload.step, workload.synchronize) / 1e6
        self.costs.first_call_ms = self.costs.first_call_ms or first_call_ms

    def run_burst(self, request_rate: float, request_count: int, round_index: int) -> LoadResult:
        """Measure one round at `request_rate`. `check_outputs` completes the result."""
        load_result = self._measure_burst(request_rate, request_count, round_index)
        if load_result.is_overloaded and self.saturation and self.saturation[1] > request_rate:
            # The saturation throughput contradicts the burst, whose backlog may be from one stall of the host.
            return self._measure_burst(request_rate, request_count, round_index)
        return load_result

    def _measure_burst(self, request_rate: float, request_count: int, round_index: int) -> LoadResult:
        self.resources.resume_gpu_tracking()
        schedule = arrivals.generate_arrival_times(request_rate, request_count, round_index)
        request_indices = arrivals.iter_shuffled_indices(len(self.service.requests), round_index)
        duration, max_response_count = request_count / request_rate, self.service.max_response_count
        tracker, start_time, previous_saturation = ContentionTracker(), time.monotonic(), self.saturation
        with tracker.track_burst():
            burst = load.run_burst(
                self._submit_request, schedule, duration, request_indices, self.concurrency, max_response_count
            )
            saturation_rate = detect_overload(burst, request_rate, self.config.instances, self._measure_saturation)
        elapsed_seconds = time.monotonic() - start_time
        self.unchecked_responses += burst.responses
        idle_seconds = 0 if burst.is_aborted else max(0.0, duration - burst.busy_seconds)
        active_fraction = 1 - idle_seconds / max(duration, elapsed_seconds)
        contention = self.resources.measure_contention(tracker, start_time, active_fraction)
        if is_contended(contention):
            self.saturation = previous_saturation
        if saturation_rate is not None:
            return LoadResult(Round([], "", {"achieved_rate": saturation_rate}, contention=contention), True)
        samples = [round(latency * 1e9) for latency in burst.latencies]
        return LoadResult(Round(samples, "", _summarize_burst(burst), {}, contention, bursts=[len(samples)]), False)

    def check_outputs(self, result: Round, tolerance: float, thorough: bool) -> Round:
        """Return `result` with the check of the served responses, and with `thorough` that of the reference."""
        if self.service.session_error:
            raise self.service.session_error
        self.resources.resume_gpu_tracking()
        costs = self.resources.complete_costs(self.costs, get_peak_memory_mb())
        responses, self.unchecked_responses = self.unchecked_responses, []
        response_mismatch = self.service.check_responses(responses, tolerance)
        if thorough and self.reference_values is None:
            self._check_reference(tolerance)
        observed = (self.reference_values or {}) | vars(costs) | result.observed
        return replace(result, mismatch=self.reference_mismatch or response_mismatch, observed=observed)

    def _check_reference(self, tolerance: float) -> None:
        instance = self.instances[0]
        accuracy, self.reference_mismatch = self.service.check_reference(tolerance)
        metadata = instance.call_function(collect_engine_metadata, instance.engine, True)
        self.reference_values = get_accuracy_values(accuracy) | metadata
        if not self.config.is_generation and not self.reference_mismatch:
            instance.call_function(self.service.prepare_instance, 0)  # Collecting the metadata may have unloaded it.
            if self.config.is_on_local_gpu:
                self._run_saturated(WARM_UP_SECONDS)

    def _submit_request(self, request_index: int) -> ResponseFuture:
        return self.batcher.submit(self.service.requests[request_index])

    def _measure_saturation(self, seconds: float) -> float:
        if not self.saturation or self.saturation[0] < seconds:
            self.saturation = seconds, self._run_saturated(seconds)
        return self.saturation[1]

    def _run_saturated(self, seconds: float) -> float:
        queue_size = min(max(MIN_SATURATED_QUEUE_SIZE, 4 * self.concurrency), self.batcher.options.max_queue_size)
        request_indices = arrivals.iter_stratified_indices(self.request_sizes)
        burst = load.run_saturated(
            self._submit_request, request_indices, queue_size, seconds, self.service.max_response_count
        )
        self.unchecked_responses += burst.responses
        return burst.achieved_rate


def _summarize_burst(burst: load.Burst) -> dict[str, float]:
    """Return the columns of a rate that was held. `queue_ms` includes the generator's lateness."""
    seconds = {stage: [getattr(entry, f"{stage}_seconds") for entry in burst.timings] for stage in STAGES}
    seconds["queue"] = [max(0.0, latency - service) for latency, service in zip(burst.latencies, burst.service_times)]
    medians = {f"{stage}_ms": statistics.median(values) * 1000 for stage, values in seconds.items()}
    return medians | {"achieved_rate": burst.achieved_rate}
