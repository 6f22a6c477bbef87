"""Interleaved bursts, the control, and `--baseline_python`, on real workers."""

import itertools
import json
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pandas as pd
import psutil
import pytest

import benchmark
from benchmark.execution.scheduling import pending_cells, scheduler, worker_pool
from benchmark.results.latency_series import parse_bursts
from benchmark.workloads.base import Workload
from perf.environments import create_twin_environment
from tests.support.paths import NO_CONTENTION_SITE
from tests.support.records import read_events
from tests.support.system_resources import is_process_alive
from tests.support.waiting import wait_for_result, wait_until

NO_CONTENTION_STARTUP = f"exec(open({str(Path(NO_CONTENTION_SITE, 'sitecustomize.py'))!r}).read())\n"


def get_group_ids(frame):
    """Return, for each row, the IDs of the worker groups in which its rounds were timed."""
    return [list(parse_bursts(serialized_bursts)) for serialized_bursts in frame.bursts_ms]


def test_workers_interleave_in_varying_order_while_idle_workers_are_suspended(
    run_benchmark, get_tiny_model, install_fake_engine, onnx_dir
):
    log_path = Path(onnx_dir, "calls.log")
    log_path.unlink(missing_ok=True)
    engines = [install_fake_engine("CallLoggingEngine", "first"), install_fake_engine("CallLoggingEngine", "second")]
    frame = run_benchmark(get_tiny_model("bert"), engines=engines, test_times=800, rounds=2)
    calls = [line.split() for line in log_path.read_text().splitlines()]
    pid_order = [pid for pid, _ in itertools.groupby(pid for pid, _ in calls)]
    assert len(set(pid_order)) == 4
    # Each worker runs 20 bursts. Consecutive bursts of one worker count as one, and never occur in a fixed order.
    for burst_count in Counter(pid_order).values():
        assert 8 < burst_count < 22
    # Signal delivery is asynchronous, so a few calls overlap with a worker that is not yet suspended.
    assert Counter(running_count for _, running_count in calls)["0"] > 0.99 * len(calls)
    assert get_group_ids(frame) == [[1, 2], [1, 2]]
    assert frame.test_times.tolist() == [800, 800]
    for serialized_bursts in (*frame.bursts_ms, *frame.control_bursts_ms):
        assert [len(bursts) for bursts in parse_bursts(serialized_bursts).values()] == [20, 20]


def test_speedup_has_confidence_interval_in_csv_terminal_and_html(
    run_command, get_tiny_model, onnx_dir, working_directory
):
    flags = ["-e", "onnxruntime", "torch", "-s", 8, "-n", 1, "--rounds", 2, "--onnx_dir", onnx_dir, "-d", "d.csv"]
    _, stdout, stderr = run_command("-m", get_tiny_model("bert"), *flags)
    onnx_row, torch_row = pd.read_csv("d.csv").itertuples()
    assert onnx_row.speedup_low < onnx_row.speedup < onnx_row.speedup_high
    assert torch_row.speedup_low == 1
    assert torch_row.speedup == 1
    assert torch_row.speedup_high == 1
    assert torch_row.control.startswith("numpy")
    for bursts in parse_bursts(onnx_row.bursts_ms).values():
        assert len(bursts) >= Workload.min_paired_iterations
    [row] = benchmark.load("csv").query("engine == 'onnxruntime'").itertuples()
    expected_text = f"{row.speedup:.2f}x ({row.speedup_low:.2f} - {row.speedup_high:.2f})"
    assert expected_text in stdout
    assert "no confidence interval" not in stderr
    assert "no interval" not in stderr
    assert run_command("report", "csv", "--html", "page.html")[0] == 0
    assert expected_text in (working_directory / "page.html").read_text()


def test_single_round_run_first_warns_of_missing_confidence_interval(run_command, get_tiny_model, onnx_dir):
    _, _, stderr = run_command("-m", get_tiny_model("bert"), "-s", 8, "-t", 2, "--onnx_dir", onnx_dir)
    assert stderr.startswith("note: one round gives no confidence interval")


