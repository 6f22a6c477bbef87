"""The runs that `compare` reads: a narrow table of all their rows, and full rows on request."""

import os
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from benchmark.analysis.compare.acceptances import Acceptance, read_acceptances
from benchmark.analysis.compare.levels import TIMING_COLUMNS, get_numbers
from benchmark.analysis.rows import convert_frame_to_rows, load_frames, normalize_model_name
from benchmark.core.errors import UsageError
from benchmark.core.status import Status
from benchmark.results.frame import CELL_ID_COLUMN, EMPTY_RUN_ATTRIBUTE, build_frame
from benchmark.results.grouping import group_values
from benchmark.results.migrations import add_missing_cell_columns
from benchmark.results.row import CELL_COLUMNS, Row
from benchmark.results.statistics import CONTENTION_THRESHOLD
from benchmark.results.stored_runs import Source, StoredRun, find_runs

Results = pd.DataFrame | Source
CHECKED_COLUMNS = ("relative_error", "score_kept", "attention_fused", "fused_operators", "fusions_left_out")
HISTORY_COLUMNS = (
    *("run_id", "model_name", "environment", "status", "contention"),
    *CHECKED_COLUMNS,
    *TIMING_COLUMNS,
)


@dataclass(frozen=True, eq=False)
class Run:
    run_id: str
    start_time: datetime | None
    tags: str
    source: StoredRun | pd.DataFrame = field(repr=False)

    @property
    def stored_run(self) -> StoredRun | None:
        return self.source if isinstance(self.source, StoredRun) else None

    def read_frame(self) -> pd.DataFrame:
        return build_frame([self.source]) if isinstance(self.source, StoredRun) else self.source

    def __str__(self) -> str:
        date = f"{self.start_time:%Y-%m-%d %H:%M} UTC" if self.start_time else "undated"
        return f"{self.run_id} ({', '.join(filter(None, [date, self.tags]))})"

    def to_dict(self) -> dict[str, str | None]:
        time = self.start_time.isoformat() if self.start_time else None
        return {"run_id": self.run_id, "time": time, "tags": self.tags}


@dataclass(frozen=True, eq=False)
class History:
    runs: list[Run]
    """The runs that have rows: the baseline's from the oldest, then the new ones."""
    first_new_index: int
    table: pd.DataFrame
    """`HISTORY_COLUMNS`, `cell_id`, `run_index`, and `row_index` within the run. A position is an index into it."""
    empty_run: Run | None
    """The newest run, if it has no rows."""
    acceptances: list[Acceptance]
    is_rolling: bool
    """Whether the baseline includes the new run, as when one directory is given twice."""
    is_directory_pair: bool
    """Whether the new results are a directory that is also in the baseline."""
    row_cache: dict[int, Row] = field(default_factory=dict, repr=False)

    @cached_property
    def statuses(self) -> np.ndarray:
        """The status of each row under the current rules: 0.2.0 stored a contended cell as `ok`."""
        statuses = self.table["status"].to_numpy(object)
        is_contended = (statuses == Status.OK) & (get_numbers(self.table, "contention") > CONTENTION_THRESHOLD)
        return np.where(is_contended, np.array(Status.DISTURBED.value, object), statuses)

    @cached_property
    def acceptance_by_run_index(self) -> dict[int, Acceptance]:
        """The acceptance of a run that has been deleted applies to the next run in a rolling history."""
        indices = {run.run_id: index for index, run in enumerate(self.runs)}
        acceptances = {}
        for acceptance in self.acceptances:
            index, run_time = indices.get(acceptance.run_id), acceptance.get_run_time()
            if index is None and run_time and self.is_directory_pair:
                later_runs = (run for run in self.runs[:-1] if run.start_time and run.start_time > run_time)
                index = next((indices[run.run_id] for run in later_runs), None)
            if index is not None:
                acceptances[index] = acceptance
        return acceptances

    @property
    def accepted_run_index(self) -> int:
        """The last accepted run before the newest, or 0."""
        return max(self.acceptance_by_run_index.keys() - {len(self.runs) - 1}, default=0)

    @property
    def newest_acceptance(self) -> Acceptance | None:
        return self.acceptance_by_run_index.get(len(self.runs) - 1)

    @property
    def is_self_comparison(self) -> bool:
        """Whether the baseline has no run other than the new one."""
        return self.runs[self.first_new_index - 1].run_id == self.runs[-1].run_id

    def read_rows(self, positions: Iterable[int]) -> dict[int, Row]:
        """Return the Row at each of `positions`. Only the runs that contain them are read in full."""
        run_indices, row_indices = self.table["run_index"].to_numpy(), self.table["row_index"].to_numpy()
        positions = sorted(set(positions))
        groups = group_values(
            (run_indices[position], position) for position in positions if position not in self.row_cache
        )
        frames = [self.runs[index].read_frame().iloc[row_indices[group]] for index, group in groups.items()]
        rows = convert_frame_to_rows(load_frames(pd.concat(frames, ignore_index=True))[0]) if frames else []
        self.row_cache.update(zip((position for group in groups.values() for position in group), rows))
        return {position: self.row_cache[position] for position in positions}


