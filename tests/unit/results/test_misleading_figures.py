"""Figures that are blank: percentiles from too few samples, and upstream's columns in an invalid row."""

import numpy as np
import pandas as pd
import pytest

import benchmark
from benchmark.analysis.rows import load_rows
from benchmark.core.config import Config
from benchmark.core.status import Status
from benchmark.execution.recorder import Recorder
from benchmark.grid.options import build_sweep
from benchmark.results import tables
from benchmark.results.aggregation import build_detail_rows
from benchmark.results.record import Record
from benchmark.results.run_state import Round
from exporters.spec import Shape
from tests.support.factories import make_row, save_rows

CONFIG, SHAPE = Config("model", "torch"), Shape(1, 8)
UPSTREAM_FIGURES = ["QPS", "average_latency_ms", "latency_variance"]
UPSTREAM_FIGURES += ["latency_90_percentile", "latency_95_percentile", "latency_99_percentile"]


def write_run(directory, sample_count, mismatch="", status=None):
    """Write a run of one cell whose samples are 1 ms, 2 ms and so on. Return its OutputFiles."""
    with Record.create_new([build_sweep({"output_dir": directory, "tag": "commit=abc"})]) as record:
        recorder = Recorder(record.run_state, [record.append_event], print)
        recorder.record_host({"name": "host", "cpu": "CPU", "gpus": []}, {})
        recorder.add_cells(CONFIG, [SHAPE], {})
        recorder.record_round(CONFIG, SHAPE, Round([ms * 10**6 for ms in range(1, sample_count + 1)], mismatch, {}))
        if status:
            recorder.finalize_cells(CONFIG, [SHAPE], status, "reason")
        rows = build_detail_rows(record.run_state)
        record.append_table(rows)
        tables.write_tables(record.files, record.run_state, rows)
    return record.files


@pytest.mark.parametrize(
    ("sample_count", "expected_percents"),
    [(8, []), (29, []), (30, [90]), (59, [90]), (60, [90, 95]), (299, [90, 95]), (300, [90, 95, 99])],
)
def test_percentile_is_written_only_with_three_samples_above_it(tmp_path, sample_count, expected_percents):
    files = write_run(tmp_path, sample_count)
    for frame in (pd.read_csv(files.detail), benchmark.load(files.record)):
        values = {percent: frame[f"latency_{percent}_percentile"][0] for percent in (90, 95, 99)}
        assert [percent for percent, value in values.items() if not np.isnan(value)] == expected_percents
        assert all(sum(ms > values[percent] for ms in range(1, sample_count + 1)) >= 3 for percent in expected_percents)
        assert frame.average_latency_ms[0] == (sample_count + 1) / 2
        assert frame.tags[0] == "commit=abc"


@pytest.mark.parametrize(("mismatch", "status"), [("wrong", None), ("", Status.DISTURBED), ("", Status.OVERLOADED)])
def test_invalid_row_is_blank_in_upstream_columns(tmp_path, mismatch, status):
    files = write_run(tmp_path, 300, mismatch, status)
    assert pd.read_csv(files.detail)[UPSTREAM_FIGURES].isna().all(axis=None)
    assert benchmark.load(files.record)[UPSTREAM_FIGURES].isna().all(axis=None)
    assert pd.read_csv(files.summary).empty


def test_samples_of_an_invalid_row_stay_in_the_record(tmp_path):
    frame = benchmark.load(write_run(tmp_path, 3, "wrong").record, samples=True)
    assert frame.samples_ms[0] == [1, 2, 3]


def test_stored_figures_load_whole_but_are_not_ranked(tmp_path):
    path = save_rows([make_row(test_times=8), make_row("onnxruntime", status="mismatch")], tmp_path / "old.csv")
    assert benchmark.load(path)[["QPS", "latency_99_percentile"]].notna().all(axis=None)
    ok_row, mismatched_row = load_rows(path)
    assert ok_row.latency_99_percentile is None
    assert ok_row.QPS == 100
    assert mismatched_row.QPS is None
