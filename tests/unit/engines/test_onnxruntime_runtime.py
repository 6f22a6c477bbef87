"""The ONNX Runtime engine on a small graph. Its fixed-shape sessions run on the CPU, so no accelerator is needed."""

import json
import os
import runpy
from collections import Counter
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import onnxruntime
import pytest

from benchmark.core.errors import Unavailable
from benchmark.engines.onnxruntime import fixed_shape, providers, runtime
from benchmark.engines.onnxruntime.diagnostics import extract_root_cause
from benchmark.engines.onnxruntime.entry import BUNDLER
from benchmark.engines.onnxruntime.providers import COREML, CPU, CUDA, MIGRAPHX, TENSORRT
from benchmark.engines.onnxruntime.session import open_session
from benchmark.engines.onnxruntime.settings import build_session_settings, write_bundle
from exporters.cache import prune
from exporters.spec import Unsupported
from tests.support.onnxruntime_jobs import make_config, make_job, save_graph

GRAPH = """
<ir_version: 10, opset_import: ["" : 21]>
sum (float[batch_size, samples] x, float[3] bias, float[batch_size] unused) => (float[batch_size, samples] y) {
    size = Shape(x)
    total = ReduceSum(bias)
    expanded = Expand(total, size)
    y = Add(x, expanded)
}
"""


@pytest.fixture
def artifact(tmp_path):
    return save_graph(GRAPH, tmp_path)


def make_inputs(batch_size, sample_count, seed=0):
    rng = np.random.default_rng(seed)
    shapes = {"x": (batch_size, sample_count), "bias": 3, "unused": batch_size}
    return {name: rng.random(shape, np.float32) for name, shape in shapes.items()}


def assert_correct_output(engine, inputs):
    engine.bind(inputs)
    engine.run()
    engine.synchronize()
    np.testing.assert_allclose(engine.outputs()[0], inputs["x"] + inputs["bias"].sum(), rtol=1e-6)


@pytest.mark.parametrize("overrides", [{}, {"io_binding": False}, {"cuda_graph": True}])
def test_every_binding_mode_handles_new_values_and_shapes(artifact, overrides):
    engine = runtime.OnnxRuntime(make_job(make_config(CPU, **{"io_binding": True} | overrides), artifact))
    for seed, shape in enumerate([(2, 5), (2, 5), (1, 9), (2, 5)]):
        assert_correct_output(engine, make_inputs(*shape, seed))
    assert ("Shape" in engine.operator_placement[CPU]) != engine.has_session_per_shape


def test_capture_error_becomes_note_and_other_errors_propagate(artifact):
    class FailingCaptureEngine(runtime.OnnxRuntime):
        error_message = "[ONNXRuntimeError] : 1 : FAIL : This session cannot use the graph capture feature"

        def create_session(self):
            if self.uses_cuda_graph:
                raise RuntimeError(self.error_message)
            return super().create_session()

    engine = FailingCaptureEngine(make_job(make_config(CPU, io_binding=True, cuda_graph=True), artifact))
    assert_correct_output(engine, make_inputs(2, 5))
    assert not engine.facts()["cuda_graph_used"]
    assert engine.facts()["note"] == "no CUDA graph: This session cannot use the graph capture feature"
    engine.error_message = "Failed to allocate memory"
    with pytest.raises(RuntimeError, match="allocate"):
        engine.bind(make_inputs(3, 5))


def test_cpu_fallback_is_rejected_or_reported(artifact, monkeypatch):
    def load_engine(**counts_by_alias):
        placement = {providers.PROVIDERS_BY_ALIAS[alias]: Counter(counts) for alias, counts in counts_by_alias.items()}
        monkeypatch.setattr(runtime, "get_operator_placement", lambda _: placement)
        return runtime.OnnxRuntime(make_job(make_config(CUDA, io_binding=True), artifact))

    monkeypatch.setattr(runtime, "open_session", lambda graph, *_: onnxruntime.InferenceSession(graph, providers=[CPU]))
    with pytest.raises(Unsupported, match="was assigned none"):
        load_engine(cpu={"Add": 1})
    with pytest.raises(Unsupported, match="no fp32 kernel for Conv"):
        load_engine(cuda={"MatMul": 3}, cpu={"Conv": 1})
    metadata = load_engine(cuda={"MatMul": 3}, cpu={"MatMul": 1}).facts()
    assert metadata["provider_share"] == 0.75
    assert metadata["note"] == "some MatMul ran on the CPU"


