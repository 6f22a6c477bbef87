"""Model wrappers return what the model's own library returns for each row alone."""

import json
import shutil

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.sentence_transformer import modules

import benchmark
from exporters import steps
from exporters.models import checkpoint, identity, loading, sentence_modules
from exporters.onnx import file_import
from exporters.pipeline_build import build_pipeline
from exporters.spec import CROSS_ENCODER, LANGUAGE_HEADS, PROMPT_MASK, SENTENCE_TRANSFORMER, ModelSpec, Shape
from tests.support import datasets, tiny_models
from tests.support.export_checks import assert_all_ok

CLASSIFIER = "AutoModelForSequenceClassification"
TEXTS = ["aa bb cc dd ee ff gg", "ab", "ba cd ef", "jj ii hh gg"]
PAIRS = [(text, "bb cc") for text in TEXTS]
DECODER_INPUTS = ["input_ids", "attention_mask"]
CHAT_TEMPLATE = "{% for message in messages %}ja {{ message.content }} jb {% endfor %}"


def load_wrapper(directory, model_class=None, input_count=3):
    spec = ModelSpec("model", str(directory), "identity", input_count=input_count)
    model_class = model_class or loading.detect_default_class(spec, LANGUAGE_HEADS)
    return loading.load_model(ModelSpec("model", str(directory), "identity", model_class, input_count=input_count))


def encode_batch(wrapper, *columns):
    tokenizer = transformers.AutoTokenizer.from_pretrained(wrapper.spec.directory)
    return dict(tokenizer(*columns, padding=True, padding_side=wrapper.padding_side, return_tensors="np"))


def save_embedder(source, directory, pooling="mean", include_prompt=True, do_lower_case=False, **options):
    encoder = datasets.copy_with_tokenizer(source, f"{directory}_encoder", do_lower_case=False)
    transformer = modules.Transformer(encoder, max_seq_length=20, do_lower_case=do_lower_case)
    layers = [transformer, modules.Pooling(32, pooling, include_prompt), modules.Normalize()]
    SentenceTransformer(modules=layers, device="cpu", **options).save(str(directory), create_model_card=False)
    return SentenceTransformer(str(directory), device="cpu")


def save_cross_encoder(get_tiny_model, directory, architecture):
    """Save a BERT with pooling and dense modules, or a decoder that scores by the logits of two tokens."""
    torch.manual_seed(0)
    if architecture == "bert":
        encoder = datasets.copy_with_tokenizer(get_tiny_model("bert"), f"{directory}_encoder")
        head = modules.Dense(16, 1, activation_function=torch.nn.Identity(), module_output_name="scores")
        layers = [modules.Transformer(encoder), modules.Pooling(32), modules.Dense(32, 16), modules.LayerNorm(16), head]
    else:
        source = get_tiny_model(architecture, "AutoModelForCausalLM")
        decoder = datasets.copy_with_tokenizer(source, f"{directory}_decoder", model_input_names=DECODER_INPUTS)
        layers = [modules.Transformer(decoder, transformer_task="text-generation"), LogitScore(7, 9)]
    CrossEncoder(modules=layers, device="cpu").save(str(directory), create_model_card=False)
    return CrossEncoder(str(directory), device="cpu")


def save_llava(directory):
    torch.manual_seed(0)
    config = transformers.LlavaConfig(
        vision_config=tiny_models.VIT | {"model_type": "clip_vision_model"},
        text_config=tiny_models.LLAMA | {"model_type": "llama"},
        image_token_index=119,
    )
    transformers.LlavaForConditionalGeneration(config).save_pretrained(directory)
    return str(directory)


