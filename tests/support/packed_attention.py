"""A CPU reference for PackedMultiHeadAttention, which ONNX Runtime implements on CUDA only.

It follows the operator's specification: `token_offset` has the index of each token in a right-padded batch and then
the indices of the padding, and `cumulative_sequence_length` has the index at which each row starts, and the total.
"""

import onnx
import onnx.parser

REFERENCE_FUNCTION = """
<domain: "reference", opset_import: ["": 21, "com.microsoft": 1]>
PackedMultiHeadAttention <num_heads, scale> (query, key, value, bias, token_offset, row_offsets) => (output) {
    zero = Constant <value_ints = [0]> ()
    one = Constant <value_ints = [1]> ()
    last = Constant <value_ints = [-1]> ()
    far = Constant <value_ints = [1000000]> ()
    token_count = Shape <end = 1> (query)
    flat_offsets = Reshape(token_offset, last)
    position_count = Shape(flat_offsets)
    sorted_offsets, sources = TopK <largest = 0> (flat_offsets, position_count)
    padded_shape = Shape(token_offset)
    source_matrix = Reshape(sources, padded_shape)
    source_indices = Mod(source_matrix, token_count)
    padded_query = Gather(query, source_indices)
    padded_key = Gather(key, source_indices)
    padded_value = Gather(value, source_indices)
    starts = Slice(row_offsets, zero, last)
    ends = Slice(row_offsets, one, far)
    lengths = Sub(ends, starts)
    padded_output = com.microsoft.MultiHeadAttention <num_heads: int = @num_heads, scale: float = @scale> (
        padded_query, padded_key, padded_value, bias, lengths
    )
    flat_output = Flatten <axis = 2> (padded_output)
    real_offsets = Slice(flat_offsets, zero, token_count)
    output = Gather(flat_output, real_offsets)
}
"""


def load_with_reference(graph_path):
    """Return the serialized graph at `graph_path`, with the reference in place of PackedMultiHeadAttention."""
    model = onnx.load(graph_path)
    for node in model.graph.node:
        if node.op_type == "PackedMultiHeadAttention":
            node.domain = "reference"
    model.functions.append(onnx.parser.parse_function(REFERENCE_FUNCTION))
    model.opset_import.append(onnx.helper.make_opsetid("reference", 1))
    return model.SerializeToString()
