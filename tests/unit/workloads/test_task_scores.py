"""Task metrics. Expected values come from a library's own evaluator, a definition written as a loop, or by hand."""

import math
import random
import tracemalloc

import numpy as np
import pytest

from benchmark.workloads.scorers import embeddings
from benchmark.workloads.scorers.answers import compare_answer
from benchmark.workloads.scorers.base import compute_score_retention
from benchmark.workloads.task_scores import TaskScores
from exporters.data.predictions import Answer


def compute_scores(task, rows, similarity="cosine"):
    """`rows` has the arguments of `add_row` that follow the row number."""
    scores = TaskScores({"task": task, "rows": len(rows), "cut": 0, "similarity": similarity})
    for row_number, row in enumerate(rows, 1):
        scores.add_row(row_number, *row)
    return scores.compute_scores()


def compute_ndcg(relevances, scores):
    def compute_dcg(gains):
        return sum(gain / math.log2(rank + 2) for rank, gain in enumerate(gains[:10]))

    ideal_dcg = compute_dcg(sorted(relevances, reverse=True))
    return compute_dcg([relevances[index] for index in np.argsort(scores)[::-1]]) / ideal_dcg if ideal_dcg else 0


@pytest.mark.parametrize(
    ("label", "transcript", "metric", "error_rate"),
    [
        ("A well-known man.", "a well known man", "word_error_rate", 0),
        ("Don\N{RIGHT SINGLE QUOTATION MARK}t\tgo, STRASSE", "dont go straße", "word_error_rate", 0),
        ("caf\u00e9 au lait", "cafe\u0301 au thé", "word_error_rate", 1 / 3),
        ("we flew to 北京 last week", "we flew to 南京 last week", "word_error_rate", 1 / 6),
        ("오늘 날씨 좋다", "오늘 날씨 춥다", "word_error_rate", 1 / 3),
        ("今天天气很好。", "今天 天汽很好", "character_error_rate", 1 / 6),
        ("コーヒーです", "コーヒーでた", "character_error_rate", 1 / 6),
        ("สวัสดี", "สวัสดา", "character_error_rate", 1 / 6),
        ("hello there", "", "word_error_rate", 1),
    ],
)
def test_transcript_metric_follows_script_of_label(label, transcript, metric, error_rate):
    columns = compute_scores("ctc", [(transcript, label, label)])
    assert columns["task_metric"] == metric
    assert columns["task_score"] == pytest.approx(error_rate)
    assert columns["reference_score"] == 0
    assert columns["score_kept"] == pytest.approx(1 - error_rate)


def test_transcripts_without_labels_are_scored_against_fp32():
    columns = compute_scores("generation", [("a b", "a c"), ("", ""), ("d e", "d e")])
    assert columns["task_score"] == 1 / 4
    assert columns["flipped_rows"] == "1"


@pytest.mark.parametrize(
    ("metric", "score", "reference_score", "expected"),
    [
        ("entity_f1", 0.45, 0.9, 0.5),
        ("squad_f1", 0.1, 0, None),
        ("perplexity", 20, 10, 0.5),
        ("character_error_rate", 0.6, 0.2, 0.5),
        ("word_error_rate", 1.5, 0.2, 0),
        ("word_error_rate", 1.5, 1.2, None),
    ],
)
def test_score_retention_is_fraction_of_reference_score(metric, score, reference_score, expected):
    assert compute_score_retention(metric, score, reference_score) == pytest.approx(expected)


