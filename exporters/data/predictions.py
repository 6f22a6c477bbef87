"""Conversion of batch outputs to one prediction per request. The reference and the engines use the same code."""

import json
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from exporters.data.object_store import ObjectStore
from exporters.pipeline.pipeline import Pipeline
from exporters.pipeline.request import EncodedRequest, Response, Window
from exporters.pipeline.settings import PipelineOptions
from exporters.spec import Arrays

PIPELINE_DIRECTORY_NAME, OPTIONS_FILENAME = "pipeline", "pipeline_options.json"
REQUESTS_FILENAME, REFERENCE_ROWS_FILENAME = "requests.bin", "reference_rows.bin"


class WindowLocation(NamedTuple):
    request_index: int
    window_index: int
    window_count: int
    """The number of windows of the request."""
    length: int


class ReferenceRow(NamedTuple):
    """A request's fp32 prediction. The rows are stored in the order in which `PredictionCollector` yields them."""

    row: int
    prediction: Any
    label: Any
    """None without labels."""
    query: int | None
    """Equal for the text pairs that have the same first text."""


class CompletedRequest(NamedTuple):
    request_index: int
    prediction: Any
    response: Response


class Answer(NamedTuple):
    text: str
    start: int
    end: int


class TokenPredictions(NamedTuple):
    loss: float
    """The sum of the negative log probabilities of all tokens but the first."""
    top_tokens: Any
    """The most probable next token at each position."""


def _get_tags(response: Response) -> tuple[str, ...]:
    return tuple(tag for _, tag in response["tags"])


def _get_filled_tokens(response: Response) -> tuple[int | str, ...]:
    """Return the most probable token for each mask, or for each position if the text has no mask."""
    if not (predictions := response["predictions"]):
        return _get_tags(response)
    candidate_lists = predictions if isinstance(predictions[0], list) else [predictions]
    return tuple(candidates[0]["token"] for candidates in candidate_lists)


PREDICTION_GETTERS: dict[str, Callable[[Response], Any]] = {
    "classification": lambda response: response["label"],
    "multi_label": lambda response: frozenset(response["labels"]),
    "score": lambda response: (response["score"],),
    "regression": lambda response: tuple(response["values"]),
    "embedding": lambda response: np.array(response["embedding"], np.float32),
    "token_classification": _get_tags,
    "fill_mask": _get_filled_tokens,
    "question_answering": lambda response: Answer(response["answer"], response["start"], response["end"]),
    "ctc": lambda response: response["text"],
}
"""By task, the function that returns the scored part of a response."""


def save_pipeline(reference_directory: Path, pipeline_directory: Path, options: PipelineOptions) -> None:
    """Copy the pipeline, so that the reference does not depend on another artifact of the cache."""
    shutil.copytree(pipeline_directory, reference_directory / PIPELINE_DIRECTORY_NAME)
    (reference_directory / OPTIONS_FILENAME).write_text(json.dumps(options._asdict()))


def open_pipeline(reference_directory: Path) -> Pipeline:
    options = PipelineOptions(**json.loads((reference_directory / OPTIONS_FILENAME).read_bytes()))
    return Pipeline(reference_directory / PIPELINE_DIRECTORY_NAME, options._replace(prompts=tuple(options.prompts)))


def open_reference_rows(reference_directory: Path) -> ObjectStore[ReferenceRow]:
    return ObjectStore.open_file(reference_directory / REFERENCE_ROWS_FILENAME)


class PredictionCollector:
    """Postprocesses each request as soon as all its windows have outputs. Until then, those are kept on disk."""

    def __init__(self, reference_directory: Path) -> None:
        self.pipeline = open_pipeline(reference_directory)
        self.requests: ObjectStore[EncodedRequest] = ObjectStore.open_file(reference_directory / REQUESTS_FILENAME)
        self.pending_outputs: ObjectStore[Arrays] = ObjectStore.create_temporary_file()
        self.pending_indices: dict[int, dict[int, int]] = defaultdict(dict)
        """Indices into `pending_outputs`, by request index and then window index."""

    def add_batch(self, inputs: Arrays, annotations: Arrays, outputs: Arrays) -> Iterator[CompletedRequest]:
        """Yield each request that this batch completes.

        `annotations["windows"]` has a `WindowLocation` for each row of the batch that is not padding.
        """
        locations = [WindowLocation(*values) for values in annotations["windows"].tolist()]
        windows = [Window({}, location.length) for location in locations]
        for location, window_outputs in zip(locations, self.pipeline.split_outputs(outputs, windows, inputs)):
            request_index, pending = location.request_index, self.pending_indices[location.request_index]
            if len(pending) + 1 < location.window_count:
                pending[location.window_index] = self.pending_outputs.append(window_outputs)
                continue
            del self.pending_indices[request_index]
            request_outputs = [
                self.pending_outputs[pending[index]] if index in pending else window_outputs
                for index in range(location.window_count)
            ]
            encoded = self.requests[request_index]
            response = self.pipeline.postprocess(encoded, request_outputs)
            prediction = self._compute_prediction(encoded, request_outputs, response)
            yield CompletedRequest(request_index, prediction, response)

    def _compute_prediction(self, encoded: EncodedRequest, outputs: list[Arrays], response: Response) -> Any:
        """Return None for a task with no metric."""
        task = self.pipeline.settings["task"]
        if task == "next_token":  # Its response has only the last position, and perplexity needs all.
            return _compute_token_predictions(outputs[0]["logits"], encoded.windows[0].inputs["input_ids"])
        return PREDICTION_GETTERS[task](response) if task in PREDICTION_GETTERS else None


def _compute_token_predictions(logits: Any, tokens: Any) -> TokenPredictions:
    shifted_logits = logits[:-1].astype(np.float32)
    shifted_logits -= shifted_logits.max(-1, keepdims=True)
    target_logits = shifted_logits[np.arange(len(tokens) - 1), tokens[1:]]
    loss = (np.log(np.exp(shifted_logits).sum(-1)) - target_logits).sum(dtype=np.float64)
    return TokenPredictions(float(loss), logits.argmax(-1))
