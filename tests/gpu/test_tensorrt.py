"""ONNX Runtime's TensorRT provider and the TensorRT engine on a real GPU."""

import json

import pytest

from benchmark.engines.onnxruntime import providers
from exporters.cache.versions import get_library_version
from tests.support.engine_assertions import assert_all_ok

pytestmark = pytest.mark.gpu


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["bert", "whisper", "wav2vec2"])
def test_provider_matches_reference_and_builds_engines_once(
    run_benchmark, run_command, get_tiny_model, tmp_path, architecture
):
    if "tensorrt  available" not in run_command("doctor", "-e", "onnxruntime")[1]:
        pytest.skip("needs TensorRT")
    options = {"provider": ["tensorrt"], "precision": ["fp32", "fp16"], "sequence_lengths": [7, 16]}
    mtimes_by_run = []
    for _ in range(2):
        frame = run_benchmark([get_tiny_model(architecture)], onnx_dir=str(tmp_path), **options)
        assert_all_ok(frame)
        assert all(names.startswith(providers.TENSORRT) for names in frame.providers)
        mtimes_by_run.append({path: path.stat().st_mtime_ns for path in tmp_path.glob("compiled/tensorrt_*/*.engine")})
    assert mtimes_by_run[0] == mtimes_by_run[1]
    cache_keys = [json.loads(path.read_text())["key"] for path in tmp_path.glob("compiled/tensorrt_*/manifest.json")]
    assert len(cache_keys) == len(frame)


@pytest.mark.skipif(not get_library_version("tensorrt").startswith("11"), reason="needs the tensorrt extra")
@pytest.mark.parametrize("cuda_graph", [True, False])
def test_engine_matches_reference(run_benchmark, get_tiny_model, cuda_graph):
    grid = {"batch_sizes": [1, 3], "sequence_lengths": [7, 16], "input_counts": [3]}
    options = {"engines": "tensorrt", "precision": ["fp32", "fp16"], "disable_cuda_graph": not cuda_graph}
    frame = run_benchmark(get_tiny_model("bert"), use_gpu=True, **grid, **options)
    assert set(frame.reason) == {""}
    assert set(frame.cuda_graph_used) == {cuda_graph}
