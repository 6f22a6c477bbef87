"""Conversion between the padded layout, [batch, length, ...], and the packed layout, [1, real tokens, ...]."""

from functools import cache, cached_property, partial

import numpy as np
import onnx_ir as ir

from exporters.onnx.graph import INT32, INT64, GraphBuilder
from exporters.onnx.token_wise import broadcast_dimensions

AXIS_0, AXIS_1 = np.array([0]), np.array([1])


class PackedLayout:
    """The indices of a batch's real tokens, which the graph computes from `mask`. Each is added on first use."""

    def __init__(self, builder: GraphBuilder, mask: ir.Value) -> None:
        self.builder, self.mask = builder, mask
        self.add_index_op = partial(builder.add_op, dtype=INT64)
        self.pack = cache(self._pack)

    @cached_property
    def flags(self) -> ir.Value:
        """[batch, length]: 1 for a real token, and 0 for padding."""
        return self.builder.add_cast(self.builder.add_cast(self.mask, ir.DataType.BOOL), INT64)

    @cached_property
    def token_indices(self) -> ir.Value:
        """[1, tokens]: the index of each real token in the flattened batch."""
        return self.add_index_op("NonZero", self.add_index_op("Reshape", self.flags, np.array([-1])))

    @cached_property
    def row_lengths(self) -> ir.Value:
        """[batch, 1]: the number of real tokens in each row."""
        return self.add_index_op("ReduceSum", self.flags, AXIS_1)

    @cached_property
    def row_ends(self) -> ir.Value:
        """[batch, 1]: the packed index after each row's last token."""
        return self.add_index_op("CumSum", self.row_lengths, np.array(0))

    @cached_property
    def row_starts(self) -> ir.Value:
        return self.add_index_op("Sub", self.row_ends, self.row_lengths)

    @cached_property
    def packed_indices(self) -> ir.Value:
        """[batch, length]: the packed index of each token. Padding has the index of a real token of its row."""
        counts = self.add_index_op("Max", self.add_index_op("CumSum", self.flags, np.array(1)), np.array(1))
        indices = self.add_index_op("Add", counts, self.row_starts)
        return self.add_index_op("Sub", self.add_index_op("Min", indices, self.row_ends), np.array(1))

    @cached_property
    def padded_length(self) -> ir.Value:
        return self.add_index_op("Shape", self.mask, start=1)

    @cached_property
    def positions(self) -> ir.Value:
        """[1, tokens]: the position of each real token in its padded row."""
        return self.add_index_op("Mod", self.token_indices, self.padded_length)

    @cached_property
    def token_rows(self) -> ir.Value:
        """[1, tokens]: the row of each real token."""
        return self.add_index_op("Div", self.token_indices, self.padded_length)

    def _pack(self, value: ir.Value, rank: int) -> ir.Value:
        """Return the real tokens of `value`, which may be broadcast along the batch or the sequence axis."""
        batch_size, length, *feature_sizes = broadcast_dimensions(value, rank)
        indices = self.token_rows if length == 1 else self.positions if batch_size == 1 else self.token_indices
        return self.gather_tokens(value, indices, feature_sizes)

    def unpack(self, value: ir.Value) -> ir.Value:
        """Return the packed `value` in the padded layout, which its shape annotation still describes."""
        return self.gather_tokens(value, self.packed_indices, list(value.shape[2:]))

    def gather_tokens(self, value: ir.Value, indices: ir.Value, feature_sizes: list[int]) -> ir.Value:
        """Flatten the leading axes of `value`, and return its tokens at `indices`."""
        flattened = self.builder.add_op("Reshape", value, np.array([-1, *feature_sizes]), dtype=value.dtype)
        result = self.builder.add_op("Gather", flattened, indices, dtype=value.dtype)
        result.shape = ir.Shape([None, None, *feature_sizes])
        return result


class HostPackedLayout(PackedLayout):
    """A layout whose indices are graph inputs. Computing them on a GPU would make the host wait for the token count.

    ONNX Runtime's session.py computes them under these names.
    """

    def _add_input(self, name: str, dimensions: list[int | str], dtype: ir.DataType) -> ir.Value:
        value = ir.Value(name=name, shape=ir.Shape(dimensions), type=ir.TensorType(dtype))
        self.builder.graph.inputs.append(value)
        return value

    @cached_property
    def token_indices(self) -> ir.Value:
        return self._add_input("packed_token_indices", [1, "token_count"], INT64)

    @cached_property
    def packed_indices(self) -> ir.Value:
        return self._add_input("packed_source_indices", ["batch_size", "sequence_length"], INT64)

    @cached_property
    def positions(self) -> ir.Value:
        return self._add_input("packed_positions", [1, "token_count"], INT64)

    @cached_property
    def token_offsets(self) -> ir.Value:
        """PackedMultiHeadAttention's `token_offset`."""
        return self._add_input("packed_token_offsets", ["batch_size", "sequence_length"], INT32)

    @cached_property
    def row_offsets(self) -> ir.Value:
        """PackedMultiHeadAttention's `cumulative_sequence_length`."""
        return self._add_input("packed_row_offsets", ["row_offset_count"], INT32)
