"""Attention over a preallocated KV cache, registered with transformers as every layer's attention implementation."""

import contextlib
import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface

from exporters.generation.state import StepState

IMPLEMENTATION_NAME = "static_kv_cache"
"""transformers has no mask function registered under this name, so it creates no mask."""


class LocalMask(NamedTuple):
    """How a layer restricts causal attention. A size of 0 is no restriction."""

    window: int = 0
    """A token attends to this many tokens, including itself."""
    chunk_size: int = 0
    """A token attends within its chunk. Chunks start at multiples of this size."""


class AttentionConfig(NamedTuple):
    """Attention parameters of one layer: scale, local mask, logit soft cap, position bias and sinks."""

    scale: float
    local_mask: LocalMask = LocalMask()
    softcap: float = 0.0
    bias: Tensor | None = None
    sinks: Tensor | None = None
    """One logit per head that enters the softmax but has no value vector."""


class RotaryTables(NamedTuple):
    """Cosines and sines of a rotary embedding, each of shape [positions, channel pairs]."""

    cos: Tensor
    sin: Tensor


@dataclass
class DecodeStep:
    """State of one decoder call. The layers update the KV cache in place."""

    positions: Tensor
    lengths: Tensor
    cache: Sequence[Tensor]
    """Alternating keys and values, each of shape [rows, heads, capacity, head size]."""
    cross_cache: Sequence[Tensor] = ()
    """The encoder's keys and values, in the same layout."""
    cross_lengths: Tensor | None = None
    cross_attention_flags: Sequence[bool] = ()
    """For each attention layer in call order, whether it attends to the encoder."""
    span: Tensor | None = None
    """Upper bound on the key count: the length of a prompt, or else the capacity."""
    local_masks: Sequence[LocalMask] = ()
    """For each attention layer in call order, the mask that `report_local_masks` found."""
    logit_indices: Tensor | None = None
    """The tokens whose logits are computed, as indices of shape [rows, count] into the token axis."""
    state: StepState | None = None
    state_class: ClassVar[type[StepState]] = StepState
    call_count: int = 0
    masks: dict[LocalMask, Tensor] = field(default_factory=dict)

    def is_prefill(self, token_count: int) -> bool:
        """Return whether the tokens are a prompt at position 0. The only other step of several verifies a draft."""
        return token_count > 1 and self.logit_indices is not None and self.logit_indices.shape[1] == 1

    def run_attention(self, query: Tensor, key: Tensor, value: Tensor, config: AttentionConfig) -> Tensor:
        is_cross = self.cross_attention_flags[self.call_count]
        index = 2 * self.cross_attention_flags[: self.call_count].count(is_cross)
        config = config._replace(local_mask=self.local_masks[self.call_count])
        self.call_count += 1
        if is_cross:
            return self.run_cross_attention(query, self.cross_cache[index], self.cross_cache[index + 1], config.scale)
        return self.run_self_attention(query, key, value, self.cache[index], self.cache[index + 1], config)

    def run_self_attention(
        self, query: Tensor, key: Tensor, value: Tensor, keys: Tensor, values: Tensor, config: AttentionConfig
    ) -> Tensor:
        """Write `key` and `value` to the cache tensors `keys` and `values`, then attend to them."""
        row_indices = torch.arange(len(query), device=query.device)[:, None]
        keys[row_indices, :, self.positions] = key.transpose(1, 2).to(keys.dtype)
        values[row_indices, :, self.positions] = value.transpose(1, 2).to(values.dtype)
        length = query.shape[2]
        is_prefill = self.is_prefill(length)
        if is_prefill:
            keys, values = key, value
        is_causal = is_prefill and not 0 < max(config.local_mask.window, config.local_mask.chunk_size) < length
        mask = self.get_mask(keys.shape[2], config.local_mask)
        return compute_attention(query, keys, values, mask, config, is_causal)

    def get_mask(self, key_count: int, local_mask: LocalMask) -> Tensor:
        """Return the boolean mask of shape [rows, 1, tokens, keys]. Layers with the same `local_mask` share it."""
        if local_mask not in self.masks:
            positions = self.positions[:, None, :, None]
            distance = positions - torch.arange(key_count, device=positions.device)
            mask = distance >= 0
            if local_mask.window:
                mask = mask & (distance < local_mask.window)
            if local_mask.chunk_size:
                mask = mask & (distance <= positions % local_mask.chunk_size)
            self.masks[local_mask] = mask
        return self.masks[local_mask]

    def run_cross_attention(self, query: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        mask = None
        if self.cross_lengths is not None:
            mask = torch.arange(keys.shape[2], device=query.device) < self.cross_lengths[:, None, None, None]
        return compute_attention(query, keys.to(query.dtype), values.to(query.dtype), mask, AttentionConfig(scale))


def compute_attention(
    query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, config: AttentionConfig, is_causal: bool = False
) -> Tensor:
    """Return attention of shape [rows, tokens, heads, head size]. `is_causal` means that `mask` is purely causal."""
    row_count, head_count, length, head_size = query.shape
    if config.softcap or config.bias is not None or config.sinks is not None:
        return compute_unfused_attention(query, keys, values, mask, config)
    if length == 1:  # Treat the query heads of one KV head as its tokens, so that no key is copied.
        grouped_query = query.reshape(row_count, keys.shape[1], -1, head_size)
        output = scaled_dot_product_attention(grouped_query, keys, values, mask, scale=config.scale)
        return output.reshape(row_count, 1, head_count, -1)
    options = {"is_causal": is_causal, "scale": config.scale, "enable_gqa": head_count != keys.shape[1]}
    return scaled_dot_product_attention(query, keys, values, None if is_causal else mask, **options).transpose(1, 2)


def compute_unfused_attention(
    query: Tensor, keys: Tensor, values: Tensor, mask: Any, config: AttentionConfig
) -> Tensor:
    group_size = query.shape[1] // keys.shape[1]
    if group_size > 1:
        keys, values = keys.repeat_interleave(group_size, 1), values.repeat_interleave(group_size, 1)
    scores = (query @ keys.transpose(2, 3)).float() * config.scale
    if config.softcap:
        scores = torch.tanh(scores / config.softcap) * config.softcap
    if config.bias is not None:
        scores = scores + config.bias[..., : keys.shape[2]]
    scores = scores.masked_fill(~mask, torch.finfo(scores.dtype).min)
    if config.sinks is not None:
        scores = torch.cat([scores, config.sinks.float().reshape(1, -1, 1, 1).expand(*scores.shape[:3], 1)], -1)
    weights = scores.softmax(-1)[..., : keys.shape[2]]
    return (weights.to(values.dtype) @ values).transpose(1, 2)


def _dispatch_attention(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **keywords: Any) -> Any:
    """Pass a call from transformers' `AttentionInterface` to the `DecodeStep` in `keywords`."""
    scale, step = keywords.get("scaling"), keywords["step"]
    if encode_positions := getattr(module, "encode_positions", None):
        query, key = encode_positions(query, key, step.positions)
    config = AttentionConfig(
        query.shape[-1] ** -0.5 if scale is None else scale,
        mask if isinstance(mask, LocalMask) else LocalMask(keywords.get("sliding_window") or 0),
        keywords.get("softcap") or 0.0,
        keywords.get("position_bias"),
        keywords.get("s_aux"),
    )
    return step.run_attention(query, key, value, config).contiguous(), None


@contextlib.contextmanager
def report_local_masks() -> Iterator[None]:
    """Make transformers pass a `LocalMask` to each layer for which it would create a local mask.

    Some models, such as Qwen2-MoE, state their window only through that mask.
    """

    def describe_mask(mask_function: Any, local_size: int | None = None, **_: Any) -> LocalMask | None:
        if not local_size:
            return None
        # The first token of the second chunk cannot attend to the token before it.
        is_window = local_size == 1 or mask_function(*torch.tensor([0, 0, local_size, local_size - 1]))
        return LocalMask(window=local_size) if is_window else LocalMask(chunk_size=local_size)

    with mock.patch.dict(AttentionMaskInterface._global_mapping, {IMPLEMENTATION_NAME: describe_mask}):
        yield


def install_cached_attention(decoder: torch.nn.Module) -> None:
    """Switch `decoder` to cached attention, after which the model must be called with `step=`.

    Configs are copied, so an encoder that shares one keeps its attention implementation.
    """
    AttentionInterface.register(IMPLEMENTATION_NAME, _dispatch_attention)
    config_copies: dict[int, Any] = {}
    for module in decoder.modules():
        if config := getattr(module, "config", None):
            module.config = config_copies.setdefault(id(config), copy.copy(config))
            module.config._attn_implementation_internal = IMPLEMENTATION_NAME
