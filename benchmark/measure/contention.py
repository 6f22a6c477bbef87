"""Measurement of the fraction of a timing spent waiting for cores that other processes occupied. Linux only."""

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmark.results.statistics import CONTENTION_THRESHOLD

TICK_SECONDS = 0.01
"""The resolution of Linux's per-core busy time."""
PROBE_SECONDS = 3 * TICK_SECONDS
MIN_OBSERVATION_SECONDS = 0.2
"""Over a shorter interval, the tick resolution could mimic or hide another process's load."""


class CpuCounters(NamedTuple):
    """Cumulative times, in seconds."""

    wall_time: float
    cpu_time: float
    """CPU time of this process's threads."""
    wait_time: float
    """Time that this process's threads spent runnable in the run queue."""
    busy_time: float
    """CPU time of all processes on the cores in this process's affinity mask."""

    @classmethod
    def read_current(cls) -> "CpuCounters | None":
        """Return the current counters, or None if /proc/self/schedstat does not exist."""
        if not Path("/proc/self/schedstat").is_file():
            return None
        wait_ns = 0
        for thread in Path("/proc/self/task").iterdir():
            with contextlib.suppress(OSError):  # The thread has just exited.
                wait_ns += int((thread / "schedstat").read_text().split()[1])
        affinity = os.sched_getaffinity(0)
        core_times = [times for cpu, times in enumerate(psutil.cpu_times(percpu=True)) if cpu in affinity]
        busy_seconds = sum(core.user + core.nice + core.system for core in core_times)
        return cls(time.monotonic(), time.process_time(), wait_ns / 1e9, busy_seconds)

    def subtract(self, other: "CpuCounters") -> "CpuCounters":
        return CpuCounters(*(minuend - subtrahend for minuend, subtrahend in zip(self, other)))


class ContentionTracker:
    """Accumulates CpuCounters over a cell's bursts. This process is suspended between the bursts."""

    def __init__(self) -> None:
        self.totals = CpuCounters(0, 0, 0, 0)

    @contextlib.contextmanager
    def track_burst(self) -> Iterator[None]:
        start = CpuCounters.read_current()
        yield
        if start and (end := CpuCounters.read_current()):
            self.totals = end.subtract(start.subtract(self.totals))

    def measure_contention(self, active_fraction: float = 1.0) -> float | None:
        """Return the contention fraction, treating the bursts as one contiguous interval that ends now.

        `active_fraction` is the share of that interval in which this process had work. It can wait only then.
        """
        now = CpuCounters.read_current()
        totals = self.totals._replace(wait_time=self.totals.wait_time / active_fraction)
        return measure_contention_since(now and now.subtract(totals))


def measure_contention_since(start: CpuCounters | None) -> float | None:
    """Return the fraction of the time since `start` that was lost to other processes, or None without counters."""
    end = CpuCounters.read_current()
    if start is None or end is None:
        return None
    remaining_seconds = MIN_OBSERVATION_SECONDS - (end.wall_time - start.wall_time)
    if _compute_wait_fraction(start, end) > CONTENTION_THRESHOLD and remaining_seconds > 0:
        # Newly woken threads also wait for each other, so observe for the full interval only if the host is busy.
        time.sleep(PROBE_SECONDS)
        if _compute_other_cpu_seconds(end, CpuCounters.read_current() or end) > TICK_SECONDS / 2:
            time.sleep(remaining_seconds)
    return compute_contention(start, end, CpuCounters.read_current() or end)


def compute_contention(start: CpuCounters, end: CpuCounters, observation_end: CpuCounters) -> float:
    """Return the fraction of the wall time from `start` to `end` that was lost to other processes.

    Other processes were observed until `observation_end`. Wait time counts only up to their CPU time, because
    oversubscription by the engine's threads is the engine's cost. The denominator is wall time, not total thread time,
    because one waiting thread blocks the others.
    """
    other_cpu_seconds = _compute_other_cpu_seconds(start, observation_end)
    return max(
        0.0,
        min(_compute_wait_fraction(start, end), other_cpu_seconds / (observation_end.wall_time - start.wall_time), 1.0),
    )


def _compute_other_cpu_seconds(start: CpuCounters, end: CpuCounters) -> float:
    return (end.busy_time - start.busy_time) - (end.cpu_time - start.cpu_time) - TICK_SECONDS


def _compute_wait_fraction(start: CpuCounters, end: CpuCounters) -> float:
    return (end.wait_time - start.wait_time) / (end.wall_time - start.wall_time)
