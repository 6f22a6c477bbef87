"""Scores of an embedder: nDCG on a retrieval set, correlation on pairs, and nearest neighbors on single texts."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from benchmark.results.grouping import group_values
from benchmark.workloads.scorers.base import ColumnValues, ScoredRow, ScoredRows, build_score_columns
from benchmark.workloads.scorers.ranking import NDCG_DEPTH, NDCG_METRIC, Ranking, compute_ndcg, score_correlation

NEIGHBOR_COUNT = 10
MAX_SEARCH_ROWS = 2000
"""The maximum number of queries, or of rows whose neighbors are searched. It keeps the time linear in the row count."""
DOCUMENTS_PER_BLOCK = 1024
DISTANCE_TOLERANCE = 1e-6


def score_embeddings(rows: ScoredRows, similarity: str) -> ColumnValues:
    """A query's label maps document rows to relevances. `similarity` names the function that ranks the documents."""
    cosines, indexed_rows, query_rows = [], [], set()
    for index, row in enumerate(rows):
        cosines.append(_compute_cosine(row.actual, row.expected))
        indexed_rows.append((row.row, index))
        if isinstance(row.label, dict):
            query_rows.add(row.row)
    indexed_rows.sort()
    columns = {"embedding_cosine": float(np.mean(cosines))}
    if query_rows:
        queries = [rows[index] for index in _sample_evenly([index for row, index in indexed_rows if row in query_rows])]
        document_indices = {row: index for row, index in indexed_rows if row not in query_rows}
        return columns | _score_retrieval(queries, rows, document_indices, similarity)
    if len(pairs := group_values(indexed_rows).values()) < len(rows):
        return columns | score_correlation(_reduce_pair(rows[first], rows[second]) for first, second in pairs)
    return columns | _score_neighbors([rows[index] for _, index in _sample_evenly(indexed_rows)])


def _sample_evenly(values: list[Any]) -> list[Any]:
    return values[:: math.ceil(len(values) / MAX_SEARCH_ROWS)]


def _reduce_pair(first: ScoredRow, second: ScoredRow) -> ScoredRow:
    actual, expected = _compute_cosine(first.actual, second.actual), _compute_cosine(first.expected, second.expected)
    return first._replace(actual=(actual,), expected=(expected,))


def _score_retrieval(
    queries: Sequence[ScoredRow], rows: ScoredRows, document_indices: dict[int, int], similarity: str
) -> ColumnValues:
    """`document_indices` maps each document's row number to its index in `rows`."""
    scores, top_documents = [], []
    row_numbers, indices = np.array(list(document_indices)), list(document_indices.values())
    for field in ("actual", "expected"):
        blocks = (
            _stack_vectors((rows[index] for index in indices[start : start + DOCUMENTS_PER_BLOCK]), field)
            for start in range(0, len(indices), DOCUMENTS_PER_BLOCK)
        )
        retrieved_rows = row_numbers[_search_documents(_stack_vectors(queries, field), blocks, similarity)].tolist()
        scores.append(compute_ndcg(map(_build_ranking, (query.label for query in queries), retrieved_rows)))
        top_documents.append([retrieved[0] for retrieved in retrieved_rows])
    actual_documents, expected_documents = top_documents
    agreement = float(np.equal(actual_documents, expected_documents).mean())
    return {"agreement": agreement} | build_score_columns(NDCG_METRIC, *scores)


def _search_documents(queries: Any, document_blocks: Iterable[Any], similarity: str) -> Any:
    """Return the indices of each query's NDCG_DEPTH most similar documents, in descending order of similarity."""
    from sklearn.metrics import pairwise_distances

    distances, indices, start = np.empty((len(queries), 0)), np.empty((len(queries), 0), int), 0
    for block in document_blocks:
        block_distances = (
            -(queries @ block.T) if similarity == "dot" else pairwise_distances(queries, block, similarity)
        )
        distances = np.hstack([distances, block_distances])
        indices = np.hstack([indices, np.broadcast_to(np.arange(start, start + len(block)), block_distances.shape)])
        nearest = _find_smallest(distances, min(NDCG_DEPTH, distances.shape[1]))
        distances, indices = np.take_along_axis(distances, nearest, 1), np.take_along_axis(indices, nearest, 1)
        start += len(block)
    return indices


def _find_smallest(values: Any, count: int) -> Any:
    """Return the first `count` columns of a stable argsort of each row, without sorting the others."""
    remaining, columns = values.copy(), []
    for _ in range(count):
        columns.append(remaining.argmin(1))
        remaining[np.arange(len(values)), columns[-1]] = np.inf
    return np.stack(columns, 1)


def _build_ranking(relevances: dict[int, int], retrieved_rows: list[int]) -> Ranking:
    """Rank the judged documents that were not retrieved last, so that they count only towards the ideal ranking."""
    ranked_rows = dict.fromkeys([*retrieved_rows, *relevances])
    return [max(0, relevances.get(row, 0)) for row in ranked_rows], range(len(ranked_rows), 0, -1)


def _score_neighbors(rows: Sequence[ScoredRow]) -> ColumnValues:
    from sklearn.neighbors import NearestNeighbors

    # If all other rows were neighbors, any vectors would agree.
    if (neighbor_count := min(NEIGHBOR_COUNT, (len(rows) - 1) // 2)) < 1:
        return {}
    actual, expected = (_normalize_vectors(_stack_vectors(rows, field)) for field in ("actual", "expected"))
    _, actual_neighbors = NearestNeighbors(n_neighbors=neighbor_count, metric="cosine").fit(actual).kneighbors()
    expected_distances, _ = NearestNeighbors(n_neighbors=neighbor_count, metric="cosine").fit(expected).kneighbors()
    # Compare distances instead of indices, so that duplicate texts count as the same neighbor.
    neighbor_distances = np.stack([1 - (expected[column] * expected).sum(-1) for column in actual_neighbors.T], 1)
    overlap = float(np.mean(neighbor_distances <= expected_distances[:, -1:] + DISTANCE_TOLERANCE))
    return {"agreement": overlap} | build_score_columns(f"top{neighbor_count}_overlap", overlap, 1)


def _stack_vectors(rows: Iterable[ScoredRow], field: str) -> Any:
    return np.stack([getattr(row, field) for row in rows])


def _compute_cosine(first: Any, second: Any) -> float:
    return float((_normalize_vectors(first) * _normalize_vectors(second)).sum())


def _normalize_vectors(vectors: Any) -> Any:
    return vectors / np.maximum(np.sqrt(np.square(vectors).sum(-1, keepdims=True)), np.finfo(np.float32).tiny)
