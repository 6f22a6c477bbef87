"""Replacement of the composite ATen operators that would otherwise make the exporter retrace a whole model."""

import torch

aten = torch.ops.aten
PRIMITIVE_OPERATORS = {aten.__and__.Tensor: aten.bitwise_and.Tensor, aten.__or__.Tensor: aten.bitwise_or.Tensor}


def replace_composite_operators(module: torch.fx.GraphModule) -> None:
    """Replace `to`, `&` and `|`, which attention masks use, by their decompositions.

    A graph that may modify a tensor in place is left unchanged: its result can depend on whether `to` copies.
    """
    nodes = [node for node in module.graph.nodes if isinstance(node.target, torch._ops.OperatorBase)]
    if any(not isinstance(node.target, torch._ops.OpOverload) or node.target._schema.is_mutable for node in nodes):
        return
    for node in nodes:
        if node.target in PRIMITIVE_OPERATORS:
            node.target = PRIMITIVE_OPERATORS[node.target]
        elif node.target.overloadpacket is aten.to:
            source, dtype = node.args[0], node.meta["val"].dtype
            if source.meta["val"].dtype == dtype:
                node.replace_all_uses_with(source)
                module.graph.erase_node(node)
            else:
                node.target, node.args, node.kwargs = aten._to_copy.default, (source,), {"dtype": dtype}
    module.recompile()
