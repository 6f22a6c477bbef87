"""Which windows may share a batch. The dynamic batcher and a call with a list of rows apply the same limits."""

from collections.abc import Sequence
from dataclasses import dataclass

from .request import Window
from .settings import PipelineOptions, PipelineSettings

CPU_TOKENS_PER_THREAD = 128
GPU_MAX_TOKENS = 16_384
CALLS_PER_TOKEN_LIMIT = 32
"""The fixed cost of a model call is taken as that of `max_tokens / CALLS_PER_TOKEN_LIMIT` tokens."""


def resolve_max_tokens(max_tokens: int, device: str, threads: int, is_generation: bool = False) -> int:
    """Return `max_tokens`, or if it is 0 the default for an instance with `threads` threads on `device`.

    Generation has no default limit, because a decode step costs little more for several rows than for one.
    """
    if max_tokens or is_generation:
        return max_tokens
    return CPU_TOKENS_PER_THREAD * max(threads, 1) if device == "cpu" else GPU_MAX_TOKENS


@dataclass(frozen=True)
class BatchLimits:
    max_rows: int = 1
    """In windows."""
    max_tokens: int = 0
    """Includes the padding, unless `is_packed`. 0 is no limit. A longer window runs alone."""
    is_packed: bool = False
    """The graph computes nothing for a pad token."""

    def __post_init__(self) -> None:
        if self.max_rows < 1:
            raise ValueError(f"max_rows is {self.max_rows}: expected at least 1")
        if self.max_tokens < 0:
            raise ValueError(f"max_tokens is {self.max_tokens}: expected at least 0")


class BatchBudget:
    """The rows and tokens of one batch that is being filled."""

    def __init__(self, settings: PipelineSettings, options: PipelineOptions, limits: BatchLimits) -> None:
        self.allows_padding, self.is_packed = settings["allows_padding"], limits.is_packed
        self.fixed_length, self.max_rows = options.fixed_length, options.fixed_batch_size or limits.max_rows
        # A graph with a fixed batch size costs the same however many of its rows are used.
        self.max_length_sum = 0 if options.fixed_batch_size else limits.max_tokens
        if settings["input_names"] == ["input_values"]:  # The length of a waveform is in samples. A token is a frame.
            self.max_length_sum *= settings["encoder"]["samples_per_frame"]
        self.limits_padding = settings["task"] != "generation" and not options.fixed_length
        self.row_count = self.length_sum = self.max_length = 0

    @property
    def is_full(self) -> bool:
        return self.row_count >= self.max_rows

    def try_add(self, length: int) -> bool:
        """Count a window of `length` and return True, if it may join the batch. The first window always may."""
        if self.row_count and not self._can_add(length):
            return False
        self.row_count += 1
        self.length_sum += length
        self.max_length = max(self.max_length, length)
        return True

    def _can_add(self, length: int) -> bool:
        if self.is_full or (not self.allows_padding and length != self.max_length):
            return False
        if not self.max_length_sum:
            return True
        if self.is_packed:
            return self.length_sum + length <= self.max_length_sum
        padded_sum = (self.row_count + 1) * (self.fixed_length or max(self.max_length, length))
        # Each further row saves one call. Padding that costs more than those calls would lose to no batching.
        max_padding = self.row_count * self.max_length_sum / CALLS_PER_TOKEN_LIMIT
        is_wasteful = self.limits_padding and padded_sum - self.length_sum - length > max_padding
        return padded_sum <= self.max_length_sum and not is_wasteful


def group_windows(
    settings: PipelineSettings, options: PipelineOptions, windows: Sequence[Window], limits: BatchLimits
) -> list[list[int]]:
    """Return the indices of the windows in each batch. Windows of similar length share a batch."""
    batches: list[list[int]] = []
    budget = None
    for index in sorted(range(len(windows)), key=lambda index: windows[index].length):
        if budget is None or not budget.try_add(windows[index].length):
            budget = BatchBudget(settings, options, limits)
            budget.try_add(windows[index].length)
            batches.append([])
        batches[-1].append(index)
    return batches
