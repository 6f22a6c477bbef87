"""Worker processes, rounds, and the isolation of failures."""

import ast
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pandas as pd
import psutil
import pytest

import benchmark
from benchmark.execution import runner
from benchmark.execution.build.availability import AvailabilityChecker
from benchmark.execution.recorder import Recorder
from benchmark.execution.scheduling import pending_cells, scheduler, worker_pool
from benchmark.execution.workers.environment_variables import format_recorded_variables
from benchmark.execution.workers.manager import WorkerManager
from benchmark.grid.expand import expand_tasks_by_model
from benchmark.grid.options import build_sweep
from benchmark.measure import host
from benchmark.results.record import read_refusal
from benchmark.results.run_state import RunState
from tests.support import datasets
from tests.support.paths import ROOT
from tests.support.plugins import install_distribution
from tests.support.records import read_events
from tests.support.system_resources import is_process_alive
from tests.support.waiting import wait_until


def read_rounds():
    """Return the round events of the only record in the default output directory."""
    [record_path] = Path("csv").glob("*.jsonl")
    return read_events(record_path, "round")


def parse_worker_reports(rounds):
    """Return the dictionary that the fake engine reported in the `note` of each round."""
    return [ast.literal_eval(event["observed"]["note"]) for event in rounds]


def test_timed_call_includes_device_synchronization(run_benchmark, get_tiny_model, install_fake_engine):
    row = run_benchmark(get_tiny_model("bert"), engines=install_fake_engine("AsynchronousEngine")).iloc[0]
    assert row.status == "ok"
    assert row.min_latency_ms >= 20


def test_output_check_reports_mismatch_when_inputs_are_swapped(
    run_benchmark, get_tiny_model, install_fake_engine, working_directory
):
    row = run_benchmark(
        get_tiny_model("bert"), engines=install_fake_engine("SwappedInputsEngine"), input_counts=3
    ).iloc[0]
    assert row.status == "mismatch"
    assert row.median_latency_ms > 0
    assert pd.read_csv(next(working_directory.glob("csv/*summary*"))).empty


def test_output_check_reports_mismatch_when_mask_is_ignored(run_benchmark, get_tiny_model, install_fake_engine):
    row = run_benchmark(get_tiny_model("bert"), engines=install_fake_engine("IgnoredMaskEngine"), input_counts=3).iloc[
        0
    ]
    assert row.status == "mismatch"
    assert "padded" in row.reason


def test_rounds_alternate_configs_in_new_isolated_processes(run_benchmark, get_tiny_model, install_fake_engine):
    engines = [
        install_fake_engine("ProcessReportingEngine", "first"),
        install_fake_engine("ProcessReportingEngine", "second"),
    ]
    frame = run_benchmark(get_tiny_model("bert"), engines=engines, test_times=25)
    rounds = read_rounds()
    reports = parse_worker_reports(rounds)
    assert len({report["pid"] for report in reports}) == 6
    assert [report["others"] for report in reports] == [0] * 6
    assert [report["imported"] for report in reports] == [[]] * 6
    for index in (0, 2, 4):
        assert rounds[index]["config"] != rounds[index + 1]["config"]
    assert frame.test_times.tolist() == [25, 25]
    assert frame.rounds.tolist() == [3, 3]
    assert (frame.ci_low_ms <= frame.median_latency_ms).all()
    assert (frame.median_latency_ms <= frame.ci_high_ms).all()


def test_retained_worker_is_suspended_and_reported_as_reused(
    run_benchmark, get_tiny_model, install_fake_engine, monkeypatch
):
    monkeypatch.setattr(worker_pool, "MIN_FREE_FRACTION", 0)
    engines = [
        install_fake_engine("ProcessReportingEngine", "first", slow_start=True),
        install_fake_engine("ProcessReportingEngine", "second"),
    ]
    frame = run_benchmark(get_tiny_model("bert"), engines=engines, test_times=25)
    reports = parse_worker_reports(read_rounds())
    assert len({report["pid"] for report in reports}) == 4
    assert {report["others"] for report in reports} == {0}
    assert dict(zip(frame.engine, frame.reused_worker)) == {"first": True, "second": False}


@pytest.mark.parametrize(("headroom_mb", "expected_process_counts"), [(1e9, [3, 1]), (0, [3, 3])])
def test_accumulated_memory_is_not_attributed_to_next_shape(
    run_benchmark, get_tiny_model, install_fake_engine, monkeypatch, headroom_mb, expected_process_counts
):
    monkeypatch.setattr(worker_pool, "get_headroom_megabytes", lambda _: headroom_mb)
    engine = install_fake_engine("ProcessReportingEngine", keeps_shapes=True)
    frame = run_benchmark(get_tiny_model("bert"), engines=engine, sequence_lengths=[4, 6, 8], rounds=2)
    pids = [report["pid"] for report in parse_worker_reports(read_rounds())]
    assert [len(set(round_pids)) for round_pids in (pids[:3], pids[3:])] == expected_process_counts
    assert frame.rounds.tolist() == [2] * 3
    assert frame.reused_worker.tolist() == [False] * 3


