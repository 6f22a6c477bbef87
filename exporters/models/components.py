"""Run one submodule of a model on the inputs that it receives in the full model's forward pass."""

import contextlib
import difflib
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface

from exporters.data.base import BatchGenerator
from exporters.data.built_in import CHECK
from exporters.models.model_wrapper import ModelWrapper, to_named_tensors
from exporters.precision.policy import KEEP_IN_FP32_ATTRIBUTES
from exporters.spec import PROBE_SHAPES, Arrays, ModelError, Shape

ALWAYS_MASKED_SDPA = "sdpa_always_masked"


@dataclass(frozen=True)
class TensorPlaceholder:
    """Marks the position of a tensor in a call's arguments."""

    name: str


@dataclass(frozen=True)
class ModuleCall:
    """One call of a module: its arguments with each tensor replaced by a `TensorPlaceholder`, and the tensors."""

    template: tuple[tuple[Any, ...], dict[str, Any]]
    tensors: dict[str, torch.Tensor]

    @classmethod
    def from_arguments(
        cls, parameter_names: list[str], arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> "ModuleCall":
        tensors: dict[str, torch.Tensor] = {}

        def extract_tensors(name: str, value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                tensors[name] = value
                return TensorPlaceholder(name)
            if type(value) in (tuple, list):
                return type(value)(extract_tensors(f"{name}_{index}", element) for index, element in enumerate(value))
            if value is not None and not isinstance(value, bool | int | float | str):
                raise ModelError(f"a component receives a {type(value).__name__} as {name}: name its parent module")
            return value

        names = parameter_names + [f"input_{index}" for index in range(len(parameter_names), len(arguments))]
        template = (
            tuple(map(extract_tensors, names, arguments)),
            {name: extract_tensors(name, value) for name, value in keywords.items()},
        )
        return cls(template, tensors)


class ComponentWrapper(ModelWrapper):
    """Wraps one submodule, and holds only its weights.

    Inputs are captured from a second copy of the full model, which casts and hooks on this wrapper do not affect.
    """

    def __init__(self, name: str, load_full_model: Callable[[], ModelWrapper]) -> None:
        full_model = load_full_model()
        call, _ = _probe_submodule(full_model, name)
        super().__init__(_find_submodule(full_model, name), full_model.spec, full_model.signature, full_model.info)
        self.component = name
        self.load_full_model = load_full_model
        self.call_template = call.template
        self.input_names = list(call.tensors)
        for attribute in KEEP_IN_FP32_ATTRIBUTES:
            setattr(self, attribute, getattr(full_model.model, attribute, None))

    @cached_property
    def _call_recorder(self) -> Callable[..., ModuleCall]:
        full_model = self.load_full_model()
        _disable_mask_skipping(full_model)
        return lambda *arguments: _capture_first_call(full_model, self.component, full_model.make_inputs(*arguments))

    def make_inputs(self, shape: Shape, variant: int = 0, padded: bool = False, data: BatchGenerator = CHECK) -> Arrays:
        call = self._call_recorder(shape, variant, padded, data)
        _require_template(self.component, call, self.call_template)
        return {name: tensor.contiguous().numpy() for name, tensor in call.tensors.items()}

    def forward_named(self, *tensors: torch.Tensor) -> dict[str, torch.Tensor]:
        inputs = dict(zip(self.input_names, tensors))
        arguments, keywords = self.call_template
        keywords = {name: _fill_placeholders(value, inputs) for name, value in keywords.items()}
        return to_named_tensors(self.model(*_fill_placeholders(arguments, inputs), **keywords))


def replace_submodules(full_model: ModelWrapper, runners: Mapping[str, Callable[[Arrays], Arrays]]) -> None:
    """Make `full_model` call `runners[name]` instead of the `forward` of each submodule `name`."""
    probes = {name: _probe_submodule(full_model, name) for name in runners}
    unpadded_inputs = full_model.make_inputs(full_model.info.clamp_shape(PROBE_SHAPES[0]))
    if any(
        _capture_first_call(full_model, name, unpadded_inputs).template != call.template
        for name, (call, _) in probes.items()
    ):
        _disable_mask_skipping(full_model)
    for name, (call, result) in probes.items():
        module = _find_submodule(full_model, name)
        module.forward = _make_proxy_forward(
            name, _get_positional_parameters(module), call.template, result, runners[name]
        )


def _make_proxy_forward(
    name: str, parameter_names: list[str], template: Any, example_result: Any, runner: Callable[[Arrays], Arrays]
) -> Any:
    def forward(*arguments: Any, **keywords: Any) -> Any:
        call = ModuleCall.from_arguments(parameter_names, arguments, keywords)
        _require_template(name, call, template)
        device = next(iter(call.tensors.values())).device
        outputs = runner({key: tensor.cpu().numpy() for key, tensor in call.tensors.items()})
        tensors = {key: torch.from_numpy(value).to(device) for key, value in outputs.items()}
        if isinstance(example_result, Mapping):
            return type(example_result)(**tensors)
        if isinstance(example_result, tuple | list):
            return type(example_result)(tensors.get(f"output_{index}") for index in range(len(example_result)))
        return tensors["output_0"]

    return forward


def _find_submodule(full_model: ModelWrapper, name: str) -> Any:
    modules = {key: module for key, module in full_model.model.named_modules(remove_duplicate=False) if key}
    if name not in modules:
        close_matches = difflib.get_close_matches(name, modules, n=1)
        hint = f" (did you mean {close_matches[0]}?)" if close_matches else ""
        top_level = ", ".join(key for key in modules if "." not in key)
        raise ModelError(f"--components: the model has no submodule {name}{hint}; top-level modules: {top_level}")
    return modules[name]


def _get_positional_parameters(module: Any) -> list[str]:
    parameters = inspect.signature(module.forward).parameters.values()
    return [
        parameter.name
        for parameter in parameters
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
    ]


def _run_model(full_model: ModelWrapper, inputs: Arrays) -> None:
    device = next(full_model.parameters()).device
    with torch.no_grad():
        full_model(*(tensor.to(device) for tensor in full_model.to_tensors(inputs)))


def _probe_submodule(full_model: ModelWrapper, name: str) -> tuple[ModuleCall, Any]:
    """Return the call of the submodule `name` and its result. The batch is padded, so that any mask is passed."""
    module, calls = _find_submodule(full_model, name), []

    def record_call(_: Any, arguments: tuple[Any, ...], keywords: dict[str, Any], result: Any) -> None:
        calls.append((ModuleCall.from_arguments(_get_positional_parameters(module), arguments, keywords), result))

    shape = full_model.info.clamp_shape(PROBE_SHAPES[0])
    with module.register_forward_hook(record_call, with_kwargs=True):
        _run_model(full_model, full_model.make_inputs(shape, padded="attention_mask" in full_model.input_names))
    if len(calls) != 1:
        raise ModelError(f"--components: the model calls {name} {len(calls)} times; name a module that it calls once")
    if not calls[0][0].tensors or not to_named_tensors(calls[0][1]):
        raise ModelError(f"--components: {name} does not take and return tensors; name its parent module")
    return calls[0]


class _StopForward(Exception):
    """Aborts the full model's forward pass once the submodule's arguments are captured."""


def _capture_first_call(full_model: ModelWrapper, name: str, inputs: Arrays) -> ModuleCall:
    module, calls = _find_submodule(full_model, name), []

    def record_call(_: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        calls.append(ModuleCall.from_arguments(_get_positional_parameters(module), arguments, keywords))
        raise _StopForward

    with module.register_forward_pre_hook(record_call, with_kwargs=True), contextlib.suppress(_StopForward):
        _run_model(full_model, inputs)
    if not calls:
        raise ModelError(f"--components: the model does not call {name} at this shape")
    return calls[0]


def _require_template(name: str, call: ModuleCall, template: Any) -> None:
    if call.template != template:
        raise ModelError(f"--components: {name} takes different arguments at this shape; name its parent module")


def _fill_placeholders(value: Any, tensors: dict[str, torch.Tensor]) -> Any:
    if isinstance(value, TensorPlaceholder):
        return tensors[value.name]
    return (
        type(value)([_fill_placeholders(element, tensors) for element in value])
        if isinstance(value, tuple | list)
        else value
    )


def _disable_mask_skipping(full_model: ModelWrapper) -> None:
    """Stop transformers from dropping an all-ones mask, so a component's arguments do not depend on the padding."""
    create_sdpa_mask = AttentionMaskInterface()["sdpa"]

    def create_mask(*arguments: Any, **keywords: Any) -> Any:
        if keywords.get("attention_mask") is not None:
            keywords |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        return create_sdpa_mask(*arguments, **keywords)

    AttentionInterface.register(ALWAYS_MASKED_SDPA, AttentionInterface()["sdpa"])
    AttentionMaskInterface.register(ALWAYS_MASKED_SDPA, create_mask)
    for module in full_model.model.modules():
        if getattr(getattr(module, "config", None), "_attn_implementation", None) == "sdpa":
            module.config._attn_implementation = ALWAYS_MASKED_SDPA
