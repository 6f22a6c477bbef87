"""Temperature and throttling readings, where the system provides them."""

import contextlib
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

import psutil
import pynvml

from benchmark.measure import gpu

CPU_SYSFS_DIRECTORY = Path("/sys/devices/system/cpu")
CPU_SENSORS = ("coretemp", "k10temp", "zenpower", "cpu_thermal", "cpu-thermal", "x86_pkg_temp")
THROTTLE_REASON_MASKS = {
    "power cap": pynvml.nvmlClocksEventReasonSwPowerCap,
    "power brake": pynvml.nvmlClocksEventReasonHwPowerBrakeSlowdown,
    "temperature": pynvml.nvmlClocksEventReasonSwThermalSlowdown | pynvml.nvmlClocksEventReasonHwThermalSlowdown,
    "hardware slowdown": pynvml.nvmlClocksEventReasonHwSlowdown,
}


def read_thermal_state() -> dict[str, Any]:
    """Return JSON-serializable readings for the record. Unavailable readings are omitted."""
    gpu_states = [_read_gpu_state(handle) for handle in gpu.get_device_handles()]
    readings = {
        "cpu_celsius": _read_cpu_celsius(),
        "cpu_throttle_events": _count_throttle_events(),
        "cpu_speed_limit_percent": _read_speed_limit(),
        "gpus": gpu_states if any(gpu_states) else None,
    }
    return {name: value for name, value in readings.items() if value is not None}


def _read_cpu_celsius() -> float | None:
    try:
        sensors: dict[str, Any] = getattr(psutil, "sensors_temperatures", dict)()
    except (OSError, ValueError):
        return None
    return max((reading.current for name in CPU_SENSORS for reading in sensors.get(name, ())), default=None)


def _count_throttle_events() -> int | None:
    """Return the throttle event count since boot (Linux on Intel CPUs).

    An increase between readings means throttling.
    """
    try:
        counts = [
            int(file.read_text()) for file in CPU_SYSFS_DIRECTORY.glob("cpu[0-9]*/thermal_throttle/*_throttle_count")
        ]
    except (OSError, ValueError):
        return None
    return sum(counts) if counts else None


def _read_speed_limit() -> int | None:
    if sys.platform != "darwin":
        return None
    try:
        report = subprocess.run(["pmset", "-g", "therm"], capture_output=True, text=True, timeout=5).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    match = re.search(r"CPU_Speed_Limit\s*=\s*(\d+)", report)
    return int(match[1]) if match else None


def _read_gpu_state(handle: Any) -> dict[str, Any]:
    readings: dict[str, Any] = {}
    with contextlib.suppress(pynvml.NVMLError):
        readings["celsius"] = pynvml.nvmlDeviceGetTemperature(handle, pynvml.NVML_TEMPERATURE_GPU)
    with contextlib.suppress(pynvml.NVMLError):
        reasons = pynvml.nvmlDeviceGetCurrentClocksEventReasons(handle)
        readings["throttled_by"] = [name for name, mask in THROTTLE_REASON_MASKS.items() if reasons & mask]
    return readings
