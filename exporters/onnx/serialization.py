"""Saving of an ONNX artifact and its metadata."""

from collections import Counter
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx_ir as ir
import onnx_ir.passes.common as passes

from exporters.cache.metadata import OnnxMetadata
from exporters.cache.store import Artifact
from exporters.data import examples
from exporters.models.graph_inputs import rename_conflicting_outputs
from exporters.onnx.graph import count_attentions

if TYPE_CHECKING:
    from exporters.models.model_wrapper import ModelWrapper

OPSET, IR_VERSION = 21, 10
COPY_CHUNK_COLUMNS = 8
"""At most the L1 cache's associativity: columns whose stride is a power of two share one cache set."""
ATTENTION_OPS = ("Attention", "MultiHeadAttention", "GroupQueryAttention", "PackedMultiHeadAttention")
MODEL_FILENAME = "model.onnx"


def save_export(model: ir.Model, wrapper: "ModelWrapper", output_directory: Path) -> OnnxMetadata:
    """Simplify a new export, name its inputs and outputs, and save it with example inputs for the fusion passes."""
    from onnxscript import optimizer

    from exporters.torch import experts, program

    graph = model.graph
    io_names = [*wrapper.input_names, *wrapper.output_names]
    for node in graph:
        node.metadata_props.clear()  # They contain stack traces with local paths.
    rename_conflicting_outputs(graph, io_names)
    optimizer.optimize(model)
    for value in graph.initializers.values():
        tensor = value.const_value
        if type(tensor) is ir.Tensor and len(tensor.shape) == 2 and not tensor.numpy().flags.c_contiguous:
            value.const_value = ir.LazyTensor(partial(_to_row_major, tensor.numpy()), tensor.dtype, tensor.shape)
    passes.OutputFixPass()(model)
    axes_by_name = program.get_axes(wrapper)
    for value, name in zip([*graph.inputs, *graph.outputs], io_names, strict=True):
        value.name = name
        value.shape = ir.Shape(_rename_decoder_axes(wrapper, name, axes_by_name[name]))
    probe_inputs = map(wrapper.make_inputs, program.get_probe_shapes(wrapper))
    examples.save_examples(output_directory, map(examples.Example, probe_inputs))
    columns = {
        "attention_expected": count_attentions(graph) + sum(node.op_type in ATTENTION_OPS for node in graph),
        "nodes_before": len(graph),
    }
    metadata = OnnxMetadata(
        max_length=wrapper.info.max_length, own_experts=experts.find_unsupported_experts(wrapper), columns=columns
    )
    return save_model(model, output_directory, metadata)


def _to_row_major(matrix: Any) -> ir.Tensor:
    """Copy a transposed weight in chunks that fit the CPU cache, which is several times faster than NumPy's copy."""
    row_major = np.empty(matrix.shape, matrix.dtype)
    for start in range(0, matrix.shape[1], COPY_CHUNK_COLUMNS):
        row_major[:, start : start + COPY_CHUNK_COLUMNS] = matrix[:, start : start + COPY_CHUNK_COLUMNS]
    return ir.tensor(row_major)


def _rename_decoder_axes(wrapper: "ModelWrapper", name: str, axes: list[int | str]) -> list[int | str]:
    """Name a decoder's length axis differently from its encoder's: ONNX Runtime assumes same-named axes are equal."""
    is_decoder_value = name == "decoder_input_ids" or not (name in wrapper.input_names or name.startswith("encoder_"))
    needs_prefix = is_decoder_value and {"input_ids", "decoder_input_ids"} <= set(wrapper.input_names)
    return [f"decoder_{axis}" if needs_prefix and axis == "sequence_length" else axis for axis in axes]


def save_model(model: ir.Model, output_directory: Path, metadata: OnnxMetadata) -> OnnxMetadata:
    """Save `model`, and return `metadata` with its file name and operator counts.

    Weights always go to an external data file, so a model above 2 GB needs no separate code path.
    """
    graph = model.graph
    passes.RemoveUnusedNodesPass()(model)
    graph.sort()
    passes.NameFixPass()(model)
    operator_counts = Counter(node.op_type for node in graph.all_nodes())
    if any(node.domain == "com.microsoft" for node in graph.all_nodes()):
        model.opset_imports["com.microsoft"] = 1
    outputs = set(graph.outputs)
    for value in (value for node in graph for value in node.outputs if value not in outputs):
        value.shape = None  # ONNX Runtime infers intermediate shapes, and would trust a stale annotation.
    ir.save(model, output_directory / MODEL_FILENAME, external_data=f"{MODEL_FILENAME}.data", size_threshold_bytes=1024)
    fused_count = sum(operator_counts[name] for name in ATTENTION_OPS)
    columns = {"operators": operator_counts, "attention_fused": fused_count, "nodes_after": len(graph)}
    return {**add_columns(metadata, columns), "file": MODEL_FILENAME}


def save_derived_model(
    model: ir.Model, output_directory: Path, source: Artifact[OnnxMetadata], columns: dict[str, Any]
) -> OnnxMetadata:
    """Save `model` with the examples and the metadata of `source`, and with the additional result `columns`."""
    examples.save_examples(output_directory, examples.load_examples(source.directory))
    return save_model(model, output_directory, add_columns(source.metadata, columns))


def add_columns(metadata: OnnxMetadata, columns: dict[str, Any]) -> OnnxMetadata:
    """Return a copy of `metadata` that also has the result columns `columns`."""
    return {**metadata, "columns": metadata["columns"] | columns}
