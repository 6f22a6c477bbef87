"""The model class, inputs and weights that are selected when only a checkpoint is specified, and their plans."""

import contextlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
import yaml

import benchmark
from benchmark.deploy.plan import deployment, writer
from exporters.models import checkpoint, loading
from exporters.spec import ModelSpec, Shape

ENGINES = ["onnxruntime", "torch"]
CLASSIFIER = "AutoModelForSequenceClassification"
TEXT_PAIRS = [("who wrote it", "it was written by a poet long ago"), ("a", "b"), ("how far is the sea", "two miles")]


@pytest.fixture(autouse=True)
def _share_workers(monkeypatch, workers):
    for module in (writer, deployment):
        monkeypatch.setattr(module, "WorkerManager", lambda: contextlib.nullcontext(workers))


def create_plan(frame, engine="onnxruntime"):
    """Write plan.yaml from the rows of engine, and load it."""
    assert set(frame.status) == {"ok"}, list(frame.reason)
    benchmark.recommend(frame[frame.engine == engine], plan="plan.yaml")
    return benchmark.load_plan("plan.yaml")


def copy_with_character_tokenizer(source, destination, **tokenizer_options):
    """Copy a checkpoint, add a WordPiece tokenizer of single letters, and return the tokenizer."""
    shutil.copytree(source, destination)
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefghijklmnopqrstuvwxyz"]
    tokens += [f"##{letter}" for letter in tokens[5:]]
    vocabulary = {token: token_id for token_id, token in enumerate(tokens)}
    tokenizer = transformers.BertTokenizer(vocab=vocabulary, **tokenizer_options)
    tokenizer.save_pretrained(destination)
    return tokenizer


def copy_without_weights(source, destination, should_remove):
    shutil.copytree(source, destination)
    weights_path = destination / "model.safetensors"
    tensors = safetensors.torch.load_file(weights_path)
    safetensors.torch.save_file(
        {name: value for name, value in tensors.items() if not should_remove(name)}, weights_path
    )
    return str(destination)


def run_reference_model(model, inputs):
    with torch.no_grad():
        return model.eval()(**{name: torch.tensor(value) for name, value in inputs.items()})


def save_adapter(base_directory, output_directory, model_class, task_type, target_module, **config_overrides):
    """Save a LoRA adapter with random weights, and return the PEFT model."""
    import peft

    torch.manual_seed(1)
    base_model = getattr(transformers, model_class).from_pretrained(base_directory, **config_overrides)
    config = peft.LoraConfig(
        task_type=task_type, target_modules=[target_module], init_lora_weights=False, lora_alpha=32
    )
    peft_model = peft.get_peft_model(base_model, config)
    peft_model.save_pretrained(output_directory)
    return peft_model


@pytest.mark.slow
def test_reranker_plan_matches_transformers_on_padded_pairs(run_command, onnx_dir):
    model_name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    exit_code, _, _ = run_command("-m", model_name, "-e", *ENGINES, "-s", 64, "-t", 2, "-n", 1, "--onnx_dir", onnx_dir)
    assert exit_code == 0
    frame = benchmark.load("csv")
    assert set(frame.model_class) == {CLASSIFIER}
    assert set(frame.inputs) == {3}
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)
    reference_model = transformers.AutoModelForSequenceClassification.from_pretrained(model_name)
    plan = create_plan(frame)
    for pair in TEXT_PAIRS:
        inputs = tokenizer(*pair, padding="max_length", max_length=64, return_tensors="np")
        expected = run_reference_model(reference_model, inputs).logits
        np.testing.assert_allclose(plan(inputs)["logits"], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("architecture", "saved_class", "expected_class", "expected_input_count"),
    [
        ("bert", "AutoModelForTokenClassification", "AutoModelForTokenClassification", 3),
        ("distilbert", "AutoModelForQuestionAnswering", "AutoModelForQuestionAnswering", 2),
        ("vit", "AutoModelForImageClassification", "AutoModelForImageClassification", 1),
        ("wav2vec2", "AutoModelForCTC", "AutoModelForCTC", 1),
        ("wav2vec2", "AutoModelForAudioClassification", "AutoModelForAudioClassification", 1),
        ("bert", "AutoModelForMaskedLM", "AutoModel", 1),
        ("gpt2", "AutoModelForCausalLM", "AutoModel", 1),
        ("t5", "AutoModelForSeq2SeqLM", "AutoModel", 1),
    ],
)
def test_defaults_use_head_and_all_inputs_for_task_models_but_not_language_models(
    run_benchmark, get_tiny_model, architecture, saved_class, expected_class, expected_input_count
):
    [row] = run_benchmark(get_tiny_model(architecture, saved_class), engines="torch").itertuples()
    assert row.status == "ok"
    assert row.model_class == expected_class
    assert row.inputs == expected_input_count
    assert row.seeded_weights == ""
    assert row.can_generate == (architecture in ("gpt2", "t5"))


