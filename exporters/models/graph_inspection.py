"""Read the inputs, outputs, precision and external data files of an ONNX file."""

from collections import Counter
from pathlib import Path

import onnx_ir as ir

from exporters.cache.metadata import GraphInspectionMetadata
from exporters.spec import ModelError, Precision

NAME_ALIASES = {
    **dict.fromkeys(("input_word_ids", "token_ids", "tokens", "ids"), "input_ids"),
    **dict.fromkeys(("input_mask", "mask", "attn_mask"), "attention_mask"),
    **dict.fromkeys(("segment_ids", "input_type_ids", "type_ids"), "token_type_ids"),
    "token_embeddings": "last_hidden_state",
}
"""Maps other exporters' tensor names to those of transformers."""
PER_TOKEN_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "position_ids", "decoder_input_ids")
MEDIA_INPUTS = ("pixel_values", "input_features", "input_values")
INT8_OPERATOR_SUBSTRINGS = ("Quantize", "Dequantize", "Integer", "QLinear", "QAttention", "QGemm")
HALF_PRECISIONS = {ir.DataType.FLOAT16: Precision.FP16, ir.DataType.BFLOAT16: Precision.BF16}


def inspect_graph(output_directory: Path, graph_path: Path) -> GraphInspectionMetadata:
    graph = load_graph(graph_path).graph
    inputs = get_graph_inputs(graph)
    tensors = (
        value.const_value for subgraph in (graph, *graph.subgraphs()) for value in subgraph.initializers.values()
    )
    return {
        "inputs": list(inputs),
        "outputs": [get_canonical_name(value) for value in graph.outputs],
        "precision": _detect_precision(graph).value,
        "weights": sorted({str(tensor.location) for tensor in tensors if isinstance(tensor, ir.ExternalTensor)}),
        "fixed_sizes": get_fixed_sizes(inputs),
    }


def get_fixed_sizes(inputs: dict[str, ir.Value]) -> list[int]:
    """Return the static batch size and sequence length of `inputs`, with 0 for a dynamic axis."""
    batch_sizes = [value.shape[0] for value in inputs.values() if value.shape.rank() > 1]
    lengths = [value.shape[-1] for name, value in inputs.items() if name in PER_TOKEN_INPUTS]
    return [next((size for size in sizes if isinstance(size, int)), 0) for sizes in (batch_sizes, lengths)]


def load_graph(graph_path: Path) -> ir.Model:
    try:
        model = ir.load(graph_path)
    except Exception as error:
        raise ModelError(f"{graph_path} is damaged, or is not an ONNX model: save or download it again") from error
    if not model.graph.outputs or not model.graph.inputs:
        raise ModelError(f"{graph_path} is not an ONNX model with inputs and outputs: save or download it again")
    return model


def get_canonical_name(value: ir.Value) -> str:
    """Return transformers' name for `value` if it is a known alias, or else its name without a `:0` suffix."""
    name = value.name.removesuffix(":0")
    return NAME_ALIASES.get(name.lower(), name)


def get_graph_inputs(graph: ir.Graph) -> dict[str, ir.Value]:
    """Return the inputs of `graph` by canonical name, without the initializers that old files list as inputs."""
    values = [value for value in graph.inputs if not value.is_initializer()]
    for value in values:
        if value.shape is None or value.dtype in (None, ir.DataType.STRING):
            raise ModelError(f"the input {value.name} is not a numeric tensor of known rank, so it cannot be generated")
        value.shape = ir.Shape([None if isinstance(size, int) and size < 1 else size for size in value.shape])
    inputs_by_name = {get_canonical_name(value): value for value in values}
    if len(inputs_by_name) < len(values):
        return {value.name: value for value in values}
    has_main_input = not inputs_by_name.keys().isdisjoint(("input_ids", *MEDIA_INPUTS))
    if not has_main_input and (inferred_name := _infer_input_name(values[0])):
        return {inferred_name if value is values[0] else name: value for name, value in inputs_by_name.items()}
    return inputs_by_name


def _infer_input_name(value: ir.Value) -> str:
    """Infer the canonical name of an unrecognized first input from its dtype and shape, or return an empty string."""
    if value.dtype.is_integer() and value.shape.rank() == 2:
        return "input_ids"
    is_image = value.dtype.is_floating_point() and value.shape.rank() == 4 and value.shape[1] in (1, 3)
    return "pixel_values" if is_image else ""


def _detect_precision(graph: ir.Graph) -> Precision:
    nodes = list(graph.all_nodes())
    element_counts: Counter[ir.DataType] = Counter()
    for value in (value for subgraph in (graph, *graph.subgraphs()) for value in subgraph.initializers.values()):
        element_counts[value.const_value.dtype] += value.const_value.size
    bit_widths = [node.attributes.get_int("bits", 4) for node in nodes if node.op_type in ("MatMulNBits", "MatMulBnb4")]
    if min(bit_widths, default=8) < 8 or element_counts.keys() & {ir.DataType.INT4, ir.DataType.UINT4}:
        return Precision.INT4
    if bit_widths or any(substring in node.op_type for node in nodes for substring in INT8_OPERATOR_SUBSTRINGS):
        return Precision.INT8
    return HALF_PRECISIONS.get(max(element_counts, key=element_counts.__getitem__, default=None), Precision.FP32)
