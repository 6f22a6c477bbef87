"""A workload that adds a grid axis and a sample series: it times several consecutive requests as one step."""

import statistics
import time
from dataclasses import dataclass

from benchmark.core.columns import Better, Metric
from benchmark.core.options import Options, option
from benchmark.workloads.forward import Forward

first_ms = Metric("first_ms", float, "The first request of a burst", "ms", Better.LOWER, combine=statistics.median)


@dataclass(frozen=True)
class BurstOptions(Options):
    burst: tuple[int, ...] = option("bursts", int, (), "time this many consecutive requests", limits=(1, 1000))


class Burst(Forward):
    options = (BurstOptions,)

    def prepare(self):
        super().prepare()
        self.request_count = self.engine.config.option("burst")
        self.series[first_ms.name] = []

    def step(self):
        start = time.perf_counter()
        self.engine.run()
        self.engine.synchronize()
        self.series[first_ms.name].append((time.perf_counter() - start) * 1000)
        for _ in range(self.request_count - 1):
            self.engine.run()
