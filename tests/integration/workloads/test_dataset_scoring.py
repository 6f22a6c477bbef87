"""The dataset reference and the worker's check, in one process, on an eager model."""

import itertools
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from benchmark.core.config import Config
from benchmark.workloads.dataset_workload import DatasetForward
from exporters.cache.store import Artifact
from exporters.data import examples
from exporters.data.batching import BUCKETS, BatchingConfig
from exporters.data.dataset import Dataset, DatasetItem
from exporters.pipeline.pipeline import Pipeline
from exporters.spec import ModelError, ModelSpec
from tests.support.datasets import copy_with_tokenizer, make_texts, run_transformers, write_table
from tests.support.paths import ROOT

TAGGER, READER = "AutoModelForTokenClassification", "AutoModelForQuestionAnswering"
CLASSIFIER = "AutoModelForSequenceClassification"
TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
DEFAULT_BATCHING = BatchingConfig(4)


class FunctionEngine:
    """Runs `session`, and overwrites the previous outputs as an engine with bound output buffers does."""

    def __init__(self, session):
        self.session, self.outputs = session, {}
        self.config = Config("tiny", "torch", data="rows.jsonl")
        self.job = SimpleNamespace(config=self.config, output_names=None, model=None)

    def bind(self, inputs):
        self.inputs = inputs

    def run(self):
        for output in self.outputs.values():
            output.fill(0)
        self.outputs = self.session(self.inputs)

    def synchronize(self):
        pass

    def get_named_outputs(self):
        return self.outputs


class TinyModel:
    def __init__(self, checkpoint, directory, model_class):
        from exporters.models.loading import load_model
        from exporters.models.pipeline_export import write_pipeline

        self.directory, self.checkpoint = directory, copy_with_tokenizer(checkpoint, directory / "model")
        self.spec = ModelSpec("tiny", self.checkpoint, str(directory), model_class, input_count=3)
        wrapper = load_model(self.spec)
        self.session = wrapper.compute_outputs
        self.pipeline_artifact = Artifact(directory / "pipeline", {})
        write_pipeline(self.pipeline_artifact.directory, wrapper, False)

    def build_reference(self, items, batching=DEFAULT_BATCHING, qrels=None):
        from exporters.dataset_reference import build_dataset_reference

        directory = Path(tempfile.mkdtemp(dir=self.directory))
        dataset = Dataset("rows.jsonl", "id", items=tuple(items), qrels=qrels or {})
        return Artifact(
            directory, build_dataset_reference(directory, self.pipeline_artifact, self.spec, dataset, batching)
        )

    def score_reference(self, reference, session=None):
        return DatasetForward(FunctionEngine(session or self.session), reference).check(np.inf, thorough=True)[0]

    def run_with_noise(self, inputs):
        """Return outputs whose error depends on neither the batch nor the padding."""
        return {name: output + 0.3 * np.sin(5 * output) for name, output in self.session(inputs).items()}


@pytest.fixture(scope="module")
def get_model(get_tiny_model, tmp_path_factory):
    models = {}

    def get_cached_model(model_class, **overrides):
        if (key := repr((model_class, overrides))) not in models:
            checkpoint = get_tiny_model("bert", model_class, initializer_range=0.2, **overrides)
            models[key] = TinyModel(checkpoint, tmp_path_factory.mktemp("scoring"), model_class)
        return models[key]

    return get_cached_model


def make_items(sources, labels=None):
    rows = ((source,) if isinstance(source, str) else source for source in sources)
    return [DatasetItem(row, *item) for row, item in enumerate(zip(rows, labels or itertools.repeat("")), 1)]


def make_tagged_items(texts, tag_lists):
    rows = enumerate(zip(texts, tag_lists), 1)
    return [DatasetItem(row, (), tuple(map(str, tags)), tuple(text.split())) for row, (text, tags) in rows]


