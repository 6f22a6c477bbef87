"""A stand-in for `tune`'s StageRunner: a simulated server with a virtual clock, whose true capacity is known."""

import math
import random
import statistics
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from benchmark.measure.arrivals import generate_arrival_times, iter_shuffled_indices
from benchmark.tuning.queue_model import RequestSample
from benchmark.tuning.stages import CONFIRMATION, StageResult
from tests.support.factories import make_row

ROW_COUNTS = {"timing": 32, "search": 300, "held_out": 540}
PRECISION_FACTORS = {"fp32": 1.0, "bf16": 0.8, "int8": 0.6}
PRECISION_ERRORS = {"fp32": 1e-6, "bf16": 0.005, "int8": 0.02}
PROVIDER = "CPUExecutionProvider"
SETTINGS = {"allows_padding": True, "input_names": ["input_ids"], "task": "embedding"}


@dataclass
class SimulatedHost:
    call_ms: float = 3.0
    token_ms: float = 0.6
    """Both on one thread in fp32."""
    pipeline_ms: float = 0.5
    """Per request, and only under load."""
    median_length: int = 22
    seed: int = 0
    held_out_errors: dict = field(default_factory=dict)
    disturbed_prefixes: tuple = ()
    elapsed_seconds: float = 0.0
    timeout_seconds: float = math.inf
    stages: dict = field(default_factory=dict)
    disturbed_stages: list = field(default_factory=list)

    def __post_init__(self):
        self.rng = random.Random(self.seed)
        self.lengths = {
            part: [math.ceil(self.median_length * min(self.rng.lognormvariate(0, 0.45), 2.5)) for _ in range(count)]
            for part, count in ROW_COUNTS.items()
        }

    def notify(self, event):
        pass

    def has_record(self, name):
        return name in self.stages

    def get_record_path(self, name):
        return Path(name)

    def read_requests(self, row, data_part):
        return RequestSample(self.lengths[data_part], SETTINGS)

    def get_batch_ms(self, candidate, lengths):
        tokens = sum(lengths) if candidate.batching == "packed" else len(lengths) * max(lengths)
        compute_ms = tokens * self.token_ms * (1 + max(lengths) / 2000) / candidate.layout.threads**0.8
        return (self.call_ms + compute_ms) * PRECISION_FACTORS[candidate.precision] * self.rng.lognormvariate(0, 0.08)

    def serve_requests(self, candidate, arrivals, lengths):
        """Return each request's latency in ms. `arrivals` are in seconds."""
        threads, instances, max_rows = candidate.layout
        max_tokens, idle_ms, latencies = candidate.max_batch_tokens or 128 * threads, [0.0] * instances, []
        while len(latencies) < len(arrivals):
            first = end = len(latencies)
            instance = idle_ms.index(min(idle_ms))
            start_ms = max(idle_ms[instance], arrivals[first] * 1000)
            end += 1
            while end < min(len(arrivals), first + max_rows) and arrivals[end] * 1000 <= start_ms:
                batch = lengths[first : end + 1]
                tokens = sum(batch) if candidate.batching == "packed" else len(batch) * max(batch)
                if tokens > max_tokens or tokens - sum(batch) > (len(batch) - 1) * max_tokens / 32:
                    break
                end += 1
            batch_ms = self.get_batch_ms(candidate, lengths[first:end]) + self.pipeline_ms * (end - first)
            idle_ms[instance] = start_ms + batch_ms
            latencies += [idle_ms[instance] - arrival * 1000 for arrival in arrivals[first:end]]
        return latencies

    def compute_true_p99(self, candidate, rate, request_count=20_000):
        """Return the p99 of a long run, on a schedule that the search never sees."""
        generator = np.random.default_rng(1)
        arrivals = generator.exponential(1 / rate, request_count).cumsum().tolist()
        lengths = generator.choice(self.lengths["held_out"], request_count).tolist()
        return np.percentile(self.serve_requests(candidate, arrivals, lengths), 99)

    def run_stage(self, name, candidates, data_part, rounds=1, test_times=None):
        is_closed = CONFIRMATION in self.stages and not name.startswith(CONFIRMATION)
        if name in self.stages or is_closed or not candidates or self.elapsed_seconds > self.timeout_seconds:
            return self.stages.get(name, StageResult())
        self.elapsed_seconds += 60 if name == "precisions" else 2  # Builds and worker starts.
        stage = self.stages[name] = StageResult()
        for candidate in candidates:
            lengths = self.lengths[data_part]
            self.elapsed_seconds += sum(self.get_batch_ms(candidate, [length]) for length in lengths) / 1000
            if candidate.request_rate:
                samples, columns = self._measure_load(candidate, lengths, test_times, rounds)
            else:
                samples, columns = self._measure_closed_loop(candidate, lengths)
            errors = PRECISION_ERRORS | (self.held_out_errors if data_part == "held_out" else {})
            columns |= {name: value for name, value in candidate._asdict().items() if name != "layout"}
            columns |= dict(zip(("threads", "instances", "batch_size"), candidate.layout))
            columns |= {"relative_error": errors[candidate.precision], "data": "d", "data_rows": len(lengths)}
            columns |= {"average_latency_ms": statistics.fmean(samples), "test_times": len(samples), "rounds": rounds}
            columns |= {f"latency_{percent}_percentile": np.percentile(samples, percent) for percent in (90, 95, 99)}
            if name.startswith(self.disturbed_prefixes):
                columns |= {"status": "disturbed", "contention": 0.4}
            stage.rows.append(make_row(ms=statistics.median(samples), provider=PROVIDER, sequence_length=0, **columns))
            stage.samples_ms[candidate] = samples
        return stage

    def _measure_closed_loop(self, candidate, lengths):
        size = candidate.layout.batch_size
        samples = [
            self.get_batch_ms(candidate, lengths[start : start + size]) for start in range(0, len(lengths), size)
        ]
        self.elapsed_seconds += min(len(samples), 64) * statistics.fmean(samples) / 1000
        return samples, {"items_per_s": candidate.layout.instances * len(lengths) * 1000 / sum(samples)}

    def _measure_load(self, candidate, lengths, request_count, round_count):
        samples = []
        for round_index in range(round_count):
            count = len(range(round_index, request_count, round_count))
            arrivals = generate_arrival_times(candidate.request_rate, count, round_index)
            indices = iter_shuffled_indices(len(lengths), round_index)
            samples += self.serve_requests(candidate, arrivals, [lengths[next(indices)] for _ in arrivals])
        self.elapsed_seconds += request_count / candidate.request_rate
        return samples, {"achieved_rate": candidate.request_rate}
