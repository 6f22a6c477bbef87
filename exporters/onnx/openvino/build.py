"""The builder of a graph that generates on OpenVINO."""

from pathlib import Path

import onnx_ir as ir
import onnx_ir.passes.common as passes

from exporters.cache.metadata import OnnxMetadata
from exporters.cache.store import Artifact
from exporters.onnx import serialization
from exporters.onnx.openvino.attention import AttentionRewriter
from exporters.onnx.openvino.block_matmul import rewrite_block_matmuls
from exporters.onnx.state_lowering import lower_state_operators


def build_generation_graph(output_directory: Path, source: Artifact[OnnxMetadata]) -> OnnxMetadata:
    """Rewrite the decoder or encoder in `source`. Its weights keep their values."""
    model = ir.load(source.path)
    graph = model.graph
    lower_state_operators(graph)
    rewriter = AttentionRewriter(graph)
    rewriter.rewrite_attention()
    rewrite_block_matmuls(rewriter)
    passes.RemoveUnusedNodesPass()(model)
    for value in [value for value in graph.inputs if not value.uses()]:
        graph.inputs.remove(value)
    return serialization.save_model(model, output_directory, source.metadata)
