"""Mapping of a dataset's labels, written as names or as numbers, to what a model's task is scored against."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence

from exporters.data.columns import NO_LABEL
from exporters.data.dataset import Dataset, DatasetItem
from exporters.data.table import NUMBER_PATTERN
from exporters.spec import ModelError

MAX_QUOTED_LABEL_LENGTH = 24
"""A longer label is not quoted in error messages: it may be user text, which results must not contain."""
MAX_LISTED_CLASSES = 8
BOOLEAN_VALUES = {"false": 0, "true": 1}
LABEL_REMEDY = f"correct it, pass another --label_column, or pass --label_column {NO_LABEL}"
WORD_SEPARATOR_PATTERN = re.compile(r"(?<=[^\W_])[\s_\-.,/'&]+(?=[^\W_])")
"""Other punctuation is significant: `C`, `C++` and `C#` are different classes."""
CLASS_SEPARATOR_PATTERN = re.compile(r"\s*[,;|]\s*")


def get_class_indices(dataset: Dataset, class_names: Sequence[str]) -> list[int]:
    """Return the class index of each item. `class_names` are the model's class names."""
    label_lists = [(label,) for label in get_text_labels(dataset)]
    return [index for [index] in _map_to_classes(dataset, label_lists, class_names)]


def get_class_sets(dataset: Dataset, class_names: Sequence[str]) -> list[list[int]]:
    """Return the sorted class indices of each item, for a multi-label model.

    A label is a list of classes, a multi-hot list, or a string with either, separated by commas, semicolons or pipes.
    """
    whole_names = {name.casefold() for name in class_names}

    def split_label(label: str) -> Sequence[str]:
        return [label] if label.casefold() in whole_names else list(filter(None, CLASS_SEPARATOR_PATTERN.split(label)))

    label_lists = [split_label(item.label) if isinstance(item.label, str) else item.label for item in dataset.items]
    if all(len(labels) == len(class_names) and set(map(_parse_index, labels)) <= {0, 1} for labels in label_lists):
        return [[index for index, label in enumerate(labels) if _parse_index(label)] for labels in label_lists]
    index_lists = _map_to_classes(dataset, label_lists, class_names)
    for item, indices in zip(dataset.items, index_lists):
        if len(set(indices)) < len(indices):
            raise ModelError(
                f"{_describe_label(dataset, item)} repeats a class, and is not a multi-hot list "
                f"of the model's {len(class_names)} classes: {LABEL_REMEDY}"
            )
    return list(map(sorted, index_lists))


def get_word_tags(dataset: Dataset, class_names: Sequence[str]) -> list[list[str]]:
    """Return the tag of each word of each item, as one of `class_names`."""
    for item in dataset.items:
        if not item.words or isinstance(item.label, str) or len(item.label) != len(item.words):
            raise ModelError(
                f"{_describe_label(dataset, item)} is not a list with one tag per word: write lists named `tokens` "
                f"and `tags`, use a CoNLL file, or pass --label_column {NO_LABEL}"
            )
    index_lists = _map_to_classes(dataset, [item.label for item in dataset.items], class_names)
    return [[class_names[index] for index in indices] for indices in index_lists]


def get_answers(dataset: Dataset) -> list[tuple[str, ...]]:
    """Return the accepted answers of each item. An unanswerable question has none."""
    return [(item.label,) if isinstance(item.label, str) else item.label for item in dataset.items]


def get_text_labels(dataset: Dataset) -> list[str]:
    """Return each item's label as a string. Raise ModelError if it is a list of other than one value."""
    label_lists = get_answers(dataset)
    for item, labels in zip(dataset.items, label_lists):
        if len(labels) != 1:
            raise ModelError(
                f"{_describe_label(dataset, item)} is a list of {len(labels)} values, and this model outputs one: "
                f"{LABEL_REMEDY}"
            )
    return [label for [label] in label_lists]


def get_numeric_labels(dataset: Dataset) -> list[float]:
    """Return each item's label as a float. Raise ModelError if a label is not a number."""
    numbers = []
    for item, label in zip(dataset.items, get_text_labels(dataset)):
        if (number := _parse_number(label)) is None:
            raise ModelError(
                f"{_describe_label(dataset, item, label)} is not a number, and this model outputs a score: "
                f"{LABEL_REMEDY}"
            )
        numbers.append(number)
    return numbers


