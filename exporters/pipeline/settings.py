"""What a pipeline reads from its checkpoint, and what a run or a bundle adds to that."""

from typing import Any, Literal, NamedTuple, TypedDict

SETTINGS_FILENAME = "pipeline.json"


class PipelineSettings(TypedDict):
    """The contents of pipeline.json. The tokenizer's or processor's files are in the same directory."""

    task: str
    """A key of `tasks.registry.TASKS`."""
    modality: Literal["text", "vision", "speech"]
    input_names: list[str]
    pad_token: int
    padding_side: Literal["left", "right"]
    """The side on which padding leaves the model's result unchanged, which may differ from the tokenizer's side."""
    allows_padding: bool
    """False if padding on either side changes the result. Only windows of equal length may then share a batch."""
    sequence_axes: dict[str, list[int]]
    """For each output of a text model, the axes with one element per token. The batch axis is 0."""
    decoder_start_token: int | None
    """None if the model has no decoder, or if the decoder starts with the input's last token, as mBART's does."""
    encoder: Any
    """The settings of the modality's encoder."""
    task_settings: Any
    """The settings of the task, whose module declares their type."""


class PipelineOptions(NamedTuple):
    max_tokens: int = 0
    """The length of a window; 0 is the model's limit."""
    prompts: tuple[str, ...] = ()
    """A prefix for every text, or one each for queries and documents. Empty selects the checkpoint's prompts."""
    fixed_batch_size: int = 0
    fixed_length: int = 0
    """The only batch size and length that the graph accepts; 0 where it accepts any."""