def export_decoder_with_cache(directory, onnx_path):
    """Export a Llama with the inputs and outputs of optimum's `text-generation-with-past` task."""
    model = transformers.AutoModelForCausalLM.from_pretrained(directory, attn_implementation="eager")

    class CachedModule(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, input_ids, attention_mask, position_ids, *past):
            cache = transformers.DynamicCache()
            for index in range(2):
                cache.update(past[2 * index], past[2 * index + 1], index)
            is_visible = torch.arange(attention_mask.shape[1]) <= position_ids[:, None, :, None]
            bias = torch.where(is_visible & (attention_mask[:, None, None] > 0), 0.0, -1e9)
            logits = self.model(input_ids, attention_mask=bias, position_ids=position_ids, cache=cache).logits
            return logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))

    suffixes = [f"{index}.{kind}" for index in range(2) for kind in ("key", "value")]
    inputs = {name: {0: "batch_size", 1: "sequence_length"} for name in (*DECODER_INPUTS, "position_ids")}
    inputs["attention_mask"][1] = "past_sequence_length + 1"
    inputs |= {f"past_key_values.{suffix}": {0: "batch_size", 2: "past_sequence_length"} for suffix in suffixes}
    outputs = {"logits": {0: "batch_size", 1: "sequence_length"}}
    outputs |= {f"present.{suffix}": {0: "batch_size", 2: "past_sequence_length + 1"} for suffix in suffixes}
    tensors = [torch.ones(2, length, dtype=torch.int64) for length in (5, 8, 5)]
    tensors += [torch.ones(2, 2, 3, 8) for _ in suffixes]
    options = {"input_names": list(inputs), "output_names": list(outputs), "dynamic_axes": inputs | outputs}
    torch.onnx.export(CachedModule().eval(), tuple(tensors), onnx_path, dynamo=False, opset_version=14, **options)
    return str(onnx_path)


@pytest.mark.parametrize("pad_token", [None, 0, 2], ids=["no_pad_token", "other_pad_token", "pad_token_ends_each_row"])
@pytest.mark.parametrize("architecture", ["llama", "gpt2", "ctrl"])
def test_decoder_classifier_scores_padded_rows_as_it_scores_each_alone(
    get_tiny_model, tmp_path, architecture, pad_token
):
    source = get_tiny_model(architecture, CLASSIFIER, num_labels=1, pad_token_id=pad_token)
    directory = datasets.copy_with_tokenizer(source, tmp_path / "model", model_input_names=DECODER_INPUTS)
    wrapper, model = load_wrapper(directory), transformers.AutoModelForSequenceClassification.from_pretrained(source)
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    expected = [model(**tokenizer(text, return_tensors="pt")).logits[0].tolist() for text in TEXTS]
    inputs = encode_batch(wrapper, TEXTS)
    assert not inputs["attention_mask"].all()
    np.testing.assert_allclose(wrapper.compute_outputs(inputs)["logits"], expected, atol=1e-5)


@pytest.mark.parametrize("architecture", ["bart", "t5"])
def test_encoder_decoder_classifier_accepts_rows_with_different_end_token_counts(get_tiny_model, architecture):
    directory = get_tiny_model(architecture, CLASSIFIER, **tiny_models.IDS)
    wrapper, model = load_wrapper(directory), transformers.AutoModelForSequenceClassification.from_pretrained(directory)
    input_ids = np.array([[0, 7, 2, 2, 8, 2], [0, 9, 2, 1, 1, 1], [0, 9, 2, 7, 1, 1]])
    expected = [model(torch.from_numpy(row[row != 1][None])).logits[0].tolist() for row in input_ids]
    decoder_input_ids = np.insert(input_ids[:, :-1], 0, model.config.decoder_start_token_id, axis=1)
    inputs = {"input_ids": input_ids, "attention_mask": (input_ids != 1) * 1, "decoder_input_ids": decoder_input_ids}
    np.testing.assert_allclose(wrapper.compute_outputs(inputs)["logits"], expected, atol=1e-5)