def test_explicit_options_and_tokenizer_input_names_override_defaults(run_benchmark, get_tiny_model, working_directory):
    model_directory = get_tiny_model("bert", CLASSIFIER)
    assert run_benchmark(model_directory, engines="torch", model_class="AutoModel").inputs[0] == 1
    assert run_benchmark(model_directory, engines="torch", input_counts=1).model_class[0] == CLASSIFIER
    copy_with_character_tokenizer(
        model_directory, working_directory / "no_token_types", model_input_names=["input_ids", "attention_mask"]
    )
    assert run_benchmark("no_token_types", engines="torch").inputs[0] == 2


@pytest.mark.parametrize(
    ("pooling", "extra_engines"),
    [("mean", []), *(pytest.param(pooling, ["tensorflow"], marks=pytest.mark.slow) for pooling in ("mean", "cls"))],
)
def test_sentence_model_plan_matches_sentence_transformers(
    run_benchmark, get_tiny_model, working_directory, pooling, extra_engines
):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    tokenizer = copy_with_character_tokenizer(get_tiny_model("bert"), working_directory / "encoder")
    layers = [modules.Pooling(32, pooling), modules.Dense(32, 12), modules.Normalize()]
    reference_model = SentenceTransformer(modules=[modules.Transformer("encoder"), *layers], device="cpu")
    reference_model.save("sentences", create_model_card=False)
    engines = [*ENGINES, "torchscript", *extra_engines]
    frame = run_benchmark("sentences", engines=engines, batch_sizes=3, sequence_lengths=32)
    assert set(frame.model_class) == {"SentenceTransformer"}
    assert set(frame.inputs) == {3}
    texts = [second for _, second in TEXT_PAIRS]
    outputs = create_plan(frame)(tokenizer(texts, padding="max_length", max_length=32, return_tensors="np"))
    np.testing.assert_allclose(outputs["sentence_embedding"], reference_model.encode(texts), atol=1e-5)

    reference_model[2].linear.bias.data += 1
    reference_model.save("sentences", create_model_card=False)
    assert run_benchmark("sentences", engines="torch").checkpoint[0] != frame.checkpoint[0]


def test_unsupported_sentence_module_is_rejected_instead_of_dropped(run_benchmark, get_tiny_model, working_directory):
    model_directory = shutil.copytree(get_tiny_model("bert"), working_directory / "custom")
    module_types = ["sentence_transformers.models.Transformer", "custom_code.Pooling"]
    modules = [{"type": module_type, "path": ""} for module_type in module_types]
    (model_directory / "modules.json").write_text(json.dumps(modules))
    assert "custom_code.Pooling is not supported" in run_benchmark("custom", engines="torch").reason[0]
    assert run_benchmark("custom", engines="torch", model_class="AutoModel").status[0] == "ok"


