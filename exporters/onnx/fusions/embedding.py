"""Fusion of the word, position and token-type lookups, their sum and its normalization into EmbedLayerNormalization."""

import numpy as np
import onnx_ir as ir

from exporters.onnx.fusions.context import RewriteContext
from exporters.onnx.fusions.skip_norm import is_last_axis_norm, replace_norm
from exporters.onnx.graph import INT32, INT64, get_const_array, get_const_tensor, get_producer, iter_nodes
from exporters.spec import Precision


def fuse_embed_layer_norm(context: RewriteContext) -> None:
    if context.spec.precision == Precision.BF16:  # CUDA has no bf16 kernel for EmbedLayerNormalization.
        return
    for norm in iter_nodes(context.graph, "LayerNormalization"):
        lookups = _match_lookups(norm.inputs[0])
        word_lookups = [
            lookup for lookup in lookups if lookup.inputs[1].is_graph_input() and "input_ids" in lookup.inputs[1].name
        ]
        if len(word_lookups) != 1 or len(lookups) not in (2, 3) or len(norm.inputs) < 3 or not is_last_axis_norm(norm):
            continue
        other_lookups = sorted(
            (lookup for lookup in lookups if lookup is not word_lookups[0]),
            key=lambda lookup: -lookup.inputs[0].shape[0],  # The position table is larger than the token-type table.
        )
        (word_table, input_ids), (position_table, position_ids) = word_lookups[0].inputs, other_lookups[0].inputs
        type_table, type_ids = other_lookups[1].inputs if other_lookups[1:] else (None, None)
        if position_ids.shape[-1] != input_ids.shape[-1] or len(position_ids.shape) > 2:
            continue

        # Ids that depend only on the shape are folded into the position table, which removes their shape arithmetic.
        if (start := _get_range_start(context, position_ids, step=1)) is not None:
            position_table, position_ids = context.add_weight(get_const_array(position_table)[start:]), None
        elif len(position_ids.shape) == 1:
            position_ids = context.add_op("Unsqueeze", position_ids, np.array([0]), dtype=position_ids.dtype)
        if type_ids is not None and (type_id := _get_range_start(context, type_ids, step=0)) is not None:
            position_table = context.add_weight(get_const_array(position_table) + get_const_array(type_table)[type_id])
            type_table = type_ids = None
        elif type_ids is not None and type_ids.shape != input_ids.shape:
            input_shape = context.add_op("Shape", input_ids, dtype=INT64)
            type_ids = context.add_op("Expand", type_ids, input_shape, dtype=type_ids.dtype)

        input_ids, type_ids, position_ids = (
            ids if ids is None else context.add_cast(ids, INT32) for ids in (input_ids, type_ids, position_ids)
        )
        inputs = [input_ids, type_ids, word_table, position_table, type_table, *norm.inputs[1:], None, position_ids]
        replace_norm(context, norm, "EmbedLayerNormalization", inputs, output_count=3).outputs[1].dtype = INT32


def _match_lookups(value: ir.Value, is_root: bool = True) -> list[ir.Node]:
    """Return the table lookups whose sum is `value`, or an empty list if it is anything else."""
    if (add := get_producer(value, "Add")) and (is_root or len(value.uses()) == 1):
        left, right = (_match_lookups(term, False) for term in add.inputs)
        return left + right if left and right else []
    if broadcast := get_producer(value, "Expand", "Unsqueeze"):
        operand = broadcast.inputs[0]
        return _match_lookups(operand, False) if operand.shape[-2:] == value.shape[-2:] else []
    gather = get_producer(value, "Gather")
    if not gather or get_const_tensor(gather.inputs[0]) is None or gather.attributes.get_int("axis"):
        return []
    return [gather] if len(gather.inputs[0].shape) == 2 else []


def _get_range_start(context: RewriteContext, ids: ir.Value, step: int) -> int | None:
    """Return `start` if every row of `ids` is start, start + step, ... for every probe feed, else None."""
    arrays = [array for _, array in context.runner.probe_structural_value(ids) or []]
    starts = {int(start) for array in arrays for start in np.unique(array - step * np.arange(array.shape[-1]))}
    return starts.pop() if len(starts) == 1 else None
