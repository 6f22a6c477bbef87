"""`--data`, with real engines. Each score is compared with one computed from transformers' per-row outputs."""

import json
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from scipy.special import expit
from scipy.stats import spearmanr

import benchmark
from benchmark.results.record import read_refusal
from tests.support.datasets import (
    WORDS,
    copy_with_processor,
    copy_with_tokenizer,
    make_texts,
    run_bundle,
    run_transformers,
    write_images,
    write_sounds,
    write_table,
)

CLASSIFIER = "AutoModelForSequenceClassification"
ID_TO_LABEL = {0: "bad", 1: "fair", 2: "good"}


class LabeledDataset(NamedTuple):
    path: str
    texts: list[str]
    reference_outputs: list


@pytest.fixture
def run_on_data(run_benchmark):
    def run_with_defaults(models, data_path, **options):
        defaults = {"sequence_lengths": None, "batch_sizes": 4, "engines": "torch"}
        return run_benchmark(models, data=str(data_path), **defaults | options)

    return run_with_defaults


@pytest.fixture(scope="module")
def classifier(get_tiny_model, tmp_path_factory):
    checkpoint = get_tiny_model("bert", CLASSIFIER, initializer_range=0.3, id2label=ID_TO_LABEL)
    return copy_with_tokenizer(checkpoint, tmp_path_factory.mktemp("classifier") / "model")


@pytest.fixture(scope="module")
def reviews(classifier, tmp_path_factory):
    """42 rows, of which the classifier predicts 36 correctly. Two exceed its maximum sequence length."""
    texts = [*make_texts(40), "ab cd " * 50, "ef " * 70]
    outputs = run_transformers(classifier, CLASSIFIER, texts, truncation=True, max_length=64)
    class_ids = [(int(output.logits.argmax()) + (index % 7 == 0)) % 3 for index, output in enumerate(outputs)]
    labels = [ID_TO_LABEL[class_id].title() for class_id in class_ids]
    path = write_table(tmp_path_factory.mktemp("data") / "reviews.csv", Review=texts, Label=labels)
    return LabeledDataset(path, texts, outputs)


def test_classifier_is_scored_reported_and_bundled_without_storing_texts(
    run_command, working_directory, onnx_dir, classifier, reviews
):
    flags = "-e onnxruntime torch torchscript -p fp32 int8 -b 4 -n 1 --rounds 2 --tolerance 0.6"
    exit_code, stdout, stderr = run_command(
        "-m", classifier, "--data", reviews.path, *flags.split(), "--onnx_dir", onnx_dir
    )
    frame = benchmark.load("csv")
    assert exit_code == 0
    assert set(frame.status) == {"ok"}
    assert set(frame.inputs) == {3}
    assert set(frame.data) == {"reviews.csv"}
    assert set(frame.task_metric) == {"accuracy"}
    assert set(frame.data_rows) == {42}
    assert set(frame.cut_rows) == {2}
    assert list(frame.reference_score) == pytest.approx([36 / 42] * 6)
    fp32_rows = frame[frame.precision == "fp32"]
    assert set(fp32_rows.score_kept) == {1}
    assert set(fp32_rows.agreement) == {1}
    assert set(fp32_rows.flips) == {0}
    assert set(fp32_rows.checked_items >= 42) == {True}
    assert (frame.items_per_s > 0).all()
    assert frame.speedup.notna().all()
    assert "--data reviews.csv: text: review; label: label" in stderr.lower()
    assert "accuracy on 42 rows" in stdout
    assert "Too few rows for a decision" in stdout
    assert "items/s" in stdout
    assert "2 of these rows exceeded" in stdout
    assert stdout.count("threads=1") == 1

    assert run_command("report", "csv", "--html", "report.html")[0] == 0
    assert run_command("compare", "csv", "csv", "--metric", "score_kept")[0] in (0, 3)
    benchmark.recommend(fp32_rows[fp32_rows.engine == "onnxruntime"], bundle="out", plan="plan.yaml")
    (working_directory / "out").rename(working_directory / "moved")
    results = run_bundle(working_directory / "moved", *reviews.texts[-3:])
    for result, output in zip(results, reviews.reference_outputs[-3:], strict=True):
        assert result["label"] == ID_TO_LABEL[int(output.logits.argmax())]
        assert result["probability"] == pytest.approx(float(output.logits.softmax(-1).max()), abs=1e-4)
    ids = np.array([[3, 7, 2]])
    assert benchmark.load_plan("plan.yaml")(input_ids=ids, attention_mask=ids > 0, token_type_ids=0 * ids)

    output_paths = [*Path("csv").glob("[a-z]*"), *Path("moved").rglob("*"), Path("report.html")]
    assert not any(reviews.texts[0].encode() in path.read_bytes() for path in output_paths if path.is_file())