def test_workers_run_in_separate_groups_without_memory_headroom(run_benchmark, get_tiny_model, monkeypatch):
    monkeypatch.setattr(worker_pool, "get_headroom_megabytes", lambda _: 0)
    frame = run_benchmark(
        get_tiny_model("bert"), engines=["onnxruntime", "torch"], sequence_lengths=[4, 8], test_times=4, rounds=2
    )
    assert get_group_ids(frame) == [[1, 7], [2, 8], [3, 5], [4, 6]]  # The second round loads in reverse order.
    assert (frame.speedup_low[:2] < frame.speedup_high[:2]).all()


def test_worker_is_evicted_when_larger_shapes_exhaust_memory(run_benchmark, get_tiny_model, monkeypatch):
    monkeypatch.setattr(
        worker_pool,
        "get_headroom_megabytes",
        lambda free_fraction: 0 if free_fraction == worker_pool.MIN_FREE_FRACTION_TO_RETAIN else 1e9,
    )
    frame = run_benchmark(get_tiny_model("bert"), engines=["onnxruntime", "torch"], sequence_lengths=[4, 8])
    assert get_group_ids(frame) == [[1], [2], [1], [3]]
    assert set(frame.status) == {"ok"}


def test_out_of_memory_in_shared_group_does_not_fail_cell(run_benchmark, get_tiny_model, install_fake_engine):
    engines = [install_fake_engine("OnnxRuntime", "first"), install_fake_engine("OutOfMemoryEngine", "second")]
    frame = run_benchmark(get_tiny_model("bert"), engines=engines, sequence_lengths=[4, 8], test_times=4, rounds=2)
    assert frame.status.tolist() == ["ok"] * 4, list(frame.reason)
    assert frame.rounds.tolist() == [2] * 4


def test_disturbed_round_is_retried_with_its_whole_group(
    run_benchmark, get_tiny_model, install_fake_engine, onnx_dir, monkeypatch
):
    monkeypatch.setattr(scheduler, "RETRY_DELAY_SECONDS", 0)
    Path(onnx_dir, "timings_3").unlink(missing_ok=True)
    engines = [install_fake_engine("FakeContentionEngine"), "onnxruntime"]
    frame = run_benchmark(get_tiny_model("bert"), engines=engines, sequence_lengths=3, test_times=4, rounds=2)
    assert get_group_ids(frame) == [[4, 5], [4, 5]]
    assert set(frame.status) == {"ok"}


@pytest.mark.skipif(sys.platform != "linux", reason="needs the parent-death signal")
@pytest.mark.parametrize("kill_fork_servers", [False, True])
def test_sigkill_loses_one_round_and_leaves_no_suspended_process(
    run_benchmark, run_command, get_tiny_model, working_directory, onnx_dir, kill_fork_servers
):
    run_benchmark(get_tiny_model("bert"), optimizer_info=["by_script", "no_opt"], output_dir="warmup")
    record_path = working_directory / "run.jsonl"
    flags = ["-o", "by_script", "no_opt", "-s", "8", "-n", "1", "--rounds", "6", "--record", "run.jsonl"]
    command = [sys.executable, "-m", "benchmark", "-m", get_tiny_model("bert"), "--onnx_dir", onnx_dir, *flags]
    process = psutil.Popen(command, stderr=subprocess.DEVNULL)

    def suspend_if_workers_are_suspended():
        """Suspend the run and return its descendants if at least two are suspended. Otherwise return None."""
        process.suspend()
        descendants = process.children(recursive=True)
        if sum(child.is_running() and child.status() == psutil.STATUS_STOPPED for child in descendants) >= 2:
            return descendants
        process.resume()
        return None

    wait_for_result(lambda: read_events(record_path, "round"), process)
    descendants = wait_for_result(suspend_if_workers_are_suspended, process)
    for target in [*process.children(), process] if kill_fork_servers else [process]:
        target.send_signal(signal.SIGKILL)
    process.wait()
    wait_until(lambda: not any(map(is_process_alive, descendants)))
    finished_rounds = read_events(record_path, "round")
    assert run_command("--resume", "run.jsonl")[0] == 0
    assert read_events(record_path, "round")[: len(finished_rounds)] == finished_rounds
    first_group_ids, second_group_ids = map(set, get_group_ids(benchmark.load("run.jsonl")))
    assert len(first_group_ids) == 6
    assert len(first_group_ids & second_group_ids) >= 5


