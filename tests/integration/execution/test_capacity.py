"""A model that cannot fit is refused before any long step, and one that fits is not."""

import contextlib
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub.utils import filter_repo_objects

from benchmark.execution.build import capacity
from benchmark.execution.build.artifacts import ArtifactResolver
from benchmark.execution.workers.failures import WorkerError
from benchmark.grid.expand import expand_tasks
from benchmark.grid.options import build_sweep
from exporters.models import identity
from perf.seeded_llama import LLAMA_1B, LLAMA_8B

GB = 10**9


@pytest.fixture
def set_available(monkeypatch):
    def set_available_bytes(memory=1000 * GB, disk=1000 * GB, gpu=1000 * GB):
        monkeypatch.setattr(capacity.available_memory, "get_available_bytes", lambda: memory)
        monkeypatch.setattr(ArtifactResolver, "get_build_worker_bytes", lambda _: 0)
        monkeypatch.setattr(capacity.gpu, "get_max_free_bytes", lambda: gpu)
        monkeypatch.setattr(capacity.shutil, "disk_usage", lambda _: SimpleNamespace(free=disk))

    return set_available_bytes


def write_config(model_directory, config):
    model_directory.mkdir(exist_ok=True)
    (model_directory / "config.json").write_text(json.dumps({"model_type": "llama", "dtype": "bfloat16"} | config))
    return str(model_directory)


def test_run_refuses_local_model_before_hashing_its_weights(run_benchmark, tmp_path, set_available, monkeypatch):
    model_directory = write_config(tmp_path / "local_8b", LLAMA_8B)
    (tmp_path / "local_8b" / "model.safetensors").touch()
    hashed_names = []
    monkeypatch.setattr(identity, "hash_files", lambda _, files, __: str(hashed_names.extend(files)))
    set_available(memory=16 * GB)
    [row] = run_benchmark(model_directory, generate=4).itertuples()
    assert row.status == "failed"
    assert "8,030,261,248 parameters" in row.reason  # The count on the model card.
    assert "32.1 GB of host memory to load in fp32, and 16.0 GB is available" in row.reason
    assert [path.name for path in hashed_names] == ["config.json"]


def test_run_refuses_hub_model_before_downloading_its_weights(run_benchmark, tmp_path, set_available, monkeypatch):
    snapshot_directory, downloaded_names = write_config(tmp_path / "commit", LLAMA_1B), []

    def download_snapshot(name, allow_patterns, **_):
        downloaded_names.extend(
            filter_repo_objects(["config.json", "model.safetensors"], allow_patterns=allow_patterns)
        )
        return snapshot_directory

    monkeypatch.setattr("huggingface_hub.snapshot_download", download_snapshot)
    set_available(disk=12 * GB)
    [row] = run_benchmark("owner/llama", generate=4, precision="int8", cache_dir=str(tmp_path)).itertuples()
    assert "1,235,814,400 parameters" in row.reason
    assert "13.6 GB of disk space for its download and its artifacts, and 12.0 GB is available" in row.reason
    assert downloaded_names == ["config.json"]


def test_capacity_checker_counts_precision_and_forced_layers(tmp_path, workers, set_available):
    options = {"models": write_config(tmp_path / "model", LLAMA_8B), "random_weights": True, "generate": 4}
    options |= {"use_gpu": True, "onnx_dir": str(tmp_path / "cache")}
    with contextlib.closing(ArtifactResolver(workers, lambda _: None)) as resolver:

        def check_task(**overrides):
            [task] = expand_tasks([build_sweep(options | overrides)])
            capacity.CapacityChecker(resolver).check_before_loading(task)

        set_available(gpu=12 * GB)
        with pytest.raises(WorkerError, match=r"16\.1 GB of GPU memory in fp16, and 12\.0 GB is available"):
            check_task(precision="fp16")
        check_task(precision="int4")
        check_task(precision="fp16", batch_sizes=0)
        set_available(memory=8 * GB)
        check_task(force_num_layers=2)


def test_run_needs_capacity_only_for_artifacts_that_are_not_cached(run_benchmark, get_tiny_model, set_available):
    model_directory = get_tiny_model("bert")
    [row] = run_benchmark(model_directory, precision="int8").itertuples()
    fp32_bytes = Path(model_directory, "model.safetensors").stat().st_size
    set_available(memory=fp32_bytes / 2, disk=0)
    assert run_benchmark(model_directory, precision="int8").status.tolist() == ["ok"]

    shutil.rmtree(Path(row.artifact).parent)
    [row] = run_benchmark(model_directory, precision="int8").itertuples()
    assert "disk space for its artifacts, and 0.0 MB is available" in row.reason
    assert "host memory" not in row.reason
