"""Selection of the operators of a 16-bit graph that stay in fp32."""

from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Interpreter, Node
from torch.utils._pytree import tree_leaves

from exporters.data.built_in import CALIBRATION
from exporters.models.model_wrapper import ModelWrapper
from exporters.precision.policy import Layer, Policy
from exporters.spec import Precision, Shape
from exporters.tensorflow import graph_capture
from exporters.tensorflow.values import MASK_MAGNITUDE

# fmt: off
LAYER_OPERATORS = {
    "linear", "addmm", "matmul", "bmm", "baddbmm", "einsum", "conv1d", "conv2d", "scaled_dot_product_attention",
    "routed_product", "cached_attention", "cross_attention",
}
# fmt: on
FP32_OPERATORS = {"pow", "mean", "sum", "cumsum", "exp", "log", "sqrt", "rsqrt", "reciprocal"}
CALIBRATION_SHAPE = Shape(2, 64)


def select_16_bit_nodes(exported_program: ExportedProgram, wrapper: ModelWrapper, precision: Precision) -> set[Node]:
    """Return the nodes to compute in 16 bits.

    This excludes FP32_OPERATORS, nodes that would overflow, and nodes that depend on no weight or floating-point input,
    such as rotary position angles.
    """
    if precision == Precision.FP32:
        return set()
    policy = Policy.from_precision(precision)
    peaks = _measure_peaks(exported_program, wrapper) if precision == Precision.FP16 else {}
    parameters = exported_program.graph_signature.inputs_to_parameters
    lowered_nodes = {node for node in exported_program.graph.nodes if node.name in parameters}
    lowered_nodes |= {node for node in graph_capture.get_input_nodes(exported_program) if _is_float(node)}
    dependent_nodes = set(lowered_nodes)
    for node in filter(_is_float, graph_capture.get_live_nodes(exported_program)):
        operands = set(node.all_input_nodes)
        operator_name = getattr(node.target, "_opname", "")
        if not operands & dependent_nodes:
            continue
        dependent_nodes.add(node)
        peak = max(peaks.get(related_node, 0) for related_node in (node, *operands))
        if (
            operator_name not in FP32_OPERATORS
            and policy.should_lower(Layer(max_abs=peak))
            and (operator_name in LAYER_OPERATORS or operands & lowered_nodes)
        ):
            lowered_nodes.add(node)
    return lowered_nodes


def _is_float(node: Node) -> bool:
    return bool(_get_float_tensors(node.meta.get("val")))


def _get_float_tensors(result: Any) -> list[torch.Tensor]:
    return [tensor for tensor in tree_leaves(result) if isinstance(tensor, torch.Tensor) and tensor.is_floating_point()]


def _measure_peaks(exported_program: ExportedProgram, wrapper: ModelWrapper) -> dict[Node, float]:
    """Return each node's maximum absolute value on calibration inputs, which are disjoint from the check inputs."""
    peaks = {}

    class PeakRecorder(Interpreter):
        def run_node(self, node: Node) -> Any:
            result = super().run_node(node)
            magnitudes = [array.detach().abs().float().numpy() for array in _get_float_tensors(result)]
            peaks[node] = max((array.max(initial=0, where=array < MASK_MAGNITUDE) for array in magnitudes), default=0)
            return result

    shape = wrapper.spec.fixed_shape or wrapper.info.clamp_shape(CALIBRATION_SHAPE)
    inputs = wrapper.make_inputs(shape, padded="attention_mask" in wrapper.input_names, data=CALIBRATION)
    constants = graph_capture.get_constants(exported_program).values()
    with torch.no_grad():
        PeakRecorder(exported_program.graph_module).run(*constants, *wrapper.to_tensors(inputs))
    return peaks