def test_run_exits_2_with_cause_when_engine_fails_to_import(run_command, get_tiny_model, install_fake_engine):
    exit_code, _, stderr = run_command("-m", get_tiny_model("bert"), "-e", install_fake_engine("Absent"))
    assert exit_code == 2
    assert "fake does not import" in stderr
    assert "Absent" in stderr


def test_target_ci_adds_rounds_up_to_maximum(run_benchmark, get_tiny_model, monkeypatch):
    monkeypatch.setattr(pending_cells, "MAX_TARGET_CI_ROUNDS", 4)
    monkeypatch.setattr(pending_cells, "compute_intervals", lambda cells: [(1, 2), (1, 1.01)])
    frame = run_benchmark(get_tiny_model("bert"), sequence_lengths=[4, 8], test_times=None, rounds=2, target_ci=0.05)
    assert frame.rounds.tolist() == [4, 2]


@pytest.mark.usefixtures("working_directory")
def test_target_ci_applies_only_to_shapes_of_its_sweep_table(get_tiny_model, workers, onnx_dir, monkeypatch):
    monkeypatch.setattr(pending_cells, "MAX_TARGET_CI_ROUNDS", 3)
    monkeypatch.setattr(pending_cells, "compute_intervals", lambda cells: [(1, 2)] * len(cells))
    model_directory = get_tiny_model("bert")
    shared_options = {"models": model_directory, "rounds": 1, "num_threads": 1, "onnx_dir": onnx_dir}
    tasks = []
    for table_options in ({"sequence_lengths": 4, "target_ci": 0.01}, {"sequence_lengths": 8}):
        tasks += expand_tasks_by_model([build_sweep(shared_options | table_options)])[model_directory]
    recorder = Recorder(RunState(), [], print)
    recorder.record_host(host.describe_host(), host.get_versions())
    scheduler.measure_model(tasks, workers, AvailabilityChecker(workers), recorder)
    assert [len(cell.rounds) for cell in recorder.run_state.cells.values()] == [3, 1]


@pytest.mark.skipif(sys.platform != "linux", reason="needs CPU affinity")
def test_tuning_variable_is_either_removed_or_recorded(run_benchmark, get_tiny_model, install_fake_engine, monkeypatch):
    model_directory = get_tiny_model("bert")  # Its imports set some of the variables.
    for name in [name for name in os.environ if format_recorded_variables({name: ""})]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(runner, "WorkerManager", WorkerManager)  # A shared fork server has an older environment.
    run_benchmark(model_directory, engines=install_fake_engine("EnvironmentReportingEngine"), output_dir="baseline")
    removed_variables = {"GOMP_CPU_AFFINITY": "0", "OMP_PROC_BIND": "true", "ONEDNN_MAX_CPU_ISA": "SSE41"}
    for name, value in (removed_variables | {"OMP_WAIT_POLICY": "passive"}).items():
        monkeypatch.setenv(name, value)
    [row] = run_benchmark(model_directory, engines="fake").itertuples()
    # The test suite's sitecustomize sets GOMP_SPINCOUNT in every worker.
    expected_variables = ["GOMP_SPINCOUNT", "OMP_WAIT_POLICY"]
    assert ast.literal_eval(row.note) == {"variables": expected_variables, "cores": sorted(os.sched_getaffinity(0))}
    assert row.variables == "OMP_WAIT_POLICY=passive"
    assert benchmark.compare("baseline", "csv").changed[0] == "variables: none -> OMP_WAIT_POLICY=passive"


@pytest.mark.skipif(sys.platform != "linux", reason="needs CPU affinity")
def test_thread_count_follows_current_cpu_affinity(
    run_benchmark, run_command, get_tiny_model, working_directory, monkeypatch
):
    run_benchmark(get_tiny_model("bert"), num_threads=0, output_dir="baseline")
    monkeypatch.setattr(runner, "WorkerManager", WorkerManager)
    original_affinity = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(original_affinity)])
    try:
        exit_code, _, stderr = run_command("-m", get_tiny_model("bert"), "-n", 1, 8)
        assert exit_code == 2
        assert "at most -n 1" in stderr
        [record_path] = working_directory.glob("csv/*.jsonl")
        assert read_refusal(record_path)
        assert run_benchmark(get_tiny_model("bert"), num_threads=0).threads.tolist() == [1]
    finally:
        os.sched_setaffinity(0, original_affinity)