def test_request_rates_are_timed_scored_and_reported_without_storing_texts(run_command, onnx_dir, classifier, reviews):
    flags = "--request_rate 2e6 40 1e6 -b 4 -n 1 --instances 2 -t 20"
    exit_code, stdout, _ = run_command("-m", classifier, "--data", reviews.path, *flags.split(), "--onnx_dir", onnx_dir)
    frame = benchmark.load("csv").set_index("request_rate")
    assert exit_code == 0
    assert frame.status.to_dict() == {40: "ok", 1e6: "overloaded", 2e6: "overloaded"}
    assert list(frame.task_score) == pytest.approx([36 / 42] * 3)
    assert set(frame.batching) == {"arrival"}
    assert frame.test_times[40] == 20
    assert frame.rounds[40] == 2
    assert frame.control_ms[40] > 0
    assert 0 < frame.achieved_rate[40] <= 40
    assert 0 < frame.achieved_rate[1e6] == frame.achieved_rate[2e6] < 1e6
    stage_columns = ["queue_ms", "preprocess_ms", "model_ms", "postprocess_ms"]
    assert (frame.loc[40, stage_columns] > 0).all()
    assert (frame.loc[40, stage_columns] < frame.median_latency_ms[40]).all()
    assert frame.loc[1e6, ["median_latency_ms", "average_latency_ms", *stage_columns]].isna().all()
    assert frame[["QPS", "items_per_s", "speedup"]].isna().all(axis=None)
    assert "requests/s  achieved/s  median ms  queue ms" in stdout
    [summary_path] = Path("csv").glob("benchmark_summary_*")
    assert len(summary_path.read_text().splitlines()) == 1
    assert not any(reviews.texts[0].encode() in path.read_bytes() for path in Path("csv").glob("[a-z]*"))


def test_request_rate_mismatches_when_engine_swaps_rows(run_on_data, classifier, reviews, install_fake_engine):
    engine = install_fake_engine("ReversedRowsEngine")
    frame = run_on_data(classifier, reviews.path, engines=engine, request_rate=[40, 50])
    assert list(frame.status) == ["mismatch", "mismatch"]
    assert frame.reason[0].startswith("under load")
    assert frame.relative_error[0] < 1e-4


def test_flips_match_per_row_inference(run_on_data, classifier, reviews):
    import onnxruntime
    import transformers

    [row] = run_on_data(classifier, reviews.path, engines="onnxruntime", precision="int4", tolerance=2).itertuples()
    session = onnxruntime.InferenceSession(row.artifact)
    tokenizer = transformers.AutoTokenizer.from_pretrained(classifier)
    flipped_rows = []
    for row_number, (text, output) in enumerate(zip(reviews.texts, reviews.reference_outputs), 1):
        [logits] = session.run(None, dict(tokenizer([text], truncation=True, max_length=64, return_tensors="np")))
        if logits.argmax() != output.logits.argmax():
            flipped_rows.append(row_number)
    assert flipped_rows
    assert row.flipped_rows == " ".join(map(str, flipped_rows))
    assert row.flips == len(flipped_rows)
    assert row.agreement == pytest.approx(1 - len(flipped_rows) / 42)


def test_dataset_run_supports_batching_order_truncation_and_untimed_validation(run_on_data, classifier, reviews):
    frame = run_on_data(classifier, reviews.path, batching=["sorted", "arrival"], sequence_lengths=16, batch_sizes=5)
    truncated_count = sum(len(text.split()) > 14 for text in reviews.texts)
    assert list(frame.batching) == ["sorted", "arrival"]
    assert list(frame.cut_rows) == [truncated_count] * 2
    assert list(frame.status) == ["ok", "ok"]
    [row] = run_on_data(classifier, reviews.path, batch_sizes=0, label_column="none", validate_onnx=True).itertuples()
    assert row.status == "ok"
    assert row.task_metric == "agreement"
    assert row.task_score == 1
    assert math.isnan(row.items_per_s)


def test_score_excludes_calibration_rows(run_on_data, classifier, reviews, working_directory):
    (working_directory / "calibration.txt").write_text("\n".join([*reviews.texts[:5], *make_texts(3, seed=1)]))
    options = {"precision": ["fp32", "int8"], "calibration_data": "calibration.txt", "tolerance": 1}
    frame = run_on_data(classifier, reviews.path, **options)
    assert list(frame.data_rows) == [37, 37]
    assert list(frame.status) == ["ok", "ok"]
    assert list(frame.calibration_id != "") == [False, True]


