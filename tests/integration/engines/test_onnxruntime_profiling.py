"""The attribution of a worker's time to GPU operators and to loading."""

import itertools
import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import onnx
import pytest
import torch

from benchmark.core.config import Config
from benchmark.engines.base import Job
from benchmark.engines.onnxruntime import profiling, runtime
from benchmark.engines.onnxruntime.providers import CPU, CUDA, DML
from benchmark.execution.workers import cell_runner
from benchmark.measure import timing
from exporters.cache.store import Artifact
from exporters.data import examples
from exporters.spec import Unsupported
from tests.support.paths import FIXTURES

TRACE = json.loads((FIXTURES / "cuda_trace.json").read_text())
"""The first operators of BERT, recorded on an H100."""
OPERATOR_EVENTS = [event for event in TRACE if event["cat"] == "Node"]
CUDA_EVENTS = [event for event in TRACE if event["cat"] != "Node"]
GRAPH = '<ir_version: 10, opset_import: ["" : 21]> copy (float[size] x) => (float[size] y) { y = Abs(x) }'


def sum_microseconds(operator_times, operator):
    return sum(1000 * duration_ms for name, _, duration_ms in operator_times if name == operator)


def test_gpu_operator_time_counts_kernels_and_not_launches():
    operator_times = profiling.compute_gpu_operator_times(OPERATOR_EVENTS, CUDA_EVENTS)
    assert sum_microseconds(operator_times, "Attention") == pytest.approx(5.024 + 1.76 + 0.864 + 6.528)
    assert sum_microseconds(operator_times, "MatMul") == pytest.approx(4.096 + 4.928 + 7.233)
    assert {provider for _, provider, _ in operator_times} == {CUDA}


def test_delayed_kernel_is_attributed_to_operator_that_launched_it():
    delayed_events = [
        event | {"ts": event["ts"] + 5000} if event["cat"] == "kernel" else event for event in CUDA_EVENTS
    ]
    expected = profiling.compute_gpu_operator_times(OPERATOR_EVENTS, CUDA_EVENTS)
    assert profiling.compute_gpu_operator_times(OPERATOR_EVENTS, delayed_events) == expected


def test_cpu_operator_time_is_host_duration():
    shape_event = {"ts": 50, "dur": 9, "args": {"op_name": "Shape", "provider": CPU}}
    assert ("Shape", CPU, 0.009) in profiling.compute_gpu_operator_times([shape_event, *OPERATOR_EVENTS], CUDA_EVENTS)


def test_profile_on_cuda_aligns_clocks_of_both_traces(tmp_path, monkeypatch):
    """ONNX Runtime's clock starts 30 microseconds after torch's."""
    session_events = [{"name": "model_run", "ts": 0, "dur": 1}]
    session_events += [event | {"name": "node_kernel_time", "ts": event["ts"] - 30} for event in OPERATOR_EVENTS]
    (tmp_path / "session.json").write_text(json.dumps(session_events))
    session = SimpleNamespace(
        end_profiling=lambda: tmp_path / "session.json", get_profiling_start_time_ns=lambda: 10**18 + 30_000
    )
    torch_trace = json.dumps({"baseTimeNanoseconds": 10**18, "traceEvents": CUDA_EVENTS})
    monkeypatch.setattr(
        torch.profiler.profile, "export_chrome_trace", lambda _, path: Path(path).write_text(torch_trace)
    )
    operator_times = profiling.profile_on_cuda(session, lambda: None, 1, tmp_path / "trace.json")
    assert operator_times == profiling.compute_gpu_operator_times(OPERATOR_EVENTS, CUDA_EVENTS)
    assert [path.name for path in tmp_path.iterdir()] == ["trace.json"]
    assert len(json.loads((tmp_path / "trace.json").read_text())["traceEvents"]) == len(TRACE)


@pytest.fixture
def job(tmp_path):
    onnx.save(onnx.parser.parse_model(GRAPH), tmp_path / "model.onnx")
    return Job(Config("m", "onnxruntime", provider=CPU), None, tmp_path / "model.onnx", ("y",), (), tmp_path)


def test_profile_operators_raises_unsupported_on_directml(job):
    engine = runtime.OnnxRuntime(replace(job, config=replace(job.config, provider=DML)))
    with pytest.raises(Unsupported, match="only the launches"):
        engine.profile_operators(1, job.scratch / "trace.json")


@pytest.mark.parametrize("session_per_shape", [False, True])
def test_session_creation_counts_as_load_time_even_when_deferred(job, monkeypatch, session_per_shape):
    """On the fake clock, opening a session takes 100 s, and all other work takes under 1 s."""
    tick_counter = itertools.count()
    open_session = mock.Mock(wraps=runtime.open_session)

    def read_clock():
        return 100 * open_session.call_count + next(tick_counter) / 100

    clock = SimpleNamespace(
        perf_counter=read_clock, monotonic=read_clock, perf_counter_ns=lambda: int(read_clock() * 1e9)
    )
    for module in (runtime, cell_runner, timing):
        monkeypatch.setattr(module, "time", clock)
    monkeypatch.setattr(runtime, "open_session", open_session)
    values = torch.ones(3).numpy()
    expected = examples.ExpectedOutput((3,), 1, [0, 1, 2], values[:, None])
    examples.save_examples(job.scratch, [examples.Example({"x": values}, {"y": expected})])

    config = replace(job.config, cuda_graph=session_per_shape, io_binding=True)
    runner = cell_runner.CellRunner(replace(job, config=config))
    runner.begin_cell(Artifact(job.scratch, {"vocabulary": []}))
    runner.run_burst(range(1))
    observed = runner.finish_cell(0, True).observed
    assert int(observed["load_s"]) == 100
    assert int(observed["prepare_s"]) == 0
