"""Defaults and validation for `compare`. A separate module, so that the CLI can use them without importing pandas."""

from benchmark.core.errors import UsageError

DEFAULT_NIGHTS = 10
MIN_LASTING_RUNS = 3
"""An improvement becomes the baseline once it has lasted this many runs."""


def validate_settings(threshold: float, nights: int) -> None:
    if not isinstance(threshold, int | float) or not 0 < threshold <= 1:
        raise UsageError(f"--threshold is a fraction above 0 and up to 1, such as 0.1 for 10%, not {threshold}")
    if not isinstance(nights, int) or nights < 1:
        raise UsageError(f"--nights must be an integer of at least 1, not {nights}")