@pytest.mark.parametrize("padding", ["longest", BUCKETS])
def test_answers_over_windows_are_scored_as_bundle_returns_them(get_model, padding):
    model, batching = get_model(READER), BatchingConfig(4, max_tokens=24, padding=padding)
    items = make_items(zip(make_texts(12, max_words=5), make_texts(12, seed=1, max_words=60)))
    pipeline = Pipeline(model.pipeline_artifact.directory, batching.to_pipeline_options())
    expected, actual = (
        pipeline.run(session, [item.to_request() for item in items], 16)
        for session in (model.session, model.run_with_noise)
    )
    items = [item._replace(label=(response["answer"],)) for item, response in zip(items, expected)]
    reference = model.build_reference(items, batching)
    accuracy = model.score_reference(reference, model.run_with_noise)
    flipped_rows = [
        item.row
        for item, first, second in zip(items, expected, actual)
        if (first["start"], first["end"]) != (second["start"], second["end"])
    ]
    assert flipped_rows
    assert accuracy.flipped_rows == " ".join(map(str, flipped_rows))
    assert accuracy.task_metric == "squad_f1"
    assert accuracy.reference_score == 1
    assert accuracy.exact_match == pytest.approx(1 - len(flipped_rows) / 12)
    assert accuracy.data_rows == 12
    assert accuracy.cut_rows == 0

    workload = DatasetForward(FunctionEngine(model.session), reference)
    assert sum(size.item_count for size in workload.sizes) > 24
    assert workload.count_items(range(len(workload.sizes))) == pytest.approx(12)


def test_words_with_numbered_tags_get_entity_f1_unless_numbering_differs(get_model):
    from nervaluate import Evaluator

    model, texts = get_model(TAGGER, id2label=dict(enumerate(TAGS))), make_texts(40)
    predicted = [output.logits[0, 1:-1].argmax(-1) for output in run_transformers(model.checkpoint, TAGGER, texts)]
    predicted = [row.tolist() for row in predicted]
    labels = [[0, *row[1:]] for row in predicted]
    accuracy = model.score_reference(model.build_reference(make_tagged_items(texts, labels)))
    tag_names = ([[TAGS[tag] for tag in row] for row in rows] for rows in (labels, predicted))
    expected = Evaluator(*tag_names, ["PER", "LOC"], "list").evaluate()["overall"]["strict"].f1
    assert accuracy.task_metric == "entity_f1"
    assert accuracy.task_score == pytest.approx(expected)
    assert accuracy.flips == 0

    swapped_labels = [[[0, 3, 4, 1, 2][tag] for tag in row] for row in labels]
    with pytest.raises(ModelError, match="not numbered as the model's are"):
        model.build_reference(make_tagged_items(texts, swapped_labels))


def test_multi_label_classifier_gets_micro_f1(get_model):
    from sklearn.metrics import f1_score

    classes = {0: "red", 1: "green", 2: "blue"}
    model, texts = get_model(CLASSIFIER, id2label=classes, problem_type="multi_label_classification"), make_texts(20)
    predicted = np.stack([output.logits[0] > 0 for output in run_transformers(model.checkpoint, CLASSIFIER, texts)])
    multi_hot = np.random.default_rng(0).random((20, 3)) < 0.5
    labels = [tuple(itertools.compress(classes.values(), row)) for row in multi_hot]
    accuracy = model.score_reference(model.build_reference(make_items(texts, labels)))
    assert accuracy.task_metric == "micro_f1"
    assert accuracy.task_score == pytest.approx(f1_score(multi_hot, predicted, average="micro"))


def test_reranker_on_graded_rows_gets_ndcg(get_model):
    from sklearn.metrics import ndcg_score

    model, queries, passages = get_model(CLASSIFIER, num_labels=1), make_texts(3) * 12, make_texts(36, 1, 20)
    relevances = np.random.default_rng(0).integers(0, 4, 36)
    logits = [output.logits.item() for output in run_transformers(model.checkpoint, CLASSIFIER, queries, passages)]
    items = make_items(zip(queries, passages), list(map(str, relevances)))
    accuracy = model.score_reference(model.build_reference(items))
    expected = ndcg_score(relevances.reshape(12, 3).T, np.reshape(logits, (12, 3)).T, k=10)
    assert accuracy.task_metric == "ndcg_at_10"
    assert accuracy.task_score == pytest.approx(expected)


def test_embedder_on_retrieval_set_gets_ndcg_with_prompts(get_model):
    from sklearn.metrics import ndcg_score
    from sklearn.metrics.pairwise import cosine_similarity

    model, texts = get_model("AutoModel"), make_texts(30)
    items = [item._replace(role="query" if item.row <= 5 else "document") for item in make_items(texts)]
    relevances = np.random.default_rng(0).integers(0, 3, (5, 25))
    qrels = {query: dict(enumerate(row.tolist(), 6)) for query, row in enumerate(relevances, 1)}
    reference = model.build_reference(items, BatchingConfig(4, prompts=("aa ", "bb cc ")), qrels)
    prompted_texts = [f"aa {text}" for text in texts[:5]] + [f"bb cc {text}" for text in texts[5:]]
    outputs = run_transformers(model.checkpoint, "AutoModel", prompted_texts)
    vectors = np.stack([output.last_hidden_state[0].mean(0) for output in outputs])
    accuracy = model.score_reference(reference)
    assert accuracy.task_metric == "ndcg_at_10"
    assert accuracy.task_score == pytest.approx(
        ndcg_score(relevances, cosine_similarity(vectors[:5], vectors[5:]), k=10)
    )
    assert accuracy.agreement == 1


