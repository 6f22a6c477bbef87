"""The record of a run that is refused or killed before it measures, and `--tag`."""

import json
from pathlib import Path

import pandas as pd
import pytest

import benchmark
from benchmark import cli
from benchmark.execution import runner
from benchmark.execution.resume import reopen_record
from benchmark.execution.run_start import INVALID_INPUT, INVALID_OPTIONS, UNAVAILABLE, UNWRITABLE_OUTPUT
from benchmark.grid.options import build_sweep
from benchmark.grid.sweep_file import read_sweeps
from benchmark.measure import host
from benchmark.results.record import Record
from benchmark.results.stored_runs import find_runs
from tests.support.paths import FIXTURES

RELEASED_RECORD = FIXTURES / "release_0.3.0" / "record.jsonl"
MISSING_DATA_FLAGS = ["-m", "model", "--data", "private-rows.csv"]


@pytest.fixture
def results_directory(tmp_path, monkeypatch):
    """The default output directory, with one finished run that is older than any new one."""
    monkeypatch.chdir(tmp_path)
    Path("csv").mkdir()
    header, _, events = RELEASED_RECORD.read_text().partition("\n")
    old_header = json.loads(header) | {"time": "2020-01-01 00:00:00+00:00"}
    Path("csv/old.jsonl").write_text(f"{json.dumps(old_header)}\n{events}")
    return Path("csv")


@pytest.mark.parametrize(
    ("arguments", "expected_refusal"),
    [
        (["-m", "model", "--bach_sizes", "1"], INVALID_OPTIONS),
        (["-p", "fp33"], INVALID_OPTIONS),
        (["--output_dir", "csv", "-b", "one"], INVALID_OPTIONS),
        (["--record", "csv/old.jsonl"], UNWRITABLE_OUTPUT),
        (["-d", "csv"], UNWRITABLE_OUTPUT),
        (MISSING_DATA_FLAGS, INVALID_INPUT),
    ],
)
def test_refused_command_leaves_a_record_that_hides_no_results(results_directory, arguments, expected_refusal):
    assert cli.main(arguments) == 2
    _, refused_run = find_runs(results_directory)
    assert refused_run.refusal == expected_refusal
    pd.testing.assert_frame_equal(benchmark.load(results_directory), benchmark.load(RELEASED_RECORD))


@pytest.mark.parametrize("line", ["bach_sizes = [1]", "batch_sizes = [1", "[[run]]\nengines = ['none']"])
def test_invalid_sweep_file_leaves_a_record_in_its_output_dir(results_directory, line):
    results_directory.rename("nightly")
    Path("nightly.toml").write_text(f"output_dir = 'nightly'\n{line}\n")
    assert cli.main(["sweep", "nightly.toml"]) == 2
    assert [run.refusal for run in find_runs("nightly")] == ["", INVALID_OPTIONS]


def test_refused_python_call_leaves_a_record(results_directory):
    with pytest.raises(benchmark.UsageError, match="unknown option"):
        benchmark.run(bach_sizes=[1])
    assert [run.refusal for run in find_runs(results_directory)] == ["", INVALID_OPTIONS]


@pytest.mark.parametrize(
    "arguments",
    [
        ["--hlep"],
        ["compar", "csv", "csv"],
        ["sweep", "missing.toml"],
        ["--dry_run", "-p", "fp33"],
        ["--dry_run", *MISSING_DATA_FLAGS],
        ["--resume", "missing.jsonl", "-p", "fp33"],
        ["--output_dir", "new", "-p", "fp33"],
    ],
)
def test_refused_command_writes_nothing_unless_it_would_add_a_run_to_results(results_directory, arguments):
    assert cli.main(arguments) == 2
    assert sorted(map(str, Path().rglob("*"))) == ["csv", "csv/old.jsonl"]


def test_record_exists_before_the_data_is_read(results_directory, monkeypatch):
    def interrupt_expansion(_sweeps):
        raise KeyboardInterrupt

    monkeypatch.setattr(runner, "expand_tasks_by_model", interrupt_expansion)
    assert cli.main([*MISSING_DATA_FLAGS, "--tag", "commit=abc"]) == 130
    _, run = find_runs(results_directory)
    assert run.tags == "commit=abc"
    assert not run.refusal
    assert cli.main(["compare", "csv", "csv"]) != 0


