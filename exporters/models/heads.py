"""Select the default transformers class and input count for a checkpoint."""

from pathlib import Path
from typing import Any

import transformers
from transformers.models.auto import modeling_auto

from exporters.models.layout import has_tokenizer
from exporters.models.signature import load_tokenizer
from exporters.spec import SENTENCE_CLASSES, SENTENCE_TRANSFORMER, TEXT_INPUT_NAMES, ModelSpec

TASK_HEAD_MAPPINGS = {
    "AutoModelForSequenceClassification": "SEQUENCE_CLASSIFICATION",
    "AutoModelForTokenClassification": "TOKEN_CLASSIFICATION",
    "AutoModelForQuestionAnswering": "QUESTION_ANSWERING",
    "AutoModelForDocumentQuestionAnswering": "DOCUMENT_QUESTION_ANSWERING",
    "AutoModelForVisualQuestionAnswering": "VISUAL_QUESTION_ANSWERING",
    "AutoModelForMultipleChoice": "MULTIPLE_CHOICE",
    "AutoModelForNextSentencePrediction": "NEXT_SENTENCE_PREDICTION",
    "AutoModelForImageClassification": "IMAGE_CLASSIFICATION",
    "AutoModelForSemanticSegmentation": "SEMANTIC_SEGMENTATION",
    "AutoModelForDepthEstimation": "DEPTH_ESTIMATION",
    "AutoModelForObjectDetection": "OBJECT_DETECTION",
    "AutoModelForAudioClassification": "AUDIO_CLASSIFICATION",
    "AutoModelForAudioFrameClassification": "AUDIO_FRAME_CLASSIFICATION",
    "AutoModelForAudioXVector": "AUDIO_XVECTOR",
    "AutoModelForCTC": "CTC",
    "AutoModelForImageTextToText": "IMAGE_TEXT_TO_TEXT",
}
"""Maps each auto class to NAME in transformers' `MODEL_FOR_<NAME>_MAPPING_NAMES`."""
LM_HEAD_MAPPINGS = {
    "AutoModelForSeq2SeqLM": "SEQ_TO_SEQ_CAUSAL_LM",
    "AutoModelForMaskedLM": "MASKED_LM",
    "AutoModelForCausalLM": "CAUSAL_LM",
}
GENERATION_HEAD_MAPPINGS = {
    "AutoModelForSpeechSeq2Seq": "SPEECH_SEQ_2_SEQ",
    "AutoModelForSeq2SeqLM": "SEQ_TO_SEQ_CAUSAL_LM",
    "AutoModelForCausalLM": "CAUSAL_LM",
}


def get_saved_head(config: Any) -> str | None:
    """Return the task head that the checkpoint was saved with, or None."""
    saved_architectures = set(config.architectures or ())
    auto_map = getattr(config, "auto_map", None) or {}
    for head, mapping_name in TASK_HEAD_MAPPINGS.items():
        remote_class = str(auto_map.get(head)).rpartition(".")[2]
        if saved_architectures & {*_get_architectures(mapping_name, config), remote_class}:
            return head
    return None


def find_language_head(config: Any, allowed_heads: tuple[str, ...]) -> str | None:
    """Return the first language head that matches `config` if it is in `allowed_heads`, or else None.

    The search order depends on the model, because BERT has a causal head but is not a decoder.
    """
    mappings = GENERATION_HEAD_MAPPINGS if can_generate("AutoModel", config) else LM_HEAD_MAPPINGS
    head = next((head for head, mapping_name in mappings.items() if _get_architectures(mapping_name, config)), None)
    return head if head in allowed_heads else None


def has_task_head(model_class: str) -> bool:
    return model_class in SENTENCE_CLASSES or model_class in TASK_HEAD_MAPPINGS


def count_tokenizer_inputs(spec: ModelSpec) -> int:
    """Return the input count that includes every tokenizer output, or the maximum count without a tokenizer."""
    if not has_tokenizer(Path(spec.directory)):
        return len(TEXT_INPUT_NAMES)
    try:
        tokenizer = load_tokenizer(spec)
    except ImportError:  # The XLM and FlauBERT tokenizers need an extra package.
        return len(TEXT_INPUT_NAMES)
    counts = [count for count, name in enumerate(TEXT_INPUT_NAMES, 1) if name in tokenizer.model_input_names]
    return max(counts, default=1)


def get_auto_class(model_class: str, config: Any) -> Any:
    """Return the transformers class whose `from_pretrained` loads `model_class`."""
    if model_class == SENTENCE_TRANSFORMER:  # sentence-transformers uses only the encoder of T5-style models.
        is_encoder_only = config.is_encoder_decoder or "Encoder" in "".join(config.architectures or ())
        encoder_classes = _get_architectures("TEXT_ENCODING", config)
        return transformers.AutoModelForTextEncoding if is_encoder_only and encoder_classes else transformers.AutoModel
    if model_class != "AutoModelWithLMHead":
        return getattr(transformers, model_class)
    for head, mapping_name in LM_HEAD_MAPPINGS.items():
        if _get_architectures(mapping_name, config):
            return getattr(transformers, head)
    raise ValueError(f"{config.model_type} has no language-model head")


def can_generate(model_class: str, config: Any) -> bool:
    """Return whether the model is generative, even if it is run here without a head or a KV cache."""
    if has_task_head(model_class):
        return model_class == "AutoModelForImageTextToText"
    is_decoder = _get_architectures("CAUSAL_LM", config) and not _get_architectures("MASKED_LM", config)
    return bool(is_decoder or config.is_encoder_decoder or getattr(config, "is_decoder", False))


def _get_architectures(mapping_name: str, config: Any) -> tuple[str, ...]:
    names = getattr(modeling_auto, f"MODEL_FOR_{mapping_name}_MAPPING_NAMES").get(config.model_type, ())
    return (names,) if isinstance(names, str) else tuple(names)
