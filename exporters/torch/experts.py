"""Traceable mixture-of-experts (MoE) layers: routing is part of the graph, and each expert gets only its own tokens.

Each token is repeated once per selected expert, and the rows are sorted by expert. One linear layer of all the experts
is then a single `routed_product`, whose shapes do not depend on the routing.
"""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

ROUTER_PATTERN = re.compile(r"(^|\.)(gate|router)(\.|$)")
DENSE_EXPERT_CLASSES = ("Llama4TextExperts",)
"""These classes run every expert on every token, so they can be traced unmodified."""


@torch.library.custom_op("exporters::routed_product", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def routed_product(rows: torch.Tensor, experts: torch.Tensor, matrices: list[torch.Tensor]) -> torch.Tensor:
    """Multiply each row by its expert's [in, out] matrix. `experts` must be ascending. int8 operands give fp32."""
    result = _allocate_product(rows, experts, matrices)
    multiply = torch._int_mm if rows.dtype == torch.int8 else torch.mm
    row_counts = torch.bincount(experts, minlength=len(matrices)).tolist()
    for expert_rows, expert_result, matrix in zip(rows.split(row_counts), result.split(row_counts), matrices):
        if len(expert_rows):
            expert_result.copy_(multiply(expert_rows, matrix))
    return result


@routed_product.register_fake
def _allocate_product(rows: torch.Tensor, experts: torch.Tensor, matrices: list[torch.Tensor]) -> torch.Tensor:
    dtype = torch.float32 if rows.dtype == torch.int8 else rows.dtype
    return rows.new_empty((rows.shape[0], matrices[0].shape[1]), dtype=dtype)


class RoutedLinear(torch.nn.Module):
    """One linear layer of every expert, without its bias."""

    def __init__(self, matrices: list[torch.Tensor]) -> None:
        super().__init__()
        self.matrices = torch.nn.ParameterList(torch.nn.Parameter(matrix, requires_grad=False) for matrix in matrices)

    def forward(self, rows: torch.Tensor, experts: torch.Tensor) -> torch.Tensor:
        matrices = list(self.matrices)
        return routed_product(rows.to(matrices[0].dtype), experts, matrices)


class RoutedMoE(torch.nn.Module):
    """Dispatches tokens to their experts and sums the weighted outputs. A subclass implements `run_experts`."""

    def run_experts(self, rows: torch.Tensor, experts: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError

    def dispatch_tokens(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        """Return the experts' weighted sum. `hidden_states` is [tokens, features]; the others are [tokens, k]."""
        top_k = top_k_index.shape[-1]
        experts, order = top_k_index.flatten().sort()
        rows = self.run_experts(hidden_states.index_select(0, order // top_k), experts)
        rows = rows.index_select(0, order.sort().indices).unflatten(0, (-1, top_k))
        return (rows * top_k_weights.unsqueeze(-1)).sum(1).to(hidden_states.dtype)


class StackedMoE(RoutedMoE):
    """Replaces a module with transformers' experts interface, which stacks each layer's weights in one tensor."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        up_name = "gate_up_proj" if original.has_gate else "up_proj"
        self.up, self.down = (RoutedLinear(_pop_matrices(original, name)) for name in (up_name, "down_proj"))
        self.up_bias_name = f"{up_name}_bias"
        self.rest = original

    forward = RoutedMoE.dispatch_tokens

    def run_experts(self, rows: torch.Tensor, experts: torch.Tensor) -> torch.Tensor:
        original = self.rest
        rows = self.up(rows, experts)
        if original.has_bias:
            rows = rows + getattr(original, self.up_bias_name).index_select(0, experts)
        rows = self.down(original._apply_gate(rows) if original.has_gate else original.act_fn(rows), experts)
        if original.has_bias:
            rows = rows + original.down_proj_bias.index_select(0, experts)
        if getattr(original, "has_post_expert_norm", False):
            rows = original._apply_post_expert_norm(rows, experts)
        return rows


def _pop_matrices(original: Any, name: str) -> list[torch.Tensor]:
    stacked = getattr(original, name).detach()
    delattr(original, name)
    return list(stacked if original.is_transposed else stacked.transpose(1, 2))


class SwitchMoE(RoutedMoE):
    """Replaces a sparse layer of Switch Transformers. A token goes to one expert, or to none if that is at capacity."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        expert_modules = list(original.experts.values())
        self.up = RoutedLinear([expert.wi.weight.detach().T for expert in expert_modules])
        self.down = RoutedLinear([expert.wo.weight.detach().T for expert in expert_modules])
        self.activation = expert_modules[0].act
        self.router = original.router

    def run_experts(self, rows: torch.Tensor, experts: torch.Tensor) -> torch.Tensor:
        return self.down(self.activation(self.up(rows, experts)), experts)

    def forward(self, hidden_states: torch.Tensor) -> torch.Tensor:
        classifier, dtype = self.router.classifier, self.router.dtype
        bias = None if classifier.bias is None else classifier.bias.to(dtype)
        probabilities = functional.linear(hidden_states.to(dtype), classifier.weight.to(dtype), bias).softmax(-1)
        top_expert = probabilities.argmax(-1, keepdim=True)
        is_selected = top_expert == torch.arange(probabilities.shape[-1], device=top_expert.device)
        has_capacity = is_selected.long().cumsum(-2) <= self.router.expert_capacity
        weights = (probabilities * (is_selected & has_capacity)).sum(-1, keepdim=True)
        output = self.dispatch_tokens(hidden_states.flatten(0, 1), top_expert.flatten(0, 1), weights.flatten(0, 1))
        return output.reshape_as(hidden_states)


def get_replacement_class(module: torch.nn.Module) -> Callable[[Any], RoutedMoE] | None:
    if type(module).__name__ == "SwitchTransformersSparseMLP":
        return SwitchMoE
    is_stacked = all(hasattr(module, name) for name in ("has_gate", "is_transposed", "down_proj"))
    return StackedMoE if is_stacked else None


def replace_experts(model: torch.nn.Module) -> None:
    """Replace each supported experts module with a `RoutedMoE`, in place. The weights are not copied."""
    for name, module in list(model.named_modules()):
        if replacement_class := get_replacement_class(module):
            model.set_submodule(name, replacement_class(module).eval())


def find_unsupported_experts(model: torch.nn.Module) -> list[str]:
    """Return the class names of the experts modules that have custom routing, and so no `RoutedMoE` replacement."""
    supported_prefixes = tuple(
        f"{name}."
        for name, module in model.named_modules()
        if isinstance(module, RoutedMoE) or get_replacement_class(module)
    )
    return [
        type(module).__name__
        for name, module in model.named_modules()
        if (name.endswith(".experts") or type(module).__name__.endswith("Experts"))
        and not f"{name}.".startswith(supported_prefixes)
    ]
