"""The CPU quota, load and thermal state of the host."""

import json
import math
from types import SimpleNamespace

import psutil
import pynvml
import pytest

from benchmark.engines import registry
from benchmark.measure import gpu, health, host, thermal


@pytest.mark.parametrize(
    ("cgroup_files", "expected_cores"),
    [
        ({}, math.inf),
        ({"cpu.max": "max 100000"}, math.inf),
        ({"a/cpu.max": "150000 100000", "a/b/cpu.max": "400000 100000"}, 1.5),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, math.inf),
        ({"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, 3),
    ],
)
def test_read_cpu_quota_returns_lowest_cgroup_limit(tmp_path, cgroup_files, expected_cores):
    for name, content in cgroup_files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert host.read_cpu_quota(tmp_path, "a/b") == expected_cores


def test_idle_host_with_one_onnxruntime_wheel_has_no_warning(monkeypatch):
    monkeypatch.setattr(psutil, "cpu_percent", lambda *_, **__: [1.0] * psutil.cpu_count())
    assert health.check_cpu_load() == ""
    assert registry.get_entry("onnxruntime").get_host_warning() == ""


def test_thermal_state_contains_only_available_readings(tmp_path, monkeypatch):
    sensors, handles = {}, []
    monkeypatch.setattr(thermal, "CPU_SYSFS_DIRECTORY", tmp_path)
    monkeypatch.setattr(thermal, "_read_speed_limit", lambda: None)
    monkeypatch.setattr(psutil, "sensors_temperatures", lambda: sensors, raising=False)
    monkeypatch.setattr(gpu, "get_device_handles", lambda: handles)
    assert thermal.read_thermal_state() == {}

    sensors["coretemp"] = [SimpleNamespace(current=celsius) for celsius in (61.0, 88.0)]
    sensors["nvme"] = [SimpleNamespace(current=99.0)]
    throttle_directory = tmp_path / "cpu0" / "thermal_throttle"
    throttle_directory.mkdir(parents=True)
    (throttle_directory / "core_throttle_count").write_text("3\n")
    handles.append("gpu")
    reasons = pynvml.nvmlClocksEventReasonGpuIdle | pynvml.nvmlClocksEventReasonSwThermalSlowdown
    monkeypatch.setattr(pynvml, "nvmlDeviceGetTemperature", lambda *_: 83)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCurrentClocksEventReasons", lambda _: reasons)
    assert json.loads(json.dumps(thermal.read_thermal_state())) == {
        "cpu_celsius": 88.0,
        "cpu_throttle_events": 3,
        "gpus": [{"celsius": 83, "throttled_by": ["temperature"]}],
    }
    assert "temperature" in health.check_gpu_throttling()
