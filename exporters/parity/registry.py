"""Select a model's reference by its class, and never by the task that our pipeline detected."""

from pathlib import Path

from exporters.models.model_wrapper import ModelWrapper
from exporters.parity import text_references
from exporters.parity.generation_references import PromptReference, SpeechReference
from exporters.parity.media_references import AudioReference, ImageReference, TranscriptionReference
from exporters.parity.reference import Reference
from exporters.parity.sentence_references import CrossEncoderReference, SentenceReference, is_saved_by_cross_encoder
from exporters.pipeline.pipeline import Pipeline
from exporters.pipeline.text_encoder import get_window_length
from exporters.spec import CROSS_ENCODER, SENTENCE_TRANSFORMER

TEXT_REFERENCES: dict[str, type[text_references.TextReference] | type[SentenceReference]] = {
    "AutoModel": text_references.EmbeddingReference,
    "AutoModelForCausalLM": text_references.NextTokenReference,
    "AutoModelForMaskedLM": text_references.FillMaskReference,
    "AutoModelForQuestionAnswering": text_references.AnswerReference,
    "AutoModelForSequenceClassification": text_references.ClassificationReference,
    "AutoModelForTokenClassification": text_references.TaggingReference,
    CROSS_ENCODER: CrossEncoderReference,
    SENTENCE_TRANSFORMER: SentenceReference,
}
CROSS_ENCODER_CLASSES = ("AutoModelForSequenceClassification", SENTENCE_TRANSFORMER)


def create_reference(wrapper: ModelWrapper, pipeline: Pipeline, sample_directory: Path) -> Reference:
    """Load the model with its library. Image and audio requests are written to `sample_directory`."""
    model_class, modality = wrapper.spec.model_class, wrapper.info.modality
    if wrapper.spec.stage:
        return SpeechReference(wrapper, sample_directory) if modality == "speech" else PromptReference(wrapper)
    if modality == "vision":
        return ImageReference(wrapper, sample_directory)
    if modality == "speech":
        audio_class = TranscriptionReference if model_class == "AutoModelForCTC" else AudioReference
        return audio_class(wrapper, sample_directory)
    if model_class in CROSS_ENCODER_CLASSES and is_saved_by_cross_encoder(wrapper):
        model_class = CROSS_ENCODER
    text_class = TEXT_REFERENCES.get(model_class, text_references.TextReference)
    return text_class(wrapper, get_window_length(pipeline.settings, pipeline.options))