def test_unwritable_cache_leaves_a_record(results_directory):
    assert cli.main(["-m", "model", "-b", "0", "--onnx_dir", "csv/old.jsonl"]) == 2
    assert find_runs(results_directory)[-1].refusal == UNAVAILABLE


def test_record_path_of_a_refused_run_is_reusable(results_directory, capsys):
    for _ in range(2):
        assert cli.main([*MISSING_DATA_FLAGS, "--record", "csv/new.jsonl"]) == 2
        assert "private-rows.csv" in capsys.readouterr().err
    assert len(find_runs(results_directory)) == 2


def test_record_path_of_a_waiting_run_is_not_reused(results_directory, capsys):
    with Record.create_new([build_sweep({"record": "csv/new.jsonl"})]) as record:
        assert cli.main([*MISSING_DATA_FLAGS, "--record", "csv/new.jsonl"]) == 2
    assert "exists" in capsys.readouterr().err
    assert record.run_state.header["run_id"] in Path("csv/new.jsonl").read_text()


def test_resume_rejects_a_record_without_options(results_directory, capsys):
    cli.main(["-p", "fp33"])
    assert cli.main(["--resume", str(find_runs(results_directory)[-1].path)]) == 2
    assert "stores no options" in capsys.readouterr().err


def test_python_dry_run_rejects_resume():
    with pytest.raises(benchmark.UsageError, match="--dry_run cannot be used with --resume"):
        benchmark.run(dry_run=True, resume=RELEASED_RECORD)


def test_resume_ignores_a_library_that_the_record_does_not_list(tmp_path, monkeypatch):
    header, host_event = map(json.loads, (FIXTURES / "record_v1.jsonl").read_text().splitlines()[:2])
    path = tmp_path / "run.jsonl"
    path.write_text(f"{json.dumps(header | {'folder': str(Path.cwd())})}\n{json.dumps(host_event)}\n")
    monkeypatch.setattr(host, "describe_host", lambda: host_event["details"])
    monkeypatch.setattr(host, "get_versions", lambda: host_event["versions"] | {"openvino": "2026.4"})
    record, [sweep] = reopen_record([build_sweep({"resume": path})])
    with record:
        assert sweep.model.models == ("tiny-bert",)
    monkeypatch.setattr(host, "get_versions", lambda: host_event["versions"] | {"torch": "3"})
    with pytest.raises(benchmark.UsageError, match=r"torch was 2\.13\.0\+cpu, is 3"):
        reopen_record([build_sweep({"resume": path})])


@pytest.mark.parametrize("line", ["tag = ['commit=abc', 'note=a b']", "tag = { commit = 'abc', note = 'a b' }"])
def test_tags_of_a_sweep_file_are_stored_and_kept_on_resume(results_directory, line):
    Path("nightly.toml").write_text(line)
    with Record.create_new(read_sweeps(Path("nightly.toml"), {})) as record:
        assert find_runs(results_directory)[-1].tags == "commit=abc 'note=a b'"
    resumed_record, [sweep] = reopen_record([build_sweep({"resume": record.files.record})])
    with resumed_record:
        assert sweep.output.tag == ("commit=abc", "note=a b")


def test_repeated_tag_flags_accumulate_and_secrets_are_redacted(results_directory):
    cli.main([*MISSING_DATA_FLAGS, "--tag", "a=1", "--tag", "api_token=hunter22"])
    run = find_runs(results_directory)[-1]
    assert run.tags.startswith("a=1 api_token=***")
    assert "hunter22" not in run.path.read_text()


@pytest.mark.parametrize(
    ("tags", "message"), [("abc", "KEY=VALUE"), ("a=", "KEY=VALUE"), (["a=1", "a=2"], "two values")]
)
def test_invalid_tags_are_rejected(tags, message):
    with pytest.raises(benchmark.UsageError, match=message):
        build_sweep({"tag": tags})
