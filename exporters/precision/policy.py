"""The policy that selects the layers to run in lower precision. Each back end describes its layers and applies it."""

import itertools
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from exporters.spec import Precision

INT8_PRECISIONS = (Precision.INT8, Precision.MIXED)
QUANTIZED_PRECISIONS = (*INT8_PRECISIONS, Precision.INT4)
KEEP_IN_FP32_ATTRIBUTES = {
    "_keep_in_fp32_modules": (Precision.FP16,),
    "_keep_in_fp32_modules_strict": (Precision.FP16, Precision.BF16),
}
"""The attributes in which a transformers model lists layers, and the precisions that those layers must not use."""
FP16_MAX = 65504.0
FP16_HEADROOM = 4
"""The safety factor for inputs that produce larger values than calibration did."""
NO_LINEAR_LAYERS_REASON = "this model has no linear layer to quantize, and convolutions stay in floating point"


@dataclass(frozen=True)
class Layer:
    """A back end's description of one layer or operator."""

    name: str = ""
    out_features: int | None = None
    """The column count of a linear layer's [in, out] matrix."""
    is_router: bool = False
    max_abs: float = 0
    """The maximum magnitude during calibration, excluding masks."""
    in_features: int | None = None

    @property
    def is_down_projection(self) -> bool:
        """Whether the layer has the shape of a feed-forward block's last one."""
        return (self.in_features or 0) >= 2 * (self.out_features or math.inf)


@dataclass(frozen=True)
class Policy:
    default: Precision
    head_width: int = 0
    """The output feature count of the vocabulary head."""
    overrides: Mapping[str, Precision] = field(default_factory=dict)
    """The precision by the name of a layer, or of any module that contains it."""
    generates_on_cpu: bool = False
    """Whether the model generates on the CPU. If so, `precision.head` tests whether its head can be quantized."""

    @classmethod
    def from_precision(cls, precision: Precision, head_width: int = 0, modules: Iterable[Any] = ()) -> "Policy":
        """Create the policy for `precision`.

        The `KEEP_IN_FP32_ATTRIBUTES` of a model's `modules` apply as they do in `from_pretrained(dtype=...)`.
        """
        overrides: dict[str, Precision] = {}
        for module, attribute in itertools.product(modules, KEEP_IN_FP32_ATTRIBUTES):
            if precision in KEEP_IN_FP32_ATTRIBUTES[attribute]:
                overrides |= dict.fromkeys(getattr(module, attribute, None) or (), Precision.FP32)
        return cls(precision, head_width, overrides)

    def get_precision(self, layer: Layer) -> Precision:
        for name, precision in self.overrides.items():
            if re.search(rf"(^|\.){name}(\.|$)", layer.name):
                return precision
        # Quantizing the vocabulary head causes most of the error, and rounding in a router selects other experts.
        if self.default in QUANTIZED_PRECISIONS and (layer.out_features == self.head_width or layer.is_router):
            return Precision.FP32
        # A feed-forward down projection has the largest activations, and causes most of the error.
        if self.default == Precision.INT4 and self.generates_on_cpu and layer.is_down_projection:
            return Precision.INT8
        if self.default == Precision.FP16 and layer.max_abs > FP16_MAX / FP16_HEADROOM:
            return Precision.FP32
        return self.default

    def should_lower(self, layer: Layer) -> bool:
        return self.get_precision(layer) != Precision.FP32


def describe_unsupported_experts(class_name: str) -> str:
    """Return the reason why a model whose experts are of the class `class_name` cannot be quantized."""
    return (
        f"this model's experts ({class_name}) store their weights in a layout that cannot be quantized: "
        "use bf16 or fp16"
    )
