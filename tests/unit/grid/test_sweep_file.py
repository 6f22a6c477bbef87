"""The parsing of sweep files."""

from pathlib import Path

from benchmark.grid.sweep_file import read_sweeps
from tests.support.sweep_files import TWO_TABLE_SWEEP


def test_read_sweeps_expands_home_directory(tmp_path):
    (tmp_path / "s.toml").write_text('onnx_dir = "~/a"\nresume = "~/b"\ndetail_csv = "~/c"')
    [sweep] = read_sweeps(tmp_path / "s.toml", {})
    assert sweep.run.onnx_dir == str(Path.home() / "a")
    assert sweep.run.resume == str(Path.home() / "b")
    assert sweep.output.detail_csv == str(Path.home() / "c")


def test_read_sweeps_accepts_bom_crlf_and_capitalized_keys(tmp_path):
    """A Windows editor saves a file with a BOM and CRLF."""
    (tmp_path / "plain.toml").write_text(TWO_TABLE_SWEEP)
    (tmp_path / "é 1.toml").write_text(TWO_TABLE_SWEEP.replace("engines", "Engines"), "utf-8-sig", newline="\r\n")
    assert read_sweeps(tmp_path / "é 1.toml", {}) == read_sweeps(tmp_path / "plain.toml", {})
