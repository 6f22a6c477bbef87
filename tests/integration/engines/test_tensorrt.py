"""The TensorRT engine on tests/support/fake_tensorrt. tests/gpu/test_tensorrt.py runs it on a real GPU."""

import importlib.util
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import benchmark
from tests.support import fake_cuda
from tests.support.fake_cuda import build
from tests.support.paths import ROOT

FAKE_TENSORRT_DIRECTORY = ROOT / "tests/support/fake_tensorrt"
BINDINGS_SPEC = importlib.util.find_spec("tensorrt_bindings")
requires_linux_x86 = pytest.mark.skipif(
    not BINDINGS_SPEC or not build.get_provider_path().is_file(), reason="needs Linux on x86"
)

FAULT_INJECTION_SCRIPT = """
import json, os, sys
from pathlib import Path
import numpy as np
from benchmark.core.config import Config
from benchmark.engines.base import Job
from benchmark.engines.tensorrt.runtime import TensorRt

def run_engine(fault, length, **overrides):
    os.environ["FAKE_TENSORRT_FAULT"] = fault
    config = Config("m", "tensorrt", "cuda", **{"cuda_graph": True} | overrides)
    try:
        TensorRt.check(config)
        engine = TensorRt(Job(config, None, Path(sys.argv[1]), ("last_hidden_state",), (), Path("compiled").resolve()))
        outputs = engine.run_inference({name: np.ones((1, length), int) for name in ("input_ids", "attention_mask")})
        return f"{outputs['last_hidden_state'].shape} {engine.facts()}"
    except Exception as error:
        return f"{type(error).__name__}: {error}"

results = {fault: run_engine(fault, 3) for fault in ("start", "parse", "build", "load", "shape", "capture")}
results |= {"device": run_engine("", 3, device_id=1), "no_fault": run_engine("", 5, cuda_graph=False, tf32=True)}
os.environ["FAKE_TENSORRT_OUT_OF_MEMORY"] = "1"
results["memory"] = run_engine("build", 6)
print(json.dumps(results))
"""

API_CONFORMANCE_SCRIPT = """
import enum, inspect, re, sys
import tensorrt_bindings
from cuda.bindings import runtime

for name in [name for name in sys.modules if name.split(".")[0] == "cuda"]:
    del sys.modules[name]
sys.path.insert(0, sys.argv[1])
import tensorrt

def assert_api_subset(fake_namespace, real_namespace):
    for name, fake_member in vars(fake_namespace).items():
        if name.startswith("_") or inspect.ismodule(fake_member) or name == "SimpleNamespace":
            continue
        real_member = getattr(real_namespace, name)
        if isinstance(fake_member, enum.EnumType):
            assert set(fake_member.__members__) <= set(real_member.__members__), name
        elif inspect.isclass(fake_member):
            assert_api_subset(fake_member, real_member)
        elif inspect.isfunction(fake_member) and name not in ("desc", "nptype"):
            signature = re.search(rf"{name}\\((?!\\*)(.*?)\\)( ->|$)", real_member.__doc__, re.MULTILINE)[1]
            parameters = list(inspect.signature(fake_member).parameters)
            required = [parameter for parameter in signature.split(", ") if parameter and " = " not in parameter]
            assert len(required) <= len(parameters), (name, signature)
            assert all(parameter in signature for parameter in parameters), (name, signature)
        print(name)

assert_api_subset(tensorrt, tensorrt_bindings)
assert_api_subset(tensorrt._cudart, runtime)
"""


@pytest.fixture
def run_python(tmp_path):
    """Run Python on the fake TensorRT. Return the completed process and the events that the fake logged."""

    def run_process(*arguments):
        log_path = tmp_path / "tensorrt.log"
        log_path.write_text("")
        python_path = os.pathsep.join([str(FAKE_TENSORRT_DIRECTORY), os.environ["PYTHONPATH"]])
        environment = fake_cuda.get_environment() | {"PYTHONPATH": python_path, "FAKE_TENSORRT_LOG": str(log_path)}
        command = [sys.executable, *map(str, arguments)]
        process = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert process.returncode == 0, process.stdout + process.stderr
        return process, log_path.read_text().splitlines()

    return run_process


