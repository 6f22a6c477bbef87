"""`Reference`: what the model's own library does with a request, recorded at each stage."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from exporters.pipeline.request import Arrays, Request, Response
from exporters.pipeline.settings import PipelineOptions

MULTI_LABEL_THRESHOLD = 0.5


class ModelCall(NamedTuple):
    """One forward pass on one unpadded row. The arrays have no batch axis."""

    inputs: Arrays
    outputs: Arrays


class LibraryResult(NamedTuple):
    calls: list[ModelCall]
    """One per window."""
    response: Response
    """Under our response's keys. A key that the library does not determine is absent."""
    steps: tuple[ModelCall, ...] = ()
    """For generation, each decoder call: its `tokens` and its last position's `logits`."""


class Reference(ABC):
    library_name = "transformers"
    options = PipelineOptions()
    """The options with which our pipeline is compared."""
    model: Any

    @abstractmethod
    def make_requests(self) -> dict[str, Request]:
        """Return the requests by their description in error messages."""

    @abstractmethod
    def compute_response(self, request: Request) -> Response: ...

    def run_request(self, request: Request) -> LibraryResult:
        with record_calls(self.model) as calls:
            return LibraryResult(calls, self.compute_response(request))


@contextlib.contextmanager
def record_calls(module: Any) -> Iterator[list[ModelCall]]:
    """Yield a list that receives each call of `module`, whose inputs are keywords or one dictionary."""
    calls: list[ModelCall] = []

    def record_call(_: Any, arguments: tuple[Any, ...], keywords: dict[str, Any], outputs: Any) -> None:
        calls.append(ModelCall(copy_first_row(arguments[0] if arguments else keywords), copy_first_row(outputs)))

    with module.register_forward_hook(record_call, with_kwargs=True), torch.no_grad():
        yield calls


def copy_first_row(tensors: Mapping[str, Any]) -> Arrays:
    return {
        name: tensor[0].numpy().copy()
        for name, tensor in tensors.items()
        if isinstance(tensor, torch.Tensor) and tensor.shape[:1] == (1,)
    }


def convert_class_scores(predictions: list[dict[str, Any]], config: Any) -> Response:
    """Convert a classification pipeline's result, which has every class in descending order of score."""
    scores = {prediction["label"]: prediction["score"] for prediction in predictions}
    classes = [config.id2label[index] for index in range(config.num_labels)]
    if config.num_labels == 1:
        return {"score": predictions[0]["score"]}
    if config.problem_type == "regression":
        return {"values": [scores[name] for name in classes]}
    if config.problem_type == "multi_label_classification":
        return {"labels": [name for name in classes if scores[name] > MULTI_LABEL_THRESHOLD]}
    best, second_best = predictions[:2]
    return {"probability": best["score"]} | ({"label": best["label"]} if best["score"] > second_best["score"] else {})


def pool_outputs(outputs: Any) -> Response:
    """Return the embedding of a model with no head: the mean of its token vectors, or else its pooler's output."""
    if outputs.get("last_hidden_state") is not None and outputs.last_hidden_state.ndim == 3:
        return {"embedding": outputs.last_hidden_state[0].mean(0).tolist()}
    return {"embedding": outputs.pooler_output.flatten().tolist()} if "pooler_output" in outputs else {}