def test_cell_fails_when_labels_are_unknown_or_permuted(run_on_data, classifier, working_directory):
    data_path = write_table(working_directory / "d.csv", text=make_texts(2), label=["good", "great"])
    [row] = run_on_data(classifier, data_path).itertuples()
    assert row.status == "failed"
    assert "'great' in row 2" in row.reason
    texts = make_texts(60)
    outputs = run_transformers(classifier, CLASSIFIER, texts)
    permuted_labels = [(int(output.logits.argmax()) + 1) % 3 for output in outputs]
    data_path = write_table(working_directory / "d.csv", text=texts, label=permuted_labels)
    [row] = run_on_data(classifier, data_path).itertuples()
    assert row.status == "failed"
    assert "far below chance" in row.reason


def test_resume_raises_when_dataset_changed(run_on_data, classifier, working_directory):
    run_on_data(classifier, write_table(working_directory / "d.csv", text=make_texts(4)), record="r.jsonl")
    write_table(working_directory / "d.csv", text=make_texts(5))
    with pytest.raises(benchmark.UsageError, match=r"d\.csv has changed"):
        benchmark.run(resume="r.jsonl")


@pytest.mark.slow
def test_reranker_is_scored_and_bundled_for_pytorch(run_on_data, get_tiny_model, working_directory):
    checkpoint = get_tiny_model("bert", CLASSIFIER, num_labels=1)
    model_directory = copy_with_tokenizer(checkpoint, working_directory / "reranker")
    queries, passages, labels = make_texts(3) * 4, make_texts(12, seed=1, max_words=20), [0, 1, 2, 3] * 3
    data_path = write_table(working_directory / "d.csv", query=queries, passage=passages, relevance=labels)
    frame = run_on_data(model_directory, data_path)
    logits = [output.logits.item() for output in run_transformers(model_directory, CLASSIFIER, queries, passages)]
    assert frame.task_metric[0] == "ndcg_at_10"
    assert frame.agreement[0] == 1
    benchmark.recommend(frame, bundle="out")
    results = run_bundle(working_directory / "out", queries[0], passages[0], passages[3])
    assert [result["score"] for result in results] == pytest.approx(expit([logits[0], logits[3]]), abs=1e-5)


def test_embedder_is_scored_by_top10_overlap_or_spearman(run_on_data, get_tiny_model, working_directory):
    model_directory, texts = copy_with_tokenizer(get_tiny_model("bert"), working_directory / "embedder"), make_texts(30)
    frame = run_on_data(
        model_directory, write_table(working_directory / "d.csv", text=texts), precision=["fp32", "int8"]
    )
    assert list(frame.task_metric) == ["top10_overlap"] * 2
    assert frame.task_score[0] == 1
    assert 0.5 < frame.task_score[1] <= 1
    assert 0.99 < frame.embedding_cosine[1] < 1

    labels = list(range(15))
    pairs_path = write_table(working_directory / "p.csv", sentence1=texts[:15], sentence2=texts[15:], score=labels)
    [row] = run_on_data(model_directory, pairs_path).itertuples()
    outputs = run_transformers(model_directory, "AutoModel", texts)
    embeddings = np.array([output.last_hidden_state[0].mean(0) for output in outputs])
    embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)
    expected = spearmanr(labels, (embeddings[:15] * embeddings[15:]).sum(1)).statistic
    assert row.task_metric == "spearman"
    assert row.data_rows == 15
    assert row.reference_score == pytest.approx(expected)


def test_causal_lm_is_loaded_with_head_and_scored_by_perplexity(run_on_data, get_tiny_model, working_directory):
    import torch

    checkpoint, texts = get_tiny_model("gpt2", "AutoModelForCausalLM"), make_texts(9)
    model_directory = copy_with_tokenizer(
        checkpoint, working_directory / "gpt", model_input_names=["input_ids", "attention_mask"]
    )
    [row] = run_on_data(model_directory, write_table(working_directory / "d.csv", text=texts)).itertuples()
    losses = []
    for text, output in zip(texts, run_transformers(model_directory, "AutoModelForCausalLM", texts)):
        target_ids = torch.tensor([*(5 + WORDS.index(word) for word in text.split()), 2])
        losses += torch.nn.functional.cross_entropy(output.logits[0, :-1], target_ids, reduction="none").tolist()
    assert row.model_class == "AutoModelForCausalLM"
    assert row.task_metric == "perplexity"
    assert row.task_score == pytest.approx(math.exp(np.mean(losses)), rel=1e-4)


@pytest.mark.parametrize("model_class", ["AutoModelForTokenClassification", "AutoModelForQuestionAnswering"])
def test_token_level_heads_are_scored_by_agreement(run_on_data, get_tiny_model, working_directory, model_class):
    model_directory = copy_with_tokenizer(get_tiny_model("bert", model_class), working_directory / "model")
    columns = {"question": make_texts(20, max_words=8), "context": make_texts(20, seed=1)}
    if model_class == "AutoModelForTokenClassification":
        columns = {"text": columns["context"]}
    data_path = write_table(working_directory / "d.csv", **columns)
    frame = run_on_data(model_directory, data_path, precision=["fp32", "int8"], int8_recipe="per_tensor", tolerance=1)
    assert list(frame.task_metric) == ["agreement"] * 2
    assert frame.task_score[0] == 1
    assert frame.task_score[1] == pytest.approx(1 - frame.flips[1] / 20)


