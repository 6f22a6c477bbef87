"""Progress display on standard error. It is drawn between worker calls, never from a thread during timing."""

import contextlib
import time
from datetime import timedelta

from rich import progress
from rich.console import Console
from rich.table import Column

from benchmark.core.events import Activity, RoundCount, RoundEnded, RoundStarted


class ProgressDisplay(contextlib.AbstractContextManager["ProgressDisplay"]):
    """An event listener that shows a progress bar with the remaining time on a terminal, and log lines otherwise."""

    def __init__(self) -> None:
        self.console = Console(stderr=True, highlight=False, markup=False, emoji=False)
        self.round_count = RoundCount(0, 0)
        self.elapsed_seconds, self.timed_round_count, self.last_event_time = 0.0, 0, time.monotonic()
        self.bar = progress.Progress(
            progress.BarColumn(20),
            progress.TaskProgressColumn(),
            progress.TextColumn("{task.fields[left]}"),
            progress.TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True, ratio=1)),
            console=self.console,
            auto_refresh=False,
            transient=True,
            expand=True,
            redirect_stdout=False,
            disable=not self.console.is_terminal,
        )
        self.task_id = self.bar.add_task("", left="")

    def __call__(self, event: Activity | RoundCount) -> None:
        if isinstance(event, RoundCount):
            self.round_count = event
            return
        now = time.monotonic()
        if isinstance(event, RoundEnded):
            self.timed_round_count += 1
            self.elapsed_seconds += now - self.last_event_time
        self.last_event_time = now
        if self.console.is_terminal and self.round_count.total and not event.message.startswith("note: "):
            self._draw_bar(event.message)
        elif isinstance(event, RoundEnded):
            counter = f"[{self.round_count.completed}/{self.round_count.total}]"
            self.console.print(f"{counter} {event.message}", soft_wrap=True)
        elif not isinstance(event, RoundStarted):
            self.console.print(event.message, soft_wrap=True)

    def _draw_bar(self, activity: str) -> None:
        done, total = self.round_count.completed, self.round_count.total
        time_remaining = (
            timedelta(seconds=round(self.elapsed_seconds / self.timed_round_count * max(0, total - done)))
            if self.timed_round_count
            else "-:--:--"
        )
        self.bar.update(self.task_id, description=activity, completed=done, total=total, left=f"{time_remaining} left")
        self.bar.start()
        self.bar.refresh()

    def __exit__(self, *_: object) -> None:
        if self.console.is_terminal:
            self.bar.stop()
