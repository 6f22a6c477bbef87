"""The decode loop of every engine, which the benchmark times and a bundle runs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

NOT_FORCED = -1
"""Sentinel in `forced_tokens`: keep the token that the model predicts."""
CHECK_STEP_COUNT = 3


class CachedDecoder(Protocol):
    """A model with a KV cache on its device. It serves one batch at a time."""

    def allocate(self, rows: int, capacity: int) -> None:
        """Allocate a KV cache for `rows` sequences of `capacity` tokens, replacing any existing cache."""

    def encode(self, inputs: Mapping[str, Any]) -> None:
        """Run the encoder and cache its keys and values."""

    def advance(self, tokens: Any, positions: Any, lengths: Any) -> Any:
        """Write `tokens` to the KV cache at `positions` and return each row's next token.

        `lengths` is each row's sequence length after the write.
        """

    def logits(self) -> Any:
        """Copy the last step's logits from the device, as an array with one row for each token that it returned."""


def generate_tokens(
    model: CachedDecoder,
    inputs: Mapping[str, Any],
    start_token: int | None,
    step_count: int,
    forced_tokens: Any = (),
    select_tokens: Callable[[Any], Any] | None = None,
    rescale_length: int = 0,
) -> Iterator[Any]:
    """Yield the next token of every row, `step_count` times. `start_token` is None for a decoder-only model.

    `forced_tokens` overrides the predictions of the first steps. An element is one token for all rows, or one per row.
    `select_tokens` maps each step's predictions to the tokens to continue with. The KV cache must be allocated.
    When a row grows beyond a nonzero `rescale_length`, its rotary frequencies change, so all tokens are run again.
    """
    inputs = move_padding(inputs)
    if start_token is None:
        tokens, lengths = inputs["input_ids"], inputs["attention_mask"].sum(1, dtype=np.int32)
    else:
        model.encode(inputs)
        row_count = len(next(iter(inputs.values())))
        tokens, lengths = np.full((row_count, 1), start_token), np.ones(row_count, np.int32)
    positions, history = _get_prompt_positions(tokens), tokens
    for step in range(step_count):
        next_tokens = model.advance(tokens, positions, lengths)
        if step < len(forced_tokens):
            next_tokens = np.where(forced_tokens[step] == NOT_FORCED, next_tokens, forced_tokens[step])
        if select_tokens:
            next_tokens = select_tokens(next_tokens)
        yield next_tokens
        tokens, positions, lengths = next_tokens[:, None], lengths[:, None].astype(np.int64), lengths + 1
        if rescale_length:
            history = np.pad(history, ((0, 0), (0, 1)))
            np.put_along_axis(history, positions, tokens, 1)
            if rescale_length + 1 in lengths:
                tokens = history[:, : lengths.max()]
                positions = _get_prompt_positions(tokens)


def _get_prompt_positions(tokens: Any) -> Any:
    return np.tile(np.arange(tokens.shape[1]), (len(tokens), 1))


def move_padding(inputs: Mapping[str, Any], to_left: bool = False) -> Mapping[str, Any]:
    """Return `inputs` with all padding on the right, or on the left if `to_left`.

    With right padding, a token's position equals its index in the KV cache, and attention needs only row lengths.
    """
    mask = inputs.get("attention_mask")
    if mask is None or mask.all():
        return inputs
    order = np.argsort(mask != 0 if to_left else mask == 0, axis=1, kind="stable")
    return {name: np.take_along_axis(values, order, 1) for name, values in inputs.items()}


def get_unpadded_tokens(inputs: Mapping[str, Any]) -> list[list[int]]:
    """Return each row's token ids. An image or a recording has none."""
    if "input_ids" not in inputs:
        return [[] for _ in next(iter(inputs.values()))]
    mask = inputs.get("attention_mask", np.ones_like(inputs["input_ids"]))
    return [tokens[row_mask > 0].tolist() for tokens, row_mask in zip(inputs["input_ids"], mask)]


def collect_until_eos(steps: Iterator[Any], end_tokens: Sequence[int]) -> list[list[int]]:
    """Return each row's tokens before its first end token. Stop consuming `steps` once every row has finished."""
    rows: list[list[int]] = []
    finished = np.zeros(1, bool)
    for next_tokens in steps:
        rows = rows or [[] for _ in next_tokens]
        finished = finished | np.isin(next_tokens, end_tokens)
        if finished.all():
            break
        for index in np.flatnonzero(~finished):
            rows[index].append(int(next_tokens[index]))
    return rows


def get_cache_shape(inputs: Mapping[str, Any], start_token: int | None, new_token_count: int) -> tuple[int, int]:
    """Return the row count and the capacity in tokens of the KV cache that a request needs."""
    row_count, prompt_length = next(iter(inputs.values())).shape[:2]
    return row_count, new_token_count + (prompt_length if start_token is None else 1)


def compute_check_logits(model: CachedDecoder, inputs: Mapping[str, Any], start_token: int | None) -> Any:
    """Return the logits after the prompt and two forced tokens, to check that two machines run the model alike."""
    model.allocate(*get_cache_shape(inputs, start_token, CHECK_STEP_COUNT))
    list(generate_tokens(model, inputs, start_token, CHECK_STEP_COUNT, forced_tokens=(5, 7)))
    return model.logits()
