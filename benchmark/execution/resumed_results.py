"""The results that a resumed run already has for one model."""

from typing import Any

from benchmark.core.status import Status
from benchmark.execution.recorder import Recorder
from benchmark.grid.tasks import Task
from benchmark.results.run_state import Cell

RETRIED_STATUSES = (Status.FAILED, Status.DISTURBED)


def get_target_rounds(metadata: dict[str, Any], default_rounds: int) -> int:
    """Return the round count recorded in a cell's `metadata`, or `default_rounds` if it has none."""
    return metadata.get("rounds_wanted", default_rounds)


class ResumedResults:
    """The recorded cells of one model. A finished cell never changes, even if the model has changed or is missing."""

    def __init__(self, tasks: list[Task], recorder: Recorder) -> None:
        self.tasks = tasks
        self.recorder = recorder
        key = tasks[0].config.model, tasks[0].config.environment
        all_cells = recorder.run_state.cells.values()
        self.cells = [cell for cell in all_cells if (cell.config.model, cell.config.environment) == key]

    @property
    def has_all_cells(self) -> bool:
        """Whether all of the model's cells are recorded. No cell has a round until they are."""
        return any(cell.rounds for cell in self.cells)

    @property
    def is_complete(self) -> bool:
        """Whether no work remains, so that the model need not be located."""
        timings = (task.sweep.timing for task in self.tasks)
        may_add_work = any(timing.profile or timing.target_ci or timing.baseline_python for timing in timings)
        return self.has_all_cells and all(map(self.is_final, self.cells)) and not may_add_work

    def is_finished(self, cell: Cell) -> bool:
        return bool(cell.status) or len(cell.rounds) >= get_target_rounds(cell.metadata, self.tasks[0].rounds)

    def is_final(self, cell: Cell) -> bool:
        """Return whether `cell` is finished and will not be retried."""
        return self.is_finished(cell) and cell.status not in RETRIED_STATUSES

    def fail_unfinished_cells(self, reason: str) -> None:
        for cell in self.cells:
            if not self.is_finished(cell):
                self.recorder.finalize_cells(cell.config, [cell.shape], Status.FAILED, reason)

    def clear_failures(self) -> None:
        for cell in self.cells:
            if cell.status in RETRIED_STATUSES:
                self.recorder.record_retry(cell.config, cell.shape)
