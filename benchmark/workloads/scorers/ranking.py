"""nDCG and rank correlation of a model's scores. A prediction is a tuple with one score per output of the head."""

import warnings
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np

from benchmark.results.grouping import group_values
from benchmark.workloads.scorers.base import ColumnValues, ScoredRow, ScoredRows, build_score_columns

NDCG_METRIC, NDCG_DEPTH = "ndcg_at_10", 10

Ranking = tuple[Sequence[float], Sequence[float]]
"""The relevance and the score of each document of one query."""


def score_ranking(stored_rows: ScoredRows) -> ColumnValues:
    """Score a head with one output: by nDCG on graded query-passage rows, and otherwise by correlation."""
    rows = list(stored_rows)
    queries = group_values((row.query, row) for row in rows if row.query is not None).values()
    ranked_queries = [query_rows for query_rows in queries if len(query_rows) > 1]
    has_grades = all(row.label is not None and row.label >= 0 and row.label % 1 == 0 for row in rows)
    if has_grades and sum(map(len, ranked_queries)) > len(rows) / 2:
        score = compute_ndcg(([row.label for row in query], [row.actual[0] for row in query]) for query in queries)
        reference_score = compute_ndcg(
            ([row.label for row in query], [row.expected[0] for row in query]) for query in queries
        )
        columns = build_score_columns(NDCG_METRIC, score, reference_score)
    else:
        columns = score_correlation(rows)
    if ranked_queries:  # A query's decision is its top-ranked passage.
        columns["agreement"] = float(np.mean(list(map(_has_same_top_passage, ranked_queries))))
    return columns


def score_correlation(rows: Iterable[ScoredRow]) -> ColumnValues:
    """Return Spearman's correlation with the labels, or else with fp32, as the mean over the head's outputs."""
    labels, actual, expected = map(np.array, zip(*((row.label, row.actual, row.expected) for row in rows)))
    if labels[0] is None:
        metric, targets = "spearman_with_fp32", expected
    else:
        metric, targets = "spearman", labels.reshape(expected.shape)
    reference_score = _compute_spearman(targets, expected)
    # An engine whose scores are all equal has no correlation, and has lost the ranking.
    score = np.nan_to_num(_compute_spearman(targets, actual))
    return build_score_columns(metric, score, reference_score)


def compute_ndcg(rankings: Iterable[Ranking]) -> float:
    """Return the mean nDCG over `rankings`, with linear gains. A query with no relevant document scores 0."""
    from sklearn.metrics import ndcg_score

    rankings_by_length = group_values((len(ranking[0]), ranking) for ranking in rankings)
    scores = []
    for group in rankings_by_length.values():
        relevances, document_scores = np.array(group, np.float64).transpose(1, 0, 2)
        # scikit-learn requires two documents, so an irrelevant one is added at the last rank.
        relevances = np.pad(relevances, ((0, 0), (0, 1)))
        document_scores = np.pad(document_scores, ((0, 0), (0, 1)), constant_values=np.finfo(np.float64).min)
        scores.append(ndcg_score(relevances, document_scores, k=NDCG_DEPTH))
    return float(np.average(scores, weights=list(map(len, rankings_by_length.values()))))


def _compute_spearman(targets: Any, scores: Any) -> float:
    from scipy.stats import ConstantInputWarning, spearmanr

    with warnings.catch_warnings(action="ignore", category=ConstantInputWarning):
        return float(np.mean([spearmanr(*columns).statistic for columns in zip(targets.T, scores.T)]))


def _has_same_top_passage(rows: Collection[ScoredRow]) -> bool:
    return max(rows, key=lambda row: row.actual) is max(rows, key=lambda row: row.expected)
