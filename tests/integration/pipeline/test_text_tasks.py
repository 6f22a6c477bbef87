"""The tasks of text models against the pipelines of transformers."""

import numpy as np
import pytest

from exporters.pipeline.pipeline import Pipeline
from exporters.pipeline.request import RequestError
from exporters.pipeline.rows import parse_row
from exporters.pipeline.settings import PipelineOptions
from tests.support.datasets import run_transformers
from tests.support.text_pipelines import (
    MAX_TOKENS,
    EagerPipeline,
    create_tokenizer,
    make_text,
    make_varied_texts,
    save_text_model,
)

pytestmark = pytest.mark.timeout(120)  # The first test imports the libraries.

CLASSIFIER, TAGGER = "AutoModelForSequenceClassification", "AutoModelForTokenClassification"
TAGS = dict(enumerate(["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]))
TOKENIZER_KINDS = {"bert": "word_piece", "roberta": "byte_level", "albert": "unigram", "xlnet": "unigram"}
OVERLAP = MAX_TOKENS // 3
TEXTS = make_varied_texts()


@pytest.fixture
def export_model(tmp_path):
    """Return a function that saves a checkpoint, and returns its directory and its `EagerPipeline`."""

    def export(architecture, model_class, tokenizer=None, **overrides):
        tokenizer = tokenizer or create_tokenizer(TOKENIZER_KINDS.get(architecture, "byte_level"))
        directory = save_text_model(tmp_path / "model", architecture, model_class, tokenizer, **overrides)
        return directory, EagerPipeline(directory, model_class, tmp_path / "pipeline")

    return export


def load_library_pipeline(task, directory, **options):
    import transformers

    return transformers.pipeline(task, directory, device="cpu", **options)


@pytest.mark.parametrize("architecture", ["bert", "roberta", "xlnet", "bart"])
def test_classification_in_a_padded_batch_equals_the_library_on_each_row(export_model, architecture):
    directory, pipeline = export_model(architecture, CLASSIFIER, num_labels=3)
    pairs = [
        (TEXTS[2], TEXTS[1]),
        (TEXTS[0], TEXTS[4]),
        (TEXTS[3], make_text(30)),
        (make_text(30), TEXTS[3]),
        (TEXTS[2], ""),
    ]
    library = load_library_pipeline("text-classification", directory, truncation=True)
    expected = library(TEXTS) + library([{"text": first, "text_pair": second} for first, second in pairs])
    responses = pipeline.predict([*TEXTS, *pairs])
    assert pipeline.settings["allows_padding"]
    assert [response["label"] for response in responses] == [row["label"] for row in expected]
    assert [row["probability"] for row in responses] == pytest.approx([row["score"] for row in expected], abs=1e-5)
    assert [index for index, response in enumerate(responses) if "truncated" in response] == [3, 4, 6, 7, 8]


@pytest.mark.parametrize("pad_token_id", [1, None])
def test_decoder_score_is_that_of_each_row_alone_if_the_tokenizer_pads_otherwise(export_model, pad_token_id):
    tokenizer = create_tokenizer("word_piece", padding_side="left", model_input_names=["input_ids", "attention_mask"])
    directory, pipeline = export_model("qwen2", CLASSIFIER, tokenizer, num_labels=1, pad_token_id=pad_token_id)
    pairs = [(make_text(2), make_text(word_count)) for word_count in (1, 7, 3, 5)]
    expected = [output.logits.sigmoid().item() for output in run_transformers(directory, CLASSIFIER, *zip(*pairs))]
    assert [response["score"] for response in pipeline.predict(pairs)] == pytest.approx(expected, abs=1e-5)


def test_block_sparse_model_gives_each_row_its_unpadded_result(export_model):
    directory, pipeline = export_model(
        "big_bird", CLASSIFIER, create_tokenizer("word_piece"), problem_type="regression"
    )
    texts = [make_text(2), make_text(40)]
    # transformers switches permanently to full attention after a short input, so each row needs a new model.
    outputs = [run_transformers(directory, CLASSIFIER, [text], truncation=True)[0] for text in texts]
    actual = [response["values"] for response in pipeline.predict(texts)]
    np.testing.assert_allclose(actual, [output.logits[0].numpy() for output in outputs], atol=1e-5)


def test_model_that_padding_changes_gets_batches_of_one_length(export_model, monkeypatch):
    from tests.support import tiny_models

    monkeypatch.setitem(tiny_models.ARCHITECTURES, "convbert", tiny_models.BERT | {"embedding_size": 32})
    directory, pipeline = export_model(
        "convbert", CLASSIFIER, create_tokenizer("word_piece"), problem_type="regression"
    )
    expected = [output.logits[0].numpy() for output in run_transformers(directory, CLASSIFIER, TEXTS[:3])]
    np.testing.assert_allclose([response["values"] for response in pipeline.predict(TEXTS[:3])], expected, atol=1e-5)
    opened = Pipeline(pipeline.directory)
    windows = [encoded.windows[0] for encoded in opened.preprocess(map(parse_row, TEXTS[:2]))]
    with pytest.raises(ValueError, match="padding changes this model's result"):
        opened.collate(windows)


@pytest.mark.parametrize(
    ("problem_type", "label_count", "key"),
    [("regression", 3, "values"), ("regression", 1, "score"), (None, 1, "score")],
)
def test_score_and_regression_heads_have_the_library_activation(export_model, problem_type, label_count, key):
    directory, pipeline = export_model("bert", CLASSIFIER, problem_type=problem_type, num_labels=label_count)
    [scores] = load_library_pipeline("text-classification", directory, top_k=None)([TEXTS[2]])
    expected = [row["score"] for row in sorted(scores, key=lambda row: row["label"])]
    [response] = pipeline.predict([TEXTS[2]])
    assert list(response) == [key]
    assert np.ravel(response[key]).tolist() == pytest.approx(expected, abs=1e-5)


def test_multi_label_head_gives_the_classes_above_one_half(export_model):
    directory, pipeline = export_model("bert", CLASSIFIER, problem_type="multi_label_classification", num_labels=6)
    library = load_library_pipeline("text-classification", directory, top_k=None)
    expected = [sorted(row["label"] for row in scores if row["score"] > 0.5) for scores in library(TEXTS[:3])]
    assert [response["labels"] for response in pipeline.predict(TEXTS[:3])] == expected


@pytest.mark.parametrize(("architecture", "mask"), [("bert", "[MASK]"), ("roberta", "<mask>")])
def test_fill_mask_predictions_equal_the_library(export_model, architecture, mask):
    directory, pipeline = export_model(architecture, "AutoModelForMaskedLM")
    texts = [f"{TEXTS[2]} {mask}.", f"{mask} ab, {mask} ca", TEXTS[0]]
    library = load_library_pipeline("fill-mask", directory)
    one_mask, two_masks, no_mask = pipeline.predict(texts)
    actual = [one_mask["predictions"], *two_masks["predictions"]]
    for predictions, expected in zip(actual, [library(texts[0]), *library(texts[1])], strict=True):
        assert predictions == [row | {"score": pytest.approx(row["score"], abs=1e-5)} for row in expected]
    assert mask in dict(one_mask["tags"])
    assert no_mask["predictions"] == []


def assert_entities_equal(entities, library_entities, text):
    assert library_entities
    assert entities == [
        {
            "text": text[entity["start"] : entity["end"]],
            "label": entity["entity_group"],
            "start": entity["start"],
            "end": entity["end"],
            "score": pytest.approx(entity["score"], abs=1e-5),
        }
        for entity in library_entities
    ]


@pytest.mark.filterwarnings("ignore:Tokenizer does not support real words")
@pytest.mark.parametrize("architecture", ["bert", "roberta", "albert"])
def test_entities_equal_the_library_over_overlapping_windows(export_model, architecture):
    tokenizer = create_tokenizer(TOKENIZER_KINDS[architecture], padding_side="right")
    directory, pipeline = export_model(architecture, TAGGER, tokenizer, id2label=TAGS, type_vocab_size=3)
    library = load_library_pipeline("token-classification", directory, aggregation_strategy="first", stride=OVERLAP)
    texts = [*TEXTS[1:4], make_text(120, 5)]
    for text, response in zip(texts, pipeline.predict(texts)):
        assert_entities_equal(response["entities"], library(text), text)
        assert "".join(word for word, _ in response["tags"]).replace(" ", "") == "".join(text.split())
        assert "truncated" not in response
    words = TEXTS[3].split()
    [response] = pipeline.predict([{"words": words}])
    assert_entities_equal(response["entities"], library(words, is_split_into_words=True)[0], TEXTS[3])
    assert [word for word, _ in response["tags"]] == words


def test_word_has_the_tag_of_its_first_token(export_model):
    directory, pipeline = export_model("bert", TAGGER, id2label=TAGS)
    words = ["abca,", "", "你", "da", "ebfa"]
    [output] = run_transformers(directory, TAGGER, [words], is_split_into_words=True)
    first_tags = [TAGS[index] for index in output.logits[0, [1, 4, 5, 6]].argmax(-1).tolist()]
    [response] = pipeline.predict([{"words": words}])
    assert [tag for _, tag in response["tags"]] == [first_tags[0], "O", *first_tags[1:]]


def find_answer_by_loop(directory, question, context):
    """Return (score, start, end) of the best span in the tokenizer's own overflow windows."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(directory)
    options = {"truncation": "only_second", "stride": OVERLAP, "return_overflowing_tokens": True}
    windows, spans = tokenizer(question, context, **options), []
    for index, window in enumerate(windows.encodings):
        with torch.no_grad():
            output = model(**{name: torch.tensor([windows[name][index]]) for name in tokenizer.model_input_names})
        candidates = [0] + [position for position, text in enumerate(window.sequence_ids) if text == 1]
        starts, ends = (output[name][0, candidates].softmax(-1).tolist() for name in ("start_logits", "end_logits"))
        offsets = [window.offsets[position] for position in candidates]
        for start in range(1, len(candidates)):
            for end in range(start, min(start + 30, len(candidates))):
                spans.append((starts[start] * ends[end], offsets[start][0], offsets[end][1]))
    return max(spans)


@pytest.mark.parametrize("architecture", ["bert", "roberta"])
def test_answer_is_the_best_span_of_all_windows(export_model, architecture):
    directory, pipeline = export_model(architecture, "AutoModelForQuestionAnswering")
    pairs = [("ab ca da", context) for context in (*TEXTS[:4], make_text(100, 6))]
    for (question, context), response in zip(pairs, pipeline.predict(pairs)):
        score, start, end = find_answer_by_loop(directory, question, context)
        assert response == {
            "answer": context[start:end],
            "start": start,
            "end": end,
            "score": pytest.approx(score, 1e-4),
        }
    assert pipeline.predict([(TEXTS[3], TEXTS[3])])[0]["truncated"]
    with pytest.raises(RequestError, match=r"rows\[1\] has no context"):
        pipeline.predict([pairs[0], "ab"])
    with pytest.raises(RequestError, match=r"rows\[0\] has an empty context"):
        pipeline.predict([("ab", "")])


def test_question_answering_window_defaults_to_the_training_length(export_model):
    tokenizer = create_tokenizer("word_piece", model_max_length=512)
    _, pipeline = export_model("bert", "AutoModelForQuestionAnswering", tokenizer, max_position_embeddings=512)
    assert Pipeline(pipeline.directory).max_length == 384
    assert Pipeline(pipeline.directory, PipelineOptions(max_tokens=500)).max_length == 500


def test_next_token_follows_the_unstripped_text(export_model):
    tokenizer = create_tokenizer("byte_level")
    directory, pipeline = export_model("llama", "AutoModelForCausalLM", tokenizer)
    outputs = run_transformers(directory, "AutoModelForCausalLM", TEXTS[:3])
    expected = [tokenizer.decode(output.logits[0, -1].argmax(), skip_special_tokens=True) for output in outputs]
    assert [response["next_token"] for response in pipeline.predict(TEXTS[:3])] == expected


def test_base_model_is_mean_pooled_over_unpadded_tokens_at_any_fixed_size(export_model):
    directory, pipeline = export_model("bert", "AutoModel")
    outputs = run_transformers(directory, "AutoModel", [f"fa {text}" for text in TEXTS], truncation=True, max_length=32)
    expected = [output.last_hidden_state[0].mean(0).numpy() for output in outputs]
    responses = pipeline.predict(TEXTS, prompts=("fa ",), fixed_batch_size=3, fixed_length=32)
    np.testing.assert_allclose([response["embedding"] for response in responses], expected, atol=1e-5)


def test_invalid_request_is_refused_with_its_index_and_cause(export_model):
    directory = export_model("bert", TAGGER)[1].directory
    causes = {
        "is a chat": [{"role": "user", "content": "ab"}],
        "is a pair": ("ab", "ca"),
        "is not valid Unicode": "ab\udcff",
    }
    for cause, row in causes.items():
        with pytest.raises(RequestError, match=rf"rows\[1\] {cause}"):
            Pipeline(directory).preprocess(map(parse_row, ["ab", row]))
    with pytest.raises(RequestError, match="fits only the special tokens"):
        Pipeline(directory, PipelineOptions(max_tokens=2)).preprocess([parse_row("ab")])


@pytest.mark.parametrize("row", [None, 3, [], ["a", "b", "c"], ["a", 1], [{"content": "a"}], {"text": "a"}, b"a"])
def test_parse_row_refuses_an_unknown_structure(row):
    with pytest.raises(RequestError):
        parse_row(row)


def test_tokenizer_without_tokenizer_json_gives_tags_of_words(export_model, tmp_path):
    from transformers import EsmTokenizer

    (tmp_path / "vocab.txt").write_text("\n".join(["<cls>", "<pad>", "<eos>", "<unk>", *"abcdef", "<mask>"]))
    directory, pipeline = export_model("bert", TAGGER, EsmTokenizer(str(tmp_path / "vocab.txt")), id2label=TAGS)
    [output] = run_transformers(directory, TAGGER, [" abc d  ef "])
    tags = [TAGS[index] for index in output.logits[0, [1, 4, 5]].argmax(-1).tolist()]
    expected = [list(pair) for pair in zip(["abc", "d", "ef"], tags)]
    assert not (pipeline.directory / "tokenizer.json").exists()
    assert pipeline.predict([" abc d  ef "])[0]["tags"] == expected
    assert pipeline.predict([{"words": ["abc", "d", "ef"]}])[0]["tags"] == expected
