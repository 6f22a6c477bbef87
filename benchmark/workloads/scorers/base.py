"""The input of every scorer, and the columns that they share."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from exporters.data.object_store import ObjectStore

MAX_LISTED_ROWS = 100
PERPLEXITY, WORD_ERROR_RATE, CHARACTER_ERROR_RATE = "perplexity", "word_error_rate", "character_error_rate"


class ScoredRow(NamedTuple):
    row: int
    """The row number in the dataset. The two texts of an embedder's pair have the same."""
    actual: Any
    """The engine's prediction."""
    expected: Any
    """The prediction of PyTorch fp32."""
    label: Any = None
    query: int | None = None
    """Equal for the text pairs that have the same first text."""


ScoredRows = ObjectStore[ScoredRow]
ColumnValues = dict[str, Any]
"""Values by column name."""
Scorer = Callable[[ScoredRows], ColumnValues]


def build_score_columns(metric: str, score: float, reference_score: float) -> ColumnValues:
    """Return no columns if a score is undefined."""
    if not (math.isfinite(score) and math.isfinite(reference_score)):
        return {}
    score, reference_score = float(score), float(reference_score)
    score_kept = compute_score_retention(metric, score, reference_score)
    return {"task_metric": metric, "task_score": score, "reference_score": reference_score, "score_kept": score_kept}


def compute_score_retention(metric: str, score: float, reference_score: float) -> float | None:
    """Return the fraction of `reference_score` that `score` retains, or None if there is nothing to retain."""
    if metric == PERPLEXITY:
        return reference_score / score
    if metric in (WORD_ERROR_RATE, CHARACTER_ERROR_RATE):  # Insertions can raise an error rate above 1.
        score, reference_score = max(0, 1 - score), 1 - reference_score
    return score / reference_score if reference_score > 0 else None


def compute_flips(rows: ScoredRows) -> ColumnValues:
    flipped = sorted(row.row for row in rows if row.actual != row.expected)
    listed_rows = " ".join(map(str, flipped[:MAX_LISTED_ROWS]))
    return {"agreement": 1 - len(flipped) / len(rows), "flips": len(flipped), "flipped_rows": listed_rows}


def score_agreement(rows: ScoredRows) -> ColumnValues:
    columns = compute_flips(rows)
    return columns | build_score_columns("agreement", columns["agreement"], 1)
