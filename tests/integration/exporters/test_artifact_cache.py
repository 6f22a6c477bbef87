"""The artifact cache with real checkpoints, and the identity of a checkpoint."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from exporters.data.built_in import CALIBRATION
from exporters.models import checkpoint
from exporters.onnx.steps import graph_steps
from exporters.spec import GraphSpec, ModelSpec
from tests.support import tiny_models


def test_checkpoint_identity_depends_on_contents_not_path_or_mtime(tmp_path, get_tiny_model):
    def get_identity(directory):
        return checkpoint.resolve_model(str(directory), checkpoint.HubOptions(), True, tmp_path / "hashes")[1]

    copy_directory = shutil.copytree(get_tiny_model("bert"), tmp_path / "copy")
    assert get_identity(copy_directory) == get_identity(get_tiny_model("bert"))

    weights_path = copy_directory / "model.safetensors"
    stat = weights_path.stat()
    tiny_models.save_model("bert", copy_directory, seed=1)
    os.utime(weights_path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert get_identity(copy_directory) != get_identity(get_tiny_model("bert"))


def test_concurrent_runs_rebuild_truncated_graph(run_benchmark, get_tiny_model, working_directory, onnx_dir):
    graph_path = Path(run_benchmark(get_tiny_model("bert")).artifact[0])
    original_bytes = graph_path.read_bytes()
    graph_path.write_bytes(original_bytes[:100])
    flags = ["-m", get_tiny_model("bert"), "-s", "8", "-t", "2", "--onnx_dir", onnx_dir, "-d", "both.csv"]
    processes = [subprocess.Popen([sys.executable, "-m", "benchmark", *flags]) for _ in range(2)]
    assert [process.wait() for process in processes] == [0, 0]
    assert len(graph_path.read_bytes()) == len(original_bytes)
    assert len((working_directory / "both.csv").read_text().splitlines()) == 3


def test_resolve_model_downloads_tokenizer_missing_from_cached_snapshot(tmp_path, get_tiny_model, monkeypatch):
    snapshot_directory = shutil.copytree(get_tiny_model("bert"), tmp_path / "commit")

    def get_step_name():
        spec = ModelSpec("org/name", str(snapshot_directory), "revision")
        return graph_steps(spec, GraphSpec(), CALIBRATION)[-1].name

    def download_tokenizer(name, hub, include_weights):
        (tmp_path / hub.revision / "vocab.txt").touch()

    monkeypatch.setattr(checkpoint, "_find_cached_snapshot", lambda *_: snapshot_directory)
    name_without_tokenizer = get_step_name()
    monkeypatch.setattr(checkpoint, "_download_model", download_tokenizer)
    directory, identity = checkpoint.resolve_model("org/name", checkpoint.HubOptions(), True, tmp_path)
    assert directory == snapshot_directory
    assert identity == "commit"
    assert get_step_name() != name_without_tokenizer
