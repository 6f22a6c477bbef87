"""Matching of baseline rows with new rows for `compare`."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from benchmark.analysis.compare.cell_history import RUN_INDEX, SUCCESS, CellHistory
from benchmark.analysis.compare.history import History
from benchmark.analysis.rows import REQUEST_FIELDS, drop_superseded_rows, is_load_failure, matches_load_failure
from benchmark.core.config import CHECKPOINT_DERIVED_FIELDS, UNKNOWN_THREADS, Config
from benchmark.core.errors import UsageError
from benchmark.results.frame import CELL_ID_COLUMN
from benchmark.results.grouping import get_row_key, group_values
from benchmark.results.row import CELL_COLUMNS, Row
from exporters.spec import Shape


class DisjointRunsError(UsageError):
    """The baseline and the new run have no cell in common."""


@dataclass(frozen=True, eq=False)
class CellPair:
    """One cell's new row, with its history."""

    config: Config
    shape: Shape
    previous_row: Row | None
    """The latest row before the new one. None for a new cell."""
    new_row: Row | None
    """None for a cell that has vanished."""
    history: CellHistory
    """All its rows, including the new one."""
    is_expected: bool = False
    """Whether the new run must contain the cell in order to pass."""
    replaced_config: Config | None = None
    """For a new cell, a vanished Config that the same command may have produced."""

    @property
    def latest_row(self) -> Row:
        row = self.new_row or self.previous_row
        assert row
        return row

    @property
    def is_same_run_comparison(self) -> bool:
        """Whether the two sides are the environments of one run with `--baseline_python`."""
        return bool(self.previous_row and self.previous_row.config.environment != self.config.environment)


def match_environments(rows: list[Row], extra_columns: Collection[str] = ()) -> list[CellPair]:
    """Pair each cell in `rows`, which are of one run, with the same cell in the baseline environment."""
    baseline_cells = {(replace(row.config, environment=""), row.shape): row for row in rows if row.config.environment}
    new_cells = {(row.config, row.shape): row for row in rows if not row.config.environment}
    history, positions = CellHistory.from_rows(rows, extra_columns), {row: index for index, row in enumerate(rows)}
    pairs = []
    for cell in new_cells | baseline_cells:
        cell_rows = baseline_cells.get(cell), new_cells.get(cell)
        cell_history = history.select_positions(np.array([positions[row] for row in cell_rows if row]))
        pairs.append(CellPair(*cell, *cell_rows, cell_history))
    return _attach_load_failures(pairs)


def match_cells(history: History, nights: int, extra_columns: Collection[str] = ()) -> list[CellPair]:
    """Return a pair for each cell of the new runs, then for each that is expected or in the last `nights` runs."""
    table = history.table[history.table["environment"] == ""]
    positions = np.full((len(history.runs), history.table[CELL_ID_COLUMN].max() + 1), -1)
    positions[table[RUN_INDEX], table[CELL_ID_COLUMN]] = table.index
    is_present = positions >= 0
    is_expected = _find_expected_cells(is_present[history.accepted_run_index :])
    is_recent = is_present[max(history.accepted_run_index, history.first_new_index - nights) :].any(axis=0)
    is_new = is_present[history.first_new_index :].sum(axis=0) > 0
    cell_positions = {cell: positions[is_present[:, cell], cell] for cell in np.flatnonzero(is_expected | is_recent)}
    rows = history.read_rows(position for values in cell_positions.values() for position in values[-2:])
    shared_history = CellHistory.from_history(history, extra_columns)
    run_indices = shared_history.columns[RUN_INDEX]
    latest_positions = sorted(
        (values[-1] for cell, values in cell_positions.items() if is_new[cell]), key=run_indices.item
    )
    new_rows = set(drop_superseded_rows([rows[position] for position in latest_positions]))
    pairs = []
    for cell, values in sorted(cell_positions.items(), key=lambda item: (not is_new[item[0]], item[1][-1])):
        row, cell_history = rows[values[-1]], shared_history.select_positions(values)
        if row in new_rows:
            pairs.append(
                CellPair(row.config, row.shape, rows[values[-2]] if len(values) > 1 else None, row, cell_history)
            )
        elif not is_load_failure(row) or cell_history.get_column(SUCCESS).any():
            has_succeeded = cell_history.select_since_acceptance().get_column(SUCCESS).any()
            pairs.append(
                CellPair(row.config, row.shape, row, None, cell_history, bool(is_expected[cell] and has_succeeded))
            )
    return _attach_load_failures(_attach_predecessors(_merge_unknown_threads(pairs)))


