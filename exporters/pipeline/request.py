"""The values that pass through a pipeline, from request to response."""

from dataclasses import dataclass
from typing import Any, Literal

Arrays = dict[str, Any]
"""NumPy arrays by the model's input or output name."""
Response = dict[str, Any]
"""One request's result. Its values are JSON-serializable."""
TextRole = Literal["", "query", "document"]


class RequestError(ValueError):
    """A request that the model cannot take. The message gives the cause, and never quotes the request's text."""

    def __init__(self, cause: str, index: int | None = None) -> None:
        super().__init__(cause if index is None else f"rows[{index}] {cause}")
        self.cause, self.index = cause, index


@dataclass(frozen=True)
class Request:
    """One of `sources`, `words` and `messages` is non-empty."""

    sources: tuple[str, ...] = ()
    """One text, a text pair, or the path of one image or audio file."""
    words: tuple[str, ...] = ()
    """A text that is already split into words."""
    messages: tuple[dict[str, Any], ...] = ()
    """A chat, as `apply_chat_template` takes it."""
    role: TextRole = ""
    """Selects the prompt of an embedding model."""
    raw: bool = False
    """Pass a text to a chat model as it is, instead of as one user message."""


@dataclass(frozen=True)
class Window:
    """One unpadded row of a model's batch. A long request has several overlapping windows."""

    inputs: Arrays
    """Without the batch axis."""
    length: int
    """The number of tokens or audio samples; 1 for an input of fixed size."""


@dataclass(frozen=True)
class EncodedRequest:
    """A preprocessed request. It is picklable, so that one process can preprocess and another postprocess."""

    windows: list[Window]
    truncated: bool = False
    """Part of the request is in no window."""
    context: Any = None
    """What the task needs for postprocessing, such as the text and the tokens' offsets."""