def test_engine_is_unsupported_on_cpu_but_graph_builds_without_gpu(run_benchmark, get_tiny_model):
    model_directory = get_tiny_model("bert")
    [row] = run_benchmark(model_directory, engines="tensorrt").itertuples()
    assert row.status == "unsupported"
    assert "NVIDIA GPU only" in row.reason
    frame = run_benchmark(model_directory, engines="tensorrt", use_gpu=True, batch_sizes=0, precision="fp16")
    [row] = frame.itertuples()
    assert row.status == "ok"
    assert row.attention_fused == 0


@requires_linux_x86
def test_engines_are_built_once_and_replayed_and_faults_report_cause(
    run_python, run_benchmark, get_tiny_model, onnx_dir, tmp_path
):
    model_directory = get_tiny_model("bert")
    options = {"engines": "tensorrt", "use_gpu": True, "precision": ["fp32", "fp16"], "input_counts": 2}
    run_benchmark(model_directory, batch_sizes=0, **options)
    flags = f"-g -e tensorrt -p fp32 fp16 int8 -i 2 -s 4 8 -t 4 --rounds 2 -n 1 --output_dir gpu --onnx_dir {onnx_dir}"
    _, events = run_python("-m", "benchmark", "-m", model_directory, *flags.split())
    frame = benchmark.load(tmp_path / "gpu")
    measured_rows = frame[frame.precision != "int8"]
    assert frame.status.tolist() == ["ok"] * 4 + ["unsupported"] * 2
    assert set(measured_rows.providers) == {"TensorRT"}
    assert set(measured_rows.cuda_graph_used) == {True}
    assert (measured_rows.relative_error > 1e-5).tolist() == [False, False, True, True]
    assert events.count("build") == 4
    assert set(events) == {"build", "replay"}

    process, events = run_python("-c", FAULT_INJECTION_SCRIPT, measured_rows.artifact.iloc[0])
    results = json.loads(process.stdout)
    assert results.pop("no_fault").startswith(
        "(1, 5, 32) {'providers': 'TensorRT', 'cuda_graph_used': False, 'note': ''"
    )
    assert re.match(r"\(1, 3, 32\) .*False, 'note': 'no CUDA graph: .* fault in capture", results.pop("capture"))
    assert results == {
        "start": "Unavailable: TensorRT cannot use GPU 0: injected fault in start",
        "device": "Unavailable: TensorRT cannot use GPU 1: CUDA error: invalid device ordinal",
        "parse": "Unsupported: TensorRT cannot read this graph: no importer for this operator",
        "build": "RuntimeError: TensorRT could not build an engine: injected fault in build",
        "memory": "RuntimeError: TensorRT could not build an engine: Error Code 2: OutOfMemory",
        "load": "RuntimeError: TensorRT could not load its engine: injected fault in load",
        "shape": "Unsupported: the shape of input_ids depends on the inputs' values, so it has no fixed buffer",
    }
    assert events == ["build", "build with TF32"]


@requires_linux_x86
def test_fake_api_is_subset_of_nvidia_bindings(tmp_path):
    """The real bindings are imported over no-op stub libraries."""
    bindings_path = Path(BINDINGS_SPEC.origin).with_name("tensorrt.so")
    undefined_symbols = subprocess.check_output(["nm", "--dynamic", "--undefined-only", bindings_path], text=True)
    function_names = re.findall(r" U ((?:create|get|init)\w+)\n", undefined_symbols)
    stub_source = "".join(f"long {name}() {{ return 0; }}\n" for name in function_names)
    for library in ("nvinfer", "nvinfer_plugin", "nvonnxparser"):
        command = ["gcc", "-shared", "-fPIC", "-x", "c", "-", "-o", tmp_path / f"lib{library}.so.11"]
        subprocess.run(command, input=stub_source, text=True, check=True)
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    command = [sys.executable, "-c", API_CONFORMANCE_SCRIPT, FAKE_TENSORRT_DIRECTORY]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert {"execute_async_v3", "cudaGraphInstantiate", "Severity"} <= set(process.stdout.split())
