"""Preparation of a model for tracing."""

import copy
from functools import partial
from typing import Any

import torch

from exporters.models.model_wrapper import ModelWrapper
from exporters.torch import experts, windowed_attention


def is_shape_dependent(module: torch.nn.Module) -> bool:
    """Return whether `module` pads its input or modifies itself, in Python, depending on the input length."""
    return windowed_attention.is_windowed(module) or _has_dynamic_rope(module) or _is_block_sparse(module)


def make_traceable(
    wrapper: ModelWrapper, example_inputs: tuple[torch.Tensor, ...], keep_stacked: bool = False
) -> ModelWrapper:
    """Return a traceable model that equals `wrapper` at the shape of `example_inputs`. `wrapper` is not modified.

    `keep_stacked` keeps transformers' own grouped matmuls, for the engines that have PyTorch's kernels.
    """
    replacement_classes = {experts.get_replacement_class(module) for module in wrapper.modules()} - {None}
    should_replace_experts = bool(replacement_classes - {experts.StackedMoE} if keep_stacked else replacement_classes)
    should_specialize = any(map(is_shape_dependent, wrapper.modules()))
    if not should_replace_experts and not should_specialize:
        return wrapper
    # A dynamic rotary embedding overwrites its frequency buffers, so the copy must not share them with the original.
    static_modules = [module for module in wrapper.modules() if not _has_dynamic_rope(module)]
    buffers = [buffer for module in static_modules for buffer in module.buffers(recurse=False)]
    shared_objects = [*wrapper.parameters(), *buffers, wrapper.signature]
    wrapper = copy.deepcopy(wrapper, {id(shared): shared for shared in shared_objects})
    if should_specialize:
        _specialize_to_shape(wrapper, example_inputs)
    if should_replace_experts:
        experts.replace_experts(wrapper)
    return wrapper


def _specialize_to_shape(wrapper: ModelWrapper, example_inputs: tuple[torch.Tensor, ...]) -> None:
    """Run the model once so that it configures itself for this shape, then freeze that configuration."""
    replacements = {}

    def create_replacement(name: str, module: torch.nn.Module, _: Any, kwargs: dict[str, Any]) -> None:
        replacements[name] = windowed_attention.WindowedAttention(module, kwargs["is_index_global_attn"]).eval()

    for name, module in wrapper.named_modules():
        if windowed_attention.is_windowed(module):
            module.register_forward_pre_hook(partial(create_replacement, name), with_kwargs=True)
    with torch.no_grad():
        wrapper(*example_inputs)
    for name, replacement in replacements.items():
        wrapper.set_submodule(name, replacement)
    for module in filter(_has_dynamic_rope, wrapper.modules()):
        rope_type = module.rope_type
        module.rope_type = dict.fromkeys(rope_type, "default") if isinstance(rope_type, dict) else "default"


def _has_dynamic_rope(module: torch.nn.Module) -> bool:
    """Return whether `module` is a rotary embedding whose frequencies depend on the last position."""
    rope_type = getattr(module, "rope_type", None)
    type_names = rope_type.values() if isinstance(rope_type, dict) else [rope_type]
    return any(name in ("dynamic", "longrope") for name in type_names)


def _is_block_sparse(module: torch.nn.Module) -> bool:
    """Match BigBird, which switches to full attention for a short input."""
    return getattr(module, "attention_type", None) == "block_sparse"
