"""The heads that give one vector of logits per request, for text, images and audio."""

from typing import Any, TypedDict

import numpy as np

from ..activations import ACTIVATIONS, compute_softmax
from ..request import Arrays, EncodedRequest, Response
from .base import SingleWindowTask


class ClassificationSettings(TypedDict):
    classes: list[str]
    """The class names, by index."""
    activation: str
    """A key of `ACTIVATIONS`, for the `score` task."""


class ClassificationTask(SingleWindowTask):
    def postprocess(self, encoded: EncodedRequest, outputs: list[Arrays]) -> Response:
        probabilities = compute_softmax(_get_logits(outputs))
        label = self.settings["task_settings"]["classes"][probabilities.argmax()]
        return {"label": label, "probability": float(probabilities.max())}


class MultiLabelTask(SingleWindowTask):
    def postprocess(self, encoded: EncodedRequest, outputs: list[Arrays]) -> Response:
        """Return the classes whose probability exceeds 0.5."""
        classes = self.settings["task_settings"]["classes"]
        return {"labels": [name for name, logit in zip(classes, _get_logits(outputs)) if logit > 0]}


class ScoreTask(SingleWindowTask):
    def postprocess(self, encoded: EncodedRequest, outputs: list[Arrays]) -> Response:
        activation = ACTIVATIONS[self.settings["task_settings"]["activation"]]
        return {"score": activation(_get_logits(outputs)).item()}


class RegressionTask(SingleWindowTask):
    def postprocess(self, encoded: EncodedRequest, outputs: list[Arrays]) -> Response:
        return {"values": _get_logits(outputs).tolist()}


def _get_logits(outputs: list[Arrays]) -> Any:
    [window_outputs] = outputs
    return np.asarray(window_outputs["logits"], np.float64).ravel()
