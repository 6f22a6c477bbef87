"""Packed attention on a CPU: a Loop over the rows, which slices out each row's tokens and needs no padding mask."""

from abc import abstractmethod
from functools import cached_property

import numpy as np
import onnx_ir as ir

from exporters.onnx.fusions.attention import SWAP_HEADS_PERM
from exporters.onnx.graph import INT64, GraphBuilder, get_const_array
from exporters.onnx.packing.attention import AttentionOperands, PackedAttention
from exporters.onnx.packing.layout import AXIS_0, AXIS_1

BOOL = ir.DataType.BOOL
HEAD_PERMS = SWAP_HEADS_PERM, (0, 2, 3, 1), SWAP_HEADS_PERM
"""Transpose the query, the key and the value from [batch, length, heads, size] for their MatMuls."""


class RowLoopAttention(PackedAttention):
    @abstractmethod
    def add_row_attention(self, body: GraphBuilder, operands: AttentionOperands) -> ir.Value:
        """Add the attention of one row to the Loop's `body`, and return the body's output."""

    def build_body(self, operands: AttentionOperands) -> ir.Graph:
        layout = self.layout
        row, condition = (ir.Value(type=ir.TensorType(dtype), shape=ir.Shape([])) for dtype in (INT64, BOOL))
        body = GraphBuilder(ir.Graph([row, condition], [], nodes=[], name="attend_row"))
        bounds = [body.add_op("Gather", indices, row, dtype=INT64) for indices in (layout.row_starts, layout.row_ends)]

        def slice_row(tokens: ir.Value) -> ir.Value:
            return body.add_op("Slice", tokens, *bounds, AXIS_1, dtype=tokens.dtype)

        if operands.is_query_packed:
            query = slice_row(operands.query)
        else:
            row_index = body.add_op("Unsqueeze", row, AXIS_0, dtype=INT64)
            query = body.add_op("Gather", operands.query, row_index, dtype=operands.query.dtype)
        key, value = slice_row(operands.key), slice_row(operands.value)
        score_bias = operands.score_bias and self._slice_score_bias(body, operands, row)
        result = self.add_row_attention(
            body, operands._replace(query=query, key=key, value=value, score_bias=score_bias)
        )
        body.graph.outputs.extend([body.add_op("Identity", condition, dtype=BOOL), result])
        return body.graph

    @cached_property
    def row_count(self) -> ir.Value:
        return self.layout.add_index_op("Size", self.layout.row_lengths)

    @cached_property
    def bias_bounds(self) -> tuple[ir.Value, ir.Value]:
        """The starts and the ends, each [batch, 1], of each row's real tokens in a score bias.

        A mask with padding between real tokens gives a block that is larger than the scores, and so an error.
        """
        add_op, flags = self.layout.add_index_op, self.layout.flags
        first, last = (add_op("ArgMax", flags, axis=1, select_last_index=is_last) for is_last in (0, 1))
        has_tokens = add_op("Sign", self.layout.row_lengths)
        return first, add_op("Mul", add_op("Add", last, np.array(1)), has_tokens)

    def _slice_score_bias(self, body: GraphBuilder, operands: AttentionOperands, row: ir.Value) -> ir.Value:
        bias, token_axes = operands.score_bias, [2, 3] if operands.is_query_packed else [3]
        bias_row = body.add_op("Mod", row, body.add_op("Shape", bias, end=1, dtype=INT64), dtype=INT64)
        row_bounds = bias_row, body.add_op("Add", bias_row, np.array(1), dtype=INT64)
        token_bounds = (body.add_op("Gather", bounds, row, dtype=INT64) for bounds in self.bias_bounds)
        starts, ends = (
            body.add_op("Concat", row_bound, *[token_bound] * len(token_axes), axis=0, dtype=INT64)
            for row_bound, token_bound in zip(row_bounds, token_bounds)
        )
        return body.add_op("Slice", bias, starts, ends, np.array([0, *token_axes]), dtype=operands.key.dtype)


