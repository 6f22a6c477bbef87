"""GPU memory accounting and device names, with NVML mocked."""

import os

import pynvml
import pytest

from benchmark.measure import gpu


@pytest.mark.parametrize(
    ("bytes_before", "bytes_after", "expected_mb"),
    [
        ({1: 9e9}, {1: 9e9, 2: 7e9, "self": 5e8}, 500),
        ({1: 1e9}, {1: 9e9, 2: 5e8}, 500),
        ({}, {1: 9e9, 2: 5e8}, None),
        ({}, {}, 300),
    ],
)
def test_gpu_memory_excludes_other_processes(monkeypatch, bytes_before, bytes_after, expected_mb):
    bytes_after = {os.getpid() if pid == "self" else pid: used_bytes for pid, used_bytes in bytes_after.items()}
    monkeypatch.setattr(gpu, "get_memory_by_pid", iter([bytes_before, bytes_after]).__next__)
    monkeypatch.setattr(gpu, "_get_total_used_bytes", iter([1e9, 1.3e9]).__next__)
    assert gpu.GpuUsageTracker().measure_memory_mb() == expected_mb


def test_gpu_memory_excludes_other_workers(monkeypatch):
    monkeypatch.setattr(gpu, "get_memory_by_pid", iter([{}, {7: 2e8}, {7: 3e8, 8: 9e8}]).__next__)
    tracker = gpu.GpuUsageTracker()
    assert tracker.measure_memory_mb() == 200
    assert tracker.measure_memory_mb() == 300

    monkeypatch.setattr(gpu, "get_memory_by_pid", dict)  # A driver without per-process accounting.
    monkeypatch.setattr(gpu, "_get_total_used_bytes", iter([1e9, 1.2e9, 2.1e9, 2.2e9]).__next__)
    tracker = gpu.GpuUsageTracker()
    assert tracker.measure_memory_mb() == 200
    assert tracker.resume_tracking() is None
    assert tracker.measure_memory_mb() == 300


def test_gpu_queries_return_no_measurements_when_nvml_reports_gpu_lost(monkeypatch):
    def raise_gpu_lost(*_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)

    monkeypatch.setattr(gpu, "get_device_handles", lambda: ["gpu"])
    for name in ("nvmlDeviceGetName", "nvmlDeviceGetComputeRunningProcesses", "nvmlDeviceGetMemoryInfo"):
        monkeypatch.setattr(pynvml, name, raise_gpu_lost)
    tracker = gpu.GpuUsageTracker()
    assert gpu.list_gpu_names() == []
    assert tracker.measure_memory_mb() is None
    assert tracker.measure_external_utilization(1) == 0


def test_gpu_name_is_empty_without_nvidia_driver(monkeypatch):
    """This occurs under ROCm, whose builds name an AMD GPU `cuda`."""
    monkeypatch.setattr(gpu, "get_driver_error", lambda: "no driver")
    assert gpu.get_gpu_name(0) == ""