def _map_to_classes(
    dataset: Dataset, label_lists: Sequence[Sequence[str]], class_names: Sequence[str]
) -> list[list[int]]:
    """Return the class index of each label in `label_lists`, which has one list per item."""
    first_items: dict[str, DatasetItem] = {}
    for item, labels in zip(dataset.items, label_lists):
        for label in labels:
            first_items.setdefault(label, item)
    indices_by_label = _match_labels(dataset, list(first_items), class_names)
    for label, item in first_items.items():
        if len(indices_by_label[label]) > 1:
            candidates = " and ".join(map(str, indices_by_label[label]))
            raise ModelError(
                f"{_describe_label(dataset, item, label)} names the classes {candidates}: write labels as numbers"
            )
        if not indices_by_label[label]:
            expected = (
                f"one of the model's classes ({_format_classes(class_names)}), "
                f"or their numbers from 0 to {len(class_names) - 1}"
            )
            raise ModelError(f"{_describe_label(dataset, item, label)} is not {expected}: {LABEL_REMEDY}")
    return [[indices_by_label[label][0] for label in labels] for labels in label_lists]


def _match_labels(dataset: Dataset, labels: Sequence[str], class_names: Sequence[str]) -> dict[str, list[int]]:
    """Return the indices of the classes that each label matches. All labels are interpreted in the same way."""
    numbers = {label: number for label in labels if (number := _parse_index(label)) is not None}
    is_numeric = len(numbers) == len(labels)
    if is_numeric and all(0 <= number < len(dataset.class_names) for number in numbers.values()):
        declared_matches = _match_names([dataset.class_names[number] for number in numbers.values()], class_names)
        if all(declared_matches):
            return dict(zip(labels, declared_matches))
    # If class names are numerals, as for a rating of 1 to 5, matching by name takes precedence over matching by index.
    by_name = dict(zip(labels, _match_names(labels, class_names)))
    if all(by_name.values()) or not is_numeric:
        return by_name
    by_index = {label: [number] if 0 <= number < len(class_names) else [] for label, number in numbers.items()}
    ratings = _index_ratings(class_names)
    by_rating = {label: [ratings[number]] if number in ratings else [] for label, number in numbers.items()}
    if dataset.class_names or not all(by_rating.values()):
        return by_index
    if all(by_index.values()) and by_index != by_rating:
        raise ModelError(
            f"the labels of {dataset.name} could be the numbers in the model's class names "
            f"({_format_classes(class_names)}), or indices from 0: write them as class names"
        )
    return by_rating


def _match_names(labels: Sequence[str], class_names: Sequence[str]) -> list[list[int]]:
    """Return the indices of the classes that each label names: exactly, or else normalized, or else as a synonym.

    ImageNet's names list synonyms, as in `tench, Tinca tinca`.
    """
    exact_names, full_names, synonyms = defaultdict(list), defaultdict(list), defaultdict(list)
    for index, name in enumerate(class_names):
        exact_names[name].append(index)
        full_names[_normalize_label(name)].append(index)
        for synonym in dict.fromkeys(map(_normalize_label, name.split(","))):
            synonyms[synonym].append(index)
    normalized_names = synonyms | full_names
    return [exact_names.get(label) or normalized_names.get(_normalize_label(label), []) for label in labels]


def _index_ratings(class_names: Sequence[str]) -> dict[int, int]:
    """Return each class index by the number in its name, as in `2 stars`, or {} unless each name has its own number."""
    matches = (re.fullmatch(r"\D*(\d{1,9})\D*", name) for name in class_names)
    ratings = {int(match[1]): index for index, match in enumerate(matches) if match}
    return ratings if len(ratings) == len(class_names) else {}


def _normalize_label(label: str) -> str:
    number = _parse_number(label := label.strip())
    return WORD_SEPARATOR_PATTERN.sub("", label).casefold() if number is None else repr(number)


def _parse_number(label: str) -> float | None:
    if label.casefold() in BOOLEAN_VALUES:
        return float(BOOLEAN_VALUES[label.casefold()])
    number = float(label.replace(",", ".")) if NUMBER_PATTERN.fullmatch(label) else math.inf
    return number if math.isfinite(number) else None


def _parse_index(label: str) -> int | None:
    number = _parse_number(label)
    return int(number) if number is not None and number.is_integer() else None


def _format_classes(class_names: Sequence[str]) -> str:
    return ", ".join(class_names[:MAX_LISTED_CLASSES]) + (", ..." if len(class_names) > MAX_LISTED_CLASSES else "")


def _describe_label(dataset: Dataset, item: DatasetItem, label: str = "") -> str:
    is_short = 0 < len(label) <= MAX_QUOTED_LABEL_LENGTH and len(label.split()) <= 2
    return f"the label{f' {label!r}' if is_short else ''} in row {item.row} of {dataset.name}"
