"""Appending to a CSV that must be overwritten in place, as another user's is, when the writer is killed."""

import os

import pandas as pd
import pytest

from benchmark.results import csv_merge, csvfile, file_io, write_journal

COLUMNS = ("model_name", "engine", "run_id")


def append_run(path, run_id, columns=COLUMNS):
    rows = [{"model_name": f"model-{index}", "engine": "torch", "run_id": run_id} for index in range(3)]
    csv_merge.append_rows(path, columns, ["model_name"], rows, run_id)


def append_run_and_exit(path, written_fraction):
    """Append with a new first column in a child process that exits, with no cleanup, during the write."""

    def write_prefix(path, data):
        with path.open("r+b", buffering=0) as stream:
            stream.write(data[: int(len(data) * written_fraction)])
        os._exit(9)

    if not (child_pid := os.fork()):
        try:
            write_journal._write_in_place = write_prefix
            append_run(path, "killed", ("status", *COLUMNS))
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1]) == 9


def read_run_ids(path):
    return [row["run_id"] for row in csvfile.read_csv(path)[1]]


@pytest.fixture
def shared_csv(tmp_path, monkeypatch):
    def deny_ownership(_source, _target):
        raise PermissionError

    monkeypatch.setattr(file_io, "_copy_ownership", deny_ownership)
    append_run(tmp_path / "shared.csv", "first")
    return tmp_path / "shared.csv"


@pytest.mark.parametrize("written_fraction", [0, 0.03, 0.3, 0.9, 1])
def test_kill_during_overwrite_loses_no_row(shared_csv, written_fraction):
    append_run_and_exit(shared_csv, written_fraction)
    expected_run_ids = ["first"] * 3 + ["killed"] * (3 if written_fraction else 0)
    assert read_run_ids(shared_csv) == expected_run_ids
    append_run(shared_csv, "next")
    assert pd.read_csv(shared_csv).run_id.tolist() == [*expected_run_ids, *["next"] * 3]
    assert not list(shared_csv.parent.glob(".shared-locks/*.*"))


def test_edit_after_a_kill_is_kept(shared_csv):
    append_run_and_exit(shared_csv, 1)
    shared_csv.write_bytes(shared_csv.read_bytes().replace(b"first", b"renamed"))
    append_run(shared_csv, "next")
    assert read_run_ids(shared_csv) == ["renamed"] * 3 + ["killed"] * 3 + ["next"] * 3


def test_copies_of_a_private_file_are_private(shared_csv):
    shared_csv.chmod(0o660)
    append_run_and_exit(shared_csv, 0.5)
    assert [path.stat().st_mode & 0o777 for path in shared_csv.parent.glob(".shared-locks/*.*")] == [0o640] * 2


def test_failed_overwrite_restores_the_old_contents(shared_csv, monkeypatch):
    old_data, write_in_place = shared_csv.read_bytes(), write_journal._write_in_place

    def write_until_disk_is_full(path, data):
        write_in_place(path, data[: len(old_data)])
        if len(data) > len(old_data):
            raise OSError("No space left on device")

    monkeypatch.setattr(write_journal, "_write_in_place", write_until_disk_is_full)
    with pytest.raises(OSError, match="No space left"):
        append_run(shared_csv, "second", ("status", *COLUMNS))
    assert shared_csv.read_bytes() == old_data
