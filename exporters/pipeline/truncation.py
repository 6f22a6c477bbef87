"""Fit tokens into the model's window: truncate them, or split them into overlapping windows."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from .request import RequestError
from .tokenizer import SPECIAL, PythonTokenizer, TextTokenizer, Tokens

TruncationSide = Literal["left", "right"]
MAX_OVERLAP_TOKENS = 128
MARGIN_TOKENS = 128
"""Tokenized beyond the window, because the tokens near the end of a clipped text may differ from the full text's."""
INITIAL_CHARACTERS_PER_TOKEN = 6


def tokenize_truncated(
    tokenizer: TextTokenizer,
    texts: Sequence[str],
    max_tokens: int,
    side: TruncationSide,
    add_special_tokens: bool = True,
) -> tuple[Tokens, bool]:
    """Return the tokens of transformers' `longest_first` truncation, and whether any were removed.

    Only as much of a long text is tokenized as determines that result.
    """
    character_count = INITIAL_CHARACTERS_PER_TOKEN * (max_tokens + MARGIN_TOKENS)
    while True:
        clipped_texts = [_clip_text(text, character_count, side) for text in texts]
        tokens = tokenizer.tokenize(clipped_texts, add_special_tokens)
        counts = [len(tokens.find_text(index)) for index in range(len(texts))]
        # The longer text of a pair gets the remainder of an odd capacity, so the shorter must be counted in full.
        has_remainder = len(texts) == 2 and (max_tokens - len(tokens.ids) + sum(counts)) % 2 == 1
        min_count = max(max_tokens, min(counts) if has_remainder else 0) + MARGIN_TOKENS
        if all(count >= min_count for count, clipped, text in zip(counts, clipped_texts, texts) if clipped != text):
            break
        character_count *= 4
    if len(tokens.ids) <= max_tokens:
        return tokens, False
    kept_counts = [get_text_capacity(tokens, max_tokens, len(texts))]
    if len(texts) == 2:
        first_is_longer = counts[0] > counts[1] or isinstance(tokenizer, PythonTokenizer)
        kept_counts = _divide_capacity(counts, kept_counts[0], first_is_longer)
    for text_index, kept_count in enumerate(kept_counts):
        tokens = slice_text(tokens, text_index, slice(kept_count) if side == "right" else slice(-kept_count, None))
    return tokens, True


def _clip_text(text: str, character_count: int, side: TruncationSide) -> str:
    if side == "right":
        return text[:character_count]
    return text[max(0, text.rfind(" ", 0, -character_count)) :]


def _divide_capacity(counts: list[int], capacity: int, first_gets_remainder: bool) -> list[int]:
    """Return the token count to keep of each text of a pair: half of `capacity`, plus what the other does not use."""
    first_half = (capacity + first_gets_remainder) // 2
    first_count = min(counts[0], max(first_half, capacity - counts[1]))
    return [first_count, capacity - first_count]


def get_text_capacity(tokens: Tokens, max_tokens: int, text_count: int) -> int:
    """Return the number of tokens that a window holds besides the special tokens."""
    capacity = max_tokens - int((tokens.text_indices == SPECIAL).sum())
    if capacity < text_count:
        raise RequestError(f"does not fit: a sequence length of {max_tokens} fits only the special tokens; raise -s")
    return capacity


def slice_text(tokens: Tokens, text_index: int, kept: slice) -> Tokens:
    """Keep only the slice `kept` of one text's tokens, and every other token."""
    is_kept = tokens.text_indices != text_index
    is_kept[tokens.find_text(text_index)[kept]] = True
    return tokens.select(is_kept)


def get_overlap(max_tokens: int, capacity: int) -> int:
    """Return the number of tokens that consecutive windows share, which transformers calls `stride`."""
    return min(MAX_OVERLAP_TOKENS, max_tokens // 3, capacity // 2)


def split_into_windows(tokens: Tokens, text_index: int, max_tokens: int) -> list[Any]:
    """Return each window's indices into `tokens`. Only the text `text_index` is split; the rest is in every window."""
    if len(tokens.ids) <= max_tokens:
        return [np.arange(len(tokens.ids))]
    split_indices, shared_indices = tokens.find_text(text_index), np.flatnonzero(tokens.text_indices != text_index)
    get_text_capacity(tokens, max_tokens, 1)
    capacity = max_tokens - len(shared_indices)
    overlap = get_overlap(max_tokens, capacity)
    starts = range(0, len(split_indices) - overlap, capacity - overlap)
    return [np.union1d(shared_indices, split_indices[start : start + capacity]) for start in starts]
