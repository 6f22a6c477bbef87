"""Detect a loaded model's task, and read the settings that decode its outputs."""

from typing import Any

from exporters.models.model_wrapper import ModelWrapper
from exporters.models.sentence_modules import TextPreprocessing
from exporters.pipeline.activations import ACTIVATIONS
from exporters.pipeline.tasks.classification import ClassificationSettings
from exporters.pipeline.tasks.embedding import EmbeddingSettings
from exporters.pipeline.tasks.fill_mask import FillMaskSettings
from exporters.pipeline.tasks.question_answering import QuestionAnsweringSettings
from exporters.pipeline.tasks.token_classification import TokenClassificationSettings
from exporters.spec import CROSS_ENCODER, SENTENCE_TRANSFORMER, Unsupported

CLASSIFIERS = (
    "AutoModelForSequenceClassification",
    "AutoModelForImageClassification",
    "AutoModelForAudioClassification",
    CROSS_ENCODER,
)
TASK_BY_CLASS = {
    "AutoModelForTokenClassification": "token_classification",
    "AutoModelForMaskedLM": "fill_mask",
    "AutoModelForQuestionAnswering": "question_answering",
    "AutoModelForCTC": "ctc",
    "AutoModelForCausalLM": "next_token",
}
TASK_BY_PROBLEM_TYPE = {"multi_label_classification": "multi_label", "regression": "regression"}


def detect_task(wrapper: ModelWrapper) -> str:
    """Return the name of the task that one forward pass performs."""
    model_class = wrapper.spec.model_class
    if model_class in CLASSIFIERS:
        is_score = wrapper.dimensions["logits"][-1] == 1
        return "score" if is_score else TASK_BY_PROBLEM_TYPE.get(wrapper.config.problem_type, "classification")
    if "decoder_input_ids" in wrapper.input_names and model_class != "AutoModelForQuestionAnswering":
        raise Unsupported("an encoder-decoder produces no prediction in one forward pass: add --generate N")
    if model_class in ("AutoModel", SENTENCE_TRANSFORMER) and _find_embedding_output(wrapper):
        return "embedding"
    return TASK_BY_CLASS.get(model_class, "raw")


def read_task_settings(
    wrapper: ModelWrapper, task: str, tokenizer: Any, preprocessing: TextPreprocessing | None
) -> Any:
    """Return the `task_settings` of a task that `detect_task` returned. `tokenizer` is None unless it takes text."""
    match task:
        case "classification" | "multi_label" | "score" | "regression":
            activation = _get_score_activation(wrapper, preprocessing) if task == "score" else "Identity"
            return ClassificationSettings(classes=_get_class_names(wrapper), activation=activation)
        case "embedding":
            truncate_dim = preprocessing.truncate_dim if preprocessing else 0
            return EmbeddingSettings(output_name=_find_embedding_output(wrapper), truncate_dim=truncate_dim or None)
        case "token_classification":
            return TokenClassificationSettings(classes=_get_class_names(wrapper), unknown_token=tokenizer.unk_token_id)
        case "fill_mask":
            return FillMaskSettings(mask_token=tokenizer.mask_token_id, pad_token=tokenizer.pad_token_id)
        case "question_answering":
            return QuestionAnsweringSettings(cls_token=tokenizer.cls_token_id)
    return None


def _get_class_names(wrapper: ModelWrapper) -> list[str]:
    class_count = int(wrapper.dimensions["logits"][-1])
    return [str(wrapper.config.id2label.get(index, f"LABEL_{index}")) for index in range(class_count)]


def _get_score_activation(wrapper: ModelWrapper, preprocessing: TextPreprocessing | None) -> str:
    """Return the activation that `CrossEncoder.predict`, or else transformers' pipeline, applies to a single logit."""
    if not preprocessing:
        return "Identity" if wrapper.config.problem_type == "regression" else "Sigmoid"
    if preprocessing.activation not in ACTIVATIONS:
        raise Unsupported(f"its activation is {preprocessing.activation}; supported: {', '.join(ACTIVATIONS)}")
    return preprocessing.activation


def _find_embedding_output(wrapper: ModelWrapper) -> str:
    """Return the name of the embedding output, or an empty string. A hidden state is later mean-pooled."""
    dimensions = wrapper.dimensions
    if "sentence_embedding" in dimensions:
        return "sentence_embedding"
    if len(dimensions.get("last_hidden_state", ())) == 3:
        return "last_hidden_state"
    return "pooler_output" if "pooler_output" in dimensions else ""
