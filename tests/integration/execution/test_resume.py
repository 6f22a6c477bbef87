"""`--resume` on killed runs, truncated records and changed checkpoints."""

import json
import shutil
import signal
import subprocess
import sys

import pandas as pd
import pytest

import benchmark
from benchmark.measure import host
from tests.support.records import read_events
from tests.support.system_resources import reserve_closed_port
from tests.support.waiting import wait_for_result


def list_round_indices(lines):
    return [index for index, line in enumerate(lines) if json.loads(line)["type"] == "round"]


def truncate_after_first_round(record_path):
    lines = record_path.read_bytes().splitlines(keepends=True)
    record_path.write_bytes(b"".join(lines[: list_round_indices(lines)[0] + 1]))


@pytest.fixture
def truncated_record(run_benchmark, working_directory, get_tiny_model):
    """The path of a record that ends within the line of its third round, as after a write to a full disk."""
    run_benchmark(
        [get_tiny_model("bert")], engines=["torch"], sequence_lengths=[4, 8], test_times=4, rounds=2, record="run.jsonl"
    )
    record_path = working_directory / "run.jsonl"
    lines = record_path.read_bytes().splitlines(keepends=True)
    third_round_index = list_round_indices(lines)[2]
    record_path.write_bytes(b"".join(lines[:third_round_index]) + lines[third_round_index][:50])
    return record_path


@pytest.mark.parametrize(
    ("stop_signal", "expected_exit_code"),
    [(signal.SIGKILL, -9), pytest.param(signal.SIGTERM, 130, marks=pytest.mark.slow)],
)
def test_resume_completes_killed_sweep_with_each_cell_once(
    run_command, working_directory, get_tiny_model, onnx_dir, stop_signal, expected_exit_code
):
    (working_directory / "s.toml").write_text(
        'engines = ["torch"]\nnum_threads = [1]\nsequence_lengths = [4, 8, 16]\nrounds = 2'
    )
    record_path = working_directory / "run.jsonl"
    flags = ["-m", get_tiny_model("bert"), "--onnx_dir", onnx_dir, "--record", record_path, "-d", "detail.csv"]
    with subprocess.Popen([sys.executable, "-m", "benchmark", "sweep", "s.toml", *flags]) as process:
        try:
            wait_for_result(lambda: len(read_events(record_path, "round")) >= 2, process)
            assert "still in progress" in run_command("--resume", record_path)[2]
        finally:
            process.send_signal(stop_signal)
    rounds_before = read_events(record_path, "round")
    assert process.returncode == expected_exit_code
    assert len(rounds_before) < 6

    assert run_command("--resume", record_path)[0] == 0
    rounds_after = read_events(record_path, "round")
    assert rounds_after[: len(rounds_before)] == rounds_before
    assert len(rounds_after) == 6
    expected_rows = [[length, "ok", 2] for length in (4, 8, 16)]
    for frame in (benchmark.load(record_path), pd.read_csv("detail.csv")):
        assert frame[["sequence_length", "status", "rounds"]].values.tolist() == expected_rows


def test_resume_remeasures_truncated_round_and_is_idempotent(run_command, truncated_record):
    assert list(benchmark.load(truncated_record).rounds) == [1, 1]
    for _ in range(2):
        assert run_command("--resume", truncated_record)[0] == 0
        assert len(read_events(truncated_record, "round")) == 4
    assert list(benchmark.load(truncated_record).test_times) == [4, 4]


def test_resume_exits_2_when_options_versions_or_host_differ(run_command, truncated_record, monkeypatch):
    def get_resume_error(*flags):
        exit_code, _, stderr = run_command("--resume", truncated_record, *flags)
        assert exit_code == 2
        assert len(read_events(truncated_record, "round")) == 2
        return stderr

    assert "--batch_sizes cannot change" in get_resume_error("-b", 2)
    with reserve_closed_port() as port:
        assert "began on one host" in get_resume_error("--cluster", f"tcp://127.0.0.1:{port}")
    versions, details = host.get_versions(), host.describe_host()
    monkeypatch.setattr(host, "get_versions", lambda: versions | {"torch": "9.9"})
    assert f"torch was {versions['torch']}, is 9.9" in get_resume_error()
    monkeypatch.setattr(host, "describe_host", lambda: details | {"name": "other-host"})
    assert "is other-host" in get_resume_error()


@pytest.mark.parametrize("checkpoint_change", ["deleted", "replaced"])
def test_resume_preserves_cells_of_finished_model_when_checkpoint_changes(
    run_benchmark, run_command, working_directory, get_tiny_model, checkpoint_change
):
    shutil.copytree(get_tiny_model("bert", "AutoModelForSequenceClassification"), "first")
    run_benchmark(["first", get_tiny_model("gpt2")], engines="torch", record="run.jsonl")
    truncate_after_first_round(working_directory / "run.jsonl")
    frame_before = benchmark.load("run.jsonl")
    shutil.rmtree("first")
    if checkpoint_change == "replaced":
        shutil.copytree(get_tiny_model("bert"), "first")
    assert run_command("--resume", "run.jsonl")[0] == 0
    frame_after = benchmark.load("run.jsonl")
    assert frame_after.status.tolist() == ["ok", "ok"]
    pd.testing.assert_frame_equal(frame_after[:1], frame_before.assign(unfinished=False))


def test_resume_fails_only_unfinished_cells_of_missing_model_and_retries_them(
    run_benchmark, run_command, working_directory, get_tiny_model
):
    shutil.copytree(get_tiny_model("vit", "AutoModelForImageClassification"), "model")
    run_benchmark("model", engines="torch", batch_sizes=[1, 2], record="run.jsonl")
    truncate_after_first_round(working_directory / "run.jsonl")
    (working_directory / "model").rename("renamed")
    assert run_command("--resume", "run.jsonl")[0] == 1
    assert benchmark.load("run.jsonl").status.tolist() == ["ok", "failed"]
    (working_directory / "renamed").rename("model")
    assert run_command("--resume", "run.jsonl")[0] == 0
    assert benchmark.load("run.jsonl").status.tolist() == ["ok", "ok"]
    assert len(read_events(working_directory / "run.jsonl", "round")) == 2


def test_resume_replaces_failed_cells_when_missing_model_appears(run_benchmark, run_command, get_tiny_model):
    assert run_benchmark("./model", engines="torch", record="run.jsonl").status.tolist() == ["failed"]
    shutil.copytree(get_tiny_model("bert", "AutoModelForSequenceClassification"), "model")
    assert run_command("--resume", "run.jsonl")[0] == 0
    assert benchmark.load("run.jsonl")[["status", "inputs"]].values.tolist() == [["ok", 3]]


def test_resume_of_format_1_record_uses_original_model_class(
    run_benchmark, run_command, working_directory, get_tiny_model
):
    model_directory = get_tiny_model("bert", "AutoModelForSequenceClassification")
    run_benchmark(
        model_directory, engines="torch", model_class="AutoModel", sequence_lengths=[4, 8], record="run.jsonl"
    )
    record_path = working_directory / "run.jsonl"
    truncate_after_first_round(record_path)
    header_line, *event_lines = record_path.read_text().splitlines(keepends=True)
    header = json.loads(header_line) | {"format": 1}
    del header["sweeps"][0]["model_class"]
    record_path.write_text(json.dumps(header) + "\n" + "".join(event_lines))
    assert run_command("--resume", record_path)[0] == 0
    assert benchmark.load(record_path)[["model_class", "status"]].values.tolist() == [["AutoModel", "ok"]] * 2
