"""Cached attention as custom PyTorch operators, which a back end translates without decomposing them."""

from dataclasses import dataclass, field
from typing import ClassVar

import torch
from torch import Tensor

from exporters.generation.attention import AttentionConfig, DecodeStep, LocalMask, RotaryTables
from exporters.generation.state import FunctionalState


@torch.library.custom_op("exporters::cached_attention", mutates_args=())
def cached_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    keys: Tensor,
    values: Tensor,
    positions: Tensor,
    lengths: Tensor,
    scale: float,
    window: int,
    softcap: float,
    bias: Tensor | None,
    sinks: Tensor | None,
    cos: Tensor | None,
    sin: Tensor | None,
    chunk_size: int = 0,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the output of shape [rows, tokens, heads * head size], and the updated cache `keys` and `values`."""
    if cos is not None and sin is not None:
        query, key = (_apply_rotary(states, cos[positions], sin[positions]) for states in (query, key))
    keys, values = keys.clone(), values.clone()
    config = AttentionConfig(scale, LocalMask(window, chunk_size), softcap, bias, sinks)
    output = DecodeStep(positions, lengths, ()).run_self_attention(query, key, value, keys, values, config)
    return output.flatten(2).clone(), keys, values


@cached_attention.register_fake
def _infer_cached_attention_shapes(
    query: Tensor, _key: Tensor, value: Tensor, keys: Tensor, values: Tensor, *_: object
) -> object:
    return _allocate_output(query, value), torch.empty_like(keys), torch.empty_like(values)


@torch.library.custom_op("exporters::cross_attention", mutates_args=())
def cross_attention(query: Tensor, keys: Tensor, values: Tensor, lengths: Tensor | None, scale: float) -> Tensor:
    step = DecodeStep(query, query, (), cross_lengths=lengths)
    return step.run_cross_attention(query, keys, values, scale).flatten(2).clone()


@cross_attention.register_fake
def _infer_cross_attention_shape(query: Tensor, _keys: Tensor, values: Tensor, *_: object) -> Tensor:
    return _allocate_output(query, values)


def _allocate_output(query: Tensor, values: Tensor) -> Tensor:
    return query.new_empty(query.shape[0], query.shape[2], query.shape[1] * values.shape[3])


def _apply_rotary(states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half = cos.shape[-1]
    first, second, unrotated = states[..., :half], states[..., half : 2 * half], states[..., 2 * half :]
    cos, sin = cos[:, None], sin[:, None]
    return torch.cat([first * cos - second * sin, second * cos + first * sin, unrotated], -1)


@dataclass
class FunctionalStep(DecodeStep):
    """A decoder step that mutates no tensor, for export. The updated KV cache is collected in `present`."""

    state_class = FunctionalState
    present: list[Tensor] = field(default_factory=list)
    pending_rotary_tables: ClassVar[list[RotaryTables]] = []
    """The rotary embedding that the model has deferred to the next attention layer, if any."""

    def pop_rotary_tables(self) -> tuple[Tensor | None, Tensor | None]:
        return self.pending_rotary_tables.pop() if self.pending_rotary_tables else (None, None)

    def run_self_attention(
        self, query: Tensor, key: Tensor, value: Tensor, keys: Tensor, values: Tensor, config: AttentionConfig
    ) -> Tensor:
        scale, (window, chunk_size), softcap, bias, sinks = config
        parameters = (scale, window, softcap, bias, sinks, *self.pop_rotary_tables(), chunk_size)
        output, *present = cached_attention(query, key, value, keys, values, self.positions, self.lengths, *parameters)
        self.present += present
        return output.unflatten(2, (query.shape[1], -1))

    def run_cross_attention(self, query: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        return cross_attention(query, keys, values, self.cross_lengths, scale).unflatten(2, (query.shape[1], -1))
