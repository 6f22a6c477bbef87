"""The control workload, contention detection and profiling on a real GPU."""

import subprocess
import sys

import pandas as pd
import pytest

from benchmark.results.statistics import CONTENTION_THRESHOLD
from tests.support.engine_assertions import assert_all_ok

pytestmark = pytest.mark.gpu

GPU_LOAD_SCRIPT = """
import torch
matrix = torch.ones(2048, 2048, device="cuda")
print("started", flush=True)
while True:
    (matrix @ matrix).sum().item()
"""

MEASURE_UTILIZATION_SCRIPT = """
import time, torch
from benchmark.measure.gpu import GpuUsageTracker
tracker = GpuUsageTracker()
torch.ones(1, device="cuda")
time.sleep(2)
print(tracker.measure_external_utilization(2))
"""


def test_control_is_interleaved_on_gpu(run_benchmark, get_tiny_model):
    options = {"engines": ["onnxruntime", "torch"], "use_gpu": True, "test_times": None, "rounds": 2}
    frame = run_benchmark(get_tiny_model("bert"), **options)
    assert_all_ok(frame)
    assert set(frame.control) == {"cuda"}
    assert (frame.control_ms > 0).all()
    assert frame.speedup_low.notna().all()


def test_tracker_detects_external_gpu_process():
    with subprocess.Popen([sys.executable, "-c", GPU_LOAD_SCRIPT], stdout=subprocess.PIPE) as load_process:
        try:
            load_process.stdout.readline()
            result = subprocess.run([sys.executable, "-c", MEASURE_UTILIZATION_SCRIPT], capture_output=True, check=True)
        finally:
            load_process.kill()
    assert float(result.stdout) > CONTENTION_THRESHOLD


def test_profile_reports_gpu_times(run_benchmark, get_tiny_model, working_directory):
    options = {"engines": ["onnxruntime", "torch"], "use_gpu": True, "precision": "fp16", "profile": True}
    run_benchmark(get_tiny_model("bert"), **options)
    profile = pd.read_csv(next(working_directory.glob("csv/*profile*.csv")))
    assert {"Attention", "MatMul", "SkipLayerNormalization", "aten::addmm"} <= set(profile.operator)
    assert "aten::view" not in set(profile.operator)  # It uses only host time.
