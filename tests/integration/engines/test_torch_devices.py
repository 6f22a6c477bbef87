"""The PyTorch engines on CUDA and MPS. torch is real; only the calls that need a driver are redirected."""

import json
import os
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from torch._dynamo.utils import counters
from torch.autograd import DeviceType
from torch.autograd.profiler_util import FunctionEvent
from torch.overrides import TorchFunctionMode

from benchmark.core.config import TOLERANCES, Config
from benchmark.core.errors import Unavailable
from benchmark.deploy.plan.settings_scope import EngineSettingsScope
from benchmark.engines.base import Job
from benchmark.engines.pytorch import compiled
from benchmark.engines.registry import load_engine_class
from exporters.models import loading
from exporters.spec import ModelSpec, Shape, Unsupported

pytestmark = pytest.mark.skipif(torch.accelerator.is_available(), reason="needs a host where torch has no device")

DEVICES = [("cuda", 1), ("mps", 0)]
RECORDED_COUNTER = "cudagraph_recorded_non_static_inputs"


class DeviceRedirectMode(TorchFunctionMode):
    """Replaces every CUDA or MPS device argument with `target_device`, and records the requested devices."""

    def __init__(self, target_device="cpu"):
        super().__init__()
        self.target_device = torch.device(target_device)
        self.requested_devices = set()

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        keywords = {name: self.replace_device(value) for name, value in (keywords or {}).items()}
        return function(*map(self.replace_device, arguments), **keywords)

    def replace_device(self, value):
        if isinstance(value, torch.device) and value.type in ("cuda", "mps"):
            self.requested_devices.add(value)
            return self.target_device
        return value


@pytest.fixture
def fake_driver(monkeypatch):
    """Mock the calls below torch's Python layer, which still validates each device argument."""
    state = SimpleNamespace(device_type="cuda", current_index=0, synchronized_indices=[])

    def set_device(index):
        state.current_index = index

    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda *_, **__: torch.device(state.device_type))
    monkeypatch.setattr(torch._C, "_accelerator_synchronizeDevice", state.synchronized_indices.append)
    monkeypatch.setattr(torch._C, "_cuda_setDevice", set_device, raising=False)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: state.current_index)
    return state


@pytest.fixture
def create_job(get_tiny_model, tmp_path, fake_driver):
    """A Job factory. Teardown restores the process-wide settings that the engines changed."""

    def make_job(engine, device="cuda", device_id=0, **overrides):
        fake_driver.device_type = device
        spec = ModelSpec("bert", get_tiny_model("bert", num_hidden_layers=1), "", input_count=2)
        config = Config("bert", engine, device, device_id=device_id, **overrides)
        return Job(config, spec, None, ("last_hidden_state", "pooler_output"), (), tmp_path)

    with mock.patch.dict(os.environ), EngineSettingsScope([Config("bert", "torch2")]).capture_changes():
        yield make_job


def create_engine(job):
    return load_engine_class(job.config.engine)(job)


def create_engine_on_cpu(job):
    with DeviceRedirectMode():
        return create_engine(job)


def create_bound_engine_on_cpu(job):
    with DeviceRedirectMode():
        engine = create_engine(job)
        engine.bind(engine.wrapper.make_inputs(Shape(1, 8)))
    return engine


@pytest.mark.parametrize(("device", "index"), DEVICES)
def test_check_raises_unavailable_for_missing_device(device, index):
    with pytest.raises(Unavailable, match=f"cannot use {device}:{index}: it needs a GPU"):
        load_engine_class("torch").check(Config("m", "torch", device, device_id=index))


def test_check_rejects_device_id_on_mps():
    with pytest.raises(Unavailable, match="omit --device_id"):
        load_engine_class("torch").check(Config("m", "torch", "mps", device_id=1))


@pytest.mark.parametrize("device", ["cuda", "mps"])
@pytest.mark.parametrize(("precision", "message"), [("int8", "on the CPU only"), ("int4", "-e onnxruntime")])
def test_check_rejects_integer_precisions_on_gpu(device, precision, message):
    with DeviceRedirectMode(), pytest.raises(Unsupported, match=message):
        load_engine_class("torch").check(Config("m", "torch", device, precision))


def test_torch_compile_on_cuda_requires_triton():
    with DeviceRedirectMode(), pytest.raises(Unavailable, match="needs the triton package"):
        compiled.Compiled.check(Config("m", "torch2", "cuda"))


@pytest.mark.parametrize(("device", "index"), DEVICES)
def test_weights_and_inputs_move_to_synchronized_device(create_job, fake_driver, device, index):
    """The GPU is redirected to the meta device, so any tensor that remains on the CPU is detected."""
    job = create_job("torch", device, index, precision="fp16")
    with DeviceRedirectMode("meta") as redirect_mode:
        engine = create_engine(replace(job, model=replace(job.model, input_count=1)))
        engine.bind(engine.wrapper.make_inputs(Shape(2, 8)))
    engine.run()
    engine.synchronize()
    tensors = [*engine.wrapper.parameters(), *engine.wrapper.buffers(), *engine.arguments, *engine.result]
    assert redirect_mode.requested_devices == {torch.device(device, index)}
    assert {tensor.device.type for tensor in tensors} == {"meta"}
    assert {tensor.dtype for tensor in tensors} == {torch.float16, torch.int64}
    assert fake_driver.current_index == index
    assert fake_driver.synchronized_indices == [index]
    assert engine.facts()["providers"] == "meta"  # The outputs' actual device, not the requested one.


