"""The detail, summary and fusion CSVs, read with `pandas.read_csv`."""

import shutil
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pandas as pd
import pytest

import benchmark
from benchmark.results.columns import SUMMARY_KEY_COLUMNS, UPSTREAM_COLUMNS
from tests.support.csv_rows import read_csv_rows, write_csv_rows

CSV_PATHS = {"detail_csv": "d.csv", "result_csv": "r.csv", "fusion_csv": "f.csv"}


def test_run_writes_consistent_detail_summary_and_fusion_csvs(run_benchmark, get_tiny_model):
    grid = {"engines": ["onnxruntime", "torch"], "batch_sizes": [1, 2], "sequence_lengths": [8, 65], "test_times": 5}
    frame = run_benchmark(get_tiny_model("bert"), **grid, **CSV_PATHS)
    detail, summary, fusion = map(pd.read_csv, CSV_PATHS.values())
    assert tuple(detail.columns[:21]) == UPSTREAM_COLUMNS
    assert detail.groupby("sequence_length").status.agg(set).to_dict() == {8: {"ok"}, 65: {"skipped"}}
    assert detail.providers.notna().all()
    ok_rows = detail[detail.status == "ok"]
    assert ok_rows.providers.tolist() == ["CPUExecutionProvider"] * 2 + ["cpu"] * 2
    expected_qps = ok_rows.batch_size * 1000 / ok_rows.average_latency_ms
    assert ok_rows.QPS.tolist() == pytest.approx(expected_qps.tolist(), rel=1e-4)
    assert ok_rows.latency_variance.tolist() == pytest.approx((ok_rows.stdev_ms**2).tolist(), rel=1e-4)
    assert ok_rows[["load_s", "first_call_ms", "peak_memory_mb", "size_mb"]].gt(0).all(axis=None)
    assert ok_rows.ci_low_ms.isna().all()
    assert ok_rows.checkpoint.str.startswith("sha256:").all()
    assert len(frame) == 8
    assert len(detail) == 8

    assert list(summary.columns) == [*SUMMARY_KEY_COLUMNS, "b1_s8", "b2_s8", "run_id", "variant", "datetime"]
    assert summary[["b1_s8", "b2_s8"]].to_numpy().ravel().tolist() == ok_rows.average_latency_ms.tolist()

    [graph] = fusion.itertuples()
    assert graph.Attention == 2
    assert graph.attention_expected == 2
    assert graph.attention_fused == 2
    assert graph.nodes_after < graph.nodes_before
    session = ort.InferenceSession(graph.model_filename, providers=["CPUExecutionProvider"])
    assert session.run(["last_hidden_state"], {"input_ids": np.ones((3, 7), np.int64)})[0].shape == (3, 7, 32)


def test_summary_columns_stay_aligned_when_second_run_has_other_shapes(run_benchmark, get_tiny_model):
    first_run = run_benchmark(get_tiny_model("bert"), sequence_lengths=[8, 16], **CSV_PATHS)
    second_run = run_benchmark(
        get_tiny_model("bert"), sequence_lengths=[4, 16], disable_ort_io_binding=True, **CSV_PATHS
    )
    detail, summary, fusion = map(pd.read_csv, CSV_PATHS.values())
    (first_s8, first_s16), (second_s4, second_s16) = first_run.average_latency_ms, second_run.average_latency_ms
    expected = [[np.nan, first_s8, first_s16], [second_s4, np.nan, second_s16]]
    np.testing.assert_allclose(summary[["b1_s4", "b1_s8", "b1_s16"]], expected, rtol=1e-5)
    assert detail.io_binding.tolist() == [True, True, False, False]
    assert fusion.Attention.tolist() == [2, 2]


@pytest.mark.parametrize("delimiter", [",", ";"])
def test_user_columns_are_preserved_by_resume_and_second_run(run_benchmark, get_tiny_model, run_command, delimiter):
    grid = {"sequence_lengths": [4, 8], "optimizer_info": ["by_script", "no_opt"]}
    run_benchmark(get_tiny_model("bert"), record="run.jsonl", **grid, **CSV_PATHS)
    user_header = ["+/- Cost ", "Note", "empty"]
    expected = {}
    for path in CSV_PATHS.values():
        header, *rows = read_csv_rows(path)
        reformatted = [[{"True": "TRUE", "8": "8.0"}.get(value, value) for value in row] for row in reversed(rows)]
        user_values = [[f"=A{index}*2", f" 1,5{index}" if index else "1,5", ""] for index in range(len(rows))]
        expected[path] = [user_header, *user_values]
        edited_rows = [row[:2] + inserted + row[2:] for row, inserted in zip([header, *reformatted], expected[path])]
        write_csv_rows(path, edited_rows, delimiter)

    assert run_command("--resume", "run.jsonl")[0] == 0
    for path in CSV_PATHS.values():
        assert [row[2:5] for row in read_csv_rows(path)] == expected[path]
    assert pd.read_csv("d.csv").sequence_length.tolist() == [8, 4, 8, 4]
    run_benchmark(get_tiny_model("bert"), **CSV_PATHS)
    for path in CSV_PATHS.values():
        assert [row[2:5] for row in read_csv_rows(path)] == [*expected[path], ["", "", ""]]


def test_output_file_names_are_unique_for_runs_in_same_second(run_benchmark, get_tiny_model, working_directory):
    for _ in range(3):
        run_benchmark(get_tiny_model("bert"), input_counts=3, sequence_lengths=65)
    assert len(list(working_directory.glob("csv/benchmark_*"))) == 12


def test_csvs_escape_model_name_that_is_a_formula(run_benchmark, get_tiny_model, working_directory):
    model_name = "=1+1 [bold]é"
    shutil.copytree(get_tiny_model("bert"), working_directory / model_name)
    assert run_benchmark(model_name, **CSV_PATHS).model_name.tolist() == [model_name]
    assert [pd.read_csv(path).model_name[0] for path in CSV_PATHS.values()] == [f"'{model_name}"] * 3


def test_pandas_groupby_on_csv_key_columns_drops_no_row(run_benchmark, get_tiny_model):
    frame = run_benchmark(get_tiny_model("bert"), engines=["onnxruntime", "torch"], precision=["fp32", "int8"])
    detail_path, summary_path = (next(Path("csv").glob(f"*_{name}_*.csv")) for name in ("detail", "summary"))
    assert pd.read_csv(detail_path).groupby(["recipe", "provider", "switches", "compile_mode"]).size().sum() == 4
    assert pd.read_csv(summary_path).groupby(["variant", "datetime"]).size().sum() == 4
    assert benchmark.load(detail_path).recipe.tolist() == frame.recipe.tolist()
