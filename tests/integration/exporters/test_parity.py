"""The parity check accepts a correct pipeline, and names the stage of each planted mistake."""

import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from exporters.generation.attention import DecodeStep, LocalMask
from exporters.models.loading import load_model
from exporters.models.pipeline_export import write_pipeline
from exporters.parity.check import MODEL, POSTPROCESSING, PREPROCESSING, check_parity
from exporters.pipeline import prompt_encoder, truncation
from exporters.pipeline.pipeline import Pipeline
from exporters.pipeline.tasks import classification
from exporters.spec import SENTENCE_TRANSFORMER, ModelError, ModelSpec
from tests.support import datasets
from tests.support.generative_models import CHAT_TEMPLATE, save_generative_model
from tests.support.speech_models import save_whisper
from tests.support.text_pipelines import create_tokenizer, save_text_model
from tests.support.tiny_models import save_model

CLASSIFIER, TAGGER = "AutoModelForSequenceClassification", "AutoModelForTokenClassification"
GENERATOR = "AutoModelForCausalLM"
TAGS = dict(enumerate(["O", "B-PER", "I-PER"]))


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    """The directory of a checkpoint for each model class."""
    root, tokenizer = tmp_path_factory.mktemp("parity"), create_tokenizer("word_piece")
    generation_config = {"repetition_penalty": 5.0, "suppress_tokens": list(range(100, 259))}
    return {
        "AutoModel": save_text_model(root / "encoder", "bert", "AutoModel", tokenizer),
        CLASSIFIER: save_text_model(root / "classifier", "bert", CLASSIFIER, tokenizer),
        TAGGER: save_text_model(root / "tagger", "bert", TAGGER, tokenizer, id2label=TAGS),
        GENERATOR: str(
            save_generative_model(
                "mistral",
                root / "chat",
                generation_config,
                CHAT_TEMPLATE,
                max_position_embeddings=256,
                sliding_window=80,
            )
        ),
    }


@pytest.fixture
def export_pipeline(tmp_path, caplog):
    """Return a function that gives a checkpoint's wrapper and pipeline. The check must omit none of its requests."""

    def export(directory, model_class, generates=False, **spec_fields):
        wrapper = load_model(ModelSpec("tiny", str(directory), "id", model_class, input_count=3, **spec_fields))
        write_pipeline(tmp_path / "pipeline", wrapper, generates)
        return wrapper, Pipeline(tmp_path / "pipeline")

    yield export
    assert [record.message for record in caplog.get_records("call") if record.name.startswith("exporters")] == []


def strip_prompts(pipeline, monkeypatch):
    monkeypatch.setattr(prompt_encoder, "get_texts", lambda request: tuple(map(str.strip, request.sources)))


def drop_token_types(pipeline, monkeypatch):
    pipeline.settings["encoder"]["has_token_types"] = False


def truncate_wrong_side(pipeline, monkeypatch):
    pipeline.settings["encoder"]["truncation_side"] = "left"


def remove_window_overlap(pipeline, monkeypatch):
    monkeypatch.setattr(truncation, "get_overlap", lambda *_: 0)


def pad_wrong_side(pipeline, monkeypatch):
    pipeline.settings["padding_side"] = "left"


def attend_to_padding(pipeline, monkeypatch):
    collate = Pipeline.collate

    def collate_without_mask(*arguments):
        inputs = collate(*arguments)
        return inputs | {"attention_mask": np.ones_like(inputs["input_ids"])}

    monkeypatch.setattr(Pipeline, "collate", collate_without_mask)


def ignore_sliding_window(pipeline, monkeypatch):
    get_mask = DecodeStep.get_mask
    monkeypatch.setattr(DecodeStep, "get_mask", lambda step, key_count, _: get_mask(step, key_count, LocalMask()))


def replace_softmax_with_sigmoid(pipeline, monkeypatch):
    monkeypatch.setattr(classification, "compute_softmax", lambda logits: 1 / (1 + np.exp(-logits)))


def reverse_classes(pipeline, monkeypatch):
    pipeline.settings["task_settings"]["classes"].reverse()


