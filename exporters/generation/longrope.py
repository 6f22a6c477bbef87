"""Phi-3's rotary embedding, whose frequencies depend on whether a row is longer than the model's original length.

transformers selects one set of frequencies for the whole batch, from its last position. Here each row selects its own.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS


def get_rescale_length(config: Any) -> int:
    """Return the length beyond which the frequencies change and the KV cache is recomputed, or 0 if there is none."""
    if config.model_type == "phi3" and config.rope_parameters["rope_type"] == "longrope":
        return config.rope_parameters["original_max_position_embeddings"]
    return 0


def patch_rotary_embedding(model: Any) -> list[torch.nn.Module]:
    """Make the rotary embedding of a longrope `model` take `step=`. Return the patched modules."""
    if not (rescale_length := get_rescale_length(model.config)):
        return []
    rotary = model.base_model.rotary_emb
    long_frequencies, _ = ROPE_INIT_FUNCTIONS["longrope"](rotary.config, seq_len=rescale_length + 1)
    rotary.register_buffer("long_frequencies", long_frequencies, persistent=False)
    rotary.forward = partial(_compute_cos_and_sin, rotary, rescale_length)
    return [rotary]


def _compute_cos_and_sin(
    rotary: Any, rescale_length: int, hidden_states: Tensor, position_ids: Tensor, step: Any
) -> tuple[Tensor, Tensor]:
    # The first token with logits decides for its row. So a draft that crosses the length has exact results before it,
    # and the decode loop does not use those after it.
    first_positions = position_ids[:, :1] + (0 if step.logit_indices is None else step.logit_indices[:, :1])
    is_long = first_positions[:, :, None] >= rescale_length
    angles = position_ids[..., None].float() * torch.where(is_long, rotary.long_frequencies, rotary.original_inv_freq)
    angles = torch.cat([angles, angles], -1)
    cos, sin = (values * rotary.attention_scaling for values in (angles.cos(), angles.sin()))
    return cos.to(hidden_states.dtype), sin.to(hidden_states.dtype)
