"""Merging a run's rows into a CSV file that has user-defined columns."""

import random

import pytest

from benchmark.results import csv_merge
from tests.support.csv_rows import read_csv_rows, write_csv_rows


@pytest.mark.parametrize("seed", range(20))
def test_append_rows_preserves_user_values_when_cells_of_run_change(tmp_path, seed):
    generator, path = random.Random(seed), tmp_path / "detail.csv"
    keys = ("model_name", "inputs", "sequence_length")
    cells = [(name, inputs, length) for name in "ab" for inputs in (1, 3) for length in (0, 4, 8)]
    old_cells, new_cells = (generator.sample(cells, generator.randrange(1, len(cells))) for _ in range(2))
    notes = {cell: generator.choice(["", f"note {cell}"]) for cell in old_cells}
    write_csv_rows(path, [[*keys, "run_id", "user_note"], *([*cell, "run", notes[cell]] for cell in old_cells)])
    new_rows = [dict(zip(keys, cell), run_id="run") for cell in new_cells]
    csv_merge.append_rows(path, (*keys, "run_id"), keys, new_rows, "run")
    rows = [((name, int(inputs), int(length)), note) for name, inputs, length, _, note in read_csv_rows(path)[1:]]
    assert sorted(note for _, note in rows if note) == sorted(filter(None, notes.values()))
    assert sorted(cell for cell, _ in rows if cell in new_cells) == sorted(new_cells)
    assert all(note == notes[cell] for cell, note in rows if cell in old_cells)
