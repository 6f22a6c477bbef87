"""Export of a decoder's attention layers as ONNX Runtime operators whose past and present KV cache share a buffer."""

import contextlib
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from exporters.generation.attention import AttentionConfig, RotaryTables, compute_unfused_attention
from exporters.generation.longrope import get_rescale_length
from exporters.generation.operators import FunctionalStep
from exporters.models.stages import DecoderWrapper
from exporters.onnx.state_operators import OnnxState
from exporters.spec import PROBE_SHAPES, Unsupported

HEAD_SIZE_MULTIPLE, ROTARY_HEAD_SIZE_MULTIPLE = 8, 16
"""GroupQueryAttention requires a head size that is a multiple of 8, or of 16 if it applies the rotary embedding."""
APPLY_ROTARY_FUNCTION = "apply_rotary_pos_emb"
MASK_FILTER_VALUE = -1e30


class OnnxStep(FunctionalStep):
    """A decode step made of symbolic ONNX Runtime operators. It can be traced but not executed."""

    state_class = OnnxState

    def run_self_attention(
        self, query: Tensor, key: Tensor, value: Tensor, keys: Tensor, values: Tensor, config: AttentionConfig
    ) -> Tensor:
        cos, sin = self.pop_rotary_tables()
        if not self.present:
            self.last_indices = self.lengths - 1
        attributes = {
            "num_heads": query.shape[1],
            "kv_num_heads": key.shape[1],
            "scale": config.scale,
            "softcap": float(config.softcap),
            "local_window_size": config.local_mask.window or -1,
            "do_rotary": int(cos is not None),
        }
        inputs: list[Any] = [*map(_merge_heads, (query, key, value)), keys, values, self.last_indices, self.span]
        inputs += [cos, sin, None, self._slice_bias(config.bias), config.sinks]
        while inputs[-1] is None:
            inputs.pop()
        result, *present = torch.onnx.ops.symbolic_multi_out(
            "com.microsoft::GroupQueryAttention",
            inputs,
            attributes,
            dtypes=[query.dtype] * 3,
            shapes=[inputs[0].shape, keys.shape, values.shape],
            version=1,
        )
        self.present += present
        return result.unflatten(2, (query.shape[1], -1))

    def _slice_bias(self, bias: Tensor | None) -> Tensor | None:
        """Slice the key axis of a position bias to `span` keys."""
        if bias is not None and not self.present:  # T5's layers share one bias, so only the first layer slices it.
            start, axis = (torch.tensor([number], dtype=torch.int32) for number in (0, 3))
            inputs = [bias, start, self.span, axis]
            self.sliced_bias = torch.onnx.ops.symbolic("Slice", inputs, dtype=bias.dtype, shape=bias.shape)
            self.full_bias = bias
        if bias is not None and bias is not self.full_bias:
            raise Unsupported("this model has a separate position bias for each layer: use -e torch")
        return None if bias is None else self.sliced_bias

    def run_cross_attention(self, query: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        inputs = [_merge_heads(query), keys, values]
        inputs += [] if self.cross_lengths is None else [None, self.cross_lengths]
        result = torch.onnx.ops.symbolic(
            "com.microsoft::MultiHeadAttention",
            inputs,
            {"num_heads": query.shape[1], "scale": scale, "mask_filter_value": MASK_FILTER_VALUE},
            dtype=query.dtype,
            shape=inputs[0].shape,
            version=1,
        )
        return result.unflatten(2, (query.shape[1], -1))


class UnfusedStep(OnnxStep):
    """A decode step whose self-attention uses standard operators, which attend over the KV cache's full capacity.

    The scatter copies nothing when its output and its input share a buffer.
    """

    def run_self_attention(
        self, query: Tensor, key: Tensor, value: Tensor, keys: Tensor, values: Tensor, config: AttentionConfig
    ) -> Tensor:
        for past, update in ((keys, key), (values, value)):
            self.present.append(past.scatter(2, self.positions[:, None, :, None].expand_as(update), update))
        keys, values = self.present[-2:]
        return compute_unfused_attention(query, keys, values, self.get_mask(keys.shape[2], config.local_mask), config)


def _merge_heads(heads: Tensor) -> Tensor:
    return heads.transpose(1, 2).flatten(2)


@contextlib.contextmanager
def patch_for_export(decoder: DecoderWrapper, fuse_attention: bool) -> Iterator[None]:
    """Patch `decoder` to trace as ONNX operators. Attention that GroupQueryAttention lacks is left unfused."""
    head_sizes = {size for _, size in decoder.cache_sizes}
    fuse_attention = (
        fuse_attention
        and decoder.cache_sizes[::2] == decoder.cache_sizes[1::2]
        and not any(size % HEAD_SIZE_MULTIPLE for size in head_sizes)
        and not any(mask.chunk_size for mask in decoder.local_masks)
    )
    _ = decoder.dimensions  # Compute the cached property while the decoder can still be executed.
    probe_inputs = decoder.make_inputs(decoder.info.clamp_shape(PROBE_SHAPES[1]))
    expected_logits = decoder.compute_outputs(probe_inputs)["logits"]
    with contextlib.ExitStack() as patches:
        has_fixed_frequencies = not get_rescale_length(decoder.config)
        if (
            fuse_attention
            and has_fixed_frequencies
            and not any(size % ROTARY_HEAD_SIZE_MULTIPLE for size in head_sizes)
        ):
            _defer_rotary_to_attention(decoder, patches)
            if not _matches_logits(decoder, probe_inputs, expected_logits):
                patches.close()
        patches.enter_context(mock.patch.object(decoder, "step_class", OnnxStep if fuse_attention else UnfusedStep))
        yield


def _defer_rotary_to_attention(decoder: DecoderWrapper, patches: contextlib.ExitStack) -> None:
    """Patch the rotary modules to return full cos and sin tables, and the apply function to pass them to attention."""

    def defer_rotary(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        if cos.shape[1] % HEAD_SIZE_MULTIPLE:
            raise ValueError
        FunctionalStep.pending_rotary_tables[:] = [RotaryTables(cos, sin)]
        return query, key

    patches.callback(FunctionalStep.pending_rotary_tables.clear)
    for module in [submodule for submodule in decoder.modules() if hasattr(submodule, "rope_type")]:
        get_tables = partial(_get_rotary_tables, module.forward, decoder.info.max_length, {})
        patches.enter_context(mock.patch.object(module, "forward", get_tables))
        patches.enter_context(
            mock.patch.object(sys.modules[type(module).__module__], APPLY_ROTARY_FUNCTION, defer_rotary, create=True)
        )


def _get_rotary_tables(
    forward: Any, max_length: int, table_cache: dict[Any, Any], hidden_states: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """Return the cos and sin tables. The first run caches them per layer type, so that tracing sees constants."""
    layer_types = tuple(argument for argument in (*args, *kwargs.values()) if isinstance(argument, str))
    if layer_types not in table_cache:
        tables = [batched[0] for batched in forward(hidden_states, torch.arange(max_length)[None], *layer_types)]
        has_equal_halves = all(torch.equal(*table.chunk(2, -1)) for table in tables)
        table_cache[layer_types] = tuple(
            table.chunk(2, -1)[0].contiguous() if has_equal_halves else table for table in tables
        )
    return table_cache[layer_types]


def _matches_logits(decoder: DecoderWrapper, inputs: dict[str, Any], expected: Any) -> bool:
    """Return whether the patched decoder reproduces the `expected` logits.

    It does not if the model pairs its rotary channels differently, or transforms them further before attention.
    """
    try:
        logits = decoder.compute_outputs(inputs)["logits"]
        return bool(np.linalg.norm(logits - expected) <= 1e-5 * np.linalg.norm(expected))
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
        return False
