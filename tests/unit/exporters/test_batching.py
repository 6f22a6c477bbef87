"""Grouping of dataset rows into batches."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from exporters.data import batching
from exporters.data.batching import BatchingConfig
from exporters.spec import Unsupported


@settings(max_examples=100, derandomize=True)
@given(
    st.lists(st.integers(1, 50), min_size=1, max_size=60),
    st.integers(1, 9),
    st.sampled_from([batching.SORTED, batching.ARRIVAL]),
    st.sampled_from([batching.LONGEST, batching.BUCKETS]),
)
def test_plan_batches_assigns_every_row_to_one_batch_of_sufficient_length(lengths, batch_size, order, padding):
    batches = batching.plan_batches(lengths, BatchingConfig(batch_size, order, 0, padding), 50)
    item_indices = [index for batch in batches for index in batch.item_indices]
    assert sorted(item_indices) == list(range(len(lengths)))
    assert all(lengths[index] <= batch.length <= 50 for batch in batches for index in batch.item_indices)
    if order != batching.SORTED:
        assert item_indices == sorted(item_indices)
    if padding != batching.LONGEST:
        assert len({(batch.row_count, batch.length) for batch in batches}) <= 4


@settings(max_examples=100, derandomize=True)
@given(st.integers(1, 80), st.integers(1, 9), st.integers(1, 500))
def test_select_batch_ranks_covers_batches_uniformly_across_bursts(call_count, burst_count, batch_count):
    ranks = []
    for burst_index in range(burst_count):
        ranks += batching.select_batch_ranks(range(burst_index, call_count, burst_count), batch_count)
    assert sorted(ranks) == [int((index + 0.5) * batch_count / call_count) for index in range(call_count)]


@pytest.mark.parametrize(
    ("order", "expected"), [(batching.SORTED, [[2], [0, 1], [3]]), (batching.ARRIVAL, [[0, 1], [2], [3]])]
)
def test_plan_unpadded_batches_groups_only_equal_lengths(order, expected):
    batches = batching.plan_unpadded_batches([5, 5, 3, 5], BatchingConfig(2, order))
    assert [batch.item_indices for batch in batches] == expected


@pytest.mark.parametrize("padding", [batching.BUCKETS, batching.FIXED])
def test_plan_unpadded_batches_raises_when_engine_requires_padding(padding):
    with pytest.raises(Unsupported, match="padding changes"):
        batching.plan_unpadded_batches([1, 2, 3, 4, 5], BatchingConfig(2, padding=padding))
