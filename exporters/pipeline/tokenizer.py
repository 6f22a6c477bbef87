"""A checkpoint's tokenizer behind one stateless interface, with or without transformers."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import numpy as np

from .request import RequestError

TOKENIZER_FILENAME = "tokenizer.json"
SPECIAL = -1
"""The text index and word index of a token that the tokenizer adds, such as [CLS]."""
CLEAN_UP_PATTERNS = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
"""transformers' `clean_up_tokenization_spaces` removes the spaces of each, in this order."""


class TokenizerSettings(TypedDict):
    split_special_tokens: bool
    clean_up_spaces: bool
    has_remote_code: bool
    """The tokenizer's class is the checkpoint's own code, which the user has trusted."""


class Tokens(NamedTuple):
    """Parallel integer arrays, with one element per token."""

    ids: Any
    type_ids: Any
    text_indices: Any
    """0 for the first text, 1 for the second, or `SPECIAL`."""
    offsets: Any
    """The start and end character in the token's text, or in its word if the input is split into words."""
    word_indices: Any

    def select(self, indices: Any) -> "Tokens":
        return Tokens(*(values[indices] for values in self))

    def find_text(self, text_index: int) -> Any:
        """Return the indices of the tokens of one text."""
        return np.flatnonzero(self.text_indices == text_index)


class TextTokenizer(ABC):
    """It neither truncates nor pads, and is thread-safe."""

    @abstractmethod
    def tokenize(self, texts: Sequence[str], add_special_tokens: bool = True, aligned: bool = False) -> Tokens:
        """Tokenize one text or a pair. `offsets` and `word_indices` are valid only with `aligned`."""

    def tokenize_ids(self, texts: Sequence[str]) -> tuple[list[int], list[int]]:
        """Return only the `ids` and `type_ids` of `tokenize`, which is faster."""
        tokens = self.tokenize(texts)
        return tokens.ids.tolist(), tokens.type_ids.tolist()

    @abstractmethod
    def tokenize_words(self, words: Sequence[str]) -> Tokens: ...

    @abstractmethod
    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = False) -> str: ...

    @abstractmethod
    def find_word_starts(self, tokens: Tokens, text: str) -> list[bool]:
        """Return whether each of `tokens` starts a word of `text`, by the rule of transformers' NER pipeline."""


def load_tokenizer(directory: Path, settings: TokenizerSettings) -> TextTokenizer:
    if (directory / TOKENIZER_FILENAME).is_file():
        return RustTokenizer(directory, settings)
    return PythonTokenizer(directory, settings)


class RustTokenizer(TextTokenizer):
    """Needs only the tokenizers package."""

    def __init__(self, directory: Path, settings: TokenizerSettings) -> None:
        from tokenizers import Tokenizer

        self.backend: Any = Tokenizer.from_file(str(directory / TOKENIZER_FILENAME))
        self.backend.no_padding()
        self.backend.no_truncation()
        self.backend.encode_special_tokens = settings["split_special_tokens"]
        self.clean_up_spaces = settings["clean_up_spaces"]

    def tokenize(self, texts: Sequence[str], add_special_tokens: bool = True, aligned: bool = False) -> Tokens:
        return _convert_encoding(self.backend.encode(*texts, add_special_tokens=add_special_tokens), aligned)

    def tokenize_ids(self, texts: Sequence[str]) -> tuple[list[int], list[int]]:
        encoding = self.backend.encode(*texts)
        return encoding.ids, encoding.type_ids

    def tokenize_words(self, words: Sequence[str]) -> Tokens:
        return _convert_encoding(self.backend.encode(list(words), is_pretokenized=True), aligned=True)

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        text = self.backend.decode(token_ids, skip_special_tokens=skip_special_tokens)
        for pattern in CLEAN_UP_PATTERNS if self.clean_up_spaces else ():
            text = text.replace(pattern, pattern.strip())
        return text

    def find_word_starts(self, tokens: Tokens, text: str) -> list[bool]:
        model, offsets = self.backend.model, tokens.offsets.tolist()
        if getattr(model, "continuing_subword_prefix", None):
            pieces = map(self.backend.id_to_token, tokens.ids.tolist())
            return [len(piece) == end - start for piece, (start, end) in zip(pieces, offsets)]
        return [start == 0 or " " in text[start - 1 : start + 1] for start, _ in offsets]


def _convert_encoding(encoding: Any, aligned: bool) -> Tokens:
    def to_array(indices: list[int | None]) -> Any:
        return np.array([SPECIAL if index is None else index for index in indices], np.int32)

    return Tokens(
        np.array(encoding.ids, np.int32),
        np.array(encoding.type_ids, np.int32),
        to_array(encoding.sequence_ids),
        np.array(encoding.offsets, np.int32).reshape(-1, 2) if aligned else np.zeros((len(encoding), 2), np.int32),
        to_array(encoding.word_ids) if aligned else np.zeros(len(encoding), np.int32),
    )


class PythonTokenizer(TextTokenizer):
    """Needs transformers. Such a tokenizer has no offsets, so each token gets those of its space-separated word."""

    def __init__(self, directory: Path, settings: TokenizerSettings) -> None:
        from transformers import AutoTokenizer

        self.backend: Any = AutoTokenizer.from_pretrained(directory, trust_remote_code=settings["has_remote_code"])

    def tokenize(self, texts: Sequence[str], add_special_tokens: bool = True, aligned: bool = False) -> Tokens:
        tokens = self._encode(texts, add_special_tokens)
        if len(texts) == 2:
            tokens.text_indices[tokens.find_text(0)[len(self.backend.tokenize(texts[0])) :]] = 1
        for text_index, text in enumerate(texts if aligned else ()):
            matches = list(re.finditer(r"\s*(\S+|$)", text))
            self._align(tokens, text_index, [match[0] for match in matches], [match.span(1) for match in matches])
        return tokens

    def tokenize_words(self, words: Sequence[str]) -> Tokens:
        tokens = self._encode([list(words)], is_split_into_words=True)
        self._align(tokens, 0, words, [(0, len(word)) for word in words])
        return tokens

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        return self.backend.decode(token_ids, skip_special_tokens=skip_special_tokens)

    def find_word_starts(self, tokens: Tokens, text: str) -> list[bool]:
        return (np.diff(tokens.word_indices, prepend=SPECIAL) != 0).tolist()

    def _encode(self, texts: Sequence[Any], add_special_tokens: bool = True, **options: bool) -> Tokens:
        options |= {"return_token_type_ids": True, "return_special_tokens_mask": True, "verbose": False}
        encoding = self.backend(*texts, add_special_tokens=add_special_tokens, **options)
        ids = np.array(encoding["input_ids"], np.int32)
        text_indices = np.where(encoding["special_tokens_mask"], SPECIAL, 0)
        offsets = np.zeros((len(ids), 2), np.int32)
        return Tokens(ids, np.array(encoding["token_type_ids"], np.int32), text_indices, offsets, text_indices.copy())

    def _align(self, tokens: Tokens, text_index: int, words: Sequence[str], spans: list[tuple[int, int]]) -> None:
        word_indices = np.repeat(np.arange(len(words)), [len(self.backend.tokenize(word)) for word in words])
        indices = tokens.find_text(text_index)
        if len(word_indices) != len(indices):
            raise RequestError(f"cannot be aligned with its tokens: this task needs a {TOKENIZER_FILENAME}")
        tokens.word_indices[indices], tokens.offsets[indices] = word_indices, np.array(spans)[word_indices]
