"""Entity F1 of a token classifier, or its accuracy per word if its tags mark no entities."""

import re
from collections.abc import Iterable, Sequence

from benchmark.workloads.scorers.base import (
    ColumnValues,
    ScoredRows,
    build_score_columns,
    compute_flips,
    score_agreement,
)

OUTSIDE_TAG = "O"
PREFIXED_TAG_PATTERN = re.compile(r"([BIELSU])(?:[-_](.+))?")
"""A tag of the schemes IOB, BIOES and BILOU."""
START_PREFIXES, END_PREFIXES = frozenset("BSU"), frozenset("ELSU")

TagPairs = Iterable[tuple[Sequence[str], Sequence[str]]]
"""Each row's labeled and predicted tags."""


def score_tags(rows: ScoredRows) -> ColumnValues:
    if rows[0].label is None:
        return score_agreement(rows)
    tags = {tag for row in rows for tag in (*row.label, *row.expected)}
    marks_entities = OUTSIDE_TAG in tags or all(map(PREFIXED_TAG_PATTERN.fullmatch, tags))
    metric, compute_score = ("entity_f1", compute_entity_f1) if marks_entities else ("accuracy", _compute_word_accuracy)
    score = compute_score((row.label, row.actual) for row in rows)
    reference_score = compute_score((row.label, row.expected) for row in rows)
    return compute_flips(rows) | build_score_columns(metric, score, reference_score)


def compute_entity_f1(tag_pairs: TagPairs) -> float:
    """Return the micro F1 of the entities whose type and span are both correct, as in CoNLL's evaluation."""
    # nervaluate's Evaluator gives the same result, in a time that is quadratic in the entity count of a row.
    from nervaluate.entities import EvaluationResult
    from nervaluate.loaders import ListLoader

    result = EvaluationResult()
    for tag_pair in tag_pairs:
        labeled, predicted = map(set, ListLoader().load([_convert_to_iob(tags) for tags in tag_pair]))
        result.correct += len(labeled & predicted)
        result.missed += len(labeled - predicted)
        result.spurious += len(predicted - labeled)
    result.compute_metrics()
    return result.f1


def _convert_to_iob(tags: Sequence[str]) -> list[str]:
    """Return `tags` with only the prefixes `B-` and `I-`. A tag with no prefix continues an entity of its type."""
    converted, previous_prefix = [], ""
    for tag in tags:
        match = PREFIXED_TAG_PATTERN.fullmatch(tag)
        prefix, entity_type = match.groups("") if match else ("", tag)
        starts_entity = prefix in START_PREFIXES or previous_prefix in END_PREFIXES
        converted.append(tag if tag == OUTSIDE_TAG else f"{'B' if starts_entity else 'I'}-{entity_type}")
        previous_prefix = prefix
    return converted


def _compute_word_accuracy(tag_pairs: TagPairs) -> float:
    correct_count = word_count = 0
    for labeled, predicted in tag_pairs:
        correct_count += sum(tag == predicted_tag for tag, predicted_tag in zip(labeled, predicted, strict=True))
        word_count += len(labeled)
    return correct_count / word_count
