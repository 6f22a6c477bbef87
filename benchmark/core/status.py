"""The final status of a cell. docs/results.md defines each value."""

from enum import StrEnum


class Status(StrEnum):
    OK = "ok"
    SKIPPED = "skipped"
    UNSUPPORTED = "unsupported"
    MISMATCH = "mismatch"
    FAILED = "failed"
    UNCHECKED = "unchecked"
    DISTURBED = "disturbed"
    OVERLOADED = "overloaded"

    @property
    def is_usable(self) -> bool:
        """Whether the cell's measurements can be used: the status is `ok` or `unchecked`."""
        return self in (Status.OK, Status.UNCHECKED)

    @property
    def is_failure(self) -> bool:
        return self in (Status.MISMATCH, Status.FAILED)

    @property
    def has_run(self) -> bool:
        """Whether the engine produced outputs that were checked, whatever the result of the check."""
        return self in (Status.OK, Status.MISMATCH, Status.DISTURBED, Status.OVERLOADED)
