"""Task scores of the engine and of the reference on a user's dataset."""

from functools import partial
from typing import TYPE_CHECKING, Any

from benchmark.workloads.scorers import answers, classes, embeddings, perplexity, ranking, tags, transcripts
from benchmark.workloads.scorers.base import ColumnValues, ScoredRow, ScoredRows, Scorer, score_agreement
from exporters.data.object_store import ObjectStore

if TYPE_CHECKING:
    from exporters.cache.metadata import DatasetMetadata

SCORERS: dict[str, Scorer] = {
    "classification": classes.score_classes,
    "multi_label": classes.score_class_sets,
    "score": ranking.score_ranking,
    "regression": ranking.score_correlation,
    "token_classification": tags.score_tags,
    "fill_mask": score_agreement,
    "question_answering": answers.score_answers,
    "ctc": transcripts.score_transcripts,
    "generation": transcripts.score_transcripts,
    "next_token": perplexity.score_perplexity,
}
"""By the pipeline's task. An embedder's scorer also depends on the checkpoint."""


class TaskScores:
    """Collects each request's predictions in a temporary file, so that memory does not grow with their size."""

    def __init__(self, metadata: "DatasetMetadata") -> None:
        self.metadata = metadata
        self.rows: ScoredRows = ObjectStore.create_temporary_file()

    def add_row(self, row: int, actual: Any, expected: Any, label: Any = None, query: int | None = None) -> None:
        """Add the engine's and fp32's predictions for one request. The parameters are the fields of `ScoredRow`."""
        self.rows.append(ScoredRow(row, actual, expected, label, query))

    def compute_scores(self) -> ColumnValues:
        """Return values of `Accuracy`'s columns. With no rows, or for a task with no metric, only the row counts."""
        columns: ColumnValues = {"data_rows": self.metadata["rows"], "cut_rows": self.metadata["cut"]}
        scorer = SCORERS.get(self.metadata["task"])
        if self.metadata["task"] == "embedding":
            scorer = partial(embeddings.score_embeddings, similarity=self.metadata["similarity"])
        return columns | scorer(self.rows) if scorer and self.rows else columns
