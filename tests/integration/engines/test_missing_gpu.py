"""Errors and `doctor` output on a host without a GPU."""

import sys

import pytest

from benchmark.engines.onnxruntime import providers
from benchmark.execution.build.availability import AMD_DRIVER
from benchmark.measure.gpu import get_driver_error
from tests.support.engine_assertions import run_rejected_command

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not get_driver_error() or AMD_DRIVER.exists(), reason="needs Linux with no GPU driver"
)

CAUSE_BY_PROVIDER = {
    "cuda": "no NVIDIA driver",
    "tensorrt": "no NVIDIA driver",
    "dml": "onnxruntime-directml",
    "migraphx": "onnxruntime-migraphx",
    "coreml": "macOS",
}


@pytest.mark.parametrize(
    "flags", ["-g", "--provider cuda", "--provider cpu cuda", "-g -e all", "-g -e torch torch2", "-g -e tensorflow"]
)
def test_cuda_without_driver_exits_2_and_writes_no_row(run_command, working_directory, workers, monkeypatch, flags):
    monkeypatch.setattr(workers, "start_worker", lambda *_: pytest.fail("the driver check started a worker"))
    message = run_rejected_command(run_command, working_directory, *flags.split())
    assert "no NVIDIA driver" in message
    assert "docs/devices.md" in message
    assert "-b 0" in message


def test_unavailable_provider_exits_2_with_same_cause_as_doctor(run_command, working_directory):
    exit_code, report, _ = run_command("doctor", "-e", "onnxruntime")
    line_by_provider = {line.split()[1]: line for line in report.splitlines() if line.startswith("onnxruntime")}
    assert exit_code == 0
    assert list(line_by_provider) == list(providers.PROVIDERS_BY_ALIAS)
    assert line_by_provider["cpu"].split()[2] == "available"
    for provider, cause in CAUSE_BY_PROVIDER.items():
        assert cause in run_rejected_command(run_command, working_directory, "--provider", provider)
        assert line_by_provider[provider].split()[2] == "unavailable"
        assert cause in line_by_provider[provider]
    assert ".so" in line_by_provider["cuda"].partition(";")[2]  # Only ONNX Runtime's log names the missing library.


@pytest.mark.parametrize("provider", ["dml", "NonexistentExecutionProvider"])
def test_missing_explicit_provider_exits_2_with_all_engines(run_command, working_directory, provider):
    message = run_rejected_command(run_command, working_directory, "-e", "all", "--provider", provider)
    assert "not in this onnxruntime wheel" in message


@pytest.mark.slow
def test_doctor_probes_every_engine(run_command):
    exit_code, report, _ = run_command("doctor")
    availability = {tuple(line.split()[:2]): line.split()[2] for line in report.partition("\n\n")[2].splitlines()}
    assert exit_code == 0
    for engine in ("onnxruntime", "torch", "torchscript", "torch2", "tensorflow", "tensorflow_xla"):
        assert availability[engine, "cpu"] == "available", engine
        assert availability[engine, "cuda"] == "unavailable", engine
    assert availability["triton", "server"] == "unavailable"
