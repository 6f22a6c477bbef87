"""The host's hardware, CPU limits and library versions."""

import math
import os
import platform
from functools import cache
from pathlib import Path
from typing import Any

import psutil

from exporters.cache.versions import BUILD_LIBRARIES, get_library_version
from exporters.spec import HostCpu, Precision

CPU_FLAGS_BY_PRECISION: dict[str, set[str]] = {
    Precision.INT8: {"avx512_vnni", "avx_vnni", "amx_int8", "asimddp", "i8mm"},
    Precision.BF16: {"avx512_bf16", "amx_bf16", "bf16"},
    Precision.FP16: {"avx512_fp16", "amx_fp16", "asimdhp"},
}
CGROUP_ROOT = Path("/sys/fs/cgroup")


def describe_host() -> dict[str, Any]:
    from benchmark.measure.gpu import list_gpu_names

    cpu = describe_cpu()
    return {
        "name": platform.node(),
        "system": f"{platform.system()} {platform.release()} {platform.machine()}",
        "cpu": cpu.name,
        "cpu_features": list(cpu.features),
        "cores": cpu.core_count,
        "memory_gb": round(psutil.virtual_memory().total / 2**30),
        "gpus": list_gpu_names(),
    }


def describe_cpu() -> HostCpu:
    name = _read_cpuinfo().get("model name") or platform.processor() or platform.machine()
    return HostCpu(name, tuple(sorted(get_cpu_features())), count_usable_cores())


def get_versions() -> dict[str, str]:
    library_versions = {name: version for name in BUILD_LIBRARIES if (version := get_library_version(name))}
    return {"python": platform.python_version()} | library_versions


def get_cpu_features() -> set[str]:
    """Return the CPU flags that determine how each precision executes. Empty outside Linux."""
    flags = (_read_cpuinfo().get("flags") or _read_cpuinfo().get("Features", "")).split()
    return set(flags) & {"avx2", "avx512f", "sve"}.union(*CPU_FLAGS_BY_PRECISION.values())


def is_amd() -> bool:
    return _read_cpuinfo().get("vendor_id") == "AuthenticAMD"


def is_x86() -> bool:
    return platform.machine().lower() in ("x86_64", "amd64")


def supports_precision(precision: str) -> bool:
    """Return whether the CPU has native instructions for `precision`."""
    return bool(get_cpu_features() & CPU_FLAGS_BY_PRECISION[precision])


def count_usable_cores() -> int:
    """Return the physical core count within the affinity mask and the cgroup quota. Both can change between runs."""
    core_count = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        core_count = len(list_affinity_cores())
    return max(1, math.floor(min(core_count, _get_process_cpu_quota())))


def get_max_threads() -> int:
    """Return the maximum number of concurrent threads: the logical CPUs within the affinity mask and cgroup quota."""
    cpu_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return math.ceil(min(cpu_count, _get_process_cpu_quota()))


def _get_process_cpu_quota() -> float:
    return read_cpu_quota(CGROUP_ROOT, _read_text_or_empty(Path("/proc/self/cgroup")).rpartition("0::")[2].strip("/"))


def list_affinity_cores() -> list[str]:
    """Return an id for each physical core in the affinity mask, or ["all"] if the platform has no affinity."""
    return sorted(set(map(_get_core_id, os.sched_getaffinity(0)))) if hasattr(os, "sched_getaffinity") else ["all"]


def partition_cpus(instance_count: int, threads: int) -> list[set[int]]:
    """Return a set of CPUs for each of `instance_count` instances with `threads` threads.

    Assign entire physical cores if there are enough. The sets are empty if the platform has no affinity.
    """
    if not hasattr(os, "sched_getaffinity"):
        return [set()] * instance_count
    cpus_by_core: dict[str, set[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        cpus_by_core.setdefault(_get_core_id(cpu), set()).add(cpu)
    units = list(cpus_by_core.values())
    if len(units) < instance_count * threads:
        units = [{cpu} for core in units for cpu in sorted(core)]
    return [set().union(*units[start : start + threads]) for start in range(0, instance_count * threads, threads)]


def _get_core_id(cpu: int) -> str:
    return _read_text_or_empty(Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")) or str(cpu)


def read_cpu_quota(cgroup_root: Path, cgroup: str) -> float:
    """Return the lowest CPU quota of `cgroup` and its ancestors, in cores."""
    limits = [
        _read_text_or_empty(cgroup_root / directory / "cpu.max").split()
        for directory in (Path(cgroup), *Path(cgroup).parents)
    ]
    limits.append(
        [
            _read_text_or_empty(cgroup_root / "cpu/cpu.cfs_quota_us"),
            _read_text_or_empty(cgroup_root / "cpu/cpu.cfs_period_us"),
        ]
    )
    return min(
        (
            int(quota_and_period[0]) / int(quota_and_period[1])
            for quota_and_period in limits
            if quota_and_period and quota_and_period[0].isdigit()
        ),
        default=math.inf,
    )


@cache
def _read_cpuinfo() -> dict[str, str]:
    first_processor = _read_text_or_empty(Path("/proc/cpuinfo")).partition("\n\n")[0]
    return {
        key.strip(): value.strip() for key, _, value in (line.partition(":") for line in first_processor.splitlines())
    }


def _read_text_or_empty(path: Path) -> str:
    return path.read_text().strip() if path.is_file() else ""
