"""Handling of SIGTERM (from a job scheduler) and SIGHUP (a closed terminal) like Ctrl-C, so that results are saved."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any


class StopSignalHandler(contextlib.AbstractContextManager["StopSignalHandler"]):
    """Raises KeyboardInterrupt for the first signal inside `allow_interrupt`.

    Other signals are ignored: they are often delivered twice, and must not interrupt saving the results.
    """

    def __init__(self) -> None:
        self.is_interruptible = False
        self.previous_handlers: dict[signal.Signals, Any] = {}
        if threading.current_thread() is threading.main_thread():
            for signal_number in signal.Signals:
                # A signal that is already ignored, as under nohup, stays ignored.
                if signal_number.name in ("SIGTERM", "SIGHUP") and signal.getsignal(signal_number) != signal.SIG_IGN:
                    self.previous_handlers[signal_number] = signal.signal(signal_number, self._handle_signal)

    @contextlib.contextmanager
    def allow_interrupt(self) -> Iterator[None]:
        self.is_interruptible = True
        try:
            yield
        finally:
            self.is_interruptible = False

    def _handle_signal(self, *_: object) -> None:
        if self.is_interruptible:
            self.is_interruptible = False
            raise KeyboardInterrupt

    def __exit__(self, *_: object) -> None:
        for signal_number, handler in self.previous_handlers.items():
            signal.signal(signal_number, handler)
