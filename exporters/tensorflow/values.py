"""Values of the captured graph, and the TensorFlow tensors that represent them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
import torch

from exporters.spec import Unsupported
from exporters.tensorflow.sizes import Size, SymbolicSizes, get_sizes, get_static_shape

MASK_MAGNITUDE = 1e29
"""A value of at least this magnitude represents infinity in an attention mask."""
MAX_INLINE_ELEMENTS = 1 << 14
"""Larger constants are stored outside the graph: a graph with inline weights loads much more slowly."""
TENSORFLOW_DTYPES = {
    torch.bool: tf.bool,
    torch.uint8: tf.uint8,
    torch.int32: tf.int32,
    torch.int64: tf.int64,
    torch.float32: tf.float32,
}


class TensorLayout(Enum):
    DEFAULT = auto()
    ROWS = auto()
    """Flattened to 2-D, keeping the last axis. TensorFlow fuses a MatMul with its consumer only without a reshape."""
    CHANNELS_LAST = auto()
    """Axis 1 moved to the end, as TensorFlow's convolutions require."""


class LayoutTensor(NamedTuple):
    tensor: tf.Tensor
    layout: TensorLayout


@dataclass(eq=False)
class TensorValue:
    sizes: tuple[Size, ...]
    torch_dtype: torch.dtype
    constant: torch.Tensor | None = None
    computed: LayoutTensor | None = None
    cache: dict[Any, Any] = field(default_factory=dict)
    """Derived representations of this value, cached so that each is created once."""

    @classmethod
    def from_constant(cls, constant: torch.Tensor) -> "TensorValue":
        return cls(get_sizes(constant), constant.dtype, constant.detach())

    @property
    def rank(self) -> int:
        return len(self.sizes)

    @property
    def layout(self) -> TensorLayout:
        return self.computed.layout if self.computed else TensorLayout.DEFAULT

    def get_or_create(self, key: Any, factory: Callable[[], Any]) -> Any:
        """Return the cached result for key, calling factory on the first use."""
        if key not in self.cache:
            self.cache[key] = factory()
        return self.cache[key]


class CompositeOperator(NamedTuple):
    """A single ONNX operator that TensorFlow expresses as several operators."""

    op_type: str
    inputs: list[tf.Tensor]
    output: tf.Tensor
    attributes: dict[str, Any]


def get_tensorflow_dtype(torch_dtype: torch.dtype, float_type: tf.DType) -> tf.DType:
    if torch_dtype not in TENSORFLOW_DTYPES:
        raise Unsupported(f"the TensorFlow graph has no rule for tensors of {torch_dtype}")
    return float_type if torch_dtype.is_floating_point else TENSORFLOW_DTYPES[torch_dtype]


class TensorFlowBuilder:
    """State shared by the translation rules of one graph."""

    def __init__(
        self, store_weight: Callable[[Any], tf.Tensor], float_type: tf.DType, flatten_rows: bool = True
    ) -> None:
        """`store_weight` returns the tensor for a large array.

        If `flatten_rows` is false, matrix products keep their leading axes.
        """
        self.store_weight = store_weight
        self.float_type = float_type
        self.matmul_layout = TensorLayout.ROWS if flatten_rows else TensorLayout.DEFAULT
        self.sizes = SymbolicSizes()
        self.composites: list[CompositeOperator] = []

    def get_tensor(self, operand: Any, dtype: tf.DType, layout: TensorLayout = TensorLayout.DEFAULT) -> tf.Tensor:
        """Return a tensor with dtype and layout for operand: a TensorValue, a number or a Size."""
        if isinstance(operand, bool | int | float):
            return self._create_constant(np.array(operand), dtype)
        if not isinstance(operand, TensorValue):
            return tf.cast(self.sizes.get_scalar(operand), dtype)
        layout = layout if operand.rank > 2 else TensorLayout.DEFAULT
        return operand.get_or_create((dtype, layout), lambda: self._create_tensor(operand, dtype, layout))

    def _create_tensor(self, value: TensorValue, dtype: tf.DType, layout: TensorLayout) -> tf.Tensor:
        if value.computed and value.layout is layout:
            return tf.cast(value.computed.tensor, dtype)
        if layout is TensorLayout.ROWS:
            sizes = (math.prod(value.sizes[:-1]), value.sizes[-1])
            return self.reshape_tensor(self.get_tensor(value, dtype), sizes)
        if layout is TensorLayout.CHANNELS_LAST:
            return tf.transpose(self.get_tensor(value, dtype), [0, *range(2, value.rank), 1])
        if value.constant is not None:
            return self._create_constant(value.constant.numpy(), dtype)
        source_tensor = self.get_tensor(value, dtype, value.layout)
        if value.layout is TensorLayout.ROWS:
            return self.reshape_tensor(source_tensor, value.sizes)
        return tf.transpose(source_tensor, [0, value.rank - 1, *range(1, value.rank - 1)])

    def reshape_tensor(self, tensor: tf.Tensor, sizes: tuple[Size, ...]) -> tf.Tensor:
        result = tf.reshape(tensor, self.sizes.get_vector(sizes))
        result.set_shape(get_static_shape(sizes))
        return result

    def _create_constant(self, array: Any, dtype: tf.DType) -> tf.Tensor:
        if dtype.is_floating and array.dtype.kind == "f" and self.float_type != tf.float32:
            # Half of the maximum value, so that a mask stays finite when a score is added to it.
            limit = float(self.float_type.max) / 2
            too_large = np.abs(array) >= (float(dtype.max) if dtype == tf.float16 else MASK_MAGNITUDE)
            array = np.where(too_large & np.isfinite(array), array.clip(-limit, limit), array)
        array = np.asarray(array, dtype.as_numpy_dtype, order="C")
        return (
            self.store_weight(array) if array.size > MAX_INLINE_ELEMENTS and dtype.is_floating else tf.constant(array)
        )