def test_xlnet_classifier_is_padded_on_the_left_and_takes_its_tokenizers_token_types(get_tiny_model, tmp_path):
    directory = datasets.copy_with_tokenizer(get_tiny_model("xlnet", CLASSIFIER), tmp_path / "model")
    wrapper, model = load_wrapper(directory), transformers.AutoModelForSequenceClassification.from_pretrained(directory)
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    expected = [model(**tokenizer(*pair, return_tensors="pt")).logits[0].tolist() for pair in PAIRS]
    inputs = encode_batch(wrapper, *map(list, zip(*PAIRS)))
    np.testing.assert_allclose(wrapper.compute_outputs(inputs)["logits"], expected, atol=1e-5)


@pytest.mark.parametrize("architecture", ["bert", "llama", "gpt2", "opt"])
def test_cross_encoder_with_modules_returns_logits_of_predict(get_tiny_model, tmp_path, architecture):
    library_model = save_cross_encoder(get_tiny_model, tmp_path / "model", architecture)
    wrapper = load_wrapper(tmp_path / "model")
    assert wrapper.spec.model_class == CROSS_ENCODER
    assert sentence_modules.read_text_preprocessing(wrapper).activation == "Sigmoid"
    logits = wrapper.compute_outputs(encode_batch(wrapper, *map(list, zip(*PAIRS))))["logits"]
    np.testing.assert_allclose(1 / (1 + np.exp(-logits[:, 0])), library_model.predict(PAIRS, batch_size=1), atol=1e-5)


def test_cross_encoder_stored_as_sentence_transformer_still_returns_embeddings(get_tiny_model, tmp_path):
    save_cross_encoder(get_tiny_model, tmp_path / "model", "bert")
    assert load_wrapper(tmp_path / "model", SENTENCE_TRANSFORMER).dimensions["sentence_embedding"] == ["batch_size", 16]


def test_read_text_preprocessing_returns_activation_only_for_classifier_saved_by_cross_encoder(
    get_tiny_model, tmp_path
):
    directory = datasets.copy_with_tokenizer(get_tiny_model("bert", CLASSIFIER, num_labels=1), tmp_path / "classifier")
    assert sentence_modules.read_text_preprocessing(load_wrapper(directory)) is None
    CrossEncoder(directory, activation_fn=torch.nn.Tanh()).save(str(tmp_path / "model"), create_model_card=False)
    wrapper = load_wrapper(tmp_path / "model")
    assert wrapper.spec.model_class == CLASSIFIER
    assert sentence_modules.read_text_preprocessing(wrapper).activation == "Tanh"


def test_read_text_preprocessing_returns_saved_settings(get_tiny_model, tmp_path):
    options = {"prompts": {"query": "aa ", "other": "bb "}, "default_prompt_name": "other", "truncate_dim": 8}
    library_model = save_embedder(get_tiny_model("bert"), tmp_path / "model", do_lower_case=True, **options)
    preprocessing = sentence_modules.read_text_preprocessing(load_wrapper(tmp_path / "model"))
    assert preprocessing.prompts == {"": "bb ", "query": "aa ", "document": ""}
    assert preprocessing.max_tokens == {"": 20, "query": 20, "document": 20}
    assert preprocessing.truncate_dim == 8
    assert preprocessing.chat is None
    assert preprocessing.tokenizer("AB")["input_ids"] == library_model.preprocess(["AB"])["input_ids"][0].tolist()


