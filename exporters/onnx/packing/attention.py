"""The interface of attention over packed tokens, which each target implements differently."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import onnx_ir as ir

from exporters.onnx.graph import GraphBuilder
from exporters.onnx.packing.layout import PackedLayout


class AttentionOperands(NamedTuple):
    """The operands of a MultiHeadAttention node, whose query, key and value are packed: [1, tokens, heads * size]."""

    query: ir.Value
    key: ir.Value
    value: ir.Value
    projection_bias: ir.Value | None
    score_bias: ir.Value | None
    """In the padded layout: [batch or 1, heads or 1, length, length]."""
    attributes: dict[str, Any]
    feature_counts: list[int]
    """The last dimension of the query, the key and the value."""
    is_query_packed: bool
    """If false, the query and the result are [batch, 1, heads * size], and the score bias has one query too."""

    @classmethod
    def from_node(cls, node: ir.Node, is_query_packed: bool) -> "AttentionOperands":
        query, key, value, projection_bias, _, score_bias = [*node.inputs, None, None, None][:6]
        attributes = {name: attribute.value for name, attribute in node.attributes.items()}
        feature_counts = [operand.shape[-1] for operand in node.inputs[:3]]
        return cls(query, key, value, projection_bias, score_bias, attributes, feature_counts, is_query_packed)


class PackedAttention(ABC):
    layout_type = PackedLayout

    def __init__(self, builder: GraphBuilder, mask: ir.Value) -> None:
        self.builder = builder
        self.layout = self.layout_type(builder, mask)

    def supports_node(self, node: ir.Node) -> bool:
        """Return whether the MultiHeadAttention `node` can be replaced. If not, it runs in the padded layout."""
        return True

    @abstractmethod
    def add_attention(self, operands: AttentionOperands) -> ir.Value:
        """Add attention within each row, and return its packed result."""
