"""Perplexity of a causal language model."""

import numpy as np

from benchmark.workloads.scorers.base import PERPLEXITY, ColumnValues, ScoredRows, build_score_columns


def score_perplexity(rows: ScoredRows) -> ColumnValues:
    losses, token_count, match_count = np.zeros(2), 0, 0
    for row in rows:
        losses += (row.actual.loss, row.expected.loss)
        token_count += len(row.expected.top_tokens)
        match_count += int(np.count_nonzero(row.actual.top_tokens == row.expected.top_tokens))
    columns = {"agreement": match_count / token_count}
    if predicted_count := token_count - len(rows):  # A row's first token is not predicted.
        columns |= build_score_columns(PERPLEXITY, *np.exp(losses / predicted_count))
    return columns
