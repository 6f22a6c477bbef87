"""Backward compatibility with the record (format 2) and comparison JSON (format 1) of release 0.2.0."""

import csv
import json
import zlib

import pandas as pd
import pytest

import benchmark
from benchmark import cli
from benchmark.results.table_line import CHECKSUM_MARKER
from tests.support.paths import RELEASE_FIXTURES

RECORD_PATH = RELEASE_FIXTURES / "record.jsonl"
EMPTY_CSV_VALUES = ("", "none")
EMPTY_WHEN_FALSY = {"custom_layer_num": 0, "io_binding": False, "cuda_graph_used": False}
"""What `load` returns, in release 0.2.0 too, where these CSV columns are empty."""


def assert_matches_released_csv(frame):
    """Compare every value with detail.csv, which is parsed without the project's reader and has 6 digits."""
    with (RELEASE_FIXTURES / "detail.csv").open(newline="") as stream:
        expected_rows = list(csv.DictReader(stream))
    assert len(frame) == len(expected_rows)
    for row, expected_row in zip(frame.to_dict("records"), expected_rows):
        for column, expected in expected_row.items():
            actual = row[column]
            if expected == "" and column in EMPTY_WHEN_FALSY:
                assert actual == EMPTY_WHEN_FALSY[column], column
            elif expected in EMPTY_CSV_VALUES:
                assert pd.isna(actual) or actual == "", column
            elif isinstance(actual, float):
                assert actual == pytest.approx(float(expected), rel=1e-5), column
            else:
                assert str(actual) == expected, column


@pytest.mark.parametrize("file_name", ["record.jsonl", "rerun.jsonl"])
def test_fixture_record_has_valid_checksum(file_name):
    """With an invalid checksum, `load` would replay the events, and no test would read the stored table."""
    table_line = (RELEASE_FIXTURES / file_name).read_bytes().splitlines()[-1]
    assert json.loads(table_line)["crc32"] == zlib.crc32(table_line.rpartition(CHECKSUM_MARKER)[0])


@pytest.mark.parametrize("file_name", ["record.jsonl", "detail.csv"])
def test_load_reads_every_column_of_released_file(file_name):
    assert_matches_released_csv(benchmark.load(RELEASE_FIXTURES / file_name))


def test_load_replays_released_events_when_table_is_missing(tmp_path):
    event_lines = RECORD_PATH.read_bytes().splitlines(keepends=True)[:-1]
    (tmp_path / "record.jsonl").write_bytes(b"".join(event_lines))
    assert_matches_released_csv(benchmark.load(tmp_path / "record.jsonl"))


def test_load_reads_samples_of_released_record():
    frame = benchmark.load(RECORD_PATH, samples=True)
    assert [len(samples) for samples in frame.samples_ms] == [30] * 4
    assert [min(samples) for samples in frame.samples_ms] == pytest.approx(list(frame.min_latency_ms))


def test_compare_json_keeps_released_keys_and_values(capsys):
    expected = json.loads((RELEASE_FIXTURES / "comparison.json").read_text())
    exit_code = cli.main(["compare", str(RECORD_PATH), str(RELEASE_FIXTURES / "rerun.jsonl"), "--format", "json"])
    actual = json.loads(capsys.readouterr().out)
    assert exit_code == 3
    for key in expected.keys() - {"cells"}:
        assert actual[key] == expected[key], key
    for cell, expected_cell in zip(actual["cells"], expected["cells"], strict=True):
        assert cell.keys() >= expected_cell.keys()
        interval_keys = {"low", "high", "config_low", "config_high"}  # The estimate of the noise has changed.
        for key in interval_keys:
            assert cell[key] == pytest.approx(expected_cell[key], rel=0.05), key
        for key in expected_cell.keys() - {"doubt", *interval_keys}:  # That message may be reworded.
            assert cell[key] == pytest.approx(expected_cell[key]), key
