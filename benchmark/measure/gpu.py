"""NVIDIA GPU queries through the driver, without a framework or a CUDA context."""

import contextlib
import ctypes
import math
import os
import sys
import time
from collections.abc import Collection
from functools import cache
from typing import Any

import pynvml

CU_DEVICE_ATTRIBUTE_COMPUTE_MODE, CU_COMPUTEMODE_EXCLUSIVE_PROCESS = 20, 3
DRIVER_LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
SAMPLING_SECONDS = 1
"""Upper bound on NVML's sampling period for per-process utilization."""


@cache
def get_device_handles() -> list[Any]:
    try:
        pynvml.nvmlInit()
        return [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
    except pynvml.NVMLError:
        return []


def list_gpu_names() -> list[str]:
    try:
        return [_append_driver_version(pynvml.nvmlDeviceGetName(handle)) for handle in get_device_handles()]
    except pynvml.NVMLError:
        return []


def get_gpu_name(device_id: int) -> str:
    """Return the name of CUDA device `device_id`, formatted as in `list_gpu_names`, or "" if the query fails.

    This queries CUDA, because NVML's indices ignore CUDA_VISIBLE_DEVICES and CUDA_DEVICE_ORDER. The query initializes
    CUDA, which is not fork-safe: call it in a worker.
    """
    name = ctypes.create_string_buffer(256)
    succeeded = _query_device("cuDeviceGetName", device_id, name, len(name))
    return _append_driver_version(name.value.decode()) if succeeded else ""


def is_exclusive_process(device_id: int) -> bool:
    """Return whether CUDA device `device_id` admits only one process at a time. Call it in a worker."""
    mode = ctypes.c_int()
    _query_device("cuDeviceGetAttribute", device_id, ctypes.byref(mode), CU_DEVICE_ATTRIBUTE_COMPUTE_MODE)
    return mode.value == CU_COMPUTEMODE_EXCLUSIVE_PROCESS


def _query_device(function_name: str, device_id: int, *arguments: Any) -> bool:
    """Call a CUDA driver function with `arguments` and then the device. Return whether it succeeded."""
    if get_driver_error():
        return False
    driver, device = ctypes.CDLL(DRIVER_LIBRARY), ctypes.c_int()
    return not (
        driver.cuInit(0)
        or driver.cuDeviceGet(ctypes.byref(device), device_id)
        or getattr(driver, function_name)(*arguments, device)
    )


def _append_driver_version(name: str) -> str:
    return f"{name} (driver {pynvml.nvmlSystemGetDriverVersion()})" if get_device_handles() else name


@cache
def get_driver_error() -> str:
    """Return why the NVIDIA driver does not load, or "" if it does.

    A loaded driver does not guarantee that CUDA works.
    """
    try:
        ctypes.CDLL(DRIVER_LIBRARY)
    except OSError:
        return f"no NVIDIA driver is installed ({DRIVER_LIBRARY} does not load)"
    return ""


class GpuUsageTracker:
    """Tracks this process's GPU usage.

    `external_pids` identifies other programs, and defaults to all processes that use a GPU at construction.
    """

    def __init__(self, external_pids: Collection[int] | None = None) -> None:
        self.initial_pids = get_memory_by_pid().keys()
        self.external_pids = set(self.initial_pids if external_pids is None else external_pids)
        self.baseline_bytes = _get_total_used_bytes()
        self.nvml_pid: int | None = None
        self.last_used_bytes: int | None = None

    def resume_tracking(self) -> None:
        """Exclude device memory growth since the last `measure_memory_mb` call, which is due to other workers."""
        if self.last_used_bytes is not None:
            self.baseline_bytes += _get_total_used_bytes() - self.last_used_bytes

    def measure_memory_mb(self) -> float | None:
        """Return this process's GPU memory in MB, or None if it cannot be distinguished from other processes'.

        Engines retain their allocations, so this is also the peak. Make the first call before another worker loads.
        """
        bytes_by_pid = get_memory_by_pid()
        new_pids = bytes_by_pid.keys() - self.initial_pids
        if self.nvml_pid is None and (len(new_pids) == 1 or os.getpid() in new_pids):
            # In a container, NVML reports another PID.
            self.nvml_pid = os.getpid() if os.getpid() in new_pids else new_pids.pop()
        used_bytes = bytes_by_pid.get(self.nvml_pid or -1, 0)
        if not bytes_by_pid:  # Some drivers have no per-process accounting, so use the growth in total device memory.
            self.last_used_bytes = _get_total_used_bytes()
            used_bytes = self.last_used_bytes - self.baseline_bytes
        return used_bytes / 1e6 if used_bytes > 0 else None

    def measure_external_utilization(self, seconds: float) -> float:
        """Return the maximum utilization, from 0 to 1, of this process's GPU by any of `external_pids`.

        The interval is the last `seconds`. Return 0 if NVML does not report utilization.
        """
        since_us = int((time.time() - seconds - SAMPLING_SECONDS) * 1e6)
        percent = 0
        for handle in get_device_handles():
            with contextlib.suppress(pynvml.NVMLError):
                device_pids = {process.pid for process in pynvml.nvmlDeviceGetComputeRunningProcesses(handle)}
                competing_pids = device_pids & self.external_pids
                if competing_pids and device_pids != competing_pids:  # Otherwise this process is on another GPU.
                    samples = pynvml.nvmlDeviceGetProcessUtilization(handle, since_us)
                    percent = max([percent, *(sample.smUtil for sample in samples if sample.pid in competing_pids)])
        return percent / 100


def get_free_memory_fraction(external_pids: Collection[int]) -> float:
    """Return the minimum free memory fraction over the GPUs, excluding GPUs that only `external_pids` use."""
    fractions = [1.0]
    with contextlib.suppress(pynvml.NVMLError):
        for handle in get_device_handles():
            device_pids = {process.pid for process in pynvml.nvmlDeviceGetComputeRunningProcesses(handle)}
            if not device_pids or device_pids - set(external_pids):
                memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
                fractions.append(1 - memory.used / memory.total)
    return min(fractions)


def get_max_free_bytes() -> float:
    """Return the free memory of the GPU that has the most, or infinity if NVML does not report it."""
    try:
        return max((pynvml.nvmlDeviceGetMemoryInfo(handle).free for handle in get_device_handles()), default=math.inf)
    except pynvml.NVMLError:
        return math.inf


def get_memory_by_pid() -> dict[int, int]:
    bytes_by_pid: dict[int, int] = {}
    try:
        for process in (
            gpu_process
            for handle in get_device_handles()
            for gpu_process in pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
        ):
            if process.usedGpuMemory:
                bytes_by_pid[process.pid] = bytes_by_pid.get(process.pid, 0) + process.usedGpuMemory
    except pynvml.NVMLError:
        return {}
    return bytes_by_pid


def _get_total_used_bytes() -> int:
    try:
        return sum(pynvml.nvmlDeviceGetMemoryInfo(handle).used for handle in get_device_handles())
    except pynvml.NVMLError:
        return 0
