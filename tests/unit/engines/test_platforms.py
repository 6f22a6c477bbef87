"""Device selection and measurement on macOS and Windows, with an AMD GPU, and in plans on a GPU."""

from types import SimpleNamespace

import psutil
import pynvml
import pytest

from benchmark.analysis.limits import Limits
from benchmark.analysis.recommend import make_decisions
from benchmark.core.config import Config
from benchmark.deploy.plan.combinations import measure_combinations
from benchmark.engines import entry
from benchmark.engines.onnxruntime.providers import COREML, CUDA, DML, MIGRAPHX, TENSORRT
from benchmark.execution.build import availability
from benchmark.execution.workers.manager import WorkerManager
from benchmark.grid import expand
from benchmark.grid.options import build_sweep
from benchmark.measure import gpu, memory, thermal
from tests.support.factories import make_row


def expand_configs_by_engine(**options):
    tasks = expand.expand_tasks_by_model([build_sweep({"models": ["m"], "triton_url": "127.0.0.1:1"} | options)])["m"]
    return {task.config.engine: task.config for task in tasks}


@pytest.mark.parametrize(
    ("system", "provider", "devices"),
    [("darwin", COREML, ["coreml", "mps", "mps", "cuda"]), ("win32", CUDA, ["cuda", "cuda", "cuda", "cuda"])],
)
def test_use_gpu_selects_platform_gpu_except_for_remote_engine(monkeypatch, system, provider, devices):
    monkeypatch.setattr(entry, "sys", SimpleNamespace(platform=system))
    engines = ["onnxruntime", "torch", "torch2", "triton"]
    configs = expand_configs_by_engine(engines=engines, use_gpu=True, tf32=True)
    assert [configs[engine].device for engine in engines] == devices
    assert configs["onnxruntime"].provider == provider
    for config in (configs["onnxruntime"], configs["torch2"]):
        assert config.cuda_graph == (config.device == "cuda")
        assert config.tf32 == (config.device == "cuda")


@pytest.mark.parametrize(
    ("provider", "device", "torch_device"),
    [(TENSORRT, "cuda", "cuda"), (DML, "dml", "cpu"), (MIGRAPHX, "migraphx", "cpu"), (COREML, "coreml", "cpu")],
)
def test_compiling_provider_gets_unfused_graph_and_no_cuda_graph(monkeypatch, provider, device, torch_device):
    monkeypatch.setattr(entry, "sys", SimpleNamespace(platform="linux"))
    configs = expand_configs_by_engine(
        engines=["onnxruntime", "torch"], provider=[provider], optimizer_info=["by_script"]
    )
    assert configs["onnxruntime"].device == device
    assert configs["onnxruntime"].optimizer == "no_opt"
    assert configs["onnxruntime"].cuda_graph is False
    assert configs["torch"].device == torch_device


@pytest.mark.parametrize(("system", "expected_mb"), [("darwin", 300), ("win32", 200)])
def test_peak_memory_is_read_as_bytes_on_macos_and_windows(monkeypatch, system, expected_mb):
    resource = pytest.importorskip("resource")
    monkeypatch.setattr(memory, "sys", SimpleNamespace(platform=system))
    monkeypatch.setattr(resource, "getrusage", lambda _: SimpleNamespace(ru_maxrss=300_000_000))
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: SimpleNamespace(peak_wset=200_000_000))
    assert memory.get_peak_memory_mb() == expected_mb


@pytest.mark.parametrize(("part_device", "parent_device", "parent_device_id"), [("cuda", "cuda", 1), ("dml", "cpu", 0)])
def test_plan_parent_model_uses_gpu_of_parts_if_torch_supports_it(part_device, parent_device, parent_device_id):
    def measure_setups(shapes_by_setup):
        return {(setup, shape): make_row() for setup, shapes in shapes_by_setup.items() for shape in shapes}

    [model_decision] = make_decisions([make_row()], Limits())
    part_row = make_row("onnxruntime", 1, component="encoder", device=part_device, device_id=1)
    part_decisions = make_decisions([part_row], Limits())
    setup = measure_combinations({0: (model_decision, part_decisions)}, Limits(), measure_setups)[0].setup
    assert setup.config.device == parent_device
    assert setup.config.device_id == parent_device_id
    [part] = setup.parts
    assert part.device == part_device
    assert part.device_id == 1


def test_thermal_state_omits_gpu_without_sensor_support(monkeypatch):
    def raise_not_supported(*_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    monkeypatch.setattr(gpu, "get_device_handles", lambda: ["gpu"])
    monkeypatch.setattr(pynvml, "nvmlDeviceGetTemperature", raise_not_supported)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCurrentClocksEventReasons", raise_not_supported)
    assert "gpus" not in thermal.read_thermal_state()


def test_availability_probes_engine_for_cuda_when_amd_driver_exists(monkeypatch, tmp_path):
    def get_availability_error():
        return availability.AvailabilityChecker(WorkerManager()).get_error(Config("m", "torch", "cuda"))

    probed_devices = []
    monkeypatch.setattr(availability, "get_driver_error", lambda: "no NVIDIA driver is installed")
    monkeypatch.setattr(availability, "AMD_DRIVER", tmp_path / "kfd")
    monkeypatch.setattr(
        availability.AvailabilityChecker, "probe_engine", lambda _, config: probed_devices.append(config.device)
    )
    assert "no NVIDIA driver" in str(get_availability_error())
    (tmp_path / "kfd").touch()
    assert get_availability_error() is None
    assert probed_devices == ["cuda"]
