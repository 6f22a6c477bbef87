"""Check the weights that are missing from a checkpoint, which loading initializes randomly with a fixed seed."""

import re
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from exporters.spec import PROBE_SHAPES, ModelError

if TYPE_CHECKING:
    from exporters.models.model_wrapper import ModelWrapper

MISSING_WEIGHTS_HINT = "save it again with save_pretrained, or use --random_weights"


def find_computed_weights(model: Any) -> set[str]:
    """Return the names of the sinusoidal position tables, which loading computes if the checkpoint omits them."""
    return {f"{name}.weight" for name, module in model.named_modules() if hasattr(module, "create_weight")}


def require_matrices(model: Any, loading_info: Mapping[str, Any], is_layer_count_forced: bool) -> None:
    """Raise `ValueError` if a weight has the wrong shape or a backbone matrix is missing.

    A head, a pooler and added layers may be missing. Any other random matrix makes the measured error meaningless.
    """
    for name, stored_shape, expected_shape in sorted(loading_info["mismatched_keys"]):
        raise ValueError(
            f"{name} has shape {list(stored_shape)} in its checkpoint, where config.json gives {list(expected_shape)}"
        )
    matrix_names = [name for name, weight in _get_backbone_weights(model).items() if weight.ndim > 1]
    if missing := _find_unloaded_weights(matrix_names, loading_info["missing_keys"], is_layer_count_forced):
        raise ValueError(
            f"its checkpoint lacks {len(missing)} of {len(matrix_names)} weight matrices, "
            f"such as {missing[0]}: {MISSING_WEIGHTS_HINT}"
        )


def require_vectors(wrapper: "ModelWrapper", is_layer_count_forced: bool) -> None:
    """Raise `ModelError` if a missing bias or norm weight affects an output. Some are used only in training."""
    backbone_names = list(_get_backbone_weights(wrapper.model))
    missing = _find_unloaded_weights(backbone_names, wrapper.missing_weights, is_layer_count_forced)
    if find_affected_outputs(wrapper, missing):
        raise ModelError(
            f"the checkpoint of {wrapper.spec.name} lacks {len(missing)} biases or norm weights, "
            f"such as {missing[0]}: {MISSING_WEIGHTS_HINT}"
        )


def find_affected_outputs(wrapper: "ModelWrapper", weight_names: Collection[str]) -> list[str]:
    """Return the names of the outputs that change when the weights `weight_names` are perturbed."""
    tensors = _get_learned_tensors(wrapper.model)
    selected = [tensors[name] for name in weight_names if name in tensors]
    if not selected:
        return []
    inputs = wrapper.make_inputs(wrapper.info.clamp_shape(PROBE_SHAPES[-1]))
    baseline_outputs, originals = wrapper.compute_outputs(inputs), [tensor.data for tensor in selected]
    generator = torch.Generator().manual_seed(0)
    try:
        for tensor in selected:
            tensor.data = tensor.data + torch.rand(tensor.shape, generator=generator)
        perturbed_outputs = wrapper.compute_outputs(inputs)
    finally:
        for tensor, original in zip(selected, originals):
            tensor.data = original
    return [
        name
        for name in baseline_outputs
        if not np.array_equal(baseline_outputs[name], perturbed_outputs[name], equal_nan=True)
    ]


def select_void_outputs(affected_outputs: list[str]) -> list[str]:
    """Return `affected_outputs` if only the pooler is randomly initialized. Its values differ between exports."""
    return affected_outputs if affected_outputs == ["pooler_output"] else []


def _get_learned_tensors(model: Any) -> dict[str, torch.Tensor]:
    """Return the parameters and the batch normalization statistics. Other buffers are computed, not learned."""
    statistics = {name: buffer for name, buffer in model.named_buffers() if ".running_" in name}
    return dict(model.named_parameters()) | statistics


def _get_backbone_weights(model: Any) -> dict[str, torch.Tensor]:
    """Return the weights that belong to neither a head nor a pooler."""
    backbone_ids = {id(tensor) for tensor in _get_learned_tensors(model.base_model).values()}
    for layer in model.children():
        if isinstance(layer, torch.nn.Linear):  # T5's heads.
            backbone_ids -= {id(tensor) for tensor in layer.parameters()}
    return {
        name: tensor
        for name, tensor in _get_learned_tensors(model).items()
        if id(tensor) in backbone_ids and "pooler" not in name
    }


def _find_unloaded_weights(names: list[str], missing: Collection[str], is_layer_count_forced: bool) -> list[str]:
    """Return the `names` in `missing`. With `is_layer_count_forced`, omit a weight that any other layer has loaded."""

    def normalize_name(name: str) -> str:
        return re.sub(r"\d+", "", name) if is_layer_count_forced else name

    loaded = {normalize_name(name) for name in names if name not in missing}
    return [name for name in names if normalize_name(name) not in loaded]
