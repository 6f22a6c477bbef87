"""The references of text models that transformers runs in one forward pass."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import transformers

from exporters.models.model_wrapper import ModelWrapper
from exporters.parity.library_models import load_preprocessor, load_transformers_model
from exporters.parity.reference import LibraryResult, Reference, convert_class_scores, pool_outputs
from exporters.parity.samples import UNLIMITED_LENGTH, TextSampler, get_long_token_count
from exporters.pipeline.request import Request, Response

MAX_STRIDE = 128
ANSWER_WINDOW_TOKENS = 384
"""The window that SQuAD models are trained on."""
MAX_ANSWER_TOKENS = 30
PREDICTION_COUNT = 5
MIN_LOGIT_MARGIN = 1e-6


class TextReference(Reference):
    """The model on each row alone. It defines no response, so only inputs and outputs are compared."""

    def __init__(self, wrapper: ModelWrapper, window_length: int) -> None:
        """`window_length` is our pipeline's. It applies only if neither the tokenizer nor the model has a limit."""
        self.model = load_transformers_model(wrapper)
        self.tokenizer = load_preprocessor(wrapper, transformers.AutoTokenizer)
        if self.tokenizer.model_max_length > (wrapper.info.max_length or UNLIMITED_LENGTH):
            self.tokenizer.model_max_length = wrapper.info.max_length or window_length
        self.limit = self.tokenizer.model_max_length
        self.sampler = TextSampler(self.tokenizer)
        self.long_token_count = get_long_token_count(self.model, min(self.limit, window_length))

    def make_requests(self) -> dict[str, Request]:
        texts = self.sampler.make_short_texts() | {"a long text": self.sampler.make_text(self.long_token_count)}
        return {description: Request((text,)) for description, text in texts.items()}

    def compute_response(self, request: Request) -> Response:
        inputs = self.tokenizer(*request.sources, truncation=True, return_tensors="pt")
        return self.run_model(inputs) | self.detect_truncation(request)

    def run_model(self, inputs: Any) -> Response:
        self.model(**inputs)
        return {}

    def detect_truncation(self, request: Request) -> Response:
        return {"truncated": len(self.tokenizer(*request.sources, verbose=False)["input_ids"]) > self.limit}

    def create_pipeline(self, task: str, **options: Any) -> Any:
        return transformers.pipeline(task, self.model, tokenizer=self.tokenizer, device="cpu", **options)

    def get_stride(self, capacity: int) -> int:
        """Return the overlap of windows that docs/pipeline.md specifies. The library has no default."""
        return min(MAX_STRIDE, self.limit // 3, capacity // 2)


class EmbeddingReference(TextReference):
    def run_model(self, inputs: Any) -> Response:
        return pool_outputs(self.model(**inputs))


class NextTokenReference(TextReference):
    def run_model(self, inputs: Any) -> Response:
        logits = self.model(input_ids=inputs["input_ids"]).logits
        return {"next_token": self.tokenizer.decode([int(logits[0, -1].argmax())], skip_special_tokens=True)}


class ClassificationReference(TextReference):
    def make_requests(self) -> dict[str, Request]:
        requests = {description: Request((text,)) for description, text in self.sampler.make_short_texts().items()}
        return requests | self.sampler.make_pairs(self.long_token_count)

    def compute_response(self, request: Request) -> Response:
        classifier = self.create_pipeline("text-classification")
        predictions = classifier(dict(zip(("text", "text_pair"), request.sources)), top_k=None, truncation=True)
        return convert_class_scores(predictions, self.model.config) | self.detect_truncation(request)


class FillMaskReference(TextReference):
    def make_requests(self) -> dict[str, Request]:
        mask, requests = self.tokenizer.mask_token, super().make_requests()
        if mask is None:
            return requests
        # The long text has a mask at each end, so that one is left after truncation on either side.
        return {
            description: Request((f"{mask} {request.sources[0]} {mask}" if index else f"{request.sources[0]} {mask}.",))
            for index, (description, request) in enumerate(requests.items())
        }

    def compute_response(self, request: Request) -> Response:
        if self.tokenizer.mask_token is None:
            return super().compute_response(request)
        fill_mask = self.create_pipeline("fill-mask", top_k=PREDICTION_COUNT + 1)
        result = fill_mask(request.sources[0], tokenizer_kwargs={"truncation": True})
        predictions = list(map(_omit_tied_tokens, result)) if isinstance(result[0], list) else _omit_tied_tokens(result)
        return {"predictions": predictions} | self.detect_truncation(request)


def _omit_tied_tokens(predictions: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Keep only the score of each prediction that ties with another, because their order is arbitrary."""
    scores = [prediction["score"] for prediction in predictions]
    return [
        prediction if scores.count(prediction["score"]) == 1 else {"score": prediction["score"]}
        for prediction in predictions[:PREDICTION_COUNT]
    ]


class _UnpaddedTaggingPipeline(transformers.TokenClassificationPipeline):
    """Runs the last window of a long text alone. The library would pad it, which changes some models' outputs."""

    def preprocess(self, *arguments: Any, **options: Any) -> Iterator[dict[str, Any]]:
        for inputs in super().preprocess(*arguments, **options):
            is_token = inputs["attention_mask"][0] > 0 if "attention_mask" in inputs else slice(None)
            yield {name: value[:, is_token] if torch.is_tensor(value) else value for name, value in inputs.items()}


class TaggingReference(TextReference):
    def make_requests(self) -> dict[str, Request]:
        requests = super().make_requests()
        if not self.tokenizer.is_fast:  # The library then has neither windows nor offsets.
            return {"a short text": requests["a short text"], "a sentence": requests["a sentence"]}
        return requests | {"a list of words": Request(words=tuple(self.sampler.make_text(8).split()))}

    def compute_response(self, request: Request) -> Response:
        if not self.tokenizer.is_fast:
            return self.run_model(self.tokenizer(*request.sources, truncation=True, return_tensors="pt"))
        if self.tokenizer.pad_token is None:
            self.tokenizer.pad_token = self.tokenizer.convert_ids_to_tokens(self.tokenizer.all_special_ids[0])
        options: dict[str, Any] = {"is_split_into_words": True}
        if not request.words:
            options = {"stride": self.get_stride(self.limit - self.tokenizer.num_special_tokens_to_add())}
        tagger = self.create_pipeline("token-classification", pipeline_class=_UnpaddedTaggingPipeline)
        text = " ".join(request.words) or request.sources[0]
        [entities] = tagger([list(request.words) or text], aggregation_strategy="first", **options)
        return {"entities": [_convert_entity(entity, text) for entity in entities], "truncated": False}

    def run_request(self, request: Request) -> LibraryResult:
        """Omit the entities if a token's best two logits are so close that the library's fp32 softmax may tie them."""
        result = super().run_request(request)
        best_logits = np.concatenate([np.sort(call.outputs["logits"])[:, -2:] for call in result.calls])
        if (np.diff(best_logits) < MIN_LOGIT_MARGIN).any():
            result.response.pop("entities", None)
        return result


def _convert_entity(entity: dict[str, Any], text: str) -> dict[str, Any]:
    start, end = int(entity["start"]), int(entity["end"])
    score = float(entity["score"])
    return {"label": entity["entity_group"], "start": start, "end": end, "text": text[start:end], "score": score}


class AnswerReference(TextReference):
    """transformers has no pipeline for this task. The tokenizer makes the windows, and a loop tries every span."""

    def __init__(self, wrapper: ModelWrapper, window_length: int) -> None:
        super().__init__(wrapper, window_length)
        self.limit = self.tokenizer.model_max_length = min(self.limit, ANSWER_WINDOW_TOKENS)
        self.long_token_count = get_long_token_count(self.model, self.limit)

    def make_requests(self) -> dict[str, Request]:
        contexts = self.sampler.make_short_texts()
        if self.tokenizer.is_fast:
            contexts["a long text"] = self.sampler.make_text(self.long_token_count)
        return {
            f"a question on {description}": Request((f"{self.sampler.make_text(2)}?", context))
            for description, context in contexts.items()
        }

    def compute_response(self, request: Request) -> Response:
        if not self.tokenizer.is_fast:
            return self.run_model(self.tokenizer(*request.sources, return_tensors="pt"))
        question, context = request.sources
        sequence_ids = self.tokenizer(question, context, verbose=False).sequence_ids()
        stride = self.get_stride(self.limit - len(sequence_ids) + sequence_ids.count(1))
        self.tokenizer.truncation_side = "right"  # Orders the windows from the start of the context.
        windows = self.tokenizer(
            question, context, truncation="only_second", stride=stride, return_overflowing_tokens=True
        )
        spans = [span for index in range(len(windows["input_ids"])) for span in self._score_spans(windows, index)]
        (score, start, end), *other_spans = sorted(spans, reverse=True)
        if other_spans and other_spans[0][0] > score * (1 - 1e-9):
            return {"score": score}
        return {"answer": context[start:end], "start": start, "end": end, "score": score, "truncated": False}

    def _score_spans(self, windows: Any, index: int) -> Iterator[tuple[float, int, int]]:
        """Yield the probability and the character range of each span of the context in the window `index`."""
        names = [name for name in self.tokenizer.model_input_names if name in windows]
        outputs, encoding = self.model(**{name: torch.tensor([windows[name][index]]) for name in names}), windows[index]
        is_context = torch.tensor([sequence_id == 1 for sequence_id in encoding.sequence_ids])
        is_cls = torch.tensor([token == self.tokenizer.cls_token_id for token in encoding.ids])
        start_scores, end_scores = (
            logits[0].double().masked_fill(~(is_context | is_cls), -torch.inf).softmax(0).tolist()
            for logits in (outputs.start_logits, outputs.end_logits)
        )
        offsets = encoding.offsets
        for first, last in itertools.combinations_with_replacement(is_context.nonzero()[:, 0].tolist(), 2):
            if last - first < MAX_ANSWER_TOKENS:
                yield start_scores[first] * end_scores[last], offsets[first][0], offsets[last][1]
