"""The compiling providers (TensorRT, Core ML, DirectML and MIGraphX), simulated by CPU sessions under their names."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest

from benchmark.engines.onnxruntime import fixed_shape, runtime
from benchmark.engines.onnxruntime.providers import (
    CACHE_OPTION_BY_PROVIDER,
    COMPILING_PROVIDERS,
    COREML,
    CPU,
    MIGRAPHX,
    PROFILE_OPTIONS,
    TENSORRT,
)
from benchmark.engines.onnxruntime.session import open_session
from exporters.cache.store import MANIFEST_FILENAME
from tests.support.onnxruntime_jobs import make_config, make_job, save_graph

GRAPH = """
<ir_version: 10, opset_import: ["" : 21]>
split (float[batch_size, samples] x) => (float[batch_size, samples] y, float[count] magnitudes) {
    negated = Neg(x)
    softsign = Softsign(negated)
    y = Abs(softsign)
    unique = Unique(x)
    magnitudes = Abs(unique)
}
"""
SUBGRAPH_INPUTS = ("x", "softsign", "unique")
"""The input of each subgraph, if the provider supports neither Softsign nor Unique. The last is data-dependent."""
OPTIMIZATION_PROFILE = ",".join(f"{name}=x:1x1,softsign:1x1,unique:1" for name in PROFILE_OPTIONS)


@pytest.fixture
def provider_log(monkeypatch, tmp_path):
    """Make CPU sessions report any provider name and follow the TensorRT provider's rules for building engines.

    A subgraph is built at session creation if its input has a static shape or a profile, and otherwise at its first
    run. A profile that omits a dynamic input is rejected. An engine in the cache directory is not rebuilt.
    Shape inference on the graph that ONNX Runtime loaded determines which inputs are dynamic.
    """
    log = SimpleNamespace(builds=[], run_count=0)

    class FakeProviderSession(onnxruntime.InferenceSession):
        def __init__(self, graph, options, providers, **kwargs):
            self.provider_names = [name for name, _ in providers]
            self.primary_options = providers[0][1]
            options.optimized_model_filepath = str(tmp_path / "loaded.onnx")
            super().__init__(graph, options, providers=[CPU], **kwargs)
            self.dynamic_inputs = set(SUBGRAPH_INPUTS) - find_static_tensors(tmp_path / "loaded.onnx")
            if profile := self.primary_options.get("trt_profile_min_shapes"):
                self.dynamic_inputs -= {entry.partition(":")[0] for entry in profile.split(",")}
                if self.dynamic_inputs:
                    raise RuntimeError(f"no profile for {sorted(self.dynamic_inputs)}")
            self.build_engines(set(SUBGRAPH_INPUTS) - self.dynamic_inputs)

        def build_engines(self, input_names):
            cache_option = CACHE_OPTION_BY_PROVIDER.get(self.provider_names[0])
            if cache_option is None:
                return
            for input_name in sorted(input_names):
                engine_path = Path(self.primary_options[cache_option], f"{input_name}.engine")
                if not engine_path.exists():
                    engine_path.write_text("compiled")
                    log.builds.append(input_name)

        def run(self, *arguments):
            log.run_count += 1
            self.build_engines(self.dynamic_inputs)
            return super().run(*arguments)

        def get_providers(self):
            return self.provider_names

        def get_provider_graph_assignment_info(self):
            return [
                SimpleNamespace(ep_name=self.provider_names[0], get_nodes=subgraph.get_nodes)
                for subgraph in super().get_provider_graph_assignment_info()
            ]

    monkeypatch.setattr(onnxruntime, "InferenceSession", FakeProviderSession)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [*COMPILING_PROVIDERS, CPU])
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "")  # The engine sets this variable; monkeypatch restores it.
    return log


def find_static_tensors(model_path):
    graph = onnx.shape_inference.infer_shapes(onnx.load(model_path)).graph
    shapes = {value.name: value.type.tensor_type.shape.dim for value in [*graph.input, *graph.value_info]}
    return {name for name, axes in shapes.items() if axes and all(axis.dim_value for axis in axes)}


@pytest.fixture
def create_job(tmp_path):
    artifact = save_graph(GRAPH, tmp_path)
    return lambda provider, provider_options="": make_job(make_config(provider, provider_options), artifact)


def make_inputs(batch_size):
    return {"x": np.random.default_rng(0).random((batch_size, 5), np.float32)}


def open_fixed_shape_session(job, inputs):
    """Return the session for the shapes of `inputs`, and its compile cache directory."""
    settings = fixed_shape.FixedShapeGraph(job, inputs).prepare_settings()
    session = open_session(job.artifact, settings)
    return session, Path(settings.providers[0][1][CACHE_OPTION_BY_PROVIDER[job.config.provider]])


def read_manifest_stems(cache_directory):
    return {Path(name).stem for name in json.loads((cache_directory / MANIFEST_FILENAME).read_text())["files"]}


@pytest.mark.parametrize("provider", [TENSORRT, MIGRAPHX, COREML])
def test_every_subgraph_is_built_once_before_manifest_is_written(provider_log, create_job, provider):
    for _ in range(2):
        session, cache_directory = open_fixed_shape_session(create_job(provider), make_inputs(2))
        assert read_manifest_stems(cache_directory) == set(SUBGRAPH_INPUTS)
        session.run(None, make_inputs(2))
    assert session.dynamic_inputs == {"unique"}
    assert sorted(provider_log.builds) == sorted(SUBGRAPH_INPUTS)


def test_bind_builds_every_subgraph(provider_log, create_job):
    job = create_job(TENSORRT)
    runtime.OnnxRuntime(job).bind(make_inputs(2))
    [manifest] = job.scratch.glob(f"tensorrt_*/{MANIFEST_FILENAME}")
    assert read_manifest_stems(manifest.parent) == set(SUBGRAPH_INPUTS)


def test_optimization_profile_keeps_axes_dynamic_and_builds_once_for_all_shapes(provider_log, create_job):
    session, first_directory = open_fixed_shape_session(create_job(TENSORRT, OPTIMIZATION_PROFILE), make_inputs(2))
    _, second_directory = open_fixed_shape_session(create_job(TENSORRT, OPTIMIZATION_PROFILE), make_inputs(3))
    assert session.get_inputs()[0].shape == ["batch_size", "samples"]
    assert first_directory == second_directory
    assert sorted(provider_log.builds) == sorted(SUBGRAPH_INPUTS)
    assert provider_log.run_count == 0  # A first cell outside the profile's range would fail and discard the engine.


@pytest.mark.parametrize("provider", COMPILING_PROVIDERS)
def test_engine_opens_static_session_per_shape_and_reports_provider(provider_log, create_job, provider):
    engine = runtime.OnnxRuntime(create_job(provider))
    for batch_size in (2, 3):
        inputs = make_inputs(batch_size)
        engine.bind(inputs)
        engine.run()
        engine.synchronize()
        assert engine.session.get_inputs()[0].shape == [batch_size, 5]
        np.testing.assert_allclose(engine.outputs()[0], inputs["x"] / (1 + inputs["x"]), rtol=1e-6)
    metadata = engine.facts()
    assert metadata["providers"] == provider
    assert metadata["provider_share"] == 1
    assert "copies between host and device are timed too" in metadata["note"]


def test_metadata_reports_tensorrt_cuda_graph_and_unconfirmed_options(provider_log, create_job, monkeypatch):
    def get_metadata(provider, provider_options):
        engine = runtime.OnnxRuntime(create_job(provider, provider_options))
        engine.bind(make_inputs(2))
        return engine.facts()

    assert get_metadata(TENSORRT, "trt_cuda_graph_enable=True")["cuda_graph_used"]
    assert not get_metadata(TENSORRT, "")["cuda_graph_used"]
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["OtherExecutionProvider"])
    assert "does not confirm that it read speed" in get_metadata("OtherExecutionProvider", "speed=high")["note"]


@pytest.mark.parametrize(("system", "library"), [("linux", "libnvinfer.so.10"), ("win32", "nvinfer_10.dll")])
def test_cache_directory_depends_on_tensorrt_version(provider_log, create_job, monkeypatch, system, library):
    def get_cache_directory(version):
        libraries = {library: SimpleNamespace(getInferLibVersion=lambda: version)}
        monkeypatch.setattr(fixed_shape, "ctypes", SimpleNamespace(CDLL=libraries.__getitem__))
        return open_fixed_shape_session(create_job(TENSORRT), make_inputs(2))[1]

    monkeypatch.setattr(fixed_shape, "sys", SimpleNamespace(platform=system))
    cache_directory = get_cache_directory(101300)
    assert get_cache_directory(101300) == cache_directory
    assert get_cache_directory(101400) != cache_directory
