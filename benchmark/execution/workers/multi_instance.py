"""`--instances`: a runner that times several instances of one Config concurrently, and merges their results."""

import itertools
import operator
import os
import pickle
import tempfile
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from benchmark.engines.base import Job
from benchmark.execution.workers.cell_runner import CellRunner
from benchmark.execution.workers.failures import WorkerError
from benchmark.execution.workers.fork_server import ForkServer
from benchmark.measure.host import partition_cpus
from benchmark.measure.instance_barrier import COUNTER_BYTES, InstanceBarrier
from benchmark.results.run_state import Round
from exporters.cache.store import Artifact
from exporters.spec import Shape

SUMMED_COLUMNS = ("items_per_s", "peak_memory_mb")


class MultiInstanceRunner:
    """Implements the cell methods of `CellRunner`. Each instance is a process with a CellRunner and dedicated cores."""

    def __init__(self, job: Job, external_gpu_pids: Collection[int] | None, timeout: float) -> None:
        config, self.timeout = job.config, timeout
        self.server = ForkServer([], os.getppid())
        self.pids = [self.server.start_worker()[1] for _ in range(config.instances)]
        self.executor = ThreadPoolExecutor(config.instances)
        affinities = (
            [set[int]()] * config.instances if config.is_remote else partition_cpus(config.instances, config.threads)
        )
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
            counter_file = Path(directory, "counters")
            counter_file.write_bytes(bytes(COUNTER_BYTES * config.instances))
            barriers = [InstanceBarrier(counter_file, index, cpus) for index, cpus in enumerate(affinities)]
            self._call_instances("hold", [partial(CellRunner, job, external_gpu_pids, barrier) for barrier in barriers])

    def begin_cell(self, reference: Artifact, shape: Shape) -> None:
        self._call_instances("method", [operator.methodcaller("begin_cell", reference, shape)] * len(self.pids))

    def run_burst(self, call_indices: range | None) -> int:
        return max(self._call_instances("method", [operator.methodcaller("run_burst", call_indices)] * len(self.pids)))

    def finish_cell(self, tolerance: float, thorough: bool) -> Round:
        """Return the merged round. All instances run the same artifact, so `thorough` applies only to the first."""
        actions = [
            operator.methodcaller("finish_cell", tolerance, thorough and index == 0) for index in range(len(self.pids))
        ]
        return merge_rounds(self._call_instances("method", actions))

    def _call_instances(self, request_type: str, actions: Sequence[Callable[..., Any]]) -> list[Any]:
        """Run one action in each instance. Raise on the first failure, as the others may be waiting for it."""
        requests = [(request_type, pickle.dumps(action)) for action in actions]
        futures = [
            self.executor.submit(self.server.call_worker, *pair, self.timeout) for pair in zip(self.pids, requests)
        ]
        for future in as_completed(futures):
            failure_type, payload = future.result()
            if failure_type:
                raise WorkerError(failure_type, payload)
        return [pickle.loads(future.result()[1]) for future in futures]


def merge_rounds(rounds: Sequence[Round]) -> Round:
    """Merge the instances' rounds into one, in which each burst has the samples of every instance."""
    base_round = next((result for result in rounds if result.mismatch), rounds[0])
    bursts = [
        list(itertools.chain(*concurrent_bursts))
        for concurrent_bursts in zip(*(result.get_burst_samples() for result in rounds))
    ]
    observed = base_round.observed | {"peak_gpu_memory_mb": None}  # The driver cannot always attribute it by instance.
    for name in SUMMED_COLUMNS:
        if observed.get(name):
            observed[name] = sum(result.observed[name] for result in rounds)
    return replace(
        base_round,
        samples_ns=list(itertools.chain(*bursts)),
        bursts=list(map(len, bursts)),
        observed=observed,
        series={name: [value for result in rounds for value in result.series[name]] for name in base_round.series},
        contention=max((result.contention for result in rounds if result.contention is not None), default=None),
    )
