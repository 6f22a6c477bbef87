"""Validation and routing of the inputs passed to a loaded plan."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from benchmark.core.errors import UsageError
from exporters.spec import PROMPT_MASK, Arrays, ModelInfo

AnyRoute = TypeVar("AnyRoute", bound=Any)
ArrayShapes = tuple[tuple[int, ...], ...]

DEFAULT_INPUT_VALUES = {"attention_mask": 1, "token_type_ids": 0}
"""The fill value that a model assumes for each omitted input."""


def validate_inputs(inputs: Any, keyword_inputs: Mapping[str, Any], examples: Arrays, info: ModelInfo) -> Arrays:
    """Merge `inputs` and `keyword_inputs`, validate them, and return arrays with the dtypes of `examples`."""
    expected_names = ", ".join(examples)
    if not isinstance(inputs, Mapping | None):
        raise UsageError(f"pass the inputs by name: {expected_names}")
    provided = {**(inputs or {}), **keyword_inputs}
    for name in provided.keys() - examples.keys():
        if name not in DEFAULT_INPUT_VALUES or (np.asarray(provided[name]) != DEFAULT_INPUT_VALUES[name]).any():
            hint = (
                f"; to pass it, measure with -i {2 + list(DEFAULT_INPUT_VALUES).index(name)}"
                if name in DEFAULT_INPUT_VALUES
                else ""
            )
            raise UsageError(f"this plan takes {expected_names}, and not {name}{hint}")
    if "bbox" in examples and "bbox" not in provided and "input_ids" in provided:  # transformers defaults to zeros.
        provided = {**provided, "bbox": np.zeros((*np.shape(provided["input_ids"]), 4), int)}
    if PROMPT_MASK in examples and PROMPT_MASK not in provided and "input_ids" in provided:  # Pool every token.
        provided = {**provided, PROMPT_MASK: np.zeros(np.shape(provided["input_ids"]), int)}
    arrays = {}
    for name, example in examples.items():
        if name not in provided:
            raise UsageError(f"{name} is missing: this plan takes {expected_names}")
        value = np.asarray(provided[name])
        if value.ndim != example.ndim or not value.size or not np.can_cast(value.dtype, example.dtype, "same_kind"):
            expected = f"{example.dtype} with {example.ndim} axes"
            raise UsageError(f"{name} must be {expected}, not {value.dtype} of shape {value.shape}")
        arrays[name] = value.astype(example.dtype, copy=False)
        _require_in_range(name, arrays[name], info)
    if info.padding_side == "left" and "attention_mask" in arrays and not arrays["attention_mask"][..., -1].all():
        raise UsageError("this model's head reads each row's last position, so padding must be on the left")
    return arrays


def _require_in_range(name: str, value: np.ndarray, info: ModelInfo) -> None:
    """Reject out-of-range IDs and lengths, as PyTorch does.

    ONNX Runtime would index a negative ID from the end of the table, and on CUDA would read out of bounds.
    """
    if (limit := info.id_limits.get(name)) and not 0 <= value.min() <= value.max() < limit:
        invalid_id = value.min() if value.min() < 0 else value.max()
        raise UsageError(f"{name} contains {invalid_id}, and this model takes 0 to {limit - 1}")
    if name.endswith("input_ids") and 0 < info.max_length < value.shape[-1]:
        raise UsageError(f"{name} has {value.shape[-1]} tokens, and this model takes at most {info.max_length}")


def get_array_shapes(arrays: Arrays) -> ArrayShapes:
    return tuple(value.shape for value in arrays.values())


def find_nearest_route(routes: Sequence[AnyRoute], shapes: ArrayShapes) -> AnyRoute:
    """Return the route whose example is closest to `shapes`, by the sum of the absolute log ratios of dimensions."""

    def compute_distance(route: AnyRoute) -> float:
        size_pairs = (pair for shape_pair in zip(get_array_shapes(route.example), shapes) for pair in zip(*shape_pair))
        return sum(abs(math.log(planned / actual)) for planned, actual in size_pairs)

    return min(routes, key=compute_distance)
