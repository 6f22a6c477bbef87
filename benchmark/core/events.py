"""Progress events that a run sends to its listener."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Activity:
    message: str


class RoundStarted(Activity):
    pass


class RoundEnded(Activity):
    pass


@dataclass(frozen=True)
class RoundCount:
    completed: int
    total: int


Listener = Callable[[Activity | RoundCount], None]