def load_history(
    old: Results, new: Results, extra_columns: Collection[str] = (), model_names: Collection[str] | None = None
) -> History:
    """Load the baseline `old` and the new results. With `model_names`, other models' rows are omitted."""
    columns = list(dict.fromkeys([*HISTORY_COLUMNS, *extra_columns]))
    old, new = (results if isinstance(results, pd.DataFrame) else _list_paths(results) for results in (old, new))
    old_paths, new_paths = ([] if isinstance(results, pd.DataFrame) else results for results in (old, new))
    old_runs = _list_runs(old)
    new_runs = old_runs if old is new or (old_paths and old_paths == new_paths) else _list_runs(new)
    unique_runs = list({run.run_id: run for run in (*old_runs, *new_runs)}.values())
    table = _build_table(unique_runs, columns)
    run_ids = set(table["run_id"].unique())
    empty_run = None if not new_runs or new_runs[-1].run_id in run_ids else new_runs[-1]
    old_runs, new_runs = ([run for run in runs if run.run_id in run_ids] for runs in (old_runs, new_runs))
    if not old_runs or not (new_runs or empty_run):
        details = f": the run {empty_run} has no results" if empty_run else ""
        raise UsageError(f"{'the new run' if old_runs else 'the baseline'} has no cells{details}")
    is_rolling = {run.run_id for run in new_runs} <= {run.run_id for run in old_runs}
    if is_rolling:
        new_runs = (new_runs or old_runs)[-1:]
    new_run_ids = {run.run_id for run in new_runs}
    baseline_runs = [run for run in old_runs if run.run_id not in new_run_ids] or old_runs
    runs = [*baseline_runs, *new_runs]
    if baseline_runs[-1].run_id in new_run_ids:  # The baseline has no other run, so the new one is on both sides.
        table = _concatenate_frames([run.read_frame() for run in runs], columns)
    else:
        indices = {run.run_id: index for index, run in enumerate(runs)}
        table["run_index"] = table["run_id"].map(indices).astype(int)
    table["row_index"] = table.groupby("run_index").cumcount()
    if model_names is not None:
        names = set(map(normalize_model_name, model_names))
        table = table[table["model_name"].map(lambda name: normalize_model_name(name) in names).astype(bool)]
    old_directories = {path.resolve() for path in old_paths if path.is_dir()}
    directories = (path.resolve() if path.is_dir() else path.parent.resolve() for path in (*old_paths, *new_paths))
    return History(
        runs=runs,
        first_new_index=len(baseline_runs),
        table=table.reset_index(drop=True),
        empty_run=empty_run,
        acceptances=read_acceptances(dict.fromkeys(directories)),
        is_rolling=is_rolling,
        is_directory_pair=is_rolling and any(path.resolve() in old_directories for path in new_paths),
    )


def _list_paths(source: Source) -> list[Path]:
    if isinstance(source, str | os.PathLike):
        return [Path(source).expanduser()]
    if isinstance(source, pd.DataFrame | bytes) or not isinstance(source, Iterable):
        raise UsageError(f"results must be files or directories, not {type(source).__name__}")
    return [path for entry in source for path in _list_paths(entry)]


def _list_runs(results: pd.DataFrame | list[Path]) -> list[Run]:
    """Return the runs in `results`, oldest first."""
    if not isinstance(results, pd.DataFrame):
        return [Run(run.run_id, run.start_time, run.tags, run) for run in find_runs(results)]
    frame = add_missing_cell_columns(load_frames(results)[0])
    start_times = pd.to_datetime(frame["datetime"].replace("", None), utc=True).groupby(
        frame["run_id"].to_numpy(), sort=False
    )
    frames: dict[Hashable, pd.DataFrame] = dict(iter(frame.groupby("run_id")))
    runs = [
        Run(str(run_id), None if pd.isna(time) else time, _get_tags(frames[run_id]), frames[run_id])
        for run_id, time in start_times.min().sort_values(kind="stable", na_position="first").items()
    ]
    empty_run_id = results.attrs.get(EMPTY_RUN_ATTRIBUTE)
    return runs if empty_run_id is None else [*runs, Run(empty_run_id, None, "", frame[:0])]


def _get_tags(frame: pd.DataFrame) -> str:
    return str(frame["tags"].fillna("").iloc[0]) if "tags" in frame else ""


def _build_table(runs: Sequence[Run], columns: list[str]) -> pd.DataFrame:
    stored_runs = [run.stored_run for run in runs if run.stored_run]
    if len(stored_runs) == len(runs):
        return build_frame(stored_runs, [*columns, CELL_ID_COLUMN])
    return _concatenate_frames([run.read_frame() for run in runs], columns)


def _concatenate_frames(frames: Sequence[pd.DataFrame], columns: list[str]) -> pd.DataFrame:
    names = list(dict.fromkeys([*columns, *CELL_COLUMNS]))
    table = pd.concat([frame.reindex(columns=names) for frame in frames], ignore_index=True)
    model_names = {name: normalize_model_name(name) for name in table["model_name"].unique()}
    cells = table.assign(model_name=table["model_name"].map(model_names)).groupby(list(CELL_COLUMNS), dropna=False)
    run_indices = np.repeat(np.arange(len(frames)), list(map(len, frames)))
    return table[columns].assign(run_index=run_indices).assign(**{CELL_ID_COLUMN: cells.ngroup()})