@pytest.mark.parametrize("is_legacy", [False, True])
def test_read_text_preprocessing_has_chat_only_if_library_applies_template(get_tiny_model, tmp_path, is_legacy):
    source = datasets.copy_with_tokenizer(get_tiny_model("llama"), tmp_path / "source", chat_template=CHAT_TEMPLATE)
    SentenceTransformer(source, device="cpu").save(str(tmp_path / "model"), create_model_card=False)
    if is_legacy:
        (tmp_path / "model" / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": 20}))
    library_model = SentenceTransformer(str(tmp_path / "model"), device="cpu")
    tokens = library_model.tokenizer.convert_ids_to_tokens(library_model.preprocess(["aa"])["input_ids"][0])
    preprocessing = sentence_modules.read_text_preprocessing(load_wrapper(tmp_path / "model"))
    assert (preprocessing.chat is not None) == ("ja" in tokens) == (not is_legacy)


@pytest.mark.parametrize("pooling", modules.Pooling.POOLING_MODES)
def test_pooling_excludes_tokens_in_prompt_mask(get_tiny_model, tmp_path, pooling):
    library_model = save_embedder(get_tiny_model("bert"), tmp_path / "model", pooling, include_prompt=False)
    wrapper = load_wrapper(tmp_path / "model")
    inputs = encode_batch(wrapper, [f"aa bb {text}" for text in TEXTS])
    inputs[PROMPT_MASK] = np.zeros_like(inputs["input_ids"])
    inputs[PROMPT_MASK][:, :3] = 1
    expected = library_model.encode(TEXTS, prompt="aa bb ")
    np.testing.assert_allclose(wrapper.compute_outputs(inputs)["sentence_embedding"], expected, atol=1e-5)


@pytest.mark.parametrize("kind", ["no_pad_token", "cross_encoder", "chat_template", "excluded_prompt"])
def test_pipeline_of_wrapper_passes_parity_check(get_tiny_model, tmp_path, kind):
    directory = tmp_path / "model"
    if kind == "no_pad_token":
        source = get_tiny_model("llama", CLASSIFIER, num_labels=1, pad_token_id=None)
        datasets.copy_with_tokenizer(source, directory, model_input_names=DECODER_INPUTS, padding_side="left")
    elif kind == "cross_encoder":
        save_cross_encoder(get_tiny_model, directory, "bert")
    elif kind == "chat_template":
        options = {"chat_template": CHAT_TEMPLATE, "model_input_names": DECODER_INPUTS}
        source = datasets.copy_with_tokenizer(get_tiny_model("llama"), tmp_path / "source", **options)
        SentenceTransformer(source, device="cpu", prompts={"query": "aa "}).save(
            str(directory), create_model_card=False
        )
    else:
        options = {"prompts": {"query": "aa bb ", "document": "cc "}, "default_prompt_name": "query", "truncate_dim": 8}
        save_embedder(get_tiny_model("bert"), directory, include_prompt=False, **options)
    (tmp_path / "pipeline").mkdir()
    metadata = build_pipeline(tmp_path / "pipeline", load_wrapper(directory).spec, generates=False)
    assert metadata["task"] == ("score" if kind in ("no_pad_token", "cross_encoder") else "embedding")


def test_marian_translation_checkpoint_loads_without_head(get_tiny_model):
    directory = get_tiny_model("marian", "AutoModelForSeq2SeqLM")
    wrapper = load_wrapper(directory, "AutoModel")
    inputs = wrapper.make_inputs(Shape(2, 7))
    model = transformers.MarianMTModel.from_pretrained(directory).model
    expected = model(**{name: torch.from_numpy(value) for name, value in inputs.items()}).last_hidden_state
    assert wrapper.missing_weights == []
    np.testing.assert_allclose(wrapper.compute_outputs(inputs)["last_hidden_state"], expected.detach(), atol=1e-5)


def test_resolve_model_downloads_sentencepiece_models_and_chat_templates(tmp_path, monkeypatch):
    from huggingface_hub.utils import filter_repo_objects

    filenames, snapshot = ["config.json", "source.spm", "chat_template.jinja"], tmp_path / "snapshot"
    snapshot.mkdir()

    def download_snapshot(name, allow_patterns, **_):
        for filename in filter_repo_objects(filenames, allow_patterns=allow_patterns):
            (snapshot / filename).touch()
        return snapshot

    monkeypatch.setattr("huggingface_hub.snapshot_download", download_snapshot)
    checkpoint.resolve_model("owner/model", checkpoint.HubOptions(str(tmp_path)), False, tmp_path)
    assert {file.name for file in snapshot.iterdir()} == set(filenames)


def test_chat_template_changes_cache_key_but_not_identity_that_plans_store(get_tiny_model, tmp_path):
    directory = shutil.copytree(get_tiny_model("llama"), tmp_path / "model")
    spec = ModelSpec("model", str(directory), identity.compute_content_hash(directory, True, tmp_path))
    original_key = steps.make_description_step(spec).key
    (directory / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    assert identity.compute_content_hash(directory, True, tmp_path) == spec.identity
    assert steps.make_description_step(spec).key != original_key


def test_llava_inputs_have_one_token_per_image_feature_before_text(tmp_path):
    wrapper = load_wrapper(save_llava(tmp_path))
    inputs = wrapper.make_inputs(Shape(3, 12), padded=True)
    assert (inputs["input_ids"] == 119).sum(1).tolist() == [16] * 3
    assert wrapper.compute_outputs(inputs)["logits"].shape == (3, 16 + 12, 120)
    assert wrapper.dimensions["logits"] == ["batch_size", "sequence_length", 120]


def test_imported_decoder_with_cache_inputs_matches_checkpoint(get_tiny_model, tmp_path):
    directory = get_tiny_model("llama", "AutoModelForCausalLM")
    onnx_path = export_decoder_with_cache(directory, tmp_path / "decoder.onnx")
    spec = ModelSpec("model", directory, "identity", "AutoModelForCausalLM", input_count=2, graph=onnx_path)
    (tmp_path / "imported").mkdir()
    metadata = file_import.import_model(tmp_path / "imported", spec)
    wrapper = loading.load_model(spec.reference_spec)
    inputs = wrapper.make_inputs(Shape(3, 7))
    [logits] = onnxruntime.InferenceSession(tmp_path / "imported" / metadata["file"]).run(["logits"], inputs)
    assert metadata["columns"]["graph_changes"] == "makes position_ids, an empty KV cache"
    np.testing.assert_allclose(logits, wrapper.compute_outputs(inputs)["logits"], atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", ["classifier", "bart", "cross_encoder", "decoder_cross_encoder", "prompt_mask", "llava"]
)
def test_wrapper_runs_on_exporting_engines(run_benchmark, get_tiny_model, working_directory, kind):
    directory = working_directory / "model"
    if kind == "classifier":
        directory = get_tiny_model("qwen2", CLASSIFIER, num_labels=1, pad_token_id=None)
    elif kind == "bart":
        directory = get_tiny_model("bart", CLASSIFIER)
    elif kind == "llava":
        save_llava(directory)
    elif kind == "prompt_mask":
        save_embedder(get_tiny_model("bert"), directory, include_prompt=False)
    else:
        save_cross_encoder(get_tiny_model, directory, "bert" if kind == "cross_encoder" else "llama")
    engines = ["onnxruntime", "torch", "torchscript", "tensorflow"]
    frame = run_benchmark(str(directory), engines=engines, batch_sizes=3, sequence_lengths=12)
    assert_all_ok(frame)
    assert frame.attention_fused[0] == frame.attention_expected[0]


@pytest.mark.slow
def test_decoder_with_cache_inputs_is_checked_against_reference(run_benchmark, get_tiny_model, working_directory):
    directory = get_tiny_model("llama", "AutoModelForCausalLM")
    onnx_path = export_decoder_with_cache(directory, working_directory / "decoder.onnx")
    assert_all_ok(run_benchmark(onnx_path, reference=directory, batch_sizes=[1, 3], precision=["fp32", "int8"]))


@pytest.mark.slow
def test_plan_called_without_prompt_mask_pools_every_token(run_benchmark, get_tiny_model, working_directory):
    library_model = save_embedder(get_tiny_model("bert"), working_directory / "model", include_prompt=False)
    benchmark.recommend(run_benchmark("model"), plan="plan.yaml")
    outputs = benchmark.load_plan("plan.yaml")(library_model.tokenizer(TEXTS, padding=True, return_tensors="np"))
    np.testing.assert_allclose(outputs["sentence_embedding"], library_model.encode(TEXTS), atol=1e-5)