def test_resolve_model_downloads_sentence_modules_missing_from_cached_snapshot(tmp_path):
    """Another program may have cached only some of the model's files."""
    from huggingface_hub import snapshot_download

    model_name, hub = "sentence-transformers/all-MiniLM-L6-v2", checkpoint.HubOptions(str(tmp_path))
    snapshot_download(model_name, allow_patterns=["config.json", "vocab.txt"], cache_dir=tmp_path)
    model_directory, _ = checkpoint.resolve_model(model_name, hub, False, tmp_path)
    assert (model_directory / "1_Pooling" / "config.json").is_file()


@pytest.mark.parametrize("has_base_weights", [False, True])
def test_adapter_is_merged_into_base_model(run_benchmark, get_tiny_model, working_directory, has_base_weights):
    base_directory = get_tiny_model("bert")
    if has_base_weights:
        shutil.copytree(base_directory, working_directory / "tuned")
    peft_model = save_adapter(base_directory, working_directory / "tuned", "AutoModel", None, "query")
    frame = run_benchmark("tuned", engines=ENGINES)
    assert frame.adapter.all()
    inputs = {"input_ids": np.arange(5, 13)[None]}
    merged_output = run_reference_model(peft_model, inputs).last_hidden_state
    np.testing.assert_allclose(create_plan(frame)(inputs)["last_hidden_state"], merged_output, atol=1e-4)
    if has_base_weights:  # A plan written before adapters were merged has no "adapter" key.
        plan_document = yaml.safe_load(Path("plan.yaml").read_text())
        del plan_document["choices"][0]["model"]["adapter"]
        Path("plan.yaml").write_text(yaml.safe_dump(plan_document))
        base_model = transformers.AutoModel.from_pretrained(base_directory)
        base_output = run_reference_model(base_model, inputs).last_hidden_state
        assert (base_output - merged_output).abs().max() > 0.01
        actual = benchmark.load_plan("plan.yaml")(inputs)["last_hidden_state"]
        np.testing.assert_allclose(actual, base_output, atol=1e-4)


def test_classification_head_is_loaded_from_adapter(run_benchmark, get_tiny_model):
    peft_model = save_adapter(get_tiny_model("bert"), "tuned", CLASSIFIER, "SEQ_CLS", "value", num_labels=5)
    frame = run_benchmark("tuned")
    assert frame.model_class[0] == CLASSIFIER
    assert frame.seeded_weights[0] == ""
    inputs = {"input_ids": np.arange(5, 13)[None], "attention_mask": np.ones((1, 8), int)}
    inputs["token_type_ids"] = inputs["input_ids"] % 2
    expected = run_reference_model(peft_model, inputs).logits
    np.testing.assert_allclose(create_plan(frame)(inputs)["logits"], expected, atol=1e-4)


def test_causal_lm_adapter_is_merged_into_model_without_head(get_tiny_model, tmp_path):
    base_directory = get_tiny_model("llama", "AutoModelForCausalLM")
    peft_model = save_adapter(base_directory, tmp_path, "AutoModelForCausalLM", "CAUSAL_LM", "v_proj")
    wrapper = loading.load_model(ModelSpec("m", base_directory, "", adapter=True, adapter_directory=str(tmp_path)))
    inputs = wrapper.make_inputs(Shape(2, 8))
    expected = run_reference_model(peft_model.base_model.model.model, inputs).last_hidden_state
    np.testing.assert_allclose(wrapper.compute_outputs(inputs)["last_hidden_state"], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("config_overrides", "expected_reason"),
    [
        ({"base_model_name_or_path": "./absent"}, "its base model is missing: there is no directory ./absent"),
        ({"target_modules": ["key"]}, "its adapter lacks"),
        ({"layers_to_transform": [0]}, "which matches no parameter of the base model"),
    ],
)
def test_run_fails_when_adapter_does_not_match_base_model(
    run_benchmark, get_tiny_model, working_directory, config_overrides, expected_reason
):
    save_adapter(get_tiny_model("bert"), working_directory / "tuned", "AutoModel", None, "query")
    config_path = working_directory / "tuned" / "adapter_config.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | config_overrides))
    [row] = run_benchmark("tuned", engines="torch").itertuples()
    assert row.status == "failed"
    assert expected_reason in row.reason


