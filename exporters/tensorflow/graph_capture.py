"""Capture of the PyTorch graph for translation, and queries on it."""

from functools import partial

import torch
from torch.export import ExportedProgram
from torch.fx import Node
from transformers.activations import NewGELUActivation

from exporters.models.model_wrapper import ModelWrapper
from exporters.torch import program


def capture_program(wrapper: ModelWrapper) -> ExportedProgram:
    """Return a captured program with no subgraphs and no in-place operators."""
    for module in wrapper.modules():
        if type(module) is NewGELUActivation:  # The same formula, as one operator instead of eight.
            module.forward = partial(torch.nn.functional.gelu, approximate="tanh")
    exported = program.capture_program(wrapper)
    return exported.run_decompositions({}) if any(map(_is_impure, exported.graph.nodes)) else exported


def _is_impure(node: Node) -> bool:
    if isinstance(node.target, torch._ops.OpOverload):
        return node.target._schema.is_mutable and node.target is not torch.ops.aten.detach_.default
    return node.op == "call_function" and isinstance(node.target, torch._ops.HigherOrderOperator)


def get_constants(exported: ExportedProgram) -> dict[str, torch.Tensor]:
    """Return the parameters, buffers and other constants, keyed by node name."""
    tensors = exported.state_dict | exported.constants
    return {spec.arg.name: tensors[spec.target] for spec in exported.graph_signature.input_specs if spec.target}


def get_input_nodes(exported: ExportedProgram) -> list[Node]:
    return [node for node in exported.graph.nodes if node.name in exported.graph_signature.user_inputs]


def get_output_nodes(exported: ExportedProgram) -> list[Node]:
    return [node for node in exported.graph.output_node().args[0] if node.name in exported.graph_signature.user_outputs]


def is_size(node: Node) -> bool:
    return isinstance(node.meta.get("val"), int | torch.SymInt)


def get_live_nodes(exported: ExportedProgram) -> list[Node]:
    """Return the operator nodes that the outputs depend on, in order, without assertions and size arithmetic."""
    live_nodes = set(get_output_nodes(exported))
    for node in reversed(exported.graph.nodes):
        if node in live_nodes and not is_size(node):
            live_nodes.update(node.all_input_nodes)
    return [node for node in exported.graph.nodes if node in live_nodes and node.op == "call_function"]
