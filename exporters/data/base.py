"""A model's input signature, and the interface of the data sources that generate inputs for it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from exporters.data.dataset import Dataset
from exporters.spec import Arrays, Shape


@dataclass(frozen=True)
class Tokenizer:
    encode: Callable[[str], list[int]]
    """Encodes text without adding special tokens."""
    prefix_tokens: tuple[int, ...]
    suffix_tokens: tuple[int, ...]


@dataclass(frozen=True)
class Signature:
    """The names and sizes of a model's inputs."""

    names: tuple[str, ...]
    sizes: dict[str, tuple[int, ...]]
    """For each fixed-size input, its dimensions after the batch axis."""
    choice_count: int
    """The number of choices per multiple-choice question; 0 for other tasks."""
    vocabulary_size: int
    pad_token: int
    start_token: int | None
    end_token: int | None
    page_size: int
    """The maximum coordinate of a token's bounding box."""
    has_normalized_boxes: bool
    convolutions: tuple[tuple[int, int], ...]
    """The kernel size and stride of each convolution that downsamples audio samples to frames."""
    tokenizer: Callable[[], Tokenizer | None]

    def count_frames(self, sample_count: int) -> int:
        """Return the number of frames (at least 1) that the convolutions produce from sample_count audio samples."""
        for kernel, stride in self.convolutions:
            sample_count = (sample_count - kernel) // stride + 1
        return max(sample_count, 1)


class BatchGenerator(Protocol):
    """A deterministic generator of batches. Instances are small and picklable, so they can be sent to a worker."""

    @property
    def fingerprint(self) -> str:
        """Part of the cache key of every artifact that is built from this data."""

    def make_batch(self, signature: Signature, shape: Shape, variant: int = 0, padded: bool = False) -> Arrays:
        """Return a batch of inputs; equal arguments give equal arrays.

        Each `variant` has different values. If `padded` is true, the end of each row is masked.
        """


DataSource = BatchGenerator | Dataset
"""A generator of batches of any shape, or a user dataset."""
