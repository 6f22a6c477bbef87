"""Padding of a batcher's batches to the few shapes that an engine has compiled."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from exporters.pipeline.pipeline import Pipeline
from exporters.pipeline.request import Arrays, Window
from exporters.pipeline.speculation import VerifyingDecoder


def select_bucket(buckets: Iterable[int], size: int) -> int:
    return min((bucket for bucket in buckets if bucket >= size), default=size)


class BucketedPipeline(Pipeline):
    """Pads each batch to one of `row_counts` and one of `lengths`."""

    def __init__(self, pipeline: Pipeline, row_counts: Iterable[int], lengths: Iterable[int]) -> None:
        super().__init__(pipeline.directory, pipeline.options)
        self.row_counts, self.lengths = set(row_counts), set(lengths)

    def collate(self, windows: Sequence[Window], row_count: int = 0, length: int = 0) -> Arrays:
        length = select_bucket(self.lengths, max(window.length for window in windows))
        return super().collate(windows, select_bucket(self.row_counts, len(windows)), length)


class BucketedDecoder:
    """A `CachedDecoder` that pads each batch to `row_count` rows and its prompts to one of `lengths`.

    It keeps the KV cache that `decoder` has, because the compiled code is bound to it.
    """

    def __init__(self, decoder: VerifyingDecoder, row_count: int, lengths: Iterable[int]) -> None:
        self.decoder, self.row_count, self.lengths = decoder, row_count, set(lengths)
        self.used_row_count = row_count

    def allocate(self, rows: int, capacity: int) -> None:
        self.used_row_count = rows

    def encode(self, inputs: Mapping[str, Any]) -> None:
        if "input_ids" in inputs:
            inputs = {name: self._pad_length(values) for name, values in inputs.items()}
        self.decoder.encode({name: self._pad_rows(values) for name, values in inputs.items()})

    def advance(self, tokens: Any, positions: Any, lengths: Any) -> Any:
        if tokens.shape[1] > 1:
            tokens = self._pad_length(tokens)
            positions = np.tile(np.arange(tokens.shape[1]), (len(tokens), 1))
        return self.decoder.advance(*map(self._pad_rows, (tokens, positions, lengths)))[: self.used_row_count]

    def verify_tokens(self, tokens: Any, positions: Any, lengths: Any) -> Any:
        """Speculation needs a `row_count` of 1, so there is nothing to pad."""
        return self.decoder.verify_tokens(tokens, positions, lengths)

    def logits(self) -> Any:
        return self.decoder.logits()[: self.used_row_count]

    def _pad_length(self, values: Any) -> Any:
        return np.pad(values, [(0, 0), (0, select_bucket(self.lengths, values.shape[1]) - values.shape[1])])

    def _pad_rows(self, values: Any) -> Any:
        return values[np.minimum(np.arange(self.row_count), len(values) - 1)]
