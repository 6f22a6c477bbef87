"""One cell's statuses and checked columns over the runs."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from benchmark.analysis.compare.history import CHECKED_COLUMNS, History
from benchmark.analysis.compare.levels import get_numbers
from benchmark.core.status import Status
from benchmark.results.row import Row

SUCCESS_STATUSES = (Status.OK, Status.UNCHECKED, Status.DISTURBED)
SUCCESS, USABLE, STATUS, RUN_INDEX = "is_success", "is_usable", "status", "run_index"


@dataclass(frozen=True, eq=False)
class CellHistory:
    columns: Mapping[str, np.ndarray]
    """Whole columns, which all cells share."""
    positions: np.ndarray
    """The cell's indices into `columns`, oldest first."""
    accepted_run_index: int

    @classmethod
    def from_history(cls, history: History, extra_columns: Collection[str]) -> "CellHistory":
        """Return the history of no cell. `select_positions` derives each cell's from it."""
        columns = {name: get_numbers(history.table, name) for name in (*CHECKED_COLUMNS, *extra_columns)}
        columns = _add_derived_columns(columns, history.statuses, history.table[RUN_INDEX].to_numpy())
        return cls(columns, np.empty(0, int), history.accepted_run_index)

    @classmethod
    def from_rows(cls, rows: Sequence[Row], extra_columns: Collection[str]) -> "CellHistory":
        columns = {name: np.array([row[name] for row in rows], float) for name in (*CHECKED_COLUMNS, *extra_columns)}
        statuses, positions = np.array([row.status.value for row in rows], object), np.arange(len(rows))
        return cls(_add_derived_columns(columns, statuses, positions), positions, 0)

    def select_positions(self, positions: np.ndarray) -> "CellHistory":
        return replace(self, positions=positions)

    def append_later_rows(self, other: "CellHistory") -> "CellHistory":
        """Return this history followed by the rows of `other` that are from later runs, or else by its last row."""
        is_later = other.get_column(RUN_INDEX) > self.get_column(RUN_INDEX)[-1]
        is_later[-1] = True
        return self.select_positions(np.concatenate([self.positions, other.positions[is_later]]))

    def get_column(self, name: str) -> np.ndarray:
        return self.columns[name][self.positions]

    def select_since_acceptance(self) -> "CellHistory":
        """Return the history from the row that was the latest at the last acceptance."""
        earlier_count = int((self.get_column(RUN_INDEX) <= self.accepted_run_index).sum())
        return self.select_positions(self.positions[max(0, earlier_count - 1) :])

    def select_measured(self, name: str, flag: str) -> "CellHistory":
        """Return the rows since the last acceptance that have the column `name`, and in which `flag` is true."""
        is_measured = self.get_column(flag) & ~np.isnan(self.get_column(name))
        return self.select_positions(self.positions[is_measured]).select_since_acceptance()


def _add_derived_columns(
    columns: dict[str, np.ndarray], statuses: np.ndarray, run_indices: np.ndarray
) -> dict[str, np.ndarray]:
    """`fusable_operators` includes the fusions skipped for speed, which releases up to 0.2.0 applied and counted."""
    return columns | {
        "fusable_operators": columns["fused_operators"] + np.nan_to_num(columns["fusions_left_out"]),
        SUCCESS: np.isin(statuses, SUCCESS_STATUSES),
        USABLE: np.isin(statuses, [status for status in Status if status.is_usable]),
        STATUS: statuses,
        RUN_INDEX: run_indices,
    }
