"""Checks of the shape guards that `torch.export` recorded. ONNX and TensorFlow graphs keep none of its assertions."""

from collections.abc import Iterator
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram

from exporters.models.model_wrapper import ModelWrapper
from exporters.spec import PROBE_SHAPES

FALLBACK_MAX_LENGTH = 1 << 20
"""The maximum length to check for a model with no length limit."""
SMALL_LENGTHS = (2, 3, 4, 5, 7, 8, 16, 17)
"""Excludes 1: `torch.export` assumes that no dynamic size is 1, although its graph supports that size too."""
BATCH_SIZES = (2, 3, 256)


def supports_all_shapes(exported_program: ExportedProgram, wrapper: ModelWrapper) -> bool:
    input_names = exported_program.graph_signature.user_inputs
    fake_inputs = [node.meta["val"] for node in exported_program.graph.nodes if node.name in input_names]
    dynamic_axes = {
        (name, axis): size.node
        for name, fake_input in zip(wrapper.input_names, fake_inputs, strict=True)
        for axis, size in enumerate(fake_input.shape)
        if isinstance(size, torch.SymInt)
    }
    if not dynamic_axes:
        return True
    if not all(size.expr.is_Symbol for size in dynamic_axes.values()):  # Such as 4 * n, for a divisibility constraint.
        return False
    conditions = _collect_conditions(next(iter(dynamic_axes.values())).shape_env)
    for sizes in _iter_test_sizes(wrapper, conditions):
        substitutions = {size.expr: sympy.Integer(sizes[key]) for key, size in dynamic_axes.items() if key in sizes}
        if any(condition.xreplace(substitutions) == sympy.false for condition in conditions):
            return False
    return True


def _collect_conditions(shape_env: Any) -> list[Any]:
    conditions = [guard.expr for guard in shape_env.guards]
    conditions += [
        assertion.expr for assertions in shape_env.deferred_runtime_asserts.values() for assertion in assertions
    ]
    for symbol, bounds in shape_env.var_to_range.items():
        if bounds.lower.is_Integer:
            conditions.append(symbol >= bounds.lower)
        if bounds.upper.is_Integer:
            conditions.append(symbol <= bounds.upper)
    # Sizes that tracing proved equal share one symbol. `shape_env.replace` would also simplify the condition.
    return [condition.xreplace(shape_env.replacements) for condition in conditions]


def _iter_test_sizes(wrapper: ModelWrapper, conditions: list[Any]) -> Iterator[dict[tuple[str, int], int]]:
    """Yield sizes keyed by (input name, axis).

    They cover the probe shapes, `SMALL_LENGTHS`, the maximum length, and each integer in `conditions` plus or minus 1.
    """
    for shape in PROBE_SHAPES:
        inputs = wrapper.make_inputs(wrapper.info.clamp_shape(shape))
        yield {(name, axis): size for name, array in inputs.items() for axis, size in enumerate(array.shape)}
    max_length = wrapper.info.max_length or FALLBACK_MAX_LENGTH
    constants = {abs(int(integer)) for condition in conditions for integer in condition.atoms(sympy.Integer)}
    lengths = {*SMALL_LENGTHS, max_length, *(constant + offset for constant in constants for offset in (-1, 0, 1))}
    for batch_size in BATCH_SIZES:
        for length in (length for length in lengths if 2 <= length <= max_length):
            axis_sizes = {"batch_size": batch_size, "sequence_length": length}
            yield {
                (name, axis): axis_sizes[axis_name]
                for name in wrapper.input_names
                for axis, axis_name in enumerate(wrapper.dimensions[name])
                if axis_name in axis_sizes
            }
