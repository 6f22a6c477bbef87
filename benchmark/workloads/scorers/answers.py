"""F1 and exact match of extracted answers, as SQuAD defines them."""

import re
import string
from collections import Counter
from collections.abc import Sequence

import numpy as np

from benchmark.workloads.scorers.base import (
    ColumnValues,
    ScoredRows,
    build_score_columns,
    compute_flips,
    score_agreement,
)

PUNCTUATION_REMOVAL = str.maketrans("", "", string.punctuation)
ARTICLE_PATTERN = re.compile(r"\b(?:a|an|the)\b")


def score_answers(rows: ScoredRows) -> ColumnValues:
    if rows[0].label is None:
        return score_agreement(rows)
    f1, exact_match = np.mean([compare_answer(row.actual.text, row.label) for row in rows], 0).tolist()
    reference_f1, reference_exact_match = np.mean(
        [compare_answer(row.expected.text, row.label) for row in rows], 0
    ).tolist()
    exact_match_columns = {"exact_match": exact_match, "reference_exact_match": reference_exact_match}
    return compute_flips(rows) | build_score_columns("squad_f1", f1, reference_f1) | exact_match_columns


def compare_answer(answer: str, accepted_answers: Sequence[str]) -> tuple[float, bool]:
    """Return the best word F1 over `accepted_answers`, and whether one equals `answer`.

    If there are none, the question is unanswerable and only an empty answer is correct.
    """
    words = _split_answer(answer)
    accepted_word_lists = list(filter(None, map(_split_answer, accepted_answers))) or [[]]
    return max(_compute_word_f1(words, accepted) for accepted in accepted_word_lists), words in accepted_word_lists


def _split_answer(answer: str) -> list[str]:
    return ARTICLE_PATTERN.sub(" ", answer.lower().translate(PUNCTUATION_REMOVAL)).split()


def _compute_word_f1(words: list[str], accepted_words: list[str]) -> float:
    word_count = len(words) + len(accepted_words)
    return 2 * (Counter(words) & Counter(accepted_words)).total() / word_count if word_count else 1
