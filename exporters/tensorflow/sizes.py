"""Conversion of a captured graph's symbolic sizes to TensorFlow scalars."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
import torch

from exporters.spec import NeedsFixedShape, Unsupported

Size = Any
"""An int, or a SymPy expression in the sizes of the inputs."""

SYMPY_OPERATIONS: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Pow": operator.pow,
    "PowByNatural": operator.pow,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Max": tf.maximum,
    "Min": tf.minimum,
    "ToFloat": operator.pos,  # The operand is an integer and keeps its integer type here.
}


def convert_size(size: int | torch.SymInt) -> Size:
    if isinstance(size, int):
        return size
    expression = size.node.expr
    return int(expression) if expression.is_Integer else expression


def get_sizes(tensor: torch.Tensor) -> tuple[Size, ...]:
    return tuple(map(convert_size, tensor.shape))


def get_static_shape(sizes: Sequence[Size]) -> list[int | None]:
    return [size if isinstance(size, int) else None for size in sizes]


class SymbolicSizes:
    """A cache of size tensors. Each is computed once from the input shapes, so XLA knows all at compile time."""

    def __init__(self) -> None:
        self.cache: dict[Any, Any] = {}

    def register_input(self, tensor: tf.Tensor, sizes: Sequence[Size]) -> None:
        """Bind each symbolic size in `sizes` to the corresponding dimension of the input `tensor`."""
        shape = tf.shape(tensor)
        for axis, size in enumerate(sizes):
            if not isinstance(size, int) and size not in self.cache:
                self.cache[size] = tf.gather(shape, axis)

    def get_scalar(self, size: Size) -> Any:
        """Return size as an int, or as an int32 tensor if it is symbolic."""
        if isinstance(size, int) or size.is_Integer or (size.is_Float and float(size).is_integer()):
            return int(size)
        operation = type(size).__name__
        if operation == "CeilToInt" and type(size.args[0]).__name__ == "FloatTrueDiv":  # The length of a range.
            span, step = map(self.get_scalar, size.args[0].args)
            return -(-span // step)
        if size not in self.cache:
            if size.is_Symbol:
                raise Unsupported("the TensorFlow graph cannot have a size that depends on the values of the inputs")
            if operation not in SYMPY_OPERATIONS:
                raise NeedsFixedShape(f"the TensorFlow graph has no rule for {operation} in the size {size}")
            self.cache[size] = functools.reduce(SYMPY_OPERATIONS[operation], map(self.get_scalar, size.args))
        return self.cache[size]

    def get_vector(self, sizes: Sequence[Size]) -> tf.Tensor:
        key = tuple(sizes)
        if key not in self.cache:
            self.cache[key] = tf.convert_to_tensor([self.get_scalar(size) for size in sizes], tf.int32)
        return self.cache[key]
