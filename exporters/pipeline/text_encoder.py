"""Convert a text request to the model's inputs."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from .request import Arrays, EncodedRequest, Request, RequestError, TextRole, Window
from .settings import PipelineOptions, PipelineSettings
from .tokenizer import TokenizerSettings, Tokens, load_tokenizer
from .truncation import TruncationSide, tokenize_truncated

if TYPE_CHECKING:
    from .chat_input import ChatInputSettings

PROMPT_MASK = "prompt_mask"
"""The input of a model whose pooling excludes the prompt: 1 for each token of the prompt, and 0 for the others."""
TEXT_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "decoder_input_ids", PROMPT_MASK)
LIKELY_CHARACTERS_PER_TOKEN = 4
"""A text of up to this many characters per token of the window probably needs no truncation."""


class TextEncoderSettings(TokenizerSettings):
    max_tokens: dict[str, int]
    """For each `TextRole`, the length at which the model's library truncates."""
    max_positions: int
    """The length that the model cannot exceed; 0 if it has no limit."""
    truncation_side: TruncationSide
    has_token_types: bool
    """Whether the tokenizer gives `token_type_ids` to the model."""
    keeps_empty_pair: bool
    """An empty second text still gets its separator. sentence-transformers keeps it; transformers' pipelines do not."""
    prompts: dict[str, str]
    """The checkpoint's prefix for each `TextRole`."""
    special_tokens: list[int]
    chat: "ChatInputSettings | None"
    """Present if an embedder or a cross-encoder passes its texts through a chat template."""


def get_window_length(settings: PipelineSettings, options: PipelineOptions, role: TextRole = "") -> int:
    """Return the maximum number of tokens in a window of a text model."""
    encoder_settings: TextEncoderSettings = settings["encoder"]
    limits = (options.max_tokens or encoder_settings["max_tokens"][role], encoder_settings["max_positions"])
    return min(filter(None, (*limits, options.fixed_length)))


class TextEncoder:
    def __init__(self, directory: Path, settings: PipelineSettings, options: PipelineOptions) -> None:
        self.settings, self.options = settings, options
        self.text_settings: TextEncoderSettings = settings["encoder"]
        self.tokenizer = load_tokenizer(directory, self.text_settings)
        self.max_tokens = get_window_length(settings, options)
        self.chat_input = None
        if chat_settings := self.text_settings["chat"]:
            from .chat_input import ChatInput  # Only such a model needs jinja2.

            self.chat_input = ChatInput(chat_settings, self.tokenizer)

    def encode(self, request: Request) -> EncodedRequest:
        """Return one window, truncated as the model's library does."""
        texts, prompt, side = get_texts(request), self.get_prompt(request), self.text_settings["truncation_side"]
        max_tokens = get_window_length(self.settings, self.options, request.role) if request.role else self.max_tokens
        if self.chat_input:
            tokens, truncated = self.chat_input.tokenize(texts, prompt, request.role, max_tokens, side)
            return EncodedRequest([self.make_window(tokens)], truncated)
        if texts[1:] == ("",) and not self.text_settings["keeps_empty_pair"]:
            texts = texts[:1]
        texts, prompt_length = (prompt + texts[0], *texts[1:]), self._count_prompt_tokens(prompt, max_tokens)
        if sum(map(len, texts)) <= LIKELY_CHARACTERS_PER_TOKEN * max_tokens:
            token_ids, type_ids = self.tokenizer.tokenize_ids(texts)
            if len(token_ids) <= max_tokens:
                return EncodedRequest([self._create_window(token_ids, type_ids, prompt_length)])
        tokens, truncated = tokenize_truncated(self.tokenizer, texts, max_tokens, side)
        return EncodedRequest([self.make_window(tokens, prompt_length)], truncated)

    def _count_prompt_tokens(self, prompt: str, max_tokens: int) -> int:
        """Return the number of leading tokens that sentence-transformers excludes from pooling."""
        if not prompt or PROMPT_MASK not in self.settings["input_names"]:
            return 0
        token_ids = self.tokenizer.tokenize([prompt]).ids
        return min(len(token_ids), max_tokens) - any(
            token in self.text_settings["special_tokens"] for token in token_ids[-1:]
        )

    def get_prompt(self, request: Request) -> str:
        if prompts := self.options.prompts:
            return prompts[-1] if request.role == "document" else prompts[0]
        return self.text_settings["prompts"].get(request.role, "")

    def make_window(self, tokens: Tokens, prompt_length: int = 0) -> Window:
        return self._create_window(tokens.ids, tokens.type_ids, prompt_length)

    def _create_window(self, token_ids: Any, type_ids: Any, prompt_length: int) -> Window:
        if not (length := len(token_ids)):
            raise RequestError("has no tokens: expected a non-empty string")
        input_names, has_token_types = self.settings["input_names"], self.text_settings["has_token_types"]
        inputs: Arrays = {"input_ids": np.asarray(token_ids, np.int32), "attention_mask": np.ones(length, np.int8)}
        if "token_type_ids" in input_names:
            inputs["token_type_ids"] = np.asarray(type_ids if has_token_types else [0] * length, np.int32)
        if PROMPT_MASK in input_names:
            inputs[PROMPT_MASK] = np.arange(length) < prompt_length
        if "decoder_input_ids" in input_names:  # Shift right, as BART's task heads do.
            inputs["decoder_input_ids"] = np.roll(inputs["input_ids"], 1)
            if self.settings["decoder_start_token"] is not None:
                inputs["decoder_input_ids"][0] = self.settings["decoder_start_token"]
        return Window({name: inputs[name] for name in input_names}, length)


def get_texts(request: Request) -> tuple[str, ...]:
    """Return the request's text or pair. Words are joined by spaces."""
    if request.messages:
        raise RequestError("is a chat, and this model takes a text")
    texts = request.sources or (" ".join(request.words),)
    try:
        for text in texts:
            text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(f"is not valid Unicode: character {error.start} is a lone surrogate") from None
    return texts
