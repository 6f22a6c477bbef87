"""`benchmark.load` on corrupt records."""

import random
import shutil
from pathlib import Path

import pandas as pd
import pytest

import benchmark
from tests.support.paths import FIXTURES

RECORD_PATH = FIXTURES / "record_v1.jsonl"


@pytest.mark.parametrize("seed", range(4))
def test_load_of_corrupt_record_returns_rows_or_names_file_in_error(tmp_path, seed):
    rng = random.Random(seed)
    corrupt_path = tmp_path / "benchmark_run_1.jsonl"
    intact_row_count = len(benchmark.load(RECORD_PATH))
    for _ in range(60):
        lines = RECORD_PATH.read_bytes().splitlines(keepends=True)[: rng.choice([None, -1])]
        line_index = rng.choice([-1, rng.randrange(len(lines))])
        line = lines[line_index]
        offset = rng.randrange(len(line))
        replacement = rng.choice([b"x", b"\0" * 9, b"", b'"', b","])
        corrupt_line = line[:offset] + replacement + line[offset + rng.choice([1, 7]) :]
        lines[line_index] = rng.choice([b"", corrupt_line, corrupt_line, corrupt_line])
        corrupt_path.write_bytes(b"".join(lines))
        try:
            frame = benchmark.load(tmp_path, samples=rng.random() < 0.3)
        except benchmark.UsageError as error:
            assert corrupt_path.name in str(error)
        else:
            assert len(frame) <= intact_row_count


def test_flipped_digit_in_finished_record_changes_no_loaded_value(run_benchmark, get_tiny_model):
    expected = run_benchmark(get_tiny_model("bert"), sequence_lengths=[4, 8], record="run.jsonl")
    record_path = Path("run.jsonl")
    content = record_path.read_bytes()
    event_offsets = range(content.index(b"\n"), len(content))
    digit_offsets = [offset for offset in event_offsets if content[offset : offset + 1].isdigit()]
    for offset in random.Random(0).sample(digit_offsets, 60):
        record_path.write_bytes(content[:offset] + bytes([content[offset] ^ 1]) + content[offset + 1 :])
        pd.testing.assert_frame_equal(benchmark.load("run.jsonl"), expected)
    prefix, key, suffix = content.rpartition(b'"sequence_length":[')
    record_path.write_bytes(prefix + key + b"0" + suffix)  # A leading zero is invalid JSON.
    pd.testing.assert_frame_equal(benchmark.load("run.jsonl"), expected)


def test_load_raises_instead_of_skipping_record_with_corrupt_header(tmp_path):
    shutil.copy(RECORD_PATH, tmp_path / "benchmark_run_1.jsonl")
    (tmp_path / "benchmark_run_2.jsonl").write_bytes(b"\0" * 40 + RECORD_PATH.read_bytes()[40:])
    with pytest.raises(benchmark.UsageError, match="benchmark_run_2"):
        benchmark.load(tmp_path)
