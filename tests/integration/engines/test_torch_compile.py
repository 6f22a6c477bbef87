"""The torch.compile engine, `-e torch2`."""

import os

import pytest

from benchmark.core.config import Config
from benchmark.core.errors import Unavailable
from benchmark.engines.pytorch.compiled import Compiled


@pytest.mark.parametrize("shape_count", [2, pytest.param(10, marks=pytest.mark.slow)])
def test_every_shape_runs_compiled_code(run_benchmark, get_tiny_model, shape_count):
    """The engine treats a recompilation as an error, so `ok` means that none occurred during timing."""
    options = {"engines": "torch2", "sequence_lengths": range(1, shape_count + 1), "input_counts": 2}
    frame = run_benchmark(get_tiny_model("gpt2", n_layer=1), **options)
    assert frame.reason.tolist() == [""] * shape_count


@pytest.mark.slow
def test_int8_compiles_with_three_inputs_and_space_in_cache_path(run_benchmark, get_tiny_model):
    """With batch size 4 the pooler's input is a matrix of tokens, which matches one of Inductor's patterns."""
    options = {"precision": "int8", "input_counts": 3, "batch_sizes": 4, "onnx_dir": "l'été cache"}
    frame = run_benchmark(get_tiny_model("bert", num_hidden_layers=1), engines="torch2", **options)
    assert frame.reason.tolist() == [""]
    assert frame.relative_error[0] > 1e-4


def disable_dynamo():
    os.environ["TORCHDYNAMO_DISABLE"] = "1"


def test_eager_fallback_fails_row(run_benchmark, get_tiny_model, workers, monkeypatch):
    def start_worker_without_dynamo(*arguments, start_worker=workers.start_worker):
        worker = start_worker(*arguments)
        worker.call_function(disable_dynamo)
        return worker

    monkeypatch.setattr(workers, "start_worker", start_worker_without_dynamo)
    row = run_benchmark(get_tiny_model("gpt2", n_layer=1), engines="torch2", input_counts=2, sequence_lengths=1).iloc[0]
    assert row.status == "failed"
    assert "eager" in row.reason


def test_check_reports_missing_cpp_compiler(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(Unavailable, match=r"C\+\+ compiler"):
        Compiled.check(Config("m", "torch2"))
