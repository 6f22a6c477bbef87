"""The `task_settings` of a generation pipeline."""

from typing import Any

from .tokenizer import TokenizerSettings


class GenerationTaskSettings(TokenizerSettings):
    start_token: int | None
    """The decoder's first input token; None for a decoder-only model."""
    prefix_tokens: list[int]
    """Whisper's language, task and no-timestamps tokens. `NOT_FORCED` selects one of `language_tokens`."""
    language_tokens: list[int]
    end_tokens: list[int]
    stop_strings: list[str]
    rules: dict[str, Any]
    """The fields of `TokenRules` that the checkpoint sets."""
    max_positions: int
    """The maximum capacity of the KV cache, in tokens."""
    rescale_length: int
    """The argument of `generate_tokens`."""
    chat_template: str | None
    special_tokens: dict[str, str]
    """The variables of the chat template, such as `bos_token`."""
    special_token_ids: list[int]
    first_timestamp_token: int | None
