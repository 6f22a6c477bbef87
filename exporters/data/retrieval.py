"""Retrieval sets in BEIR's layout: a directory with a corpus, queries and relevance judgments (qrels)."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from exporters.data import values
from exporters.data.columns import NO_LABEL
from exporters.data.dataset import Dataset, DatasetItem, Qrels
from exporters.data.formats.detection import open_table
from exporters.data.sampling import sample_values, shuffle_values
from exporters.data.table import NUMBER_PATTERN, normalize_name
from exporters.spec import DataError

TABLE_SUFFIXES = tuple(
    suffix + compression for suffix in (".jsonl", ".tsv", ".parquet", ".csv", ".json") for compression in ("", ".gz")
)
QRELS_STEMS = ("qrels/test", "qrels/dev", "qrels/validation", "qrels/train", "qrels")
"""In descending order of precedence."""
QRELS_COLUMNS = ("query-id", "corpus-id", "score")
JUDGED_FRACTION = 0.5
"""The maximum fraction of the rows for queries and their judged documents. The others are sampled documents."""


class RetrievalFiles(NamedTuple):
    corpus: Path
    queries: Path
    qrels: Path


def find_retrieval_files(path: Path) -> RetrievalFiles | None:
    """Return the files of the retrieval set that path is the directory of, or a file in the `qrels` directory of."""
    is_qrels_file = path.is_file() and path.absolute().parent.name == "qrels"
    directory = path.absolute().parent.parent if is_qrels_file else path
    corpus, queries = _find_table(directory, ["corpus"]), _find_table(directory, ["queries"])
    qrels = path if is_qrels_file else _find_table(directory, QRELS_STEMS)
    if (corpus, queries, qrels).count(None) > 1:
        return None
    if not (corpus and queries and qrels):
        raise DataError(f"{directory}: a retrieval set needs corpus.jsonl, queries.jsonl and qrels/test.tsv")
    return RetrievalFiles(corpus, queries, qrels)


def _find_table(directory: Path, stems: Sequence[str]) -> Path | None:
    paths = (directory / (stem + suffix) for stem in stems for suffix in TABLE_SUFFIXES)
    return next(filter(Path.is_file, paths), None)


def read_retrieval_set(name: str, files: RetrievalFiles, max_rows: int, with_labels: bool) -> Dataset:
    """Read the queries that have a relevant document, and the corpus. Documents are numbered after all queries.

    If they exceed max_rows together, both are sampled. A sampled query keeps all its judged documents, so the result
    exceeds max_rows only if a single query does.
    """
    query_rows = _index_rows(files.queries, 1)
    first_document_row = max(query_rows.values(), default=0) + 1
    document_rows = _index_rows(files.corpus, first_document_row)
    all_qrels, omitted_count = _read_qrels(files.qrels, query_rows, document_rows)
    qrels, judged_rows = _sample_queries(all_qrels, len(document_rows), max_rows)
    unjudged_rows = (row for row in document_rows.values() if row not in judged_rows)
    rows = {*qrels, *judged_rows, *sample_values(unjudged_rows, max(0, max_rows - len(qrels) - len(judged_rows)))}
    items = [DatasetItem(row, (text,), role="query") for row, _, text in _iter_texts(files.queries, 1) if row in rows]
    items += [
        DatasetItem(row, (text,), role="document")
        for row, _, text in _iter_texts(files.corpus, first_document_row)
        if row in rows
    ]
    summary = (
        f"text: {len(qrels):,} of {len(all_qrels):,} queries, {len(rows) - len(qrels):,} of {len(document_rows):,} "
        f"documents; label: {files.qrels.name if with_labels else NO_LABEL}"
    )
    if omitted_count:
        summary += f"; omitted judgments of a missing or empty query or document: {omitted_count:,}"
    return Dataset.from_items(name, items, qrels if with_labels else None, summary)


def _sample_queries(all_qrels: Qrels, document_count: int, max_rows: int) -> tuple[Qrels, set[int]]:
    """Return the qrels of at least one sampled query, and the rows of their judged documents."""
    qrels: Qrels = {}
    judged_rows: set[int] = set()
    for query_row in shuffle_values(all_qrels):
        judged_count = len(judged_rows) + len(all_qrels[query_row].keys() - judged_rows)
        query_count = len(qrels) + 1
        has_capacity = query_count + judged_count <= max_rows * JUDGED_FRACTION
        if qrels and not has_capacity and query_count + document_count > max_rows:
            break
        qrels[query_row] = all_qrels[query_row]
        judged_rows.update(qrels[query_row])
    return dict(sorted(qrels.items())), judged_rows


def _read_qrels(path: Path, query_rows: dict[str, int], document_rows: dict[str, int]) -> tuple[Qrels, int]:
    """Return the qrels of the queries with a relevant document, and the number of judgments with an unknown id."""
    qrels: Qrels = {}
    omitted_count = 0
    for location, (query_id, document_id, score) in _iter_cells(path, QRELS_COLUMNS):
        if not NUMBER_PATTERN.fullmatch(score) or not (relevance := float(score.replace(",", "."))).is_integer():
            raise DataError(f"{path}, {location}: score must be an integer")
        if query_id in query_rows and document_id in document_rows:
            qrels.setdefault(query_rows[query_id], {})[document_rows[document_id]] = max(0, int(relevance))
        else:
            omitted_count += 1
    if not (qrels := {row: relevances for row, relevances in sorted(qrels.items()) if any(relevances.values())}):
        raise DataError(f"{path} has no row with a positive score whose ids are in the queries and in the corpus")
    return qrels, omitted_count


def _index_rows(path: Path, first_row: int) -> dict[str, int]:
    """Return the row of each non-empty text, by its id."""
    rows: dict[str, int] = {}
    for row, text_id, _ in _iter_texts(path, first_row):
        if (earlier_row := rows.setdefault(text_id, row)) != row:
            raise DataError(f"{path}: rows {earlier_row - first_row + 1} and {row - first_row + 1} have the same _id")
    return rows


def _iter_texts(path: Path, first_row: int) -> Iterator[tuple[int, str, str]]:
    """Yield the row, the id and the text of each non-empty text. As in BEIR, a title is a prefix of the text."""
    for row, (_, (text_id, text, title)) in enumerate(_iter_cells(path, ("_id", "text"), ("title",)), first_row):
        if title or text:
            yield row, text_id, f"{title} {text}".strip()


def _iter_cells(
    path: Path, required_columns: Sequence[str], optional_columns: Sequence[str] = ()
) -> Iterator[tuple[str, list[str]]]:
    """Yield each row's location, and its cells in the required and then the optional columns."""
    keys = [normalize_name(name) for name in (*required_columns, *optional_columns)]
    table = open_table(path, keys)
    indices = {normalize_name(name): index for index, name in reversed(list(enumerate(table.names)))}
    if missing_columns := [name for name in required_columns if normalize_name(name) not in indices]:
        raise DataError(f"{path} has no column {missing_columns[0]}: expected {', '.join(required_columns)}")
    for row in table.iter_rows():
        try:
            cells = [values.to_text(row.cells[indices[key]]) if key in indices else "" for key in keys]
        except values.CellError as error:
            raise DataError(f"{path}, {table.format_location(row)} {error}") from error
        yield table.format_location(row), cells
