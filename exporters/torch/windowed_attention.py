"""Longformer's attention as slices and matmuls. The original uses strided views and sizes that depend on the mask."""

from typing import Any

import torch
from torch.nn import functional

from exporters.spec import Unsupported


def is_windowed(module: torch.nn.Module) -> bool:
    return type(module).__name__ in ("LongformerSelfAttention", "LEDEncoderSelfAttention")


class WindowedAttention(torch.nn.Module):
    """Each block of `radius` queries attends to its own and the two adjacent key blocks, so the cost stays linear."""

    def __init__(self, original: Any, is_global: torch.Tensor) -> None:
        """Wrap `original`. `is_global` marks the tokens that had global attention for the example input."""
        super().__init__()
        if is_global[:, 1:].any():
            raise Unsupported(
                "this head chooses its global tokens from the text, which a graph cannot do: use -e torch"
            )
        self.first_is_global = bool(is_global.any())
        self.layers = original
        self.head_count: int = original.num_heads
        self.radius: int = original.one_sided_attn_window_size
        self.scale: float = original.head_dim**-0.5

    def forward(self, hidden_states: torch.Tensor, attention_mask: torch.Tensor, **_: Any) -> tuple[torch.Tensor]:
        """Attend. `attention_mask` is [batch, length]: negative for padding, positive for a global token, else 0."""
        layers, radius = self.layers, self.radius
        query = self._split_heads(layers.query(hidden_states)) * self.scale
        key, value = self._split_heads(layers.key(hidden_states)), self._split_heads(layers.value(hidden_states))

        is_local = (attention_mask == 0).to(query.dtype)[:, None, :, None]
        positions = torch.arange(3 * radius, device=query.device)
        in_window = (positions - positions[radius : 2 * radius, None]).abs() <= radius
        visible = (self._concat_adjacent_blocks(is_local).transpose(-1, -2) > 0) & in_window
        query_blocks = query.unflatten(2, (-1, radius))
        scores = _mask_scores(query_blocks @ self._concat_adjacent_blocks(key).transpose(-1, -2), visible)

        if self.first_is_global:
            is_global = (attention_mask[:, :1] > 0)[:, None, None, None]
            global_scores = _mask_scores(query_blocks @ key[:, :, None, :1].transpose(-1, -2), is_global)
            weights = torch.cat([global_scores, scores], -1).softmax(-1)
            attended = weights[..., :1] * value[:, :, None, :1] + weights[..., 1:] @ self._concat_adjacent_blocks(value)
        else:
            attended = scores.softmax(-1) @ self._concat_adjacent_blocks(value)
        result = attended.flatten(2, 3).transpose(1, 2).flatten(2)

        if self.first_is_global:
            result = torch.cat([self._compute_global_attention(hidden_states, attention_mask >= 0), result[:, 1:]], 1)
        return (result.masked_fill((attention_mask < 0).unsqueeze(-1), 0.0),)

    def _compute_global_attention(self, hidden_states: torch.Tensor, is_not_padding: torch.Tensor) -> torch.Tensor:
        """Return the first token's output. It attends to all tokens, using the separate global projections."""
        layers = self.layers
        query = self._split_heads(layers.query_global(hidden_states[:, :1])) * self.scale
        key = self._split_heads(layers.key_global(hidden_states))
        value = self._split_heads(layers.value_global(hidden_states))
        weights = _mask_scores(query @ key.transpose(-1, -2), is_not_padding[:, None, None]).softmax(-1)
        return (weights @ value).transpose(1, 2).flatten(2)

    def _split_heads(self, tokens: torch.Tensor) -> torch.Tensor:
        return tokens.unflatten(-1, (self.head_count, -1)).transpose(1, 2)

    def _concat_adjacent_blocks(self, tokens: torch.Tensor) -> torch.Tensor:
        """Map [batch, heads, length, size] to [batch, heads, blocks, 3 * radius, size], zero-padded at both ends."""
        blocks = functional.pad(tokens, (0, 0, self.radius, self.radius)).unflatten(2, (-1, self.radius))
        return torch.cat([blocks[:, :, :-2], blocks[:, :, 1:-1], blocks[:, :, 2:]], 3)


def _mask_scores(scores: torch.Tensor, visible: torch.Tensor) -> torch.Tensor:
    return scores.masked_fill(~visible, torch.finfo(scores.dtype).min)