def test_masked_model_flips_only_on_masked_tokens(get_model):
    model = get_model("AutoModelForMaskedLM")
    reference = model.build_reference(make_items(["aa [MASK] bb", "[MASK] cc [MASK]", "dd ee"]))

    def invert_unmasked_logits(inputs):
        return {"logits": model.session(inputs)["logits"] * np.where(inputs["input_ids"] == 4, 1, -1)[..., None]}

    assert model.score_reference(reference, invert_unmasked_logits).flipped_rows == "3"


@pytest.mark.parametrize(
    ("model_class", "overrides", "labels"),
    [
        ("AutoModel", {}, ["red", "blue"]),
        ("AutoModelForMaskedLM", {}, ["aa", "bb"]),
        (TAGGER, {"id2label": dict(enumerate(TAGS))}, ["O", "B-PER"]),
        (CLASSIFIER, {"num_labels": 1}, ["1", "1"]),
    ],
)
def test_labels_that_no_metric_scores_get_a_note(get_model, model_class, overrides, labels):
    model = get_model(model_class, **overrides)
    reference = model.build_reference(make_items(make_texts(6), labels * 3))
    unlabeled_reference = model.build_reference(make_items(make_texts(6)))
    assert reference.metadata["label_note"].startswith("the labels of rows.jsonl are not used, because")
    assert unlabeled_reference.metadata["label_note"] == ""
    assert vars(model.score_reference(reference)) == vars(model.score_reference(unlabeled_reference))


def test_run_prints_note_on_unused_labels(run_command, get_tiny_model, working_directory, onnx_dir):
    model_directory = copy_with_tokenizer(get_tiny_model("bert"), working_directory / "embedder")
    data_path = write_table(working_directory / "rows.csv", text=make_texts(6), label=["red", "blue"] * 3)
    flags = ["-e", "torch", "-t", 2, "--onnx_dir", onnx_dir]
    exit_code, _, stderr = run_command("-m", model_directory, "--data", data_path, *flags)
    assert exit_code == 0
    assert stderr.count("the labels of rows.csv are not used") == 1


def test_rejected_request_raises_with_dataset_row(get_model):
    with pytest.raises(ModelError, match=r"row 7 of rows\.jsonl has no context"):
        get_model(READER).build_reference([DatasetItem(7, ("aa bb",))])


def test_reference_size_does_not_depend_on_truncated_text(get_model):
    model, sizes = get_model(CLASSIFIER, num_labels=1), []
    for word_count in (100, 10_000):
        reference = model.build_reference(make_items(["aa " * word_count] * 8), BatchingConfig(4, max_tokens=16))
        assert reference.metadata["cut"] == 8
        sizes.append(sum(path.stat().st_size for path in reference.directory.glob("*.bin")))
    assert sizes[0] == sizes[1]


def test_calibration_inputs_have_one_unpadded_window_per_row(get_model, tmp_path):
    from exporters.dataset_reference import build_calibration_inputs

    model = get_model(TAGGER, id2label=dict(enumerate(TAGS)))
    dataset = Dataset("rows.txt", "id", items=tuple(make_items(["aa bb", "cc " * 500])))
    build_calibration_inputs(tmp_path, model.pipeline_artifact, model.spec, dataset)
    assert [inputs["input_ids"].shape for inputs in examples.load_inputs(tmp_path)] == [(1, 4), (1, 64)]


def test_postprocessing_text_imports_no_framework(get_model):
    reference = get_model(READER).build_reference(make_items([("aa", "bb cc")]))
    script = """
import sys, pathlib
sys.modules.update(torch=None, transformers=None)
import benchmark.workloads.task_scores
from exporters.data import examples, predictions
directory = pathlib.Path(sys.argv[1])
[example] = examples.load_examples(directory)
outputs = dict.fromkeys(("start_logits", "end_logits"), example.inputs["input_ids"] * 1.0)
[(_, answer, _)] = predictions.PredictionCollector(directory).add_batch(example.inputs, example.annotations, outputs)
print(answer.text)
"""
    assert subprocess.check_output([sys.executable, "-c", script, reference.directory], cwd=ROOT, text=True) == "cc\n"
