"""The activation functions of task heads, in float64."""

from collections.abc import Callable
from typing import Any

import numpy as np


def compute_softmax(logits: Any) -> Any:
    """Return the softmax over the last axis."""
    logits = np.asarray(logits, np.float64)
    exponentials = np.exp(logits - logits.max(-1, keepdims=True))
    return exponentials / exponentials.sum(-1, keepdims=True)


def compute_sigmoid(logits: Any) -> Any:
    return np.exp(-np.logaddexp(0, -np.asarray(logits, np.float64)))


ACTIVATIONS: dict[str, Callable[[Any], Any]] = {"Identity": np.asarray, "Sigmoid": compute_sigmoid, "Tanh": np.tanh}
"""By the name of the class in torch.nn."""
