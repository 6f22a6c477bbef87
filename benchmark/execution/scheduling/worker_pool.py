"""The pool of workers that have an engine loaded, bounded by free memory."""

import psutil

from benchmark.execution.build.artifacts import PreparedTask
from benchmark.execution.workers.cell_runner import CellRunner
from benchmark.execution.workers.manager import Worker, WorkerManager
from benchmark.execution.workers.multi_instance import MultiInstanceRunner
from benchmark.measure import gpu
from exporters.spec import Shape

MIN_FREE_FRACTION = 0.5
"""The fraction of memory that must be free for a worker to idle until its next round, or to retain another Shape."""
MIN_FREE_FRACTION_TO_LOAD, MIN_FREE_FRACTION_TO_RETAIN = 0.25, 0.125
"""The free fractions needed to load a worker alongside others, and to keep it loaded as larger Shapes use more."""


class WorkerPool:
    def __init__(self, workers: WorkerManager) -> None:
        self.workers = workers
        self.active: dict[PreparedTask, Worker] = {}
        self.idle: dict[tuple[PreparedTask, Shape | None], Worker] = {}
        """Workers that are slow to start, retained for their next round."""
        self.reused: set[Worker] = set()
        self.external_gpu_pids: list[int] | None = None
        """The PIDs of other programs that use the GPUs."""

    def has_memory_for(self, prepared: PreparedTask) -> bool:
        """Return whether `prepared` fits alongside the active workers.

        A task that is not yet loaded is assumed to need as much memory as the largest active worker.
        """
        if not (other_tasks := [task for task in self.active if task is not prepared]):
            return True
        is_loaded = prepared in self.active
        if prepared.job.config.is_on_local_gpu and any(task.job.config.is_on_local_gpu for task in other_tasks):
            required_fraction = MIN_FREE_FRACTION_TO_RETAIN if is_loaded else MIN_FREE_FRACTION
            if gpu.get_free_memory_fraction(self.external_gpu_pids or ()) < required_fraction:
                return False
        if is_loaded:
            return get_headroom_megabytes(MIN_FREE_FRACTION_TO_RETAIN) > 0
        return get_headroom_megabytes(MIN_FREE_FRACTION_TO_LOAD) > max(
            worker.get_rss_megabytes() for worker in self.active.values()
        )

    def acquire_worker(self, prepared: PreparedTask, shape: Shape) -> Worker:
        """Return the active or idle worker of `prepared`, or start one and load its engine."""
        if prepared in self.active:
            return self.active[prepared]
        if worker := self.idle.pop(_get_idle_key(prepared, shape), None):
            self.reused.add(worker)
            self.active[prepared] = worker
            return worker
        if prepared.job.config.is_on_local_gpu and self.external_gpu_pids is None:
            self.external_gpu_pids = list(gpu.get_memory_by_pid())
        workers, timeout = self.workers.get_for_config(prepared.job.config), prepared.task.sweep.timing.timeout
        worker = self.active[prepared] = workers.start_worker(prepared.entry.preload, timeout)
        if prepared.job.config.instances > 1:
            worker.create_object(MultiInstanceRunner, prepared.job, self.external_gpu_pids, timeout)
        else:
            worker.create_object(CellRunner, prepared.job, self.external_gpu_pids)
        return worker

    def mark_idle(self, prepared: PreparedTask, shape: Shape) -> None:
        self.idle[_get_idle_key(prepared, shape)] = self.active.pop(prepared)

    def release_worker(self, prepared: PreparedTask) -> None:
        if worker := self.active.pop(prepared, None):
            worker.close()

    def release_active_workers(self) -> None:
        for prepared in list(self.active):
            self.release_worker(prepared)
        self.external_gpu_pids = None

    def release_idle_workers(self) -> None:
        while self.idle:
            self.idle.popitem()[1].close()


def get_headroom_megabytes(reserved_fraction: float) -> float:
    """Return the available memory minus `reserved_fraction` of the total. The result may be negative."""
    memory = psutil.virtual_memory()
    return (memory.available - reserved_fraction * memory.total) / 1e6


def _get_idle_key(prepared: PreparedTask, shape: Shape) -> tuple[PreparedTask, Shape | None]:
    return prepared, shape if prepared.entry.keeps_shapes else None
