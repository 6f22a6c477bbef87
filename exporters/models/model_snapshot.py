"""Save and restore the state that a model mutates during a forward pass.

After one short input BigBird switches permanently to full attention, and dynamic rotary embeddings keep the frequencies
of their longest input. With the state restored, a model processes each input as a freshly loaded one would.
"""

import copy
from collections import OrderedDict
from typing import Any

import torch


class ModelSnapshot:
    """The attributes of every module and config in a model. The weights are not copied."""

    def __init__(self, model: torch.nn.Module) -> None:
        modules = list(model.modules())
        configs = {id(module.config): module.config for module in modules if hasattr(module, "config")}
        self.attributes = [(owner, _copy_attributes(vars(owner))) for owner in [*modules, *configs.values()]]
        self.weight_versions = [(weight, weight._version) for weight in model.parameters()]

    def restore_attributes(self) -> None:
        """Restore the attributes, unless the model modified its weights in place.

        RWKV rescales its weights once and records that in an attribute, which must not be reset.
        """
        if any(weight._version != version for weight, version in self.weight_versions):
            return
        for owner, attributes in self.attributes:
            vars(owner).clear()
            vars(owner).update(_copy_attributes(attributes))


def _copy_attributes(attributes: dict[str, Any]) -> dict[str, Any]:
    """Copy `attributes` and any dict or list in it, because a module stores its children and buffers in dicts."""
    return {name: _copy_container(value) for name, value in attributes.items()}


def _copy_container(value: Any) -> Any:
    if type(value) is OrderedDict:  # Each module has a dozen for its hooks, and `copy.copy` is much slower for them.
        return value.copy()
    return copy.copy(value) if isinstance(value, dict | list) else value
