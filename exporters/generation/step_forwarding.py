"""Hooks that pass a model's `step=` argument to submodules that its own code does not pass it to."""

from collections.abc import Sequence
from typing import Any

import torch


class _StepRelay:
    step: Any = None

    def store_step(self, _module: Any, _arguments: Any, keywords: dict[str, Any]) -> None:
        self.step = keywords["step"]

    def add_step(self, _module: Any, arguments: Any, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        return arguments, {**keywords, "step": self.step}

    def clear_step(self, *_: Any) -> None:
        self.step = None


def forward_step_argument(model: torch.nn.Module, submodules: Sequence[torch.nn.Module]) -> None:
    """Call each of `submodules` with the `step=` that `model` was called with."""
    if not submodules:
        return
    relay = _StepRelay()
    model.register_forward_pre_hook(relay.store_step, with_kwargs=True)
    model.register_forward_hook(relay.clear_step)
    for submodule in submodules:
        submodule.register_forward_pre_hook(relay.add_step, with_kwargs=True)
