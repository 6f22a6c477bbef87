"""Llama 4's position encodings, computed from each row's positions in real arithmetic.

transformers rotates with complex tensors, which the exporters cannot translate. It also takes the positions for
its attention temperature from its own KV cache, which a decode step does not use.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor


def patch_position_encodings(model: Any) -> None:
    """Move the position encodings of every Llama 4 attention layer of `model` into its `encode_positions` hook."""
    for text_model in [module for module in model.modules() if type(module).__name__ == "Llama4TextModel"]:
        rotary = text_model.rotary_emb
        rotary.forward = lambda *_: None
        for attention in (layer.self_attn for layer in text_model.layers):
            if attention.use_rope:
                # The unweighted RMS norm of queries and keys commutes with the rotation, and cancels its scaling.
                scaling = 1.0 if hasattr(attention, "qk_norm") else rotary.attention_scaling
                attention.encode_positions = partial(_rotate_channel_pairs, rotary, scaling)
            elif attention.attn_temperature_tuning:
                attention.encode_positions = partial(_apply_temperature, attention.floor_scale, attention.attn_scale)
            attention.use_rope = attention.attn_temperature_tuning = False


def _rotate_channel_pairs(
    rotary: Any, scaling: float, query: Tensor, key: Tensor, positions: Tensor
) -> tuple[Tensor, Tensor]:
    angles = positions[:, None, :, None].float() * rotary.inv_freq.float()
    cos, sin = angles.cos() * scaling, angles.sin() * scaling

    def rotate_states(states: Tensor) -> Tensor:
        even, odd = states[..., 0::2].float(), states[..., 1::2].float()
        return torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(3).to(states.dtype)

    return rotate_states(query), rotate_states(key)


def _apply_temperature(
    interval: float, scale: float, query: Tensor, key: Tensor, positions: Tensor
) -> tuple[Tensor, Tensor]:
    interval_counts = ((positions[:, None, :, None].float() + 1) / interval).floor()
    return (query * (1 + scale * (1 + interval_counts).log())).to(query.dtype), key
