"""Classification of worker failures."""

import errno
from enum import Enum, auto

from benchmark.core.errors import Unavailable, UsageError, format_one_line
from benchmark.core.status import Status
from exporters.error_messages import is_out_of_memory, split_sentences
from exporters.spec import ModelError, NeedsFixedShape, Unsupported

OUT_OF_MEMORY_HINT = "use a smaller batch, sequence or precision"


class FailureType(Enum):
    FAILED = auto()
    OUT_OF_MEMORY = auto()
    UNSUPPORTED = auto()
    UNAVAILABLE = auto()
    NEEDS_FIXED_SHAPE = auto()


USER_FACING_ERRORS = {
    ModelError: FailureType.FAILED,
    UsageError: FailureType.FAILED,
    NeedsFixedShape: FailureType.NEEDS_FIXED_SHAPE,
    Unavailable: FailureType.UNAVAILABLE,
    Unsupported: FailureType.UNSUPPORTED,
}
"""The failure type of each exception class whose messages are written for the user."""


class WorkerError(Exception):
    def __init__(self, failure_type: FailureType, reason: str) -> None:
        super().__init__(reason)
        self.failure_type = failure_type

    @property
    def status(self) -> Status:
        return (
            Status.FAILED
            if self.failure_type in (FailureType.FAILED, FailureType.OUT_OF_MEMORY)
            else Status.UNSUPPORTED
        )


def classify_error(error: BaseException) -> tuple[FailureType, str]:
    """Return the failure type of `error` and a one-line reason."""
    if isinstance(error, WorkerError):
        return error.failure_type, str(error)
    for error_class, failure_type in USER_FACING_ERRORS.items():
        if isinstance(error, error_class):
            return failure_type, " ".join(split_sentences(error))
    message = f"{type(error).__name__}: {error}"
    if is_out_of_memory(error):
        return FailureType.OUT_OF_MEMORY, f"out of memory: {OUT_OF_MEMORY_HINT} ({format_one_line(message)})"
    # NumPy reports a short write without an errno.
    if isinstance(error, OSError) and (error.errno == errno.ENOSPC or " requested and " in message):
        return FailureType.FAILED, "the disk is full: free some space, or move --onnx_dir"
    cause = error.__cause__  # Exporters wrap the root cause in a long, generic message.
    return classify_error(cause) if cause and len(message) > 300 else (FailureType.FAILED, format_one_line(message))
