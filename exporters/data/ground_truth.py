"""A dataset's labels in the form of a task's predictions."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from exporters.data import labels
from exporters.data.columns import NO_LABEL
from exporters.data.dataset import Dataset
from exporters.pipeline.settings import PipelineSettings
from exporters.spec import ModelError

SIGNIFICANCE_LEVEL = 0.001
"""Of the binomial test that the accuracy is below chance."""
MIN_CORRECTED_TAGS = 10
"""Renumbering the tags must correct at least this many words to count as evidence of another numbering."""


def drop_unscored_labels(dataset: Dataset, task: str) -> tuple[Dataset, str]:
    """Return `dataset` without its labels if no metric scores them for `task`, and then also a note for the user."""
    if dataset.qrels and task != "embedding":
        raise ModelError(f"{dataset.name} is a retrieval set, which needs an embedder, and this model's task is {task}")
    if not dataset.has_labels or dataset.qrels or not (reason := _get_unscored_reason(dataset, task)):
        return dataset, ""
    unlabeled_dataset = replace(dataset, items=tuple(item._replace(label="") for item in dataset.items))
    return unlabeled_dataset, f"the labels of {dataset.name} are not used, because {reason}"


def _get_unscored_reason(dataset: Dataset, task: str) -> str:
    match task:
        case "classification" | "multi_label" | "question_answering" | "ctc":
            return ""
        case "token_classification":
            return "" if dataset.items[0].words else "a token classifier is scored on lists of words with tags"
        case "embedding" if not dataset.has_pairs:
            return "an embedder is scored on pairs or on a retrieval set"
        case "score" | "embedding":
            return "" if len({item.label for item in dataset.items}) > 1 else "they are all equal, which ranks nothing"
    return f"no metric scores them for the task {task}"


def collect_labels(dataset: Dataset, settings: PipelineSettings) -> Sequence[Any]:
    """Return each item's label, or None for each if `dataset` has none. A query's label is its row of `qrels`."""
    if not dataset.has_labels:
        return [None] * len(dataset.items)
    if dataset.qrels:
        return [dataset.qrels.get(item.row, {}) if item.role == "query" else None for item in dataset.items]
    match settings["task"]:
        case "classification":
            classes = get_classes(settings)
            return [classes[index] for index in labels.get_class_indices(dataset, classes)]
        case "multi_label":
            classes = get_classes(settings)
            return [frozenset(classes[index] for index in row) for row in labels.get_class_sets(dataset, classes)]
        case "token_classification":
            return labels.get_word_tags(dataset, get_classes(settings))
        case "question_answering":
            return labels.get_answers(dataset)
        case "ctc":
            return labels.get_text_labels(dataset)
    return labels.get_numeric_labels(dataset)


def get_classes(settings: PipelineSettings) -> list[str]:
    return settings["task_settings"]["classes"]


def require_same_numbering(dataset: Dataset, settings: PipelineSettings, pairs: Iterable[tuple[Any, Any]]) -> None:
    """Reject labels that are numbered differently from the model's classes, because their score would be meaningless.

    `pairs` has each row's label and fp32 prediction.
    """
    if not dataset.has_labels:
        return
    if settings["task"] == "classification":
        evidence = _describe_accuracy_below_chance(Counter(pairs), get_classes(settings))
    elif settings["task"] == "token_classification" and all(map(str.isdecimal, dataset.items[0].label)):
        word_pairs = (pair for tags, predicted_tags in pairs for pair in zip(tags, predicted_tags, strict=True))
        evidence = _describe_permuted_tags(Counter(word_pairs), get_classes(settings))
    else:
        return
    if evidence:
        listed_classes = get_classes(settings)[: labels.MAX_LISTED_CLASSES]
        class_order = ", ".join(f"{index} is {name}" for index, name in enumerate(listed_classes))
        raise ModelError(
            f"{evidence}, so the labels of {dataset.name} are not numbered as the model's are ({class_order}): "
            f"write them as names, or pass --label_column {NO_LABEL}"
        )


def _describe_accuracy_below_chance(pair_counts: Counter[tuple[str, str]], classes: list[str]) -> str:
    from scipy.stats import binom

    correct_count, row_count = sum(pair_counts[name, name] for name in set(classes)), pair_counts.total()
    is_below_chance = binom.cdf(correct_count, row_count, 1 / len(classes)) < SIGNIFICANCE_LEVEL
    if is_below_chance and len({label for label, _ in pair_counts}) > 1:
        return f"fp32 gets {correct_count} of {row_count} labels right, which is far below chance"
    return ""


def _describe_permuted_tags(pair_counts: Counter[tuple[str, str]], classes: list[str]) -> str:
    """Detect a renumbering that corrects most errors. A test against chance would not, since most words are `O`."""
    from scipy.optimize import linear_sum_assignment

    confusion = np.array([[pair_counts[tag, predicted_tag] for predicted_tag in classes] for tag in classes])
    error_count = confusion.sum() - confusion.trace()
    permuted_error_count = confusion.sum() - confusion[linear_sum_assignment(confusion, maximize=True)].sum()
    # An untrained model also gains from a renumbering, but is then no better than the most frequent tag alone.
    majority_error_count = confusion.sum() - confusion.sum(1).max()
    if min(error_count, majority_error_count) - permuted_error_count >= max(MIN_CORRECTED_TAGS, permuted_error_count):
        return f"fp32 gets {error_count} tags wrong, and only {permuted_error_count} if they are renumbered"
    return ""
