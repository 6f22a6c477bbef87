"""The references of the models that sentence-transformers runs."""

from typing import Any

from exporters.models.layout import CONFIG_FILENAME, read_json
from exporters.models.model_wrapper import ModelWrapper
from exporters.parity.library_models import load_sentence_model
from exporters.parity.reference import LibraryResult, ModelCall, Reference
from exporters.parity.samples import UNLIMITED_LENGTH, TextSampler, get_long_token_count
from exporters.pipeline.request import Request, Response
from exporters.spec import CROSS_ENCODER, SENTENCE_TRANSFORMER, TEXT_INPUT_NAMES

CROSS_ENCODER_CONFIG_KEYS = ("sentence_transformers", "sbert_ce_default_activation_function")
OUTPUT_NAMES = {"sentence_embedding": "sentence_embedding", "scores": "logits"}
"""Our output's name for each of the library's features."""


def is_saved_by_cross_encoder(wrapper: ModelWrapper) -> bool:
    """Read the files and not `wrapper.config`, from which sentence-transformers deletes a key as it loads."""

    def read_config(filename: str) -> dict[str, Any]:
        file = wrapper.spec.requested_directory / filename
        return read_json(file) if file.is_file() else {}

    is_classifier = wrapper.spec.model_class == "AutoModelForSequenceClassification"
    has_config_key = is_classifier and any(map(read_config(CONFIG_FILENAME).get, CROSS_ENCODER_CONFIG_KEYS))
    return has_config_key or read_config("config_sentence_transformers.json").get("model_type") == CROSS_ENCODER


class SentenceReference(Reference):
    library_name = "sentence-transformers"
    class_name = SENTENCE_TRANSFORMER

    def __init__(self, wrapper: ModelWrapper, window_length: int) -> None:
        self.model = load_sentence_model(wrapper, self.class_name)
        if self.model.max_seq_length > (wrapper.info.max_length or UNLIMITED_LENGTH):
            self.model.max_seq_length = wrapper.info.max_length or window_length
        self.sampler = TextSampler(self.model.tokenizer)
        limit = min(self.model.max_seq_length, window_length)
        self.long_token_count = get_long_token_count(self.model.transformers_model, limit)

    def make_requests(self) -> dict[str, Request]:
        texts = self.sampler.make_short_texts() | {"a long text": self.sampler.make_text(self.long_token_count)}
        return {description: Request((text,)) for description, text in texts.items()} | {
            "a query": Request((self.sampler.make_text(5),), role="query"),
            "a document": Request((self.sampler.make_text(9),), role="document"),
        }

    def compute_response(self, request: Request) -> Response:
        encode = getattr(self.model, f"encode_{request.role}" if request.role else "encode")
        return {"embedding": encode(request.sources[0], show_progress_bar=False).tolist()}

    def run_request(self, request: Request) -> LibraryResult:
        [call], response, _ = super().run_request(request)
        is_token = call.inputs["attention_mask"] > 0 if "attention_mask" in call.inputs else slice(None)
        inputs = {name: call.inputs[name][is_token] for name in TEXT_INPUT_NAMES if name in call.inputs}
        outputs = {name: call.outputs[feature] for feature, name in OUTPUT_NAMES.items() if feature in call.outputs}
        if len(self.model.tokenizer(*request.sources, verbose=False)["input_ids"]) > self.model.max_seq_length:
            response["truncated"] = True
        return LibraryResult([ModelCall(inputs, outputs)], response)


class CrossEncoderReference(SentenceReference):
    class_name = CROSS_ENCODER

    def make_requests(self) -> dict[str, Request]:
        return self.sampler.make_pairs(self.long_token_count) | {
            f"a pair with {description}": Request((self.sampler.make_text(3), text))
            for description, text in self.sampler.make_short_texts().items()
        }

    def compute_response(self, request: Request) -> Response:
        [scores] = self.model.predict([request.sources], show_progress_bar=False)
        config = self.model.transformers_model.config
        if scores.size == 1:
            return {"score": scores.item()}
        is_single_label = config.problem_type in (None, "single_label_classification")
        has_unique_best = (scores == scores.max()).sum() == 1
        if is_single_label and has_unique_best and config.num_labels == scores.size:
            return {"label": config.id2label[int(scores.argmax())]}
        return {}
