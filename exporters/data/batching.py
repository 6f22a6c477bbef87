"""Grouping of windows into batches, and the padded length of each batch."""

import itertools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from exporters.pipeline.settings import PipelineOptions
from exporters.spec import Unsupported

SORTED, ARRIVAL, PACKED = "sorted", "arrival", "packed"
LONGEST, BUCKETS, FIXED = "longest", "buckets", "fixed"
SIZES_FILENAME = "sizes.json"
MAX_BUCKETS = 4
BUCKET_STEP = 8
MIN_CALLS, DEFAULT_CALLS, TIMED_ROWS = 4, 12, 64


class BatchingConfig(NamedTuple):
    size: int
    order: str = SORTED
    max_tokens: int = 0
    """The length of a window; 0 uses the model's limit."""
    padding: str = LONGEST
    """`buckets` for an engine that compiles for each shape; `fixed` for a fixed-shape graph."""
    prompts: tuple[str, ...] = ()

    def to_pipeline_options(self) -> PipelineOptions:
        return PipelineOptions(max_tokens=self.max_tokens, prompts=self.prompts)


class Batch(NamedTuple):
    item_indices: list[int]
    """The indices of its windows."""
    row_count: int
    """Exceeds len(item_indices) if the last batch is padded to the batch size."""
    length: int


class BatchSize(NamedTuple):
    item_count: int
    row_count: int
    length: int
    token_count: int
    """The number of real tokens, which a packed graph computes."""

    @property
    def padded_size(self) -> int:
        return self.row_count * self.length


def save_sizes(directory: Path, batches: Sequence[Batch], window_lengths: Sequence[int]) -> None:
    sizes = [
        BatchSize(len(indices), row_count, length, sum(window_lengths[index] for index in indices))
        for indices, row_count, length in batches
    ]
    (directory / SIZES_FILENAME).write_text(json.dumps(sizes))


def load_sizes(directory: Path) -> list[BatchSize]:
    return [BatchSize(*size) for size in json.loads((directory / SIZES_FILENAME).read_bytes())]


def plan_batches(lengths: Sequence[int], config: BatchingConfig, max_length: int) -> list[Batch]:
    """Group windows into batches. `lengths` has the length of each window; none may exceed `max_length`."""
    groups = _split_indices(_order_indices(lengths, config), config.size)
    batch_lengths = [max(lengths[index] for index in group) for group in groups]
    if config.padding == LONGEST:
        return [Batch(group, len(group), length) for group, length in zip(groups, batch_lengths)]
    if config.padding == FIXED:
        return [Batch(group, config.size, config.max_tokens or length) for group, length in zip(groups, batch_lengths)]
    bucket_lengths = _compute_bucket_lengths(batch_lengths, max_length)
    padded_lengths = [next(bucket for bucket in bucket_lengths if bucket >= length) for length in batch_lengths]
    return [Batch(group, config.size, length) for group, length in zip(groups, padded_lengths)]


def plan_unpadded_batches(lengths: Sequence[int], config: BatchingConfig) -> list[Batch]:
    """Group only windows of equal length, for a model whose result depends on padding."""
    distinct_lengths = set(lengths)
    if (config.padding == BUCKETS and len(distinct_lengths) > MAX_BUCKETS) or (
        config.padding == FIXED and distinct_lengths != {config.max_tokens or lengths[0]}
    ):
        raise Unsupported(
            "padding changes this model's result, and this engine or graph requires it, because it compiles for each "
            "input length"
        )
    return [
        Batch(group, len(group) if config.padding == LONGEST else config.size, length)
        for length, indices in itertools.groupby(_order_indices(lengths, config), lengths.__getitem__)
        for group in _split_indices(list(indices), config.size)
    ]


def _order_indices(lengths: Sequence[int], config: BatchingConfig) -> list[int]:
    return sorted(range(len(lengths)), key=lengths.__getitem__ if config.order == SORTED else None)


def _split_indices(indices: list[int], group_size: int) -> list[list[int]]:
    return [indices[start : start + group_size] for start in range(0, len(indices), group_size)]


def _compute_bucket_lengths(batch_lengths: list[int], max_length: int) -> list[int]:
    """Return at most MAX_BUCKETS padded lengths, each covering about the same number of batches."""
    sorted_lengths = sorted(batch_lengths)
    upper_bounds = (
        sorted_lengths[-(-len(sorted_lengths) * bucket // MAX_BUCKETS) - 1] for bucket in range(1, MAX_BUCKETS + 1)
    )
    return sorted({min(bound + -bound % BUCKET_STEP, max_length) for bound in upper_bounds})


def count_calls_per_round(batch_count: int, batch_size: int, has_sequence: bool) -> int:
    """Return the number of timed calls per round for `batch_count` batches. It does not depend on the engine."""
    target_count = max(DEFAULT_CALLS, TIMED_ROWS // batch_size) if has_sequence else MIN_CALLS
    return max(MIN_CALLS, min(batch_count, target_count))


def select_batch_ranks(call_indices: range, batch_count: int) -> list[int]:
    """Map call_indices, a slice of a round's calls, to ranks among `batch_count` batches.

    The calls of a full round cover the ranks evenly. A burst takes one index from each block of `call_indices.step`
    calls, alternately counted from the start and the end of the block, so that all bursts have a similar total size.
    """
    ranks = []
    for call_index in call_indices:
        start = call_index - call_index % call_indices.step
        end = min(start + call_indices.step, call_indices.stop)
        mirrored_index = end - 1 - (call_index - start) if call_index // call_indices.step % 2 else call_index
        ranks.append(int((mirrored_index + 0.5) * batch_count / call_indices.stop))
    return ranks
