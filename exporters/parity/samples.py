"""Seeded texts, images and audio for the parity check's requests."""

import random
from pathlib import Path
from typing import Any

import numpy as np

from exporters.pipeline.request import Request

ENGLISH_TEXT = "the capital of France is Paris and Maria Lindqvist flew from Oslo to a well-known city in 1999"
IRREGULAR_TEXT = "Zoë's CAFÉ ,\tdon't\n\n  東京 3.5% ☃ !"
"""Has upper case, accents, inner whitespace, and characters that most vocabularies lack."""
SAMPLED_TOKEN_COUNT = 200
SAMPLED_WORD_COUNT = 20
MAX_WINDOW_TOKENS = 4200
MAX_PARAMETER_TOKENS = 1.5e11
"""Bounds the product of a model's parameter count and a long request's token count, and so the check's duration."""
MIN_WINDOW_BOUND = 1024
"""A window or limit up to this length is exceeded whatever the model's size."""
WINDOW_ATTRIBUTES = ("sliding_window", "attention_window", "attention_chunk_size", "local_attention", "window_size")
MIN_LONG_TOKENS = 64
MAX_MARGIN_TOKENS = 64
UNLIMITED_LENGTH = 10**6
"""A tokenizer with no limit has a `model_max_length` above this."""


class TextSampler:
    """Makes texts from words that `tokenizer` knows, so that it works for a vocabulary in any language."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer, self.rng = tokenizer, random.Random(0)
        token_ids = sorted(set(range(len(tokenizer))) - set(tokenizer.all_special_ids))
        sampled_ids = self.rng.sample(token_ids, min(len(token_ids), SAMPLED_TOKEN_COUNT))
        vocabulary_words = [tokenizer.decode([token_id]).strip() for token_id in sampled_ids]
        self.words = self._select_known(ENGLISH_TEXT.split())
        self.words += self._select_known([word for word in vocabulary_words if word.isalnum()])[:SAMPLED_WORD_COUNT]
        self.words = self.words or ENGLISH_TEXT.split()

    def _encode_text(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def _select_known(self, words: list[str]) -> list[str]:
        return [word for word in words if (ids := self._encode_text(word)) and self.tokenizer.unk_token_id not in ids]

    def make_text(self, token_count: int) -> str:
        """Return a text that ends with the word at which it reaches `token_count` tokens."""
        words = self.rng.choices(self.words, k=token_count)
        low, high = 1, len(words)
        while low < high:
            middle = (low + high) // 2
            is_enough = len(self._encode_text(" ".join(words[:middle]))) >= token_count
            low, high = (low, middle) if is_enough else (middle + 1, high)
        return " ".join(words[:low])

    def make_short_texts(self) -> dict[str, str]:
        """Return texts of different lengths, by their description."""
        return {
            "a short text": self.make_text(3),
            "a text with surrounding whitespace": f"  {self.make_text(6)} \n",
            "a sentence": self.make_text(13),
            "a text with irregular characters": f"{self.words[0]} {IRREGULAR_TEXT}",
        }

    def make_pairs(self, long_token_count: int) -> dict[str, Request]:
        return {
            "a pair": Request((f"{self.make_text(3)} ", f" {self.make_text(7)}")),
            "a long pair": Request((self.make_text(long_token_count // 3), self.make_text(long_token_count * 2 // 3))),
        }


def get_long_token_count(model: Any, limit: int, exceeds_limit: bool = True) -> int:
    """Return a token count above every attention window that is within `limit`, and above `limit` if `exceeds_limit`.

    A window or limit that would take too long to run is ignored.
    """
    bound = min(max(MAX_PARAMETER_TOKENS / model.num_parameters(), MIN_WINDOW_BOUND), MAX_WINDOW_TOKENS, limit)
    config = model.config.get_text_config()
    windows = [size for name in WINDOW_ATTRIBUTES for size in np.ravel(getattr(config, name, None) or 0).tolist()]
    sizes = [size for size in windows if isinstance(size, int) and size < bound]
    longest = max(sizes, default=0) if limit > bound or not exceeds_limit else limit
    return max(longest + min(longest // 4, MAX_MARGIN_TOKENS) + 8, 0 if longest == limit else MIN_LONG_TOKENS)


def write_images(output_directory: Path) -> list[Path]:
    """Write a landscape RGB image, a portrait one with an alpha channel, and a greyscale one."""
    from PIL import Image

    rng, paths = np.random.default_rng(0), []
    for mode, size in (("RGB", (301, 200)), ("RGBA", (90, 141)), ("L", (64, 64))):
        paths.append(output_directory / f"{mode}.png")
        Image.fromarray(rng.integers(0, 256, (6, 7, 4), np.uint8)).resize(size).convert(mode).save(paths[-1])
    return paths


def write_audio(path: Path, sample_count: int, sampling_rate: int) -> None:
    """Write a frequency sweep with noise, as a float32 WAV file."""
    import soundfile

    rng, seconds = np.random.default_rng(sample_count), np.arange(sample_count) / sampling_rate
    sweep = np.sin(2 * np.pi * (220 * seconds + 40 * np.sin(5 * seconds)))
    soundfile.write(path, 0.2 * sweep + rng.normal(0, 0.05, sample_count), sampling_rate, subtype="FLOAT")
