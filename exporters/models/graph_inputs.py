"""Adapt an ONNX file to the standard input signature: transformers' names, int64 ids and fp32 values."""

from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from exporters.models.graph_inspection import MEDIA_INPUTS, PER_TOKEN_INPUTS, get_graph_inputs
from exporters.spec import PROMPT_MASK, ModelError

PAST_AXIS = "past"
"""The sequence axis of a KV cache input. Its size is always 0."""
DERIVABLE_INPUTS = ("attention_mask", "token_type_ids", "position_ids")
"""The inputs whose default values can be derived from `input_ids`."""
CACHE_BRANCH_INPUT = "use_cache_branch"
"""The input of optimum's merged decoders that selects the subgraph with a KV cache."""


def adapt_inputs(model: ir.Model, names: Sequence[str]) -> list[str]:
    """Rewrite `model` in place to take the inputs `names`, in that order. Return descriptions of the added nodes."""
    graph = model.graph
    changes: dict[str, list[str]] = defaultdict(list)
    original_inputs = get_graph_inputs(graph)
    if PROMPT_MASK in names and "input_ids" in original_inputs:  # Only appended pooling modules read it.
        mask_type, mask_shape = ir.TensorType(ir.DataType.INT64), original_inputs["input_ids"].shape
        original_inputs.setdefault(PROMPT_MASK, ir.Value(type=mask_type, shape=mask_shape))
    if missing := [name for name in names if name not in original_inputs]:
        raise ModelError(f"the checkpoint takes {missing[0]}, and this file takes only {', '.join(original_inputs)}")
    if unexpected := [
        name
        for name, value in original_inputs.items()
        if name not in names and not (_is_derivable(name, value) and "input_ids" in original_inputs)
    ]:
        raise ModelError(f"this file takes {unexpected[0]}, which its checkpoint does not: leave out --reference")
    renamed_axes: dict[str, Any] = {}
    new_inputs = {}
    for name in names:
        value = original_inputs[name]
        float_or_original = ir.DataType.FLOAT if name in MEDIA_INPUTS else value.dtype
        tensor_type = ir.TensorType(ir.DataType.INT64 if name in PER_TOKEN_INPUTS else float_or_original)
        new_inputs[name] = ir.Value(name=name, type=tensor_type, shape=ir.Shape(_get_standard_axes(name, value)))
        renamed_axes |= {
            str(old): new for old, new in zip(value.shape, new_inputs[name].shape) if not isinstance(old, int)
        }
    for name, value in original_inputs.items():
        if name in new_inputs:
            replacement = new_inputs[name]
        elif _is_cache_input(name, value):
            replacement = _make_empty_cache(graph, value, new_inputs["input_ids"])
            changes["makes {}"].append("an empty KV cache")
        else:
            replacement = _derive_input(graph, name, new_inputs["input_ids"])
            changes["makes {}"].append(name)
        if replacement.dtype != value.dtype:
            changes[f"casts {{}} to {value.dtype.name.lower()}"].append(name)
            replacement = _append_node(graph, "Cast", [replacement], value.dtype, to=int(value.dtype))
        value.replace_all_uses_with(replacement, replace_graph_outputs=True)
    graph.inputs[:] = new_inputs.values()
    model.ir_version = max(model.ir_version, 4)  # Before IR version 4, initializers must also be inputs.
    rename_conflicting_outputs(graph.all_nodes(), new_inputs)
    for value in (value for node in graph.all_nodes() for value in node.outputs):
        if value.is_graph_output() and value.shape is not None:
            value.shape = ir.Shape([dim if isinstance(dim, int) else renamed_axes.get(str(dim)) for dim in value.shape])
        else:
            value.shape = None
    graph.sort()
    return [template.format(", ".join(dict.fromkeys(changed_names))) for template, changed_names in changes.items()]


def rename_conflicting_outputs(nodes: Iterable[ir.Node], reserved_names: Container[str]) -> None:
    """Prefix each output of `nodes` that has one of `reserved_names`, to free that name for a graph input or output."""
    for value in (value for node in nodes for value in node.outputs if value.name in reserved_names):
        value.name = f"inner_{value.name}"


def _get_standard_axes(name: str, value: ir.Value) -> list[int | str]:
    axes: list[int | str] = []
    for index, size in enumerate(value.shape):
        if isinstance(size, int):
            axes.append(size)
        elif index == 0:
            axes.append("batch_size")
        elif name in MEDIA_INPUTS:
            axes.append(f"{name}_{index}")
        elif name.startswith(PAST_AXIS):
            axes.append(PAST_AXIS)
        else:
            axes.append("decoder_sequence_length" if name == "decoder_input_ids" else "sequence_length")
    return axes


def _is_derivable(name: str, value: ir.Value) -> bool:
    return name in (*DERIVABLE_INPUTS, CACHE_BRANCH_INPUT) or _is_cache_input(name, value)


def _is_cache_input(name: str, value: ir.Value) -> bool:
    """Return whether `value` is a KV cache input with a leading batch axis and one other dynamic axis."""
    return name.startswith(PAST_AXIS) and _get_standard_axes(name, value).count(PAST_AXIS) == 1


def _make_empty_cache(graph: ir.Graph, cache_input: ir.Value, input_ids: ir.Value) -> ir.Value:
    """Return a tensor like `cache_input` with no past tokens, so that the graph computes a full forward pass."""
    batch_size = _append_node(graph, "Shape", [input_ids])
    batch_size = _append_node(graph, "Gather", [batch_size, _append_constant(graph, np.array([0]))])
    sizes = _append_constant(graph, np.array([size if isinstance(size, int) else 0 for size in cache_input.shape[1:]]))
    shape = _append_node(graph, "Concat", [batch_size, sizes], axis=0)
    return _append_node(
        graph, "ConstantOfShape", [shape], cache_input.dtype, value=ir.tensor(np.zeros(1, cache_input.dtype.numpy()))
    )


def _append_constant(graph: ir.Graph, array: np.ndarray) -> ir.Value:
    tensor = ir.tensor(array)
    return _append_node(graph, "Constant", [], tensor.dtype, value=tensor)


def _derive_input(graph: ir.Graph, name: str, input_ids: ir.Value) -> ir.Value:
    if name == CACHE_BRANCH_INPUT:
        return _append_constant(graph, np.array([False]))
    fill_value = ir.tensor(np.array([name != "token_type_ids"], np.int64))
    filled = _append_node(graph, "ConstantOfShape", [_append_node(graph, "Shape", [input_ids])], value=fill_value)
    if name != "position_ids":
        return filled
    return _append_node(graph, "CumSum", [filled, _append_constant(graph, np.array(1))], exclusive=1)


def _append_node(
    graph: ir.Graph, op_type: str, inputs: list[ir.Value], dtype: Any = ir.DataType.INT64, **attributes: Any
) -> Any:
    node = ir.node(op_type, inputs, attributes)
    node.outputs[0].name, node.outputs[0].dtype = f"adapted_{len(graph)}", dtype
    graph.append(node)
    return node.outputs[0]
