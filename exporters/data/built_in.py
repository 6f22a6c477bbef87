"""Built-in data: English text, and synthetic noise for images and audio."""

from dataclasses import dataclass
from functools import lru_cache
from importlib import resources
from typing import Any

import numpy as np

from exporters.data.base import Signature, Tokenizer
from exporters.spec import Arrays, Shape

CORPORA = ("check", "calibration", "search")


@dataclass(frozen=True)
class BuiltInData:
    corpus: str

    @property
    def fingerprint(self) -> str:
        return self.corpus

    def make_batch(self, signature: Signature, shape: Shape, variant: int = 0, padded: bool = False) -> Arrays:
        rng = np.random.default_rng([CORPORA.index(self.corpus), variant, *shape])
        row_count, sequence_length = shape.batch_size * (signature.choice_count or 1), shape.sequence_length
        lengths = np.full((row_count, 1), sequence_length)
        if padded:
            lengths = rng.integers(
                max(1, sequence_length // 3), max(2, sequence_length * 3 // 4 + 1), size=(row_count, 1)
            )
        arrays = {name: self._make_input(name, signature, lengths, sequence_length, rng) for name in signature.names}
        if signature.choice_count:
            return {
                name: array.reshape(shape.batch_size, signature.choice_count, *array.shape[1:])
                for name, array in arrays.items()
            }
        return arrays

    def _make_input(
        self, name: str, signature: Signature, lengths: Any, sequence_length: int, rng: np.random.Generator
    ) -> Any:
        """Return the input called `name`. `lengths` is a column vector with each row's count of non-padding tokens."""
        position = np.arange(sequence_length)
        token_mask = position < lengths
        size = (len(lengths), *signature.sizes.get(name, ()))
        match name:
            case "input_ids":
                return self._make_tokens(signature, lengths[:, 0], sequence_length, rng)
            case "attention_mask":
                return token_mask.astype(np.int64)
            case "token_type_ids":
                return (token_mask & (position > lengths // 2)).astype(np.int64)
            case "decoder_input_ids":
                tokens = self._make_tokens(signature, [sequence_length] * len(lengths), sequence_length, rng)
                if signature.start_token is not None:
                    tokens[:, 0] = signature.start_token
                return tokens
            case "bbox":
                return _generate_boxes(signature, token_mask, rng)
            case "pixel_values":
                return _generate_pink_noise(rng, size, axis_count=2)
            case "input_features":
                return _generate_pink_noise(rng, size, axis_count=2) / 2
            case "input_values":
                return _generate_pink_noise(
                    rng, (*size, _count_audio_samples(signature, sequence_length)), axis_count=1
                )
        return rng.random(size, np.float32)

    def _make_tokens(self, signature: Signature, lengths: Any, sequence_length: int, rng: np.random.Generator) -> Any:
        tokenizer = signature.tokenizer()
        corpora = _tokenize_corpora(tokenizer, signature.vocabulary_size) if tokenizer else {}
        tokens = np.full((len(lengths), sequence_length), signature.pad_token, np.int64)
        for row, length in zip(tokens, lengths):
            if tokenizer and corpora:
                row[:length] = _sample_passage(tokenizer, corpora[self.corpus], length, rng)
            else:
                row[:length] = _generate_random_tokens(signature, length, rng)
        return tokens


CHECK, CALIBRATION, SEARCH = map(BuiltInData, CORPORA)
"""The three corpora are disjoint."""


@lru_cache(maxsize=2)
def _tokenize_corpora(tokenizer: Tokenizer, vocabulary_size: int) -> dict[str, list[list[int]]]:
    """Return each corpus as a list of tokenized sentences, or {} if a token ID is outside vocabulary_size."""
    corpora = {}
    for name in CORPORA:
        lines = resources.files("exporters.data").joinpath(f"text/{name}.txt").read_text("utf-8").splitlines()
        corpora[name] = [tokenizer.encode(" " + line) for line in lines]
        if max(*tokenizer.prefix_tokens, *tokenizer.suffix_tokens, *map(max, corpora[name])) >= vocabulary_size:
            return {}
    return corpora


def _sample_passage(tokenizer: Tokenizer, sentences: list[list[int]], length: int, rng: np.random.Generator) -> Any:
    """Return `length` tokens from the start of a random sentence, between the tokenizer's prefix and suffix tokens."""
    start = rng.integers(len(sentences))
    body_length = max(0, length - len(tokenizer.prefix_tokens) - len(tokenizer.suffix_tokens))
    body = np.resize(np.concatenate(sentences[start:] + sentences[:start]), body_length)
    return np.concatenate([tokenizer.prefix_tokens, body, tokenizer.suffix_tokens])[:length]


def _generate_random_tokens(signature: Signature, length: int, rng: np.random.Generator) -> Any:
    vocabulary_size, end_token = signature.vocabulary_size, signature.end_token
    tokens = rng.integers(min(4, vocabulary_size // 2), vocabulary_size, length)
    if end_token is not None:  # Some model heads require exactly one end token per row.
        tokens[tokens == end_token] = end_token - 1
        if length > 1:
            tokens[-1] = end_token
    return tokens


def _generate_boxes(signature: Signature, token_mask: Any, rng: np.random.Generator) -> Any:
    """Return each token's bounding box as (left, top, right, bottom). Padding tokens get an all-zero box."""
    page_size = signature.page_size
    top_left = rng.integers(0, page_size + 1, (*token_mask.shape, 2))
    bottom_right = np.minimum(top_left + rng.integers(1, page_size // 10 + 2, top_left.shape), page_size)
    boxes = np.concatenate([top_left, bottom_right], -1) * token_mask[..., None]
    return (boxes / page_size).astype(np.float32) if signature.has_normalized_boxes else boxes


def _count_audio_samples(signature: Signature, length: int) -> int:
    """Return the number of audio samples from which the convolutions produce `length` frames."""
    for kernel, stride in reversed(signature.convolutions):
        length = (length - 1) * stride + kernel
    return length


def _generate_pink_noise(rng: np.random.Generator, shape: tuple[int, ...], axis_count: int) -> Any:
    """Return unit-variance noise whose spectrum decays with frequency, as in natural images and audio.

    The spectrum is shaped along the last `axis_count` axes.
    """
    axes = tuple(range(-axis_count, 0))
    frequency = np.sqrt(sum(map(np.square, np.ix_(*map(np.fft.fftfreq, shape[-axis_count:])))))
    envelope = (frequency + 0.01) ** (-axis_count / 2)
    noise = np.fft.ifftn(np.fft.fftn(rng.standard_normal(shape), axes=axes) * envelope, axes=axes).real
    return (noise / noise.std(axis=axes, keepdims=True)).astype(np.float32, order="C")