@pytest.mark.parametrize("provider", [TENSORRT, MIGRAPHX, COREML])
def test_compiled_model_is_cached_until_a_dependency_changes(artifact, monkeypatch, provider):
    cache_option = providers.CACHE_OPTION_BY_PROVIDER[provider]
    builds = []

    def compile_into_cache(graph, settings):
        builds.append(settings)
        Path(settings.providers[0][1][cache_option], "model.engine").write_text("compiled")
        return onnxruntime.InferenceSession(graph, providers=[CPU])

    def prepare_cache_directory(batch_size=2, **overrides):
        job = make_job(make_config(provider, **overrides), artifact)
        graph = fixed_shape.FixedShapeGraph(job, make_inputs(batch_size, 5))
        assert list(graph.input_shapes) == ["x", "unused"]
        return Path(graph.prepare_settings().providers[0][1][cache_option])

    monkeypatch.setattr(fixed_shape, "open_session", compile_into_cache)
    first_directory = prepare_cache_directory()
    assert prepare_cache_directory() == first_directory
    assert len(builds) == 1
    (first_directory / "model.engine").write_text("bad")
    assert (prepare_cache_directory() / "model.engine").read_text() == "compiled"
    directories = {first_directory, prepare_cache_directory(batch_size=3), prepare_cache_directory(tf32=True)}
    artifact.write_bytes(artifact.read_bytes())  # Simulates --overwrite.
    directories.add(prepare_cache_directory())
    assert len(directories) == 4
    assert {entry.directory for entry in prune.iter_cache_entries(artifact.parent)} == directories


@pytest.mark.parametrize(
    ("message", "log", "expected"),
    [
        ("fell back", "with error: libcudnn.so.9: cannot open shared object file: No", "libcudnn.so.9 was not found"),
        (
            'Error loading "a.dll" which depends on "cublas64_13.dll" which is missing.',
            "",
            "cublas64_13.dll was not found",
        ),
        ("cuda_call.cc:129 bool f() CUDA failure 100: no device ; GPU=-1", "", "CUDA failure 100: no device"),
    ],
)
def test_extract_root_cause_parses_error_and_log(message, log, expected):
    assert extract_root_cause(RuntimeError(message), log) == expected


def test_fast_math_sets_session_option_and_requires_arm(artifact, monkeypatch):
    config = make_config(CPU, fast_math=True)
    options = open_session(artifact, build_session_settings(config)).get_session_options()
    assert options.get_session_config_entry("mlas.enable_gemm_fastmath_arm64_bfloat16") == "1"
    monkeypatch.setattr(runtime.platform, "machine", lambda: "x86_64")
    with pytest.raises(Unavailable, match="Arm CPU"):
        runtime.OnnxRuntime.check(config)


def test_bundle_opens_session_with_settings_of_engine(artifact, tmp_path, monkeypatch):
    opened_sessions = []

    def record_session(graph, options, providers, **_):
        environment_value = os.environ.pop("ORT_MIN_SEQ_LEN_EFFICIENT_ATTENTION_FP32", None)
        entry_value = options.get_session_config_entry("session.force_spinning_stop")
        opened_sessions.append((providers, options.intra_op_num_threads, entry_value, environment_value))
        return mock.Mock(get_providers=lambda: [CUDA], get_inputs=list)

    monkeypatch.setattr(onnxruntime, "InferenceSession", record_session)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA, CPU])
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: None)
    monkeypatch.setattr(runtime, "get_operator_placement", lambda _: {CUDA: Counter()})
    config = make_config(CUDA, "prefer_nhwc=1", precision="bf16", threads=3, component="encoder")
    job = replace(make_job(config, artifact), model=SimpleNamespace(stage=""))
    runtime.OnnxRuntime(job)
    bundle_settings = json.loads(json.dumps(write_bundle(job, tmp_path / "bundle")))
    runpy.run_path(str(BUNDLER.runtime))["load"](tmp_path / "bundle", bundle_settings | {"outputs": ["y"]})
    expected_providers = [(CUDA, {"device_id": "0", "use_tf32": "0", "prefer_nhwc": "1"}), (CPU, {})]
    assert opened_sessions == [(expected_providers, 3, "1", "0")] * 2
