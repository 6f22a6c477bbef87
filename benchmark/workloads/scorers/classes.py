"""Accuracy of a classifier, and micro F1 of a multi-label classifier."""

from benchmark.workloads.scorers.base import (
    ColumnValues,
    ScoredRows,
    build_score_columns,
    compute_flips,
    score_agreement,
)


def score_classes(rows: ScoredRows) -> ColumnValues:
    if rows[0].label is None:
        return score_agreement(rows)
    actual_count, expected_count = map(
        sum, zip(*((row.actual == row.label, row.expected == row.label) for row in rows))
    )
    return compute_flips(rows) | build_score_columns("accuracy", actual_count / len(rows), expected_count / len(rows))


def score_class_sets(rows: ScoredRows) -> ColumnValues:
    if rows[0].label is None:
        return score_agreement(rows)
    from sklearn.metrics import f1_score
    from sklearn.preprocessing import MultiLabelBinarizer

    class_sets = list(zip(*((row.label, row.actual, row.expected) for row in rows)))
    # scikit-learn reads a matrix of fewer than two columns as a binary problem, so two unused classes are added.
    classes = [0, 1, *sorted({name for column in class_sets for names in column for name in names})]
    labels, *predictions = map(MultiLabelBinarizer(classes=classes, sparse_output=True).fit_transform, class_sets)
    scores = (f1_score(labels, predicted, average="micro", zero_division=0) for predicted in predictions)
    return compute_flips(rows) | build_score_columns("micro_f1", *scores)