@pytest.mark.parametrize(("engine_name", "precision"), [("torch", "bf16"), ("torchscript", "fp16")])
def test_device_outputs_are_returned_as_fp32_arrays(create_job, fake_driver, engine_name, precision):
    job = create_job(engine_name, precision=precision)
    reference = loading.load_model(job.model)
    inputs = reference.make_inputs(Shape(2, 8), padded=True)
    with DeviceRedirectMode():
        outputs = create_engine(job).run_inference(inputs)
    assert fake_driver.synchronized_indices == [0]
    for name, expected in reference.compute_outputs(inputs).items():
        assert outputs[name].dtype == np.float32
        relative_error = np.linalg.norm(outputs[name] - expected) / np.linalg.norm(expected)
        assert TOLERANCES["fp32"] < relative_error < TOLERANCES[precision]


@pytest.mark.parametrize("tf32", [False, True])
def test_settings_scope_applies_device_and_tf32_only_while_active(create_job, fake_driver, tf32):
    def get_settings():
        return {
            "device_index": fake_driver.current_index,
            "matmul_tf32": torch.backends.cuda.matmul.allow_tf32,
            "cudnn_tf32": torch.backends.cudnn.allow_tf32,
        }

    job = create_job("torch", device_id=1, tf32=tf32)
    original_settings = get_settings()
    scope = EngineSettingsScope([job.config])
    with scope.capture_changes():
        create_engine_on_cpu(job)
    assert get_settings() == original_settings
    with scope.apply_values():
        assert get_settings() == {"device_index": 1, "matmul_tf32": tf32, "cudnn_tf32": tf32}
    assert get_settings() == original_settings


def test_cuda_profile_attributes_kernel_time_to_operators(create_job, monkeypatch, tmp_path):
    def add_kernel_events(profiler):
        """Simulate CUPTI: add a 250-microsecond kernel per linear layer, to its operator and as a separate event."""
        events = profiler.events()
        for event in [event for event in events if event.name == "aten::addmm"]:
            event.use_device = "cuda"
            event.append_kernel("gemm", 0, 250)
            events.append(FunctionEvent(0, "gemm", 0, 0, 250, stack=[], use_device="cuda", device_type=DeviceType.CUDA))
        return events.key_averages()

    monkeypatch.setattr(torch.profiler.profile, "key_averages", add_kernel_events)
    engine = create_bound_engine_on_cpu(create_job("torch"))
    timings = engine.profile_operators(2, tmp_path / "trace.json")
    linear_count = sum(isinstance(module, torch.nn.Linear) for module in engine.wrapper.modules())
    assert [timing for timing in timings if timing[2]] == [("aten::addmm", "cuda", 2 * linear_count * 0.25)]
    assert json.loads((tmp_path / "trace.json").read_bytes())["traceEvents"]


@pytest.mark.parametrize(("device", "message"), [("cuda", "no GPU times"), ("mps", "does not support MPS")])
def test_profile_is_unsupported_when_only_launch_times_exist(create_job, tmp_path, device, message):
    with pytest.raises(Unsupported, match=message):
        create_bound_engine_on_cpu(create_job("torch", device)).profile_operators(1, tmp_path / "trace.json")


@pytest.mark.parametrize(
    ("counter_names", "expects_cuda_graph"),
    [([RECORDED_COUNTER], True), ([], False), ([RECORDED_COUNTER, "cudagraph_skips"], False)],
)
def test_torch_compile_reports_cuda_graph_only_if_recorded(create_job, monkeypatch, counter_names, expects_cuda_graph):
    """Dynamo is real. The fake backend updates the counters at the second call, where Inductor records its graph."""
    calls = []

    def compile_graph(graph, _):
        assert torch._inductor.config.triton.cudagraphs

        def run_graph(*arguments):
            calls.append(arguments)
            if len(calls) == 2:
                counters["inductor"].update(counter_names)
            return graph(*arguments)

        return run_graph

    real_compile = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda module, **options: real_compile(module, backend=compile_graph, **options)
    )
    torch.compiler.reset()
    engine = create_engine_on_cpu(create_job("torch2", cuda_graph=True))
    engine.session.device = torch.device("cpu")
    engine.bind(engine.wrapper.make_inputs(Shape(1, 8)))
    assert len(calls) == 3  # Warm-up, recording and replay all precede the first timed call.
    engine.run()
    assert engine.facts()["cuda_graph_used"] is expects_cuda_graph


def test_installed_inductor_increments_counters_that_engine_reads():
    inductor_directory = Path(torch._inductor.__file__).parent
    assert f'counters["inductor"]["{RECORDED_COUNTER}"] +=' in (inductor_directory / "cudagraph_trees.py").read_text()
    assert 'counters["inductor"]["cudagraph_skips"] +=' in (inductor_directory / "cudagraph_utils.py").read_text()
