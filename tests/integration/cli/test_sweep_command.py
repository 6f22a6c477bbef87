"""The `sweep` command."""

from pathlib import Path

import pytest

import benchmark
from benchmark.grid.expand import expand_tasks_by_model
from benchmark.grid.options import build_sweep
from tests.support.paths import ROOT
from tests.support.sweep_files import TWO_TABLE_SWEEP


def test_tables_override_top_level_options_and_flags_override_both(run_command, working_directory):
    (working_directory / "s.toml").write_text(TWO_TABLE_SWEEP)
    expected_cells = ["a torch fp32 threads=1 1x8", "b torch fp32 threads=1 1x16", "b torch fp32 threads=1 1x32"]
    assert run_command("sweep", "s.toml", "--dry_run")[1].splitlines() == expected_cells
    assert run_command("sweep", "s.toml", "--dry_run", "-s", 4)[1].split()[4::5] == ["1x4", "1x4"]
    assert [path.name for path in working_directory.iterdir()] == ["s.toml"]


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (b"batch_size = [1]", "did you mean batch_sizes?"),
        (b"models = [", "s.toml: "),
        (b'batch_sizes = ["one"]', "batch_sizes"),
        (b'[run]\nmodels = ["a"]', "[[run]]"),
        (b'[[run]]\noutput_dir = "x"', "is a top-level option"),
        ("models = []".encode("utf-16"), "not UTF-8"),
        (b"# nothing", "sets no option"),
        (rb'output_dir = "D:\temp\runs"', "single quotes"),
    ],
)
def test_invalid_sweep_file_exits_2_with_one_line(run_command, working_directory, content, expected_message):
    (working_directory / "s.toml").write_bytes(content)
    exit_code, _, stderr = run_command("sweep", "s.toml")
    assert exit_code == 2
    assert stderr.count("\n") == 1
    assert expected_message in stderr


@pytest.mark.parametrize(("filename", "expected_cell_count"), [("nightly.toml", 144), ("nightly-gpu.toml", 111)])
def test_dry_run_lists_cells_of_example_sweep(run_command, filename, expected_cell_count):
    exit_code, stdout, _ = run_command("sweep", ROOT / "examples" / filename, "--dry_run")
    assert exit_code == 0
    assert len(set(stdout.splitlines())) == expected_cell_count


def test_sweep_writes_all_tables_to_one_record(run_command, working_directory, get_tiny_model, onnx_dir):
    tables = "[[run]]\nsequence_lengths = [8]\n[[run]]\nsequence_lengths = [4]\n"
    (working_directory / "s.toml").write_text(f'engines = ["torch"]\ntest_times = 2\n{tables}')
    assert run_command("sweep", "s.toml", "-m", get_tiny_model("bert"), "--onnx_dir", onnx_dir)[0] == 0
    frame = benchmark.load("csv")
    assert sorted(frame.sequence_length) == [4, 8]
    assert frame.run_id.nunique() == 1


def test_table_options_apply_to_cells_of_that_table(run_command, working_directory, get_tiny_model, onnx_dir):
    top_level = 'precision = ["int8"]\ntest_times = 2\nnum_threads = [1]\n'
    strict_table = '[[run]]\nsequence_lengths = [4, 8]\ntolerance = 1e-5\ntriton_repository = "first"\n'
    default_table = '[[run]]\nsequence_lengths = [8, 16]\ntriton_repository = "second"\n'
    (working_directory / "s.toml").write_text(top_level + strict_table + default_table)
    assert run_command("sweep", "s.toml", "-m", get_tiny_model("bert"), "--onnx_dir", onnx_dir)[0] == 1
    rows = benchmark.load("csv").sort_values("sequence_length")[["sequence_length", "status", "tolerance"]]
    assert rows.values.tolist() == [[4, "mismatch", 1e-5], [8, "mismatch", 1e-5], [16, "ok", 0.15]]
    for repository in ("first", "second"):
        assert any(Path(repository).glob("*/config.pbtxt")), repository


def test_4000_tables_with_equal_settings_merge_into_one_task():
    sweeps = [build_sweep({"models": "a", "sequence_lengths": length}) for length in range(4000, 0, -1)]
    [[task]] = expand_tasks_by_model(sweeps).values()
    assert [shape.sequence_length for shape in task.shapes] == list(range(1, 4001))
