"""Plots, the `report` command's usage errors, the JSON format and the example notebook."""

import json

import pytest

import benchmark
from benchmark.report import plots
from benchmark.report.slices import EAGER_COLOR, ENGINE_COLORS
from tests.support.factories import make_row, save_rows
from tests.support.paths import ROOT


def test_plots_draw_measured_values_and_reject_invalid_requests(tmp_path):
    rows = [
        make_row(engine, ms_per_token * length, sequence_length=length)
        for engine, ms_per_token in (("torch", 4), ("torch2", 1))
        for length in (8, 16)
    ]
    frame = benchmark.load(save_rows([*rows, make_row("onnxruntime", status="mismatch")], tmp_path / "d.csv"))
    data_lines = [line for line in plots.latency_by_length(frame).axes[0].lines if line.get_marker() == "o"]
    assert {line.get_color(): list(line.get_ydata()) for line in data_lines} == {
        EAGER_COLOR: [32, 64],
        ENGINE_COLORS[1]: [8, 16],
    }
    assert [bar.get_width() for bar in plots.speedup(frame, sequence_length=8).axes[0].patches] == [1, 4]
    with pytest.raises(benchmark.UsageError, match="too few"):
        plots.thread_scaling(frame)
    with pytest.raises(benchmark.UsageError, match="did you mean threads"):
        plots.speedup(frame, thread=1)


@pytest.mark.parametrize("flags", [[], ["--html", "d.csv"], ["--html", "."], ["--html", "r.html", "-m", "bret"]])
def test_report_exits_2_with_one_line_on_usage_error(run_command, working_directory, flags):
    exit_code, _, stderr = run_command("report", save_rows([make_row()], working_directory / "d.csv"), *flags)
    assert exit_code == 2
    assert stderr.count("\n") == 1


def test_json_format_prints_one_strict_json_document(run_command, get_tiny_model, onnx_dir):
    flags = ["-e", "torch", "-p", "fp32", "int4", "-s", 8, "-n", 1, "-t", 30, "--onnx_dir", onnx_dir]
    exit_code, stdout, _ = run_command("-m", get_tiny_model("bert"), *flags, "--format", "json")
    document = json.loads(stdout, parse_constant=pytest.fail)
    fp32_result, int4_result = document["results"]
    assert exit_code == 0
    assert document["hosts"][0]["versions"]["torch"] == document["reference"]["version"]
    [engine] = document["engines"]
    assert engine["name"] == "torch"
    assert engine["available"] is True
    latency = fp32_result["latency_ms"]
    assert latency["min"] <= latency["p90"] <= latency["max"]
    assert latency["calls"] == 30
    assert latency["p95"] is None
    assert latency["p99"] is None
    assert fp32_result["throughput"]["tokens_per_s"] == pytest.approx(8000 / latency["mean"])
    assert fp32_result["accuracy"]["relative_error"] < 1e-4
    assert int4_result["status"] == "unsupported"
    assert int4_result["latency_ms"] is None
    assert int4_result["reason"]


def test_example_notebook_renders_plots_and_tables_from_sample_results():
    import nbformat
    from nbclient import NotebookClient

    notebook = nbformat.read(ROOT / "examples/analysis.ipynb", as_version=4)
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": str(ROOT / "examples")}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    mime_types = [mime_type for output in outputs for mime_type in output.get("data", ())]
    assert mime_types.count("image/png") >= 4
    assert mime_types.count("text/html") >= 3