@pytest.mark.parametrize(
    ("options", "seeded_name"), [({"model_class": CLASSIFIER}, "classifier."), ({"force_num_layers": 3}, "layer.2.")]
)
def test_seeded_weights_are_reported_and_never_recommended(
    run_benchmark, run_command, get_tiny_model, working_directory, options, seeded_name
):
    [row] = run_benchmark(get_tiny_model("bert"), engines="torch", **options).itertuples()
    assert row.status == "ok"
    assert seeded_name in row.seeded_weights
    exit_code, stdout, stderr = run_command("recommend", "csv", "--plan", "plan.yaml")
    assert exit_code
    assert "which are random" in stdout + stderr
    assert not (working_directory / "plan.yaml").exists()


def test_seeded_pooler_is_timed_but_omitted_from_plan_outputs(run_benchmark, get_tiny_model):
    frame = run_benchmark(get_tiny_model("roberta", "AutoModelForMaskedLM"))
    assert frame.seeded_weights[0] == ""
    assert list(create_plan(frame)(input_ids=np.full((1, 8), 5))) == ["last_hidden_state"]


@pytest.mark.parametrize(
    ("architecture", "missing_suffix"),
    [("bert", "dense.bias"), ("bert", "LayerNorm.weight"), ("llama", "norm.weight"), ("resnet", "running_mean")],
)
def test_run_fails_when_checkpoint_lacks_biases_or_norm_weights(
    run_benchmark, get_tiny_model, working_directory, architecture, missing_suffix
):
    model_directory = copy_without_weights(
        get_tiny_model(architecture), working_directory / "incomplete", lambda name: name.endswith(missing_suffix)
    )
    [row] = run_benchmark(model_directory, engines="torch").itertuples()
    assert row.status == "failed"
    assert "biases or norm weights" in row.reason


def test_run_is_ok_when_checkpoint_lacks_training_only_parameter(run_benchmark, get_tiny_model, working_directory):
    model_directory = copy_without_weights(
        get_tiny_model("wav2vec2"), working_directory / "incomplete", lambda name: name == "masked_spec_embed"
    )
    [row] = run_benchmark(model_directory, engines="torch").itertuples()
    assert row.status == "ok"
    assert row.seeded_weights == ""


def test_recommend_notes_that_decoder_choice_is_not_for_generation(run_benchmark, get_tiny_model):
    decoder, encoder = get_tiny_model("gpt2"), get_tiny_model("bert")
    reasons = benchmark.recommend(run_benchmark([decoder, encoder], engines="torch")).set_index("model_name").reason
    assert "not for generating" in reasons[decoder]
    assert "generating" not in reasons[encoder]


def test_layout_plan_matches_transformers_when_bounding_boxes_are_omitted(run_benchmark, get_tiny_model):
    model_directory = get_tiny_model("layoutlm")
    inputs = {"input_ids": np.arange(5, 13)[None]}
    expected = run_reference_model(transformers.AutoModel.from_pretrained(model_directory), inputs).last_hidden_state
    plan = create_plan(run_benchmark(model_directory))
    np.testing.assert_allclose(plan(inputs)["last_hidden_state"], expected, atol=1e-4)


def test_plan_rejects_inputs_that_are_out_of_range_for_pytorch(run_benchmark, get_tiny_model):
    plan = create_plan(run_benchmark(get_tiny_model("gpt2"), input_counts=2))
    ones = np.ones((1, 8), int)
    for input_ids, mask, message in [
        (-100 * ones, ones, "contains -100"),
        (120 * ones, ones, "0 to 119"),
        (ones, 2 * ones, "0 to 1"),
    ]:
        with pytest.raises(benchmark.UsageError, match=message):
            plan(input_ids=input_ids, attention_mask=mask)
    with pytest.raises(benchmark.UsageError, match="at most 64"):
        plan(input_ids=np.ones((1, 65), int), attention_mask=np.ones((1, 65), int))
