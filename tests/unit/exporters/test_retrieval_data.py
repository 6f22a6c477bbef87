"""Reading, sampling and splitting of retrieval sets in BEIR's layout."""

import json

import pytest

from benchmark.grid.datasets import load_datasets
from benchmark.grid.options import build_sweep
from exporters.data.reader import read_dataset
from exporters.spec import DataError

QUERY_COUNT, DOCUMENT_COUNT = 60, 400
JUDGMENTS = {query: {3 * query: 2, 3 * query + 1: 0, 3 * query + 3: 1} for query in range(QUERY_COUNT)}


@pytest.fixture
def beir_directory(tmp_path):
    """Queries and documents have the same ids. The last query has no judgment."""
    queries = [{"_id": str(index), "text": f"query {index}", "metadata": {}} for index in range(QUERY_COUNT + 1)]
    corpus = [{"_id": str(index), "title": "title", "text": f"{index}"} for index in range(DOCUMENT_COUNT)]
    for name, records in (("queries", queries), ("corpus", corpus)):
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    (tmp_path / "qrels").mkdir()
    lines = [f"{query}\t{document}\t{score}\n" for query in JUDGMENTS for document, score in JUDGMENTS[query].items()]
    (tmp_path / "qrels/test.tsv").write_text("".join(["query-id\tcorpus-id\tscore\n", *lines]))
    (tmp_path / "qrels/train.tsv").write_text("query-id\tcorpus-id\tscore\n5\t7\t1\n5\tmissing\t1\n")
    return tmp_path


def get_ids(dataset, role):
    """Return the id of each item with `role`, by its row."""
    return {item.row: int(item.sources[0].split()[1]) for item in dataset.items if item.role == role}


def get_judgments(dataset):
    query_ids, document_ids = get_ids(dataset, "query"), get_ids(dataset, "document")
    return {
        query_id: {document_ids[row]: score for row, score in dataset.qrels[query_row].items()}
        for query_row, query_id in query_ids.items()
    }


def test_read_dataset_returns_judged_queries_and_whole_corpus_when_they_fit(beir_directory):
    dataset = read_dataset(beir_directory, QUERY_COUNT + DOCUMENT_COUNT)
    assert get_judgments(dataset) == JUDGMENTS
    assert [item.role for item in dataset.items] == ["query"] * QUERY_COUNT + ["document"] * DOCUMENT_COUNT
    assert len({item.row for item in dataset.items}) == len(dataset.items)
    assert dataset.items[-1].sources == ("title 399",)
    assert dataset.has_labels


@pytest.mark.parametrize("max_rows", [1, 20, 100, 459])
def test_read_dataset_keeps_judged_documents_of_sampled_queries(beir_directory, max_rows):
    dataset = read_dataset(beir_directory, max_rows)
    judgments = get_judgments(dataset)
    assert judgments
    assert judgments == {query: JUDGMENTS[query] for query in judgments}
    assert len(dataset.items) == max(max_rows, 4)


def test_read_dataset_uses_named_qrels_file_and_reports_omitted_judgments(beir_directory):
    dataset = read_dataset(beir_directory / "qrels/train.tsv", 1000)
    assert get_judgments(dataset) == {5: {7: 1}}
    assert "label: train.tsv; omitted judgments of a missing or empty query or document: 1" in dataset.column_summary


def test_fingerprint_differs_when_only_relevance_differs(beir_directory):
    fingerprint, qrels_path = read_dataset(beir_directory, 1000).fingerprint, beir_directory / "qrels/test.tsv"
    qrels_path.write_text(qrels_path.read_text().replace("0\t0\t2", "0\t0\t1", 1))
    assert read_dataset(beir_directory, 1000).fingerprint != fingerprint


@pytest.mark.parametrize(
    ("filename", "content", "message"),
    [
        ("qrels/test.tsv", "query-id\tcorpus-id\tscore\n1\t1\thigh\n", "line 2: score must be an integer"),
        ("qrels/test.tsv", "query-id\tcorpus-id\tscore\nq1\td1\t1\n", "no row with a positive score"),
        ("corpus.jsonl", '{"_id": 1, "text": "a"}\n{"_id": "1", "text": "b"}', "rows 1 and 2 have the same _id"),
        ("corpus.jsonl", '{"_id": 1, "body": "a"}', "has no column text"),
        ("queries.jsonl", '{"_id": 1, "text": "a"}\n{"_id": 2, "text": ["b"]}', "line 2 has a list"),
    ],
)
def test_read_dataset_rejects_malformed_retrieval_set(beir_directory, filename, content, message):
    (beir_directory / filename).write_text(content)
    with pytest.raises(DataError, match=message):
        read_dataset(beir_directory, 1000)


def test_load_datasets_splits_queries_and_keeps_their_judged_documents(beir_directory):
    search, calibration = load_datasets(build_sweep({"data": beir_directory, "data_part": "search"}))
    held_out, _ = load_datasets(build_sweep({"data": beir_directory, "data_part": "held_out"}))
    query_ids = [query for split in (calibration, search, held_out) for query in get_ids(split, "query").values()]
    assert sorted(query_ids) == list(JUDGMENTS)
    assert len(calibration.items) == 32
    for split in (search, held_out):
        judgments = get_judgments(split)
        assert judgments == {query: JUDGMENTS[query] for query in judgments}
        assert len(get_ids(split, "document")) > 3 * len(judgments) > 0
