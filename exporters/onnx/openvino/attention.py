"""Attention for OpenVINO, whose own translation of GroupQueryAttention copies the KV cache in every step.

A layer becomes PagedAttention, which writes the cache in place. If that kernel lacks one of the layer's features, the
layer only reads the cache, and returns the new keys and values as `update_*` outputs for the session to write.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from exporters.onnx.graph import INT32, INT64, GraphBuilder, get_const_array, iter_nodes
from exporters.spec import PAST_PREFIX, Unsupported

UPDATE_PREFIX = "update_"
PAGED_ATTENTION_OP = "com.microsoft::CpuPagedAttention"
"""A placeholder, which the engine's session.py translates to OpenVINO's operator as it reads the graph."""
PAGING_INPUT_SHAPES: dict[str, list[str]] = {
    "cached_lengths": ["batch_size"],
    "token_offsets": ["offset_count"],
    "block_indices": ["block_count"],
    "block_offsets": ["offset_count"],
    "max_length": [],
}
PAGED_BLOCK_SIZE, PAGED_HEAD_SIZE_MULTIPLE = 32, 16
SUPPORTED_ATTRIBUTES = {"num_heads", "kv_num_heads", "scale", "softcap", "local_window_size", "do_rotary"}
SUPPORTED_INPUT_COUNT = 12
MASKED_SCORE = np.float32(-1e30)
MAX_INDEX = np.iinfo(np.int32).max


class AttentionLayer(NamedTuple):
    """The operands and attributes of a GroupQueryAttention node."""

    query: ir.Value
    """Like `key` and `value`, of shape [rows, tokens, heads, head size], with any rotary embedding applied."""
    key: ir.Value
    value: ir.Value
    past_keys: ir.Value
    past_values: ir.Value
    bias: ir.Value | None
    sinks: ir.Value | None
    head_count: int
    kv_head_count: int
    head_size: int
    scale: float
    softcap: float
    window: int
    """0 if the layer has no sliding window."""


class AttentionRewriter(GraphBuilder):
    def __init__(self, graph: ir.Graph) -> None:
        super().__init__(graph)
        self.inputs = {value.name: value for value in graph.inputs}
        self.add_shared_op = cache(lambda function, *arguments: function(*arguments))
        """Call `function` once for each list of `arguments`, so that layers share the nodes that it adds."""

    def rewrite_attention(self) -> None:
        for node in iter_nodes(self.graph, "GroupQueryAttention"):
            layer = self._parse_layer(node)
            is_paged = layer.bias is None and not layer.softcap and not layer.head_size % PAGED_HEAD_SIZE_MULTIPLE
            result = self._add_paged_attention(layer) if is_paged else self._add_read_only_attention(layer)
            for present in node.outputs[1:]:
                self.graph.outputs.remove(present)
            self.replace_value(node.outputs[0], result)
        for node in iter_nodes(self.graph, "MultiHeadAttention"):
            self.replace_value(node.outputs[0], self._add_cross_attention(node))

    def _parse_layer(self, node: ir.Node) -> AttentionLayer:
        attributes = node.attributes
        if set(attributes) - SUPPORTED_ATTRIBUTES or len(node.inputs) > SUPPORTED_INPUT_COUNT:
            raise Unsupported("this graph's GroupQueryAttention has an input or attribute that OpenVINO's lacks")
        inputs: list[Any] = [*node.inputs, *[None] * (SUPPORTED_INPUT_COUNT - len(node.inputs))]
        query, key, value, past_keys, past_values, _, _, cos, sin, _, bias, sinks = inputs
        head_count, kv_head_count = attributes.get_int("num_heads"), attributes.get_int("kv_num_heads")
        head_size = past_keys.shape[3]
        if key is None:
            sizes = np.array([head_count, kv_head_count, kv_head_count]) * head_size
            query, key, value = self.add_node("Split", [query, sizes], output_count=3, axis=2).outputs
        query, key, value = (
            self._reshape(states, 0, 0, count, head_size)
            for states, count in ((query, head_count), (key, kv_head_count), (value, kv_head_count))
        )
        if attributes.get_int("do_rotary"):
            query, key = (self._add_rotary_embedding(states, cos, sin, head_size) for states in (query, key))
        return AttentionLayer(
            *(query, key, value, past_keys, past_values, bias, sinks, head_count, kv_head_count, head_size),
            scale=attributes.get_float("scale"),
            softcap=attributes.get_float("softcap", 0.0),
            window=max(0, attributes.get_int("local_window_size", 0)),
        )

    def _add_rotary_embedding(self, states: ir.Value, cos: ir.Value, sin: ir.Value, head_size: int) -> ir.Value:
        """Rotate `states` with the operators that OpenVINO fuses into one RoPE node."""
        add_op, half = self.add_op, get_const_array(cos).shape[1]
        rotated = states if 2 * half == head_size else self._slice_last_axis(states, 0, 2 * half)
        negated = add_op("Mul", self._slice_last_axis(rotated, half, MAX_INDEX), np.float32(-1))
        swapped = add_op("Concat", negated, self._slice_last_axis(rotated, 0, half), axis=-1)
        cos, sin = (self.add_shared_op(self._gather_angles, table) for table in (cos, sin))
        result = add_op("Add", add_op("Mul", rotated, cos), add_op("Mul", swapped, sin))
        if rotated is states:
            return result
        return add_op("Concat", result, self._slice_last_axis(states, 2 * half, MAX_INDEX), axis=-1)

    def _gather_angles(self, table: ir.Value) -> ir.Value:
        halves = self.add_op("Unsqueeze", self.add_op("Gather", table, self.inputs["position_ids"]), np.array([2]))
        return self.add_op("Concat", halves, halves, axis=-1)

    def _add_paged_attention(self, layer: AttentionLayer) -> ir.Value:
        for past in (layer.past_keys, layer.past_values):
            past.shape = ir.Shape(["block_count", layer.kv_head_count, PAGED_BLOCK_SIZE, layer.head_size])
        operands = [
            self._reshape(layer.query, -1, layer.head_count * layer.head_size),
            *(self._reshape(states, -1, layer.kv_head_count * layer.head_size) for states in (layer.key, layer.value)),
            layer.past_keys,
            layer.past_values,
            *self.add_shared_op(self._add_paging_inputs),
            np.float32(layer.scale),
            np.int32(layer.window),
            None if layer.sinks is None else self._reshape(layer.sinks, 1, -1, 1, 1),
        ]
        output_shape = self.add_shared_op(self._build_output_shape, layer.head_count * layer.head_size)
        return self.add_op("Reshape", self.add_op(PAGED_ATTENTION_OP, *operands), output_shape)

    def _add_paging_inputs(self) -> list[ir.Value]:
        values = [ir.val(name, INT32, ir.Shape(shape)) for name, shape in PAGING_INPUT_SHAPES.items()]
        self.graph.inputs.extend(values)
        return values

    def _build_output_shape(self, channel_count: int) -> ir.Value:
        token_shape = self.add_op("Shape", self.inputs["input_ids"], dtype=INT64)
        return self.add_op("Concat", token_shape, np.array([channel_count]), axis=0, dtype=INT64)

    def _add_read_only_attention(self, layer: AttentionLayer) -> ir.Value:
        """Attend to the cache's full capacity and to the new tokens, in one softmax over two matrix products."""
        add_op, head_count, kv_head_count = self.add_op, layer.head_count, layer.kv_head_count
        for past, states in ((layer.past_keys, layer.key), (layer.past_values, layer.value)):
            update = add_op("Identity", states)
            update.name = past.name.replace(PAST_PREFIX, UPDATE_PREFIX, 1)
            update.shape = ir.Shape([*self.inputs["input_ids"].shape, kv_head_count, layer.head_size])
            self.graph.outputs.append(update)
        # The query heads of one KV head are treated as its tokens, so that no key is repeated.
        query = add_op("Mul", self._transpose(layer.query, 0, 2, 1, 3), np.float32(layer.scale))
        query = self._reshape(query, 0, kv_head_count, -1, layer.head_size)
        keys = self._transpose(layer.past_keys, 0, 1, 3, 2), self._transpose(layer.key, 0, 2, 3, 1)
        scores = add_op("Concat", *(add_op("MatMul", query, part) for part in keys), axis=3)
        scores = self._reshape(scores, 0, head_count, -1, 0)
        if layer.softcap:
            softcap = np.float32(layer.softcap)
            scores = add_op("Mul", add_op("Tanh", add_op("Div", scores, softcap)), softcap)
        capacity = self.add_shared_op(self._get_capacity, self.add_shared_op(self._get_first_cache))
        if layer.bias is not None:
            scores = add_op("Add", scores, self.add_shared_op(self._extend_bias, layer.bias))
        scores = add_op("Add", scores, self.add_shared_op(self._build_causal_mask, capacity, layer.window))
        weights = self._reshape(self._add_softmax(scores, layer.sinks), 0, kv_head_count, -1, 0)
        past_weights = add_op("Slice", weights, np.array([0]), capacity, np.array([3]))
        new_weights = add_op("Slice", weights, capacity, np.array([MAX_INDEX]), np.array([3]))
        past_sum = add_op("MatMul", past_weights, layer.past_values)
        result = add_op("Add", past_sum, add_op("MatMul", new_weights, self._transpose(layer.value, 0, 2, 1, 3)))
        return self._merge_heads(self._reshape(result, 0, head_count, -1, layer.head_size), head_count, layer.head_size)

    def _get_first_cache(self) -> ir.Value:
        """Return the first KV cache tensor that is not paged."""
        update = next(value for value in self.graph.outputs if value.name.startswith(UPDATE_PREFIX))
        return self.inputs[update.name.replace(UPDATE_PREFIX, PAST_PREFIX, 1)]

    def _get_capacity(self, keys: ir.Value) -> ir.Value:
        return self.add_op("Shape", keys, start=2, end=3, dtype=INT64)

    def _extend_bias(self, sliced_bias: ir.Value) -> ir.Value:
        """Return the position bias of the cache's full capacity, followed by that of the new tokens."""
        bias = sliced_bias.producer().inputs[0]
        # Only an encoder-decoder has a bias, and all of its rows are at the same positions.
        positions = self.add_op("Gather", self.inputs["position_ids"], np.array(0), dtype=INT64)
        return self.add_op("Concat", bias, self.add_op("Gather", bias, positions, axis=3), axis=3)

    def _build_causal_mask(self, capacity: ir.Value, window: int) -> ir.Value:
        """Return the additive mask of shape [rows, 1, tokens, capacity + tokens]. It hides stale cache entries."""
        add_op, positions = self.add_op, self.inputs["position_ids"]
        indices = self._build_range(capacity)
        is_written = add_op("Less", indices, self._slice_last_axis(positions, 0, 1), dtype=ir.DataType.BOOL)
        past_positions = add_op("Where", is_written, indices, np.int64(MAX_INDEX), dtype=INT64)
        key_positions = add_op("Concat", past_positions, positions, axis=1, dtype=INT64)
        query_axis = add_op("Unsqueeze", positions, np.array([1, 3]), dtype=INT64)
        key_axis = add_op("Unsqueeze", key_positions, np.array([1, 2]), dtype=INT64)
        distance = add_op("Sub", query_axis, key_axis, dtype=INT64)
        mask = self._to_additive_mask("GreaterOrEqual", distance, np.int64(0))
        return add_op("Add", mask, self._to_additive_mask("Less", distance, np.int64(window))) if window else mask

    def _add_softmax(self, scores: ir.Value, sinks: ir.Value | None) -> ir.Value:
        if sinks is None:
            return self.add_op("Softmax", scores, axis=3)
        column_shape = self.add_op("Shape", self._slice_last_axis(scores, 0, 1), dtype=INT64)
        sink_column = self.add_op("Expand", self._reshape(sinks, 1, -1, 1, 1), column_shape)
        weights = self.add_op("Softmax", self.add_op("Concat", scores, sink_column, axis=3), axis=3)
        return self._slice_last_axis(weights, 0, -1)

    def _add_cross_attention(self, node: ir.Node) -> ir.Value:
        query, keys, values = node.inputs[:3]
        lengths = node.inputs[4] if len(node.inputs) > 4 else None
        add_op, (_, head_count, _, head_size) = self.add_op, keys.shape
        query = add_op("Mul", query, np.float32(node.attributes.get_float("scale")))
        query = self._transpose(self._reshape(query, 0, 0, head_count, head_size), 0, 2, 1, 3)
        scores = add_op("MatMul", query, self._transpose(keys, 0, 1, 3, 2))
        if lengths is not None:
            scores = add_op("Add", scores, self.add_shared_op(self._build_padding_mask, lengths))
        result = add_op("MatMul", add_op("Softmax", scores, axis=3), values)
        return self._merge_heads(result, head_count, values.shape[3])

    def _build_padding_mask(self, lengths: ir.Value) -> ir.Value:
        indices = self._build_range(self._get_capacity(self.inputs["cross_key_0"]))
        return self._to_additive_mask("Less", indices, self._reshape(self.add_cast(lengths, INT64), -1, 1, 1, 1))

    def _build_range(self, size: ir.Value) -> ir.Value:
        return self.add_op("Range", np.array(0), self.add_op("Squeeze", size, dtype=INT64), np.array(1), dtype=INT64)

    def _to_additive_mask(self, comparison: str, *operands: Any) -> ir.Value:
        is_visible = self.add_op(comparison, *operands, dtype=ir.DataType.BOOL)
        return self.add_op("Where", is_visible, np.float32(0), MASKED_SCORE)

    def _merge_heads(self, heads: ir.Value, head_count: int, head_size: int) -> ir.Value:
        return self._reshape(self._transpose(heads, 0, 2, 1, 3), 0, 0, head_count * head_size)

    def _reshape(self, value: ir.Value, *shape: int) -> ir.Value:
        return self.add_op("Reshape", value, np.array(shape), dtype=value.dtype)

    def _transpose(self, value: ir.Value, *axes: int) -> ir.Value:
        return self.add_op("Transpose", value, perm=axes)

    def _slice_last_axis(self, value: ir.Value, start: int, end: int) -> ir.Value:
        return self.add_op("Slice", value, *(np.array([index]) for index in (start, end, -1)), dtype=value.dtype)