def test_entity_f1_equals_strict_score_of_nervaluate():
    from nervaluate import Evaluator

    rng, tags = random.Random(0), ["O", "O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
    labels = [rng.choices(tags, k=rng.randint(1, 20)) for _ in range(50)]
    actual, expected = (
        [[tag if rng.random() < accuracy else rng.choice(tags) for tag in row] for row in labels]
        for accuracy in (0.6, 0.9)
    )
    columns = compute_scores("token_classification", list(zip(actual, expected, labels)))
    score, reference_score = (
        Evaluator(labels, predicted, ["PER", "LOC"], "list").evaluate()["overall"]["strict"].f1
        for predicted in (actual, expected)
    )
    assert columns["task_metric"] == "entity_f1"
    assert columns["task_score"] == pytest.approx(score)
    assert columns["score_kept"] == pytest.approx(score / reference_score)


@pytest.mark.parametrize(
    ("label", "predicted", "metric", "score"),
    [
        ("S-PER S-PER B-LOC E-LOC", "B-PER E-PER B-LOC E-LOC", "entity_f1", 2 / 5),
        ("U-PER O B-LOC L-LOC", "U-PER O U-LOC U-LOC", "entity_f1", 2 / 5),
        ("PER PER O LOC", "PER O O LOC", "entity_f1", 1 / 2),
        ("NOUN NOUN VERB DET", "NOUN VERB VERB DET", "accuracy", 3 / 4),
    ],
)
def test_tag_metric_follows_tagging_scheme(label, predicted, metric, score):
    columns = compute_scores("token_classification", [(predicted.split(), label.split(), label.split())])
    assert columns["task_metric"] == metric
    assert columns["task_score"] == pytest.approx(score)


@pytest.mark.parametrize(
    ("answer", "accepted_answers", "f1", "is_exact"),
    [
        ("The  Eiffel Tower!", ("Paris", "eiffel tower"), 1, True),
        ("in New York New York", ("New York", "York City"), 4 / 7, False),
        ("theatre", ("the atre",), 0, False),
        ("Paris", (), 0, False),
        ("", (), 1, True),
    ],
)
def test_compare_answer_follows_squad_definition(answer, accepted_answers, f1, is_exact):
    assert compare_answer(answer, accepted_answers) == (pytest.approx(f1), is_exact)


def test_squad_f1_has_exact_match_beside_it():
    short, long = Answer("Oslo", 0, 4), Answer("Oslo airport", 0, 12)
    columns = compute_scores("question_answering", [(long, short, ("Oslo",)), (short, short, ("Oslo",))])
    assert columns["task_metric"] == "squad_f1"
    assert columns["score_kept"] == pytest.approx((2 / 3 + 1) / 2)
    assert columns["exact_match"] == 0.5
    assert columns["reference_exact_match"] == 1
    assert columns["flipped_rows"] == "1"


@pytest.mark.parametrize(
    ("rows", "score"),
    [
        ([("ab", "ab", "ab"), ("c", "a", "a"), ("", "", "")], 2 / 3),
        ([("a", "a", "a"), ("", "a", "a"), ("", "", "")], 2 / 3),
    ],
)
def test_micro_f1_counts_only_assigned_classes(rows, score):
    columns = compute_scores("multi_label", [tuple(map(frozenset, row)) for row in rows])
    assert columns["task_metric"] == "micro_f1"
    assert columns["score_kept"] == pytest.approx(score)


def test_reranker_on_graded_rows_gets_mean_ndcg_of_queries():
    rng, rows, ndcg_scores = np.random.default_rng(0), [], []
    for query, passage_count in enumerate([1, 2, 2, 5, 5, 5, 30]):
        relevances, scores = rng.integers(0, 4, passage_count) * (query != 3), rng.normal(size=passage_count)
        rows += [((score,), (relevance,), relevance, query) for relevance, score in zip(relevances, scores)]
        ndcg_scores.append(compute_ndcg(relevances, scores))
    rng.shuffle(order := np.arange(len(rows)))
    columns = compute_scores("score", [rows[index] for index in order])
    assert columns["task_metric"] == "ndcg_at_10"
    assert columns["task_score"] == pytest.approx(np.mean(ndcg_scores))


def test_reranker_with_equal_scores_does_not_gain_from_row_order():
    columns = compute_scores("score", [((1.0,), (0.9,), 1, 0), ((1.0,), (0.1,), 0, 0)])
    assert columns["score_kept"] == pytest.approx((1 + 1 / math.log2(3)) / 2)


@pytest.mark.parametrize(("labels", "queries"), [([0, 1, 2, 3], [0, 0, 1, 2]), ([0.5, 1, 2, 3], [0, 0, 1, 1])])
def test_pairs_that_are_not_graded_queries_get_spearman(labels, queries):
    columns = compute_scores("score", [((0.0,), (label,), label, query) for label, query in zip(labels, queries)])
    assert columns["task_metric"] == "spearman"
    assert columns["score_kept"] == 0


@pytest.mark.parametrize("similarity", ["cosine", "dot", "euclidean"])
def test_retrieval_ndcg_equals_exhaustive_search(monkeypatch, similarity):
    monkeypatch.setattr(embeddings, "DOCUMENTS_PER_BLOCK", 7)
    rng = np.random.default_rng(0)
    vectors = (rng.normal(size=(46, 4)) * rng.uniform(0.5, 3, (46, 1))).astype(np.float32)
    noisy_vectors = vectors + rng.normal(0, 0.5, vectors.shape).astype(np.float32)
    relevances = rng.integers(1, 3, (6, 40)) * (rng.random((6, 40)) < 0.3)
    qrels = [{index + 7: int(row[index]) for index in np.flatnonzero(row).tolist()} for row in relevances]
    columns = compute_scores("embedding", list(zip(noisy_vectors, vectors, [*qrels, *[None] * 40])), similarity)
    for column, values in (("task_score", noisy_vectors), ("reference_score", vectors)):
        if similarity == "cosine":
            values = values / np.linalg.norm(values, axis=1, keepdims=True)
        scores = values[:6] @ values[6:].T
        if similarity == "euclidean":
            scores = -np.linalg.norm(values[:6, None] - values[6:], axis=-1)
        assert columns[column] == pytest.approx(np.mean(list(map(compute_ndcg, relevances, scores))))
    assert columns["task_metric"] == "ndcg_at_10"


def test_memory_of_embedding_scores_does_not_grow_with_vectors():
    compute_scores("embedding", [(np.arange(2.0), np.arange(2.0))] * 3)  # Import the libraries.
    scores, vector = TaskScores({"task": "embedding", "rows": 0, "cut": 0}), np.ones(10_000, np.float32)
    tracemalloc.start()
    for row in range(200):
        scores.add_row(row, vector.copy(), vector.copy())
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 20 * vector.nbytes
