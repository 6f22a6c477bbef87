"""The files of a mix, which assigns a format to each linear layer, and the order in which layers are upgraded."""

import hashlib
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from safetensors.numpy import load_file, save_file

from exporters.precision.int8 import Int8Weights

MIX_FILE, WEIGHTS_FILE = "model.mix.json", "weights.safetensors"
INT8_FORMAT, ROTATED_FORMAT, FP32_FORMAT = LAYER_FORMATS = ("int8", "rotated", "fp32")
"""The layer formats, from the fastest to the most accurate."""
FP32_COST, ROTATION_COST = 4, 64
"""The time of one fp32 multiply-add, and of rotating one input value, in units of an int8 multiply-add."""
HASH_SAMPLES_PER_AXIS = 16
ARRAY_FIELDS = ("values", "scales", "factors")


def hash_weights(matrix: Any) -> str:
    """Hash the shape and sampled values of an [in, out] `matrix`, to identify a layer in any graph under any name."""
    row_stride, column_stride = (max(1, size // HASH_SAMPLES_PER_AXIS) for size in matrix.shape)
    sample = matrix[::row_stride, ::column_stride]
    return hashlib.sha256(repr(matrix.shape).encode() + sample.tobytes()).hexdigest()[:16]


def estimate_time(layer_format: str, in_features: int, out_features: int) -> float:
    """Estimate a layer's time for one token, in int8 multiply-adds."""
    if layer_format == FP32_FORMAT:
        return in_features * out_features * FP32_COST
    return in_features * (out_features + ROTATION_COST if layer_format == ROTATED_FORMAT else out_features)


class FormatCost(NamedTuple):
    """The time and the error of a group of layers in one layer format."""

    time: float
    squared_error: float


def order_upgrades(costs: Sequence[Mapping[str, FormatCost]]) -> list[tuple[int, str]]:
    """Return the steps from all `INT8_FORMAT` to all `FP32_FORMAT`, each as a group index and its next format.

    The steps that remove the most error per unit of time come first. A format that is not cost-effective is skipped.
    """
    steps = []
    for index, format_costs in enumerate(costs):
        layer_format = INT8_FORMAT
        while layer_format != FP32_FORMAT:
            gains = {
                candidate: _compute_error_reduction_rate(format_costs[layer_format], format_costs[candidate])
                for candidate in LAYER_FORMATS[LAYER_FORMATS.index(layer_format) + 1 :]
                if candidate in format_costs
                and (candidate == FP32_FORMAT or format_costs[candidate].time < format_costs[FP32_FORMAT].time)
            }
            layer_format = max(gains, key=gains.__getitem__)
            steps.append((gains[layer_format], index, layer_format))
    return [(index, layer_format) for _, index, layer_format in sorted(steps, key=lambda step: -step[0])]


def _compute_error_reduction_rate(current: FormatCost, upgraded: FormatCost) -> float:
    return (current.squared_error - upgraded.squared_error) / (upgraded.time - current.time)


@dataclass(frozen=True)
class MixedLayer:
    """One linear layer of a mix. The field names are keys in `MIX_FILE`."""

    name: str
    weights_id: str
    form: str
    """One of `LAYER_FORMATS`."""
    group: int
    """Layers that read the same input are one group, with the same format and smoothing factors."""
    work: float
    """The layer's fraction of the multiply-adds of all linear layers."""


@dataclass(frozen=True)
class Mix:
    layers: list[MixedLayer]
    error: float
    """The error on the search's inputs, including the search's margin."""

    @classmethod
    def from_directory(cls, directory: Path) -> "Mix":
        document = json.loads((directory / MIX_FILE).read_bytes())
        return cls([MixedLayer(**layer) for layer in document["layers"]], document["error"])

    def save_json(self, directory: Path) -> None:
        (directory / MIX_FILE).write_text(json.dumps(asdict(self), indent=1))

    def format_summary(self) -> str:
        counts = Counter(layer.form for layer in self.layers)
        fp32_fraction = sum(layer.work for layer in self.layers if layer.form == FP32_FORMAT)
        return (
            f"{counts[INT8_FORMAT]} layers in int8, {counts[ROTATED_FORMAT]} in rotated int8, "
            f"{counts[FP32_FORMAT]} in fp32 ({fp32_fraction:.0%} of the work)"
        )


def save_weights(directory: Path, weights: Mapping[str, Int8Weights]) -> None:
    arrays = {
        f"{name}/{field_name}": getattr(layer_weights, field_name).copy(order="C")
        for name, layer_weights in weights.items()
        for field_name in ARRAY_FIELDS
    }
    save_file(arrays, directory / WEIGHTS_FILE)


def load_weights(directory: Path) -> dict[str, Int8Weights]:
    """Return the weights of each non-fp32 layer by layer name. Every engine uses exactly these values."""
    arrays = load_file(directory / WEIGHTS_FILE)
    return {
        layer.name: Int8Weights(
            **{field_name: arrays[f"{layer.name}/{field_name}"] for field_name in ARRAY_FIELDS},
            is_rotated=layer.form == ROTATED_FORMAT,
        )
        for layer in Mix.from_directory(directory).layers
        if layer.form != FP32_FORMAT
    }
