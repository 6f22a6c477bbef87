"""Counting of a run's completed and total rounds, for progress listeners."""

from collections import Counter
from functools import partial

from benchmark.core.config import Config, format_label
from benchmark.core.events import Listener, RoundCount, RoundEnded
from benchmark.execution.resumed_results import get_target_rounds
from benchmark.grid.tasks import Task
from benchmark.results.run_state import Event, RunState
from exporters.spec import Shape


class RoundCounter:
    def __init__(self, tasks: list[Task], run_state: RunState, notify: Listener) -> None:
        self.run_state, self.notify = run_state, notify
        self.estimated_rounds = Counter[str]()
        """Keyed by model: the round count of its Tasks, used until its cells are known."""
        for task in tasks:
            self.estimated_rounds[task.config.model] += len(task.shapes) * task.rounds
        self._get_target_rounds = partial(get_target_rounds, default_rounds=tasks[0].rounds)
        self.completed, self.total = 0, self.estimated_rounds.total()
        for cell in run_state.cells.values():
            self.completed += self._get_target_rounds(cell.metadata) if cell.status else len(cell.rounds)
            self.total += self._get_target_rounds(cell.metadata) - self.estimated_rounds.pop(cell.config.model, 0)
        notify(RoundCount(self.completed, self.total))

    def count_event(self, event: Event) -> None:
        """Update the counts from `event`. Call this before the event is added to the run state."""
        cell = self.run_state.cells[event["config"], Shape(*event["shape"])] if "shape" in event else None
        if event["type"] == "plan":
            new_count = sum((event["config"], Shape(*shape)) not in self.run_state.cells for shape in event["shapes"])
            estimate = self.estimated_rounds.pop(Config.from_dict(event["fields"]).model, 0)
            self.total += new_count * self._get_target_rounds(event["facts"]) - estimate
        elif cell and event["type"] == "status":
            self.completed += max(0, self._get_target_rounds(cell.metadata) - len(cell.rounds))
        elif cell and event["type"] == "retry":
            self.completed -= self._get_target_rounds(cell.metadata)
            self.total -= self._get_target_rounds(cell.metadata)
        elif event["type"] == "round":
            self.completed += 1
        self.notify(RoundCount(self.completed, self.total))
        if cell and event.get("samples_ns"):
            self.notify(RoundEnded(f"{format_label(cell.config, excluded_fields=())}, {cell.shape}"))