@pytest.mark.slow
def test_image_classifier_is_scored_on_directory_and_bundled(run_on_data, get_tiny_model, working_directory):
    import torch
    import transformers
    from PIL import Image

    model_class = "AutoModelForImageClassification"
    checkpoint = get_tiny_model("vit", model_class, id2label=ID_TO_LABEL)
    processor_settings = {"image_processor_type": "ViTImageProcessor", "size": {"height": 32, "width": 32}}
    model_directory = copy_with_processor(checkpoint, working_directory / "vit", **processor_settings)
    image_paths = write_images(working_directory / "photos", ["bad", "fair", "good"] * 2)
    processor = transformers.AutoImageProcessor.from_pretrained(model_directory)
    with torch.no_grad():
        inputs = processor(list(map(Image.open, image_paths)), return_tensors="pt")
        expected = getattr(transformers, model_class).from_pretrained(model_directory)(**inputs).logits.softmax(-1)
    frame = run_on_data(model_directory, "photos", engines="onnxruntime")
    assert frame.reference_score[0] == pytest.approx(np.mean(expected.argmax(-1).numpy() == [0, 0, 1, 1, 2, 2]))
    benchmark.recommend(frame, bundle="out")
    probabilities = [result["probability"] for result in run_bundle(working_directory / "out", *image_paths)]
    assert probabilities == pytest.approx(expected.amax(-1).tolist(), abs=1e-4)

    image_paths[0].write_text("not an image")
    assert f"row 1 of photos ({image_paths[0].name}) is damaged" in run_on_data(model_directory, "photos").reason[0]
    text_path = write_table(working_directory / "d.csv", text=["a"])
    assert "has text, and this model takes images" in run_on_data(model_directory, text_path).reason[0]


def test_ctc_model_is_scored_by_word_error_rate(run_on_data, get_tiny_model, working_directory):
    import jiwer
    import soundfile
    import torch
    import transformers

    vocabulary = {token: index for index, token in enumerate(["<pad>", "|", "A", "B", "<unk>", "<s>", "</s>"])}
    checkpoint = get_tiny_model("wav2vec2", "AutoModelForCTC", vocab_size=4, initializer_range=1.0)
    model_directory = copy_with_processor(
        checkpoint, working_directory / "ctc", feature_extractor_type="Wav2Vec2FeatureExtractor"
    )
    (working_directory / "vocab.json").write_text(json.dumps(vocabulary))
    transformers.Wav2Vec2CTCTokenizer(str(working_directory / "vocab.json")).save_pretrained(model_directory)
    processor = transformers.AutoProcessor.from_pretrained(model_directory)
    model = transformers.AutoModelForCTC.from_pretrained(model_directory)
    transcripts = []
    for path in write_sounds(working_directory / "audio", 5):
        path.with_suffix(".txt").write_text("A, ab b.")
        with torch.no_grad():
            logits = model(**processor(soundfile.read(path)[0], sampling_rate=16_000, return_tensors="pt")).logits
        transcripts.append(" ".join(processor.decode(logits[0].argmax(-1)).lower().split()))
    [row] = run_on_data(model_directory, "audio").itertuples()
    assert any(transcripts)
    assert row.task_metric == "word_error_rate"
    assert row.reference_score == pytest.approx(jiwer.wer(["a ab b"] * 5, transcripts))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data missing.csv", "cannot read missing.csv"),
        ("--data d.csv --text_column unknown", "no column named unknown; it has text"),
        ("--data d.csv --text_column a b c", "one name, or two"),
        ("--data d.csv -i 1", "omit --input_counts"),
        ("--data d.csv --data_rows 100001", "between 1 and 100,000"),
        ("--data d.csv --calibration_data d.csv", "every row of d.csv is used for calibration"),
        ("--batching arrival", "--batching needs --data"),
        ("--reference gpt2", "--reference names a checkpoint"),
    ],
)
def test_run_exits_2_without_writing_results_on_invalid_data_flags(run_command, working_directory, flags, message):
    write_table(working_directory / "d.csv", text=make_texts(3))
    exit_code, _, stderr = run_command("-m", "any", *flags.split())
    assert exit_code == 2
    assert message in stderr
    assert list(working_directory.glob("csv/*.csv")) == []
    assert all(map(read_refusal, working_directory.glob("csv/*.jsonl")))
