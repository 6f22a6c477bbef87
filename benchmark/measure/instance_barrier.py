"""A barrier that synchronizes the instances of one Config, so that each is timed while all the others are running."""

import mmap
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

COUNTER_BYTES = 8


@dataclass
class InstanceBarrier:
    """One instance's handle to the barrier. Each instance counts its arrivals in a shared memory-mapped file."""

    counter_file: Path | None = None
    """None for a single instance."""
    index: int = 0
    cpus: set[int] = field(default_factory=set)

    def attach_instance(self) -> None:
        """Set the CPU affinity and map the counters.

        Call before the engine starts its threads, which inherit the affinity.
        """
        if self.cpus:
            os.sched_setaffinity(0, self.cpus)
        if self.counter_file:
            with self.counter_file.open("r+b") as stream:
                self.counters = memoryview(mmap.mmap(stream.fileno(), 0)).cast("q")

    def wait_for_all(self) -> None:
        self.run_until_all_arrive(lambda: time.sleep(0))

    def run_until_all_arrive(self, action: Callable[[], object]) -> None:
        """Increment this instance's counter, then repeat `action` until every instance has reached that count."""
        if self.counter_file:
            self.counters[self.index] += 1
            while min(self.counters) < self.counters[self.index]:
                action()
