"""Pass the texts of an embedder or a cross-encoder through a chat template, as sentence-transformers does."""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any, TypedDict, get_args

from .chat import ChatTemplate
from .request import TextRole
from .tokenizer import TextTokenizer, Tokens
from .truncation import TruncationSide, tokenize_truncated

PLACEHOLDER_TEXTS = ("0", "1 2 3 4")
"""The renderings of these two end in the same tokens only where the template has put them."""


class ChatInputSettings(TypedDict):
    template: str
    variables: dict[str, Any]
    """The special tokens, and the checkpoint's own template variables."""
    is_structured: bool
    """A message's content is a list of typed parts instead of a string."""
    restores_suffix: bool
    """A truncated text still ends with the tokens that the template puts after it."""


class ChatInput:
    def __init__(self, settings: ChatInputSettings, tokenizer: TextTokenizer) -> None:
        self.settings, self.tokenizer = settings, tokenizer
        self.templates = {
            role: ChatTemplate(settings["template"], ({"task": role} if role else {}) | settings["variables"])
            for role in get_args(TextRole)
        }

    def tokenize(
        self, texts: Sequence[str], prompt: str, role: TextRole, max_tokens: int, side: TruncationSide
    ) -> tuple[Tokens, bool]:
        """Return the tokens that fit in one window, and whether any were removed."""
        rendered_text = self._render_texts(texts, prompt, role)
        tokens, truncated = tokenize_truncated(self.tokenizer, [rendered_text], max_tokens, side, False)
        if truncated and self.settings["restores_suffix"]:
            suffix = self._find_suffix(len(texts), prompt, role)[-max_tokens:]
            tokens.ids[max_tokens - len(suffix) :] = suffix
        return tokens, truncated

    def _render_texts(self, texts: Sequence[str], prompt: str, role: TextRole) -> str:
        message_roles = ("user",) if len(texts) == 1 else ("query", "document")
        turns = [*([("system", prompt)] if prompt else []), *zip(message_roles, texts)]
        messages = [
            {"role": name, "content": [{"type": "text", "text": text}] if self.settings["is_structured"] else text}
            for name, text in turns
        ]
        add_generation_prompt = self.settings["variables"].get("add_generation_prompt", False)
        return self.templates[role].render_messages(messages, add_generation_prompt)

    def _find_suffix(self, text_count: int, prompt: str, role: TextRole) -> list[int]:
        rendered_texts = [self._render_texts([text] * text_count, prompt, role) for text in PLACEHOLDER_TEXTS]
        reversed_ids = [self.tokenizer.tokenize([text], False).ids[::-1].tolist() for text in rendered_texts]
        suffix = [token for token, _ in takewhile(lambda pair: pair[0] == pair[1], zip(*reversed_ids))][::-1]
        return suffix if len(suffix) < min(map(len, reversed_ids)) else []