@pytest.fixture(scope="module")
def baseline_directory(tmp_path_factory):
    """The directory of each baseline environment. Its path is in the cache key, so they all share their artifacts."""
    return tmp_path_factory.mktemp("baseline")


def create_slower_python(directory):
    """Return an interpreter with 10 times the latency, so that the verdicts do not depend on the host's noise."""
    return create_twin_environment(directory, slower_by=9, startup=NO_CONTENTION_STARTUP)


def test_baseline_python_compares_two_environments_in_one_run(
    run_command, get_tiny_model, working_directory, onnx_dir, baseline_directory
):
    slower_python = create_slower_python(baseline_directory)
    flags = ["-m", get_tiny_model("bert"), "-s", 8, "-n", 1, "-t", 80, "--onnx_dir", onnx_dir]
    exit_code, stdout, stderr = run_command(
        *flags, "--baseline_python", slower_python, "--record", "run.jsonl", "--format", "json"
    )
    frame = benchmark.load("run.jsonl")
    assert exit_code == 0
    assert len(json.loads(stdout)["results"]) == 2
    assert "No regression, against the baseline's environment" in stderr
    assert frame.environment.tolist() == ["", "baseline"]
    assert frame.artifact.nunique() == 2
    assert get_group_ids(frame) == [list(range(1, 7))] * 2
    assert benchmark.compare(frame, frame).verdict.tolist() == ["faster"]
    assert benchmark.recommend(frame).environment.tolist() == [""]

    # With the environments swapped, the candidate is the slower one.
    slower_python = create_slower_python(working_directory / "slower")
    baseline_python = create_twin_environment(baseline_directory, startup=NO_CONTENTION_STARTUP)
    command = [slower_python, "-m", "benchmark", *flags, "--baseline_python", baseline_python]
    for extra_flags, expected_exit_code in (([], 1), (["--rounds", 1], 3)):
        result = subprocess.run(list(map(str, command + extra_flags)), capture_output=True, text=True)
        assert result.returncode == expected_exit_code, result.stdout + result.stderr
        assert ("% slower" in result.stdout) == (expected_exit_code == 1), result.stdout + result.stderr
    record_path = min(working_directory.glob("csv/*.jsonl"))
    exit_code, stdout, _ = run_command("compare", record_path, record_path, "--format", "markdown")
    assert exit_code == 1
    assert stdout.startswith("## Regression")


@pytest.mark.parametrize(("standard_errors", "expected_rounds"), [(0, 6), (1e9, 8)])
def test_baseline_run_adds_rounds_until_threshold_is_detectable(
    run_benchmark, get_tiny_model, baseline_directory, monkeypatch, standard_errors, expected_rounds
):
    monkeypatch.setattr(pending_cells, "STANDARD_ERRORS_PER_THRESHOLD", standard_errors)
    monkeypatch.setattr(pending_cells, "MAX_BASELINE_ROUNDS", 8)
    slower_python = create_slower_python(baseline_directory)
    frame = run_benchmark(get_tiny_model("bert"), baseline_python=slower_python, test_times=None)
    assert frame.rounds.tolist() == [expected_rounds] * 2


def test_unusable_baseline_python_exits_2_before_loading_models(run_command, working_directory):
    broken_python = create_twin_environment(
        working_directory / "broken", startup="import sys; sys.modules['onnxruntime'] = None\n"
    )
    empty_environment = working_directory / "empty"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", empty_environment], check=True)
    expected_messages = {
        "absent": "is not an executable",
        empty_environment / "bin/python": "cannot run a worker",
        broken_python: "under --baseline_python",
    }
    for python, expected_message in expected_messages.items():
        exit_code, _, stderr = run_command("-m", "no-model", "--baseline_python", python)
        assert exit_code == 2, stderr
        assert expected_message in stderr
    assert "needs --baseline_python" in run_command("--threshold", 0.05)[2]
    assert benchmark.load("csv").empty