class FusedRowAttention(RowLoopAttention):
    """For ONNX Runtime: MultiHeadAttention on each row, with the results collected in a sequence."""

    def add_attention(self, operands: AttentionOperands) -> ir.Value:
        builder, dtype = self.builder, operands.query.dtype
        body = self.build_body(operands)
        builder.graph.append(empty_sequence := ir.node("SequenceEmpty", [], {"dtype": int(dtype)}))
        results = builder.add_op("Loop", self.row_count, np.array(True), empty_sequence.outputs[0], body=body)
        results.type = empty_sequence.outputs[0].type = body.outputs[1].type
        return builder.add_op("ConcatFromSequence", results, axis=int(operands.is_query_packed), dtype=dtype)

    def add_row_attention(self, body: GraphBuilder, operands: AttentionOperands) -> ir.Value:
        dtype = operands.query.dtype
        inputs = [*operands[:3], operands.projection_bias, None, operands.score_bias]
        result = body.add_op("com.microsoft::MultiHeadAttention", *inputs, dtype=dtype, **operands.attributes)
        body.graph.inputs.append(previous_results := ir.Value(type=ir.SequenceType(ir.TensorType(dtype))))
        results = body.add_op("SequenceInsert", previous_results, result)
        results.type = previous_results.type
        return results


class StandardRowAttention(RowLoopAttention):
    """For OpenVINO, which has no sequence type: standard operators on each row, with the results stacked.

    A single row takes the Loop too: OpenVINO computes wrong values if the Loop is in a branch of an If.
    """

    def add_attention(self, operands: AttentionOperands) -> ir.Value:
        builder = self.builder
        if operands.projection_bias:
            biases = np.split(get_const_array(operands.projection_bias), np.cumsum(operands.feature_counts[:2]))
            query, key, value = (builder.add_op("Add", tokens, bias) for tokens, bias in zip(operands[:3], biases))
            operands = operands._replace(query=query, key=key, value=value, projection_bias=None)
        results = builder.add_op("Loop", self.row_count, np.array(True), body=self.build_body(operands))
        if not operands.is_query_packed:
            return results
        return self.layout.gather_tokens(results, self.result_indices, operands.feature_counts[2:])

    def add_row_attention(self, body: GraphBuilder, operands: AttentionOperands) -> ir.Value:
        add_op, head_count = body.add_op, operands.attributes["num_heads"]
        query, key, value = (
            add_op("Transpose", add_op("Reshape", tokens, np.array([1, -1, head_count, size // head_count])), perm=perm)
            for tokens, size, perm in zip(operands[:3], operands.feature_counts, HEAD_PERMS)
        )
        scores = add_op("Mul", add_op("MatMul", query, key), np.float32(operands.attributes["scale"]))
        if operands.score_bias:
            scores = add_op("Add", scores, operands.score_bias)
        length = add_op("Shape", operands.query, start=1, end=2, dtype=INT64)
        if operands.attributes["unidirectional"]:
            masked = add_op("Expand", np.finfo(np.float32).min, add_op("Concat", length, length, axis=0, dtype=INT64))
            scores = add_op("Add", scores, add_op("Trilu", masked, np.array(1)))
        result = add_op("Transpose", add_op("MatMul", add_op("Softmax", scores, axis=-1), value), perm=SWAP_HEADS_PERM)
        result = add_op("Reshape", result, np.array([-1, operands.feature_counts[2]]))
        if not operands.is_query_packed:
            return result
        pad_length = add_op("Sub", self.layout.padded_length, length, dtype=INT64)
        pads = add_op("Concat", np.array([0, 0]), pad_length, np.array([0]), axis=0, dtype=INT64)
        return add_op("Pad", result, pads)

    @cached_property
    def result_indices(self) -> ir.Value:
        """[1, tokens]: the indices of the real tokens in the flattened results, whose rows are padded at the end."""
        add_op = self.layout.add_index_op
        positions = add_op("Range", np.array(0), add_op("Squeeze", self.layout.padded_length), np.array(1))
        is_real = add_op("Less", positions, self.layout.row_lengths, dtype=BOOL)
        return add_op("NonZero", add_op("Reshape", is_real, np.array([-1]), dtype=BOOL))