def test_worker_failure_affects_only_its_cell(
    run_benchmark, run_command, get_tiny_model, install_fake_engine, onnx_dir
):
    lengths = [4, 5, 6, 7, 8, 9, 10]
    run_benchmark(get_tiny_model("bert"), sequence_lengths=lengths, output_dir="warmup")
    flags = [
        "-e",
        install_fake_engine("FaultInjectionEngine"),
        "-s",
        *lengths,
        "-t",
        2,
        "--timeout",
        5,
        "--onnx_dir",
        onnx_dir,
    ]
    exit_code, stdout, stderr = run_command("-m", get_tiny_model("bert"), *flags)
    rows = benchmark.load("csv").set_index("sequence_length")
    assert exit_code == 1
    assert rows.status.to_dict() == dict.fromkeys(lengths, "failed") | dict.fromkeys([4, 8, 10], "ok")
    for length, expected_reason in {5: "SIGSEGV", 6: "--timeout", 7: "memory", 9: "out of memory"}.items():
        assert expected_reason in rows.reason[length]
        assert pd.isna(rows.median_latency_ms[length])
    assert "SIGSEGV" in stdout
    assert "Traceback" not in stdout + stderr


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_interrupted_run_saves_finished_cells_and_leaves_no_worker(
    run_benchmark, get_tiny_model, working_directory, onnx_dir, install_fake_engine, stop_signal
):
    run_benchmark(get_tiny_model("bert"), sequence_lengths=[4, 6], output_dir="warmup")
    hang_marker = Path(onnx_dir) / "hanging"
    hang_marker.unlink(missing_ok=True)
    engine = install_fake_engine("FaultInjectionEngine")
    flags = ["-m", get_tiny_model("bert"), "-e", engine, "-s", "4", "6", "-t", "2", "--onnx_dir", onnx_dir]
    process = subprocess.Popen([sys.executable, "-m", "benchmark", *flags], stderr=subprocess.PIPE, text=True)
    wait_until(hang_marker.exists)
    descendants = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(stop_signal)
    _, stderr = process.communicate(timeout=60)
    wait_until(lambda: not any(map(is_process_alive, descendants)))
    assert len(descendants) == 4  # The engine's worker and the control's worker, each with its fork server.
    assert benchmark.load("csv")[["sequence_length", "status"]].values.tolist() == [[4, "ok"]]
    if stop_signal != signal.SIGKILL:
        assert process.returncode == 130
        assert "--resume" in stderr
        assert pd.read_csv(next(working_directory.glob("csv/*detail*"))).sequence_length.tolist() == [4]


def test_cached_run_needs_no_main_guard_and_imports_no_framework(
    run_benchmark, get_tiny_model, working_directory, onnx_dir
):
    model_directory = get_tiny_model("bert")
    run_benchmark(model_directory)
    (working_directory / "script.py").write_text(
        "import sys, benchmark\n"
        f"frame = benchmark.run(models={model_directory!r}, sequence_lengths=8, test_times=2, onnx_dir={onnx_dir!r})\n"
        "print(frame.status[0], sorted({'torch', 'transformers', 'onnxruntime', 'onnx'} & set(sys.modules)))\n"
    )
    result = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True, check=True)
    assert result.stdout == "ok []\n"
    assert "building" not in result.stderr


def test_parent_imports_no_framework_for_image_data(run_benchmark, get_tiny_model, working_directory, onnx_dir):
    processor_settings = {"image_processor_type": "ViTImageProcessor", "size": {"height": 32, "width": 32}}
    source_directory = get_tiny_model("vit", "AutoModelForImageClassification")
    model_directory = datasets.copy_with_processor(source_directory, working_directory / "vit", **processor_settings)
    datasets.write_images(working_directory / "images", [""] * 3)
    options = {"models": model_directory, "data": "images", "test_times": 2, "onnx_dir": onnx_dir}
    run_benchmark(**options, sequence_lengths=None)
    script = f"import sys, benchmark; print(benchmark.run(**{options!r}).status[0], 'transformers' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "ok False\n"


def test_profile_flag_writes_operator_times_and_traces(run_command, get_tiny_model, working_directory, onnx_dir):
    flags = ["-e", "onnxruntime", "torch", "-s", 8, "-t", 2, "--profile", "--onnx_dir", onnx_dir]
    exit_code, stdout, _ = run_command("-m", get_tiny_model("bert"), *flags)
    table = pd.read_csv(next(working_directory.glob("csv/*profile*.csv")))
    assert exit_code == 0
    assert {("Attention", "CPUExecutionProvider"), ("aten::addmm", "cpu")} <= set(zip(table.operator, table.provider))
    assert table.groupby("config").share.sum().tolist() == pytest.approx([1, 1], abs=1e-4)
    for trace_path in set(table.trace):
        assert json.loads(Path(trace_path).read_bytes())
    assert benchmark.load("csv").test_times.tolist() == [2, 2]
    assert "Attention" in stdout


def test_example_engine_in_extending_docs_runs(run_benchmark, get_tiny_model, plugin_directory):
    markdown = (ROOT / "docs" / "extending.md").read_text()
    engine_source, entry_source, *_ = re.findall(r"```python\n(.*?)```", markdown, re.DOTALL)
    modules = {"reference_engine": engine_source, "plug_first": entry_source}
    with install_distribution(plugin_directory, "first", {"benchmark.engines": {"first": "plug_first:entry"}}, modules):
        row = run_benchmark(get_tiny_model("bert"), engines="first").iloc[0]
    assert row.status == "ok"
    assert row.providers == "numpy"
