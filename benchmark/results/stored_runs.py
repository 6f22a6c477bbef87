"""Discovery of the runs in records, detail CSVs and directories. A record's rows are read only on request."""

import os
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import pandas as pd

from benchmark.core.errors import UsageError
from benchmark.results import detail_csv, migrations, record
from benchmark.results.grouping import group_values
from benchmark.results.run_state import format_tags

Source = str | os.PathLike[str] | Iterable["Source"]
Columns = dict[str, list[Any]]

RECORD_SUFFIX = ".jsonl"


@dataclass(frozen=True, eq=False)
class StoredRun:
    """One run in a record or a detail CSV. A run that was refused or stopped early has no rows."""

    run_id: str
    start_time: datetime | None
    """In UTC. For a CSV, the time of the first row, or None if it has no dates."""
    tags: str
    path: Path
    refusal: str = ""
    """Why the run was refused before it measured anything, or ""."""
    csv_columns: Columns | None = field(default=None, repr=False)

    @property
    def is_record(self) -> bool:
        return self.csv_columns is None

    def read_columns(self, names: Collection[str] | None = None) -> Columns:
        """Return the detail table by column, with at least `run_id` and those of `names` that are stored."""
        if self.csv_columns is not None:
            return self.csv_columns
        columns = record.read_columns(self.path, None if names is None else {*names, "run_id", "unfinished"})
        return migrations.add_unfinished_column(columns, self.path)


def find_runs(*sources: Source) -> list[StoredRun]:
    """Return the runs in `sources`, oldest first."""
    return sort_runs(list_runs(sources))


def sort_runs(runs: Iterable[StoredRun]) -> list[StoredRun]:
    return sorted(runs, key=lambda run: run.start_time or datetime.min.replace(tzinfo=UTC))


def list_runs(sources: Source) -> list[StoredRun]:
    """Return each run in `sources` once: those of the records in the order of their files, then those of the CSVs."""
    files = dict(_iter_files(sources))
    if not files:
        raise UsageError("name at least one record, detail CSV or directory")
    runs: dict[str, StoredRun] = {}
    measured_run_ids: set[str] = set()  # A record without rows yields to another copy of its run.
    run_id_by_csv_name: dict[str, str] = {}
    ignored_names: set[str] = set()
    for path in list(filter(_is_record, files)):
        del files[path]
        with record.report_corruption(path):
            header = record.read_header(path)
            if (run_id := header["run_id"]) in measured_run_ids:
                continue
            start_time = datetime.fromisoformat(header["time"]).astimezone(UTC)
            runs[run_id] = StoredRun(run_id, start_time, format_tags(header), path, record.read_refusal(path))
            if record.may_have_rows(path):
                measured_run_ids.add(run_id)
                paths = header.get("files", {})
                run_id_by_csv_name[Path(paths.get("detail", "")).name] = run_id
                ignored_names |= {f"benchmark_{kind}_{paths.get('stamp')}.csv" for kind in ("fusion", "summary")}
    has_results_file = bool(runs)
    for path, is_required in files.items():
        if (path.name in ignored_names and not is_required) or _has_only_run(path, run_id_by_csv_name.get(path.name)):
            continue
        if (columns := detail_csv.read_columns(path, measured_run_ids, is_required)) is not None:
            has_results_file = True
            csv_runs = {run.run_id: run for run in _split_csv_runs(path, columns) if run.run_id not in measured_run_ids}
            runs |= csv_runs
            measured_run_ids |= csv_runs.keys()
    if not has_results_file:
        raise UsageError(f"no record or detail CSV is in {', '.join(dict.fromkeys(str(p.parent) for p in files))}")
    return list(runs.values())


def _has_only_run(path: Path, run_id: str | None) -> bool:
    """Return whether every line below the header of the CSV at `path` is of `run_id`. Much faster than parsing it."""
    if not run_id:
        return False
    marker = f",{run_id},".encode()
    with path.open("rb", buffering=2**20) as stream:
        return b"\n" in stream.readline() and all(marker in line for line in stream)


def _split_csv_runs(path: Path, columns: Columns) -> Iterator[StoredRun]:
    for run_id, indices in group_values((run_id, index) for index, run_id in enumerate(columns["run_id"])).items():
        run_columns = {name: [values[index] for index in indices] for name, values in columns.items()}
        times = (datetime.fromisoformat(text).astimezone(UTC) for text in set(run_columns["datetime"]) if text)
        yield StoredRun(run_id, min(times, default=None), run_columns["tags"][0] or "", path, csv_columns=run_columns)


def _iter_files(source: Source) -> Iterator[tuple[Path, bool]]:
    """Yield each file of `source`, and whether it was named explicitly. A file in a directory need not be a result."""
    if not isinstance(source, str | os.PathLike):
        if isinstance(source, pd.DataFrame | bytes) or not isinstance(source, Iterable):
            raise UsageError(f"results must be files or directories, not {type(source).__name__}")
        for entry in source:
            yield from _iter_files(entry)
    elif (path := Path(source).expanduser()).is_dir():
        # Sorting by stem puts STAMP-2, the second run within one second, after STAMP.
        entries = sorted(path.iterdir(), key=lambda entry: (entry.stem, entry.suffix))
        visible_files = [entry for entry in entries if entry.is_file() and entry.name[0] not in ".~"]
        result_files = [entry for entry in visible_files if entry.suffix.lower() == ".csv" or _is_run_record(entry)]
        if not result_files:
            raise UsageError(f"no record or detail CSV is in {path}")
        yield from ((entry, False) for entry in result_files)
    elif path.exists():
        yield path, True
    else:
        raise UsageError(f"{path} does not exist")


def _is_record(path: Path) -> bool:
    return path.suffix == RECORD_SUFFIX or record.has_run_header(path)


def _is_run_record(path: Path) -> bool:
    """Return whether `path` has a run header or a default record name.

    A corrupt file with such a name counts, because skipping it would hide the latest run.
    """
    return record.has_run_header(path) or (path.match(f"benchmark_run_*{RECORD_SUFFIX}") and path.stat().st_size > 0)
