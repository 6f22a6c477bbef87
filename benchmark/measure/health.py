"""Checks for host conditions that distort measurements. Each returns a warning with a remedy, or ""."""

import os
import statistics

import psutil

from benchmark.measure import thermal

MAX_CPU_LOAD_PERCENT = 10
SAMPLE_SECONDS = 0.5


def check_cpu_load() -> str:
    loads = psutil.cpu_percent(SAMPLE_SECONDS, percpu=True)
    usable_cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(loads))
    load = statistics.fmean([load for cpu, load in enumerate(loads) if cpu in usable_cpus] or loads)
    if load <= MAX_CPU_LOAD_PERCENT:
        return ""
    return f"the usable cores are {load:.0f}% busy: stop other work first, or latencies will be high and noisy"


def check_gpu_throttling() -> str:
    causes = sorted(
        {cause for gpu in thermal.read_thermal_state().get("gpus", ()) for cause in gpu.get("throttled_by", ())}
    )
    return f"a GPU is throttled ({', '.join(causes)}): let it cool, or check its power and cooling" if causes else ""
