"""The split of a dataset into the subsets that `tune` uses."""

from hypothesis import given, settings
from hypothesis import strategies as st

from benchmark.grid import datasets
from exporters.data.dataset import Dataset, DatasetItem


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 10_000), min_size=12, max_size=1000).filter(lambda numbers: len(set(numbers)) > 10))
def test_split_dataset_partitions_texts_into_disjoint_nonempty_subsets(numbers):
    items = [DatasetItem(index, (str(number),)) for index, number in enumerate(numbers + list(range(-40, 0)))]
    dataset = Dataset.from_items("d", items)
    splits = datasets._split_dataset(dataset, needs_calibration=True)
    subsets = [{item.sources for item in split.items} for split in splits]
    distinct_count = len({item.sources for item in dataset.items})
    assert all(subsets)
    assert sum(map(len, subsets)) == distinct_count
    assert len(set().union(*subsets)) == distinct_count
