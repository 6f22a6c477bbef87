"""Conversion of the user's ONNX file to the opset and structure that fusion, casting and quantization expect."""

from pathlib import Path

import onnx_ir as ir
import onnx_ir.passes.common as passes
from onnxscript import optimizer, version_converter

from exporters.cache.metadata import OnnxMetadata
from exporters.cache.store import Artifact
from exporters.error_messages import translate_export_errors
from exporters.onnx import serialization
from exporters.spec import GraphSpec, Unsupported


def upgrade_model(output_directory: Path, source: Artifact[OnnxMetadata], spec: GraphSpec) -> OnnxMetadata:
    model = ir.load(source.path)
    if any(True for _ in model.graph.subgraphs()):
        raise Unsupported("this file has If or Loop operators, so it runs only unmodified: omit -o and -p")
    upgrade_opset(model)
    with translate_export_errors("simplifying the ONNX file"):
        optimizer.optimize(model)
        passes.ShapeInferencePass(check_type=False, strict_mode=False)(model)
    return serialization.save_derived_model(model, output_directory, source, {})


def upgrade_opset(model: ir.Model) -> None:
    """Convert `model` in place to `OPSET`, unless its opset is that or newer."""
    if (original_opset := model.opset_imports[""]) >= serialization.OPSET:
        return
    with translate_export_errors("ONNX's version converter"):
        version_converter.convert_version(model, serialization.OPSET, fallback=True)
    if model.opset_imports[""] != serialization.OPSET:
        raise Unsupported(
            f"this file's opset {original_opset} does not convert to {serialization.OPSET}: export it with a newer one"
        )
    model.ir_version = max(model.ir_version, serialization.IR_VERSION)
