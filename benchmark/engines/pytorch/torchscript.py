"""The TorchScript engine, which traces and freezes the model."""

from collections.abc import Callable
from typing import Any

import torch
from torch.jit._freeze import freeze  # torch 2.16 has `freeze` and `trace` only in these private modules.
from torch.jit._trace import trace

from benchmark.engines.pytorch.eager import Eager
from exporters.error_messages import translate_export_errors
from exporters.spec import Unsupported
from exporters.torch import experts
from exporters.torch.tracing import make_traceable

PROFILING_RUNS = 2
"""The executor profiles this many runs before it fixes its optimized graph."""


class TorchScript(Eager):
    captures_graph = True

    def prepare_forward(self, arguments: tuple[torch.Tensor, ...]) -> Callable[..., Any]:
        # A trace is valid only for its own shape, and each trace may hold a copy of the weights.
        self.forward_by_shape.clear()
        for expert_class in experts.find_unsupported_experts(self.wrapper):
            if expert_class not in experts.DENSE_EXPERT_CLASSES:
                raise Unsupported(
                    f"a trace of {expert_class} would route every input to its example's experts: use -e torch"
                )
        with translate_export_errors("TorchScript"):
            wrapper = make_traceable(self.wrapper, arguments, keep_stacked=True)
            frozen_module = freeze(trace(_TracingModule(wrapper).eval(), arguments, check_trace=False))
        for _ in range(PROFILING_RUNS):
            frozen_module(*arguments)
        return frozen_module

    def facts(self) -> dict[str, Any]:
        note = "" if hasattr(torch.jit, "freeze") else "this release of torch has no public torch.jit.trace or freeze"
        return super().facts() | {"note": note}


class _TracingModule(torch.nn.Module):
    """Hides a `ModelWrapper`'s properties: tracing reads every property of a module, and some of them run the model."""

    def __init__(self, wrapper: torch.nn.Module) -> None:
        super().__init__()
        self.parts = torch.nn.ModuleList(wrapper.children())
        self.wrapped_forward = wrapper.forward

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return self.wrapped_forward(*tensors)
