"""Routing of transformers' convolution and recurrent layers to the `StepState` of a decoder step.

These layers call a few functions that have the same name and signature in every modeling module. Each is wrapped once
per process, and the wrapper calls the original unless it receives `step=`, so other models are unaffected.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus
from transformers.activations import ACT2FN

from exporters.generation.state import StepState

CONVOLUTION_FUNCTION = "causal_conv1d_forward"
L2_NORM_EPSILON = 1e-6


def find_stateful_layers(model: torch.nn.Module) -> list[torch.nn.Module]:
    """Return the layers with convolution or recurrent state. Each supported recurrent layer has a convolution too."""
    return [
        module
        for module in model.modules()
        if hasattr(sys.modules.get(type(module).__module__), CONVOLUTION_FUNCTION)
        and any(isinstance(child, torch.nn.Conv1d) for child in module.children())
    ]


def install_step_state(layers: list[torch.nn.Module]) -> None:
    """Make `layers` use the state of their `step=` argument."""
    for layer in layers:
        _wrap_functions(type(layer).__module__)


@functools.cache
def _wrap_functions(module_name: str) -> None:
    modeling_module = sys.modules[module_name]
    for name, replacement in REPLACEMENTS.items():
        if hasattr(modeling_module, name):
            setattr(modeling_module, name, _make_dispatcher(getattr(modeling_module, name), replacement))


def _make_dispatcher(original: Callable[..., Any], replacement: Callable[..., Any]) -> Callable[..., Any]:
    def dispatch_call(*arguments: Any, step: Any = None, **keywords: Any) -> Any:
        return original(*arguments, **keywords) if step is None else replacement(step.state, *arguments, **keywords)

    return dispatch_call


def _run_convolution(
    state: StepState, convolution: Any, inputs: Tensor, *_: Any, activation: str | None = None, **__: Any
) -> Tensor:
    output = state.run_convolution(inputs.transpose(1, 2), convolution.weight, convolution.bias)
    if activation:
        output = silu(output) if activation == "silu" else ACT2FN[activation](output)
    return output.transpose(1, 2)


def _run_gated_delta_rule(
    state: StepState,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, None]:
    query, key = query.float(), key.float()
    if use_qk_l2norm_in_kernel:
        query, key = (x * torch.rsqrt((x * x).sum(-1, keepdim=True) + L2_NORM_EPSILON) for x in (query, key))
    return state.run_linear_attention(query * query.shape[3] ** -0.5, key, value, g, beta=beta).to(value.dtype), None


def _run_mamba_scan(
    state: StepState,
    layer: Any,
    inputs: Tensor,
    time_step: Tensor,
    key: Tensor,
    query: Tensor,
    gate: Tensor,
    *_: Any,
    **__: Any,
) -> Tensor:
    """Each channel is a head with a value size of 1. `key` and `query` are the B and C of the Mamba paper."""
    inputs, time_step, gate = (tensor.transpose(1, 2).float() for tensor in (inputs, time_step, gate))
    time_step = softplus(time_step if layer.dt_proj.bias is None else time_step + layer.dt_proj.bias)
    value, rates = (inputs * time_step)[..., None], -layer.A_log.float().exp()
    output = state.run_linear_attention(query[:, :, None], key[:, :, None], value, time_step, rates)
    return ((output.flatten(2) + inputs * layer.D) * silu(gate)).transpose(1, 2)


def _run_mamba2_scan(
    state: StepState, layer: Any, inputs: Tensor, key: Tensor, query: Tensor, time_step: Tensor, *_: Any, **__: Any
) -> Tensor:
    heads = inputs.float().unflatten(2, (layer.num_heads, -1))
    query, key = (tensor.unflatten(2, (layer.n_groups, -1)) for tensor in (query, key))
    time_step = softplus(time_step.float() + layer.dt_bias).clamp(*layer.time_step_limit)
    rates = -layer.A_log.float().exp()[:, None]
    output = state.run_linear_attention(query, key, heads * time_step[..., None], time_step, rates)
    return (output + heads * layer.D[:, None]).flatten(2).to(inputs.dtype)


REPLACEMENTS: dict[str, Callable[..., Any]] = {
    CONVOLUTION_FUNCTION: _run_convolution,
    "torch_chunk_gated_delta_rule": _run_gated_delta_rule,
    "mamba_scan_forward": _run_mamba_scan,
    "mamba2_scan_forward": _run_mamba2_scan,
}
