"""Generation with torch.compile: one graph for the prompt, one for each step width, and one for any encoder."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from benchmark.engines.base import Job
from benchmark.engines.pytorch.compiled import CompiledBase
from benchmark.engines.pytorch.generator import EagerGenerator
from exporters.models.eager_decoder import Tensors
from exporters.models.stages import STEP_INPUT_NAMES
from exporters.spec import Device, Precision


class CompiledGenerator(EagerGenerator, CompiledBase):
    has_fixed_shapes = True

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        if (self.config.device, self.config.precision) == (Device.CPU, Precision.FP32):
            for layer in self.wrapper.modules():
                if type(layer) in (torch.nn.Linear, Conv1D):
                    layer.forward = partial(_apply_linear, layer)

    def allocate(self, rows: int, capacity: int) -> None:
        super().allocate(rows, capacity)
        self.forward_by_shape.clear()
        # A CUDA graph can mutate only static inputs.
        for tensor in [*self.cache, *self.state] if self.config.cuda_graph else ():
            torch._dynamo.mark_static_address(tensor)

    def encode(self, inputs: Mapping[str, Any]) -> None:
        super().encode(inputs)
        if self.config.cuda_graph:  # The next replay would overwrite the encoder outputs.
            self.encoder_outputs = tuple(tensor.clone() for tensor in self.encoder_outputs)

    def prepare_stage(self, wrapper: Any, arguments: Tensors) -> Callable[..., Tensors]:
        # A prompt and a draft of equal length differ in `logit_indices`.
        distinct_inputs = (*arguments[: len(STEP_INPUT_NAMES)], *arguments[-2:])
        self.input_shapes = tuple(tensor.shape for tensor in distinct_inputs)
        if self.input_shapes not in self.forward_by_shape:
            self.forward_by_shape[self.input_shapes] = self.compile_model(wrapper, arguments)
        return self.forward_by_shape[self.input_shapes]


def _apply_linear(layer: Any, hidden_states: torch.Tensor) -> torch.Tensor:
    """Apply `layer`. For a single token, Inductor's generated loop over the weights is faster than a library matmul."""
    if hidden_states.shape[:-1].numel() > 1:
        return type(layer).forward(layer, hidden_states)
    weight = layer.weight.T.contiguous() if isinstance(layer, Conv1D) else layer.weight
    result = (hidden_states[..., None, :] * weight).sum(-1)
    return result if layer.bias is None else result + layer.bias
