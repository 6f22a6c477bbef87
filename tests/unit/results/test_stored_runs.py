"""`find_runs`, and `build_frame` with selected columns."""

import shutil

import pandas as pd
import pytest

import benchmark
from benchmark.results import record, table_line
from benchmark.results.frame import CELL_ID_COLUMN, build_frame
from benchmark.results.row import CELL_COLUMNS
from benchmark.results.stored_runs import find_runs
from tests.support.factories import make_row, save_rows
from tests.support.paths import FIXTURES

RELEASE_DIRECTORY = FIXTURES / "release_0.3.0"
SELECTED_COLUMNS = [
    "engine",
    "datetime",
    "reason",
    "test_times",
    "median_latency_ms",
    "host_gpus",
    "unfinished",
    "tags",
]


@pytest.mark.parametrize(
    "path", [FIXTURES / "record_v1.jsonl", RELEASE_DIRECTORY / "record.jsonl", RELEASE_DIRECTORY / "detail.csv"]
)
def test_selected_columns_equal_those_of_load(path):
    frame, expected = build_frame(find_runs(path), SELECTED_COLUMNS), benchmark.load(path)[SELECTED_COLUMNS]
    assert set(frame) == set(SELECTED_COLUMNS)
    pd.testing.assert_frame_equal(frame[SELECTED_COLUMNS].astype(expected.dtypes), expected)


def test_selected_columns_are_parsed_when_text_resembles_a_column_key(tmp_path):
    columns = {"reason": ['a],"run_id":["b', "c],"], "run_id": ["d]", "e"], "note": [None, "f"]}
    path = tmp_path / "run.jsonl"
    path.write_bytes(b'{"type":"run","format":2}\n%b\n' % table_line.encode_columns(columns))
    assert record.read_columns(path, columns) == columns
    assert record.read_columns(path, ["run_id"]) == {"run_id": ["d]", "e"]}


def test_cell_id_is_equal_for_the_same_cell_in_a_record_and_a_csv():
    runs = find_runs(RELEASE_DIRECTORY / "detail.csv", RELEASE_DIRECTORY / "rerun.jsonl")
    expected_ids = build_frame(runs).groupby(list(CELL_COLUMNS), sort=False).ngroup()
    assert build_frame(runs, [CELL_ID_COLUMN])[CELL_ID_COLUMN].factorize()[0].tolist() == expected_ids.tolist()
    assert expected_ids.duplicated().any()


def test_another_run_in_the_detail_csv_of_a_record_is_found(tmp_path):
    shutil.copy(RELEASE_DIRECTORY / "record.jsonl", tmp_path)
    header = record.read_header(tmp_path / "record.jsonl")
    rows = [make_row(run_id=header["run_id"]), make_row(run_id="other", datetime="2020-01-01 00:00:00+00:00")]
    save_rows(rows, tmp_path / header["files"]["detail"].rpartition("/")[2])
    assert [run.run_id for run in find_runs(tmp_path)] == ["other", header["run_id"]]
