"""The registry that maps ATen operators to their TensorFlow translation rules."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import tensorflow as tf
import torch

from exporters.spec import Unsupported
from exporters.tensorflow.sizes import Size, get_sizes
from exporters.tensorflow.values import (
    CompositeOperator,
    LayoutTensor,
    TensorFlowBuilder,
    TensorLayout,
    TensorValue,
    get_tensorflow_dtype,
)

RuleResult = Any
"""A tensor, a `LayoutTensor`, an unchanged operand, or a list of these."""
Rule = TypeVar("Rule", bound=Callable[..., RuleResult])

RULES: dict[str, Callable[..., RuleResult]] = {}
RESULT_PROPERTY_ARGUMENTS = {"dtype", "device", "layout", "pin_memory", "memory_format", "non_blocking", "copy"}
"""Arguments that set a result's storage or dtype. Rules can ignore them: the captured graph records the dtype."""
HINT_ARGUMENTS = {"cudnn_enable", "cudnn_enabled"}


def register_rule(names: str, namespace: str = "aten") -> Callable[[Rule], Rule]:
    """Register a rule for the space-separated overloads in `names`; a name without an overload means `.default`.

    The rule is called with an `OperatorCall`, then as many operator arguments as it has parameters for, in ATen's
    order.
    """

    def register_function(function: Rule) -> Rule:
        for name in names.split():
            RULES[f"{namespace}.{name}" if "." in name else f"{namespace}.{name}.default"] = function
        return function

    return register_function


@dataclass
class OperatorCall:
    """One call of an operator in the captured graph."""

    builder: TensorFlowBuilder
    target: Any
    example: Any
    """PyTorch's example result: a tensor with a dtype and symbolic sizes, or a list of such tensors."""
    float_type: tf.DType
    has_local_attention: bool
    """If true, all keys may be masked for a padding query."""

    @property
    def sizes(self) -> tuple[Size, ...]:
        return get_sizes(self.example)

    @property
    def shape(self) -> tf.Tensor:
        return self.builder.sizes.get_vector(self.sizes)

    @property
    def dtype(self) -> tf.DType:
        return get_tensorflow_dtype(self.example.dtype, self.float_type)

    def get_tensor(self, value: TensorValue, layout: TensorLayout = TensorLayout.DEFAULT) -> tf.Tensor:
        """Return the tensor for `value` in its own dtype, with `float_type` for floating-point values."""
        return self.builder.get_tensor(value, get_tensorflow_dtype(value.torch_dtype, self.float_type), layout)

    def get_promoted(self, operand: Any, layout: TensorLayout = TensorLayout.DEFAULT) -> tf.Tensor:
        """Return the tensor for `operand`, cast to the result's dtype."""
        return self.builder.get_tensor(operand, self.dtype, layout)

    def get_scalar(self, size: Size) -> Any:
        return self.builder.sizes.get_scalar(size)

    def add_composite(self, op_type: str, inputs: list[tf.Tensor], output: tf.Tensor, **attributes: Any) -> None:
        """Record that the operators from inputs to output are equivalent to the single ONNX operator op_type."""
        self.builder.composites.append(CompositeOperator(op_type, inputs, output, attributes))

    def require_supported(self, condition: bool, argument: str) -> None:
        """Raise Unsupported, describing `argument`, if condition is false."""
        if not condition:
            raise Unsupported(f"the TensorFlow graph has no rule for {self.target} with {argument}")

    def apply_rule(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> TensorValue | list[TensorValue]:
        """Call the operator's rule. Raise Unsupported if an argument that the rule ignores has a non-default value."""
        function = RULES[str(self.target)]
        parameter_count = len(inspect.signature(function).parameters) - 1
        schema = self.target._schema.arguments
        passed_arguments = dict(zip((argument.name for argument in schema), args)) | kwargs
        values = [passed_arguments.get(argument.name, argument.default_value) for argument in schema]
        for argument, value in zip(schema[parameter_count:], values[parameter_count:]):
            self.require_supported(
                argument.name in RESULT_PROPERTY_ARGUMENTS | HINT_ARGUMENTS or value == argument.default_value,
                f"{argument.name}={value}",
            )
        result = function(self, *values[:parameter_count])
        if isinstance(self.example, torch.Tensor):
            return _wrap_result(result, self.example)
        return [_wrap_result(*pair) for pair in zip(result, self.example, strict=True)]


def _wrap_result(result: RuleResult, example: torch.Tensor) -> TensorValue:
    if isinstance(result, TensorValue):
        return result
    tensor, layout = result if isinstance(result, LayoutTensor) else (result, TensorLayout.DEFAULT)
    return TensorValue(
        get_sizes(example),
        example.dtype,
        computed=LayoutTensor(tensor, layout if example.ndim > 2 else TensorLayout.DEFAULT),
    )
