"""A `CachedDecoder` that runs the generation stages in PyTorch, with a KV cache that is updated in place."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from exporters.generation.attention import DecodeStep
from exporters.models.stages import DecoderWrapper, EncoderWrapper
from exporters.spec import STATE_SPECULATION_REASON

Tensors = tuple[torch.Tensor, ...]


class EagerDecoder:
    """`wrapper` must already be on `device`, in `float_type`."""

    has_fixed_shapes = False

    def __init__(self, wrapper: Any, device: Any = "cpu", float_type: torch.dtype = torch.float32) -> None:
        self.wrapper: DecoderWrapper = wrapper
        self.device, self.float_type = device, float_type
        self.wrapper.step_class = DecodeStep
        self.encoder = EncoderWrapper(wrapper) if wrapper.has_encoder else None
        self.encoder_outputs: Tensors = ()

    def allocate(self, rows: int, capacity: int) -> None:
        self.cache = [
            torch.zeros(rows, head_count, capacity, head_size, dtype=self.float_type, device=self.device)
            for head_count, head_size in self.wrapper.cache_sizes
        ]
        self.state = [torch.zeros(rows, *shape, device=self.device) for shape in self.wrapper.state_shapes.values()]

    def encode(self, inputs: Mapping[str, Any]) -> None:
        assert self.encoder
        tensors = tuple(self._to_device(inputs[name]) for name in self.encoder.input_names)
        self.encoder_outputs = self.prepare_stage(self.encoder, tensors)(*tensors)
        if "encoder_lengths" in self.wrapper.input_names:
            self.encoder_outputs += (self._to_device(inputs["attention_mask"].sum(1, dtype=np.int32)),)

    def get_speculation_unsupported_reason(self) -> str:
        return STATE_SPECULATION_REASON if self.wrapper.state_shapes else ""

    def advance(self, tokens: Any, positions: Any, lengths: Any) -> Any:
        return self._run_step(tokens, positions, lengths, lengths[:, None] - 1 - positions[:, :1])

    def verify_tokens(self, tokens: Any, positions: Any, lengths: Any) -> Any:
        return self._run_step(tokens, positions, lengths, positions - positions[:, :1]).reshape(tokens.shape)

    def _run_step(self, tokens: Any, positions: Any, lengths: Any, logit_indices: Any) -> Any:
        cache = self.cache
        if not self.has_fixed_shapes:  # Attention need not read the unwritten part of the KV cache.
            used_length = max(tokens.shape[1], int(lengths.max()))
            cache = [cache_tensor[:, :, :used_length] for cache_tensor in cache]
        tensors = tuple(map(self._to_device, (tokens, positions, lengths)))
        span = tensors[2]  # Only ONNX Runtime reads this input.
        tensors += (span, self._to_device(logit_indices), *cache, *self.state, *self.encoder_outputs)
        self.result = self.prepare_stage(self.wrapper, tensors)(*tensors)
        return self.result[1].cpu().numpy()

    def prepare_stage(self, wrapper: Any, arguments: Tensors) -> Callable[..., Tensors]:
        """Return the callable that runs `wrapper`, the encoder or the decoder, on the shapes of `arguments`."""
        return torch.inference_mode()(wrapper)

    def logits(self) -> Any:
        return self.result[0].float().cpu().numpy()

    def _to_device(self, values: Any) -> torch.Tensor:
        tensor = torch.from_numpy(np.array(values, order="C"))
        return tensor.to(self.device, self.float_type if tensor.is_floating_point() else None)
