"""The macOS and Windows code paths that start processes."""

import contextlib
import os
import sys
from types import SimpleNamespace

import psutil
import pytest

from benchmark.execution.workers import manager
from benchmark.measure import thermal
from tests.support.waiting import wait_until

INTEL_PMSET_OUTPUT = """Note: No thermal warning level has been recorded
CPU Power notify
\tCPU_Scheduler_Limit \t= 100
\tCPU_Available_CPUs \t= 8
\tCPU_Speed_Limit \t= 62
"""
APPLE_SILICON_PMSET_OUTPUT = "Note: No CPU power status has been recorded\n"


@pytest.mark.skipif(sys.platform == "win32", reason="runs a shell script")
@pytest.mark.parametrize(
    ("pmset_output", "expected_limit"),
    [(INTEL_PMSET_OUTPUT, 62), (APPLE_SILICON_PMSET_OUTPUT, None), (None, None)],
    ids=["intel", "apple_silicon", "no_pmset"],
)
def test_macos_cpu_speed_limit_is_read_from_pmset(monkeypatch, tmp_path, pmset_output, expected_limit):
    if pmset_output:
        (tmp_path / "pmset").write_text(f'#!/bin/sh\n[ "$*" = "-g therm" ] && echo "{pmset_output}"\n')
        (tmp_path / "pmset").chmod(0o755)
    monkeypatch.setenv("PATH", os.fspath(tmp_path))
    monkeypatch.setattr(thermal, "sys", SimpleNamespace(platform="darwin"))
    assert thermal.read_thermal_state().get("cpu_speed_limit_percent") == expected_limit


def test_manager_kills_workers_on_windows_without_process_groups(monkeypatch):
    monkeypatch.setattr(manager, "sys", SimpleNamespace(platform="win32", executable=sys.executable))
    with manager.WorkerManager() as worker_manager:
        worker = worker_manager.start_worker((), 60)
        process = psutil.Process(worker.pid)
        process.suspend()  # Otherwise the worker would exit by itself when its connection closes.
    with contextlib.suppress(psutil.NoSuchProcess):
        wait_until(lambda: process.status() == psutil.STATUS_ZOMBIE, 30)