def omit_truncated_key(pipeline, monkeypatch):
    monkeypatch.setattr(Pipeline, "postprocess", lambda self, *arguments: self.task.postprocess(*arguments))


def ignore_generation_config(pipeline, monkeypatch):
    pipeline.settings["task_settings"]["rules"].clear()


@pytest.mark.parametrize(
    ("model_class", "plant_mistake", "expected_stage"),
    [
        (GENERATOR, strip_prompts, PREPROCESSING),
        (CLASSIFIER, drop_token_types, PREPROCESSING),
        (CLASSIFIER, truncate_wrong_side, PREPROCESSING),
        (TAGGER, remove_window_overlap, PREPROCESSING),
        (CLASSIFIER, pad_wrong_side, MODEL),
        (TAGGER, attend_to_padding, MODEL),
        (GENERATOR, ignore_sliding_window, MODEL),
        (CLASSIFIER, replace_softmax_with_sigmoid, POSTPROCESSING),
        (TAGGER, reverse_classes, POSTPROCESSING),
        (CLASSIFIER, omit_truncated_key, POSTPROCESSING),
        (GENERATOR, ignore_generation_config, POSTPROCESSING),
    ],
)
def test_planted_mistake_is_refused_with_its_stage(
    checkpoints, export_pipeline, monkeypatch, model_class, plant_mistake, expected_stage
):
    wrapper, pipeline = export_pipeline(checkpoints[model_class], model_class, model_class == GENERATOR)
    plant_mistake(pipeline, monkeypatch)
    with pytest.raises(ModelError, match=f"differs from transformers in {expected_stage}: for a "):
        check_parity(wrapper, pipeline)


def test_change_to_wrapper_config_is_refused(checkpoints, export_pipeline):
    wrapper, pipeline = export_pipeline(checkpoints[CLASSIFIER], CLASSIFIER)
    wrapper.config.is_decoder = True
    with pytest.raises(ModelError, match=f"in {MODEL}: "):
        check_parity(wrapper, pipeline)


@pytest.mark.parametrize("model_class", [CLASSIFIER, TAGGER, GENERATOR])
@pytest.mark.parametrize("spec_fields", [{}, {"random_weights": True}, {"layers": 3}])
def test_correct_pipeline_is_accepted(checkpoints, export_pipeline, model_class, spec_fields):
    check_parity(*export_pipeline(checkpoints[model_class], model_class, model_class == GENERATOR, **spec_fields))


@pytest.mark.parametrize("model_class", ["AutoModel", "AutoModelForMaskedLM", "AutoModelForQuestionAnswering"])
def test_seeded_head_is_accepted(checkpoints, export_pipeline, model_class):
    check_parity(*export_pipeline(checkpoints[CLASSIFIER], model_class))


@pytest.mark.parametrize(("model_class", "head_name"), [(TAGGER, "classifier"), (GENERATOR, "lm_head")])
def test_near_ties_are_accepted(checkpoints, export_pipeline, tmp_path, model_class, head_name):
    """Every logit is within rounding error of every other, so batching changes the argmax."""
    import torch
    import transformers

    directory = tmp_path / "tied"
    model = getattr(transformers, model_class).from_pretrained(checkpoints[model_class])
    for parameter in getattr(model, head_name).parameters():
        parameter.data = parameter[:1] + 3e-8 * torch.randn(parameter.shape, generator=torch.manual_seed(0))
    model.save_pretrained(directory)
    transformers.AutoTokenizer.from_pretrained(checkpoints[model_class]).save_pretrained(directory)
    check_parity(*export_pipeline(directory, model_class, model_class == GENERATOR))


@pytest.mark.parametrize(
    ("model_class", "task_type", "config_overrides"),
    [(GENERATOR, "CAUSAL_LM", {}), (CLASSIFIER, "SEQ_CLS", {"num_labels": 3})],
)
def test_adapter_is_accepted(checkpoints, export_pipeline, tmp_path, model_class, task_type, config_overrides):
    import peft
    import transformers

    model = getattr(transformers, model_class).from_pretrained(checkpoints[GENERATOR], **config_overrides)
    config = peft.LoraConfig(task_type=task_type, init_lora_weights=False)
    peft.get_peft_model(model, config).save_pretrained(tmp_path / "adapter")
    spec_fields = {"adapter": True, "adapter_directory": str(tmp_path / "adapter")}
    check_parity(*export_pipeline(checkpoints[GENERATOR], model_class, model_class == GENERATOR, **spec_fields))


