"""Wrappers for stdout and stderr that survive a closed reader, so that a run still writes its result files."""

import errno
import os
import sys
from typing import Any, TextIO

CLOSED_READER_ERRNOS = (errno.EPIPE, errno.EIO)
"""EPIPE occurs after `| head` exits, and EIO after the terminal closes."""


class BrokenPipeSafeStream:
    """A text stream that discards output once its reader has closed."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        try:
            self.stream.write(text)
        except OSError as error:
            self._handle_write_error(error)
        return len(text)

    def flush(self) -> None:
        try:
            self.stream.flush()
        except OSError as error:
            self._handle_write_error(error)

    def _handle_write_error(self, error: OSError) -> None:
        if error.errno not in CLOSED_READER_ERRNOS:
            raise error
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.stream.fileno())


def wrap_standard_streams() -> None:
    """Reopen closed standard streams on the null device, and wrap stdout and stderr in BrokenPipeSafeStream."""
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:  # The stream is closed, so the next opened file would reuse its descriptor.
            descriptor = os.open(os.devnull, os.O_RDWR)
            os.set_inheritable(descriptor, True)
            setattr(sys, name, os.fdopen(descriptor, "r" if name == "stdin" else "w"))
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        stream.reconfigure(errors="backslashreplace")
        setattr(sys, name, BrokenPipeSafeStream(stream))