def _find_expected_cells(is_present: np.ndarray) -> np.ndarray:
    """Return a mask of the cells that the next run must contain. `is_present` is a matrix of runs by cells.

    A run that has at least half of the expected cells adds its other cells to them. So a grid can grow, and a manual
    run of other cells changes nothing.
    """
    is_expected = np.zeros(is_present.shape[1], bool)
    for run_cells in is_present:
        if 2 * (run_cells & is_expected).sum() >= is_expected.sum():
            is_expected |= run_cells
    return is_expected


def require_common_cell(pairs: list[CellPair], history: History) -> None:
    """Raise DisjointRunsError unless a cell is on both sides or, in a rolling history, in any two runs."""
    for pair in pairs:
        run_indices = pair.history.get_column(RUN_INDEX)
        if len(run_indices) > 1 and (history.is_rolling or (pair.new_row and run_indices[0] < history.first_new_index)):
            return
    old_rows, new_rows = ([p.latest_row for p in pairs if bool(p.new_row) == is_new] for is_new in (False, True))
    differences = (
        f": {name} was {old_rows[-1][name]}, and is {new_rows[-1][name]}"
        for name in CELL_COLUMNS
        if old_rows and new_rows and {row[name] for row in old_rows}.isdisjoint(row[name] for row in new_rows)
    )
    raise DisjointRunsError(f"the baseline and the new run have no cell in common{next(differences, '')}")


def _prepend_history(pair: CellPair, vanished: CellPair) -> CellPair:
    return replace(pair, previous_row=vanished.latest_row, history=vanished.history.append_later_rows(pair.history))


def _merge_unknown_threads(pairs: list[CellPair]) -> list[CellPair]:
    """Use a vanished cell whose thread count is unknown as the baseline of the new cells that it could be."""
    vanished = {(pair.config, pair.shape): pair for pair in pairs if not pair.new_row}
    merged_pairs, matches = [], set()
    for pair in pairs:
        if pair.new_row and (match := vanished.get((replace(pair.config, threads=UNKNOWN_THREADS), pair.shape))):
            matches.add(match)
            merged_pairs.append(pair if pair.previous_row else _prepend_history(pair, match))
        else:
            merged_pairs.append(pair)
    return [pair for pair in merged_pairs if pair not in matches]


def _attach_predecessors(pairs: list[CellPair]) -> list[CellPair]:
    """Link each new cell to the vanished cell that it replaces. One that has only failed continues that history."""
    vanished_by_key = {
        key: pair
        for pair in pairs
        if not pair.new_row and pair.history.get_column(SUCCESS).any()
        for key in _get_predecessor_keys(pair.latest_row)
    }
    updated_pairs = []
    for pair in pairs:
        row = pair.latest_row
        predecessor = next(filter(None, map(vanished_by_key.get, _get_predecessor_keys(row))), None)
        if not pair.new_row or not predecessor or is_load_failure(row):
            updated_pairs.append(pair)
        elif row.status.is_failure and not pair.history.get_column(SUCCESS).any():
            updated_pairs.append(_prepend_history(pair, predecessor))
        else:
            updated_pairs.append(pair if pair.previous_row else replace(pair, replaced_config=predecessor.config))
    return updated_pairs


def _get_predecessor_keys(row: Row) -> list[tuple[object, ...]]:
    """Return keys for the cell of `row` that omit what can change between runs of the same command.

    That is: defaults, the core count of `-n 0`, the data rows, and the name of the model directory.
    """
    variable_columns = ("model_name", "threads", "data_id", "calibration_id", *CHECKPOINT_DERIVED_FIELDS)
    fixed_values = get_row_key(row, [name for name in CELL_COLUMNS if name not in variable_columns])
    return [(name, row[name], fixed_values) for name in ("model_name", "checkpoint") if row[name]]


def _attach_load_failures(pairs: list[CellPair]) -> list[CellPair]:
    """If the model of a vanished cell failed to load, make that failure its new row."""
    failures = group_values(
        (get_row_key(pair.new_row, REQUEST_FIELDS), pair)
        for pair in pairs
        if pair.new_row and is_load_failure(pair.new_row)
    )
    updated_pairs = []
    for pair in pairs:
        candidates = [] if pair.new_row else failures.get(tuple(pair.config.to_dict(REQUEST_FIELDS).values()), [])
        if failure := next(
            (other for other in candidates if matches_load_failure(other.latest_row, pair.latest_row)), None
        ):
            updated_pairs.append(
                replace(pair, new_row=failure.new_row, history=pair.history.append_later_rows(failure.history))
            )
        else:
            updated_pairs.append(pair)
    return updated_pairs