@pytest.mark.parametrize("spec_fields", [{}, {"random_weights": True}, {"layers": 3}, {"adapter": True}])
def test_sentence_model_is_accepted_until_its_prompt_is_lost(checkpoints, export_pipeline, tmp_path, spec_fields):
    import peft
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(checkpoints["AutoModel"], device="cpu", prompts={"query": "aa "}, truncate_dim=8)
    if "adapter" in spec_fields:
        model.add_adapter(peft.LoraConfig(target_modules=["query"], init_lora_weights=False))
        spec_fields = spec_fields | {"adapter_directory": str(tmp_path / "model")}
    model.save(str(tmp_path / "model"), create_model_card=False)
    directory = checkpoints["AutoModel"] if "adapter" in spec_fields else tmp_path / "model"
    wrapper, pipeline = export_pipeline(directory, SENTENCE_TRANSFORMER, **spec_fields)
    check_parity(wrapper, pipeline)

    pipeline.settings["encoder"]["prompts"].clear()
    with pytest.raises(ModelError, match=f"from sentence-transformers in {PREPROCESSING}: for a query"):
        check_parity(wrapper, pipeline)


def test_cross_encoder_with_activation_in_its_config_is_accepted_each_time(export_pipeline, tmp_path):
    overrides = {"num_labels": 1, "sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}
    directory = save_text_model(tmp_path / "model", "bert", CLASSIFIER, create_tokenizer("word_piece"), **overrides)
    wrapper, pipeline = export_pipeline(directory, CLASSIFIER)
    check_parity(wrapper, pipeline)

    write_pipeline(pipeline.directory, wrapper, generates=False)
    check_parity(wrapper, Pipeline(pipeline.directory))


def test_whisper_is_accepted_until_its_task_token_is_wrong(export_pipeline, tmp_path):
    directory = save_whisper(tmp_path / "whisper")
    wrapper, pipeline = export_pipeline(directory, "AutoModelForSpeechSeq2Seq", generates=True)
    check_parity(wrapper, pipeline)

    pipeline.settings["task_settings"]["prefix_tokens"][1] -= 1
    with pytest.raises(ModelError, match=f"in {MODEL}: "):
        check_parity(wrapper, pipeline)


@pytest.mark.parametrize(
    ("architecture", "model_class", "settings"),
    [
        ("vit", "AutoModelForImageClassification", {"image_processor_type": "ViTImageProcessor", "size": 32}),
        ("resnet", "AutoModel", {"image_processor_type": "ViTImageProcessor", "size": 32}),
        ("wav2vec2", "AutoModelForAudioClassification", {"feature_extractor_type": "Wav2Vec2FeatureExtractor"}),
    ],
)
def test_media_pipeline_is_accepted(export_pipeline, tmp_path, architecture, model_class, settings):
    directory = save_model(architecture, tmp_path / "model", model_class)
    (directory / "preprocessor_config.json").write_text(json.dumps(settings))
    check_parity(*export_pipeline(directory, model_class))


def test_tokenizer_without_length_limit_is_accepted(get_tiny_model, export_pipeline, tmp_path):
    directory = datasets.copy_with_tokenizer(get_tiny_model("roberta", CLASSIFIER), tmp_path / "model")
    check_parity(*export_pipeline(directory, CLASSIFIER))


def test_onnx_file_is_checked_only_if_it_has_a_checkpoint(checkpoints, export_pipeline):
    wrapper, pipeline = export_pipeline(checkpoints[CLASSIFIER], CLASSIFIER)
    pipeline.settings["task_settings"]["classes"].reverse()
    graph_spec = replace(wrapper.spec, graph="model.onnx", graph_identity="hash")
    check_parity(SimpleNamespace(spec=replace(graph_spec, identity="")), pipeline)
    with pytest.raises(ModelError, match=f"in {POSTPROCESSING}: "):
        check_parity(SimpleNamespace(spec=graph_spec), pipeline)
