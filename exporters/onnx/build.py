"""Builders that derive one ONNX artifact from another. Each returns the new artifact's metadata."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx_ir as ir
import onnxruntime as ort

from exporters.cache.metadata import CalibrationMetadata, EngineArtifactMetadata, OnnxMetadata
from exporters.cache.store import Artifact
from exporters.data import examples
from exporters.error_messages import translate_export_errors
from exporters.onnx import casting, fusions, mixed_precision, quantization, serialization
from exporters.onnx.fusions.context import RewriteContext
from exporters.onnx.graph_runner import GraphRunner
from exporters.onnx.packing import requirements, rewrite
from exporters.precision.mix import Mix
from exporters.precision.policy import Policy, describe_unsupported_experts
from exporters.spec import DECODE, Device, GraphSpec, Unsupported

CPU_ONLY_FUSIONS = ["GemmActivationFusion", "ConvActivationFusion", "ConvAddActivationFusion", "MatMulActivationFusion"]


def build_fused_graph(output_directory: Path, source: Artifact[OnnxMetadata], spec: GraphSpec) -> OnnxMetadata:
    return _rewrite_artifact(output_directory, source, spec, fusions.apply_fusions)


def build_cast_graph(
    output_directory: Path, source: Artifact[OnnxMetadata], calibration: Artifact[CalibrationMetadata], spec: GraphSpec
) -> OnnxMetadata:
    feeds, policy = examples.load_inputs(calibration.directory), Policy.from_precision(spec.float_type)
    return _rewrite_artifact(output_directory, source, spec, casting.cast_graph, feeds, policy)


def build_packed_graph(output_directory: Path, source: Artifact[OnnxMetadata], *arguments: Any) -> OnnxMetadata:
    """Pack `source`. `arguments` are the graph before quantization, a cast's calibration if any, and the GraphSpec.

    The cast is part of this step: it cannot measure a packed graph, and the CPU cannot run a bf16 graph for its shapes.
    """
    unquantized, *calibrations, spec = arguments
    runner = _open_runner(unquantized)
    with translate_export_errors("running the ONNX graph"):
        requirements.require_packable(runner)

    def cast_and_pack(context: RewriteContext) -> None:
        for calibration in calibrations:
            feeds = examples.load_inputs(calibration.directory)
            casting.cast_graph(context, feeds, Policy.from_precision(spec.float_type))
        rewrite.pack_graph(context)

    return _rewrite_artifact(output_directory, source, spec, cast_and_pack)


def build_quantized_graph(
    output_directory: Path, source: Artifact[OnnxMetadata], calibration: Artifact[CalibrationMetadata], spec: GraphSpec
) -> OnnxMetadata:
    if unsupported_experts := source.metadata["own_experts"]:
        raise Unsupported(describe_unsupported_experts(unsupported_experts[0]))
    feeds = examples.load_inputs(calibration.directory)
    generates_on_cpu = (spec.stage, spec.target) == (DECODE, Device.CPU)
    policy = Policy(spec.precision, calibration.metadata["head_width"], generates_on_cpu=generates_on_cpu)
    return _rewrite_artifact(output_directory, source, spec, quantization.quantize_graph, feeds, policy)


def build_mixed_graph(
    output_directory: Path,
    source: Artifact[OnnxMetadata],
    calibration: Artifact[CalibrationMetadata],
    mix_artifact: Artifact[EngineArtifactMetadata],
    spec: GraphSpec,
) -> OnnxMetadata:
    feeds = examples.load_inputs(calibration.directory)
    Mix.from_directory(mix_artifact.directory).save_json(output_directory)
    source = replace(source, metadata=serialization.add_columns(source.metadata, mix_artifact.metadata["columns"]))
    return _rewrite_artifact(output_directory, source, spec, mixed_precision.apply_mix, feeds, mix_artifact.directory)


def build_ort_optimized_graph(output_directory: Path, source: Artifact[OnnxMetadata], spec: GraphSpec) -> OnnxMetadata:
    """Save the output of ONNX Runtime's optimizer, without the layout optimizations that are specific to this CPU."""
    raw_path = output_directory / "raw.onnx"
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(raw_path)
    options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "raw.data")
    options.add_session_config_entry("session.disable_prepacking", "1")
    disabled_fusions = CPU_ONLY_FUSIONS if spec.target == Device.CUDA else []
    ort.InferenceSession(source.path, options, providers=["CPUExecutionProvider"], disabled_optimizers=disabled_fusions)
    metadata = serialization.save_derived_model(ir.load(raw_path), output_directory, source, {})
    for path in output_directory.glob("raw.*"):
        path.unlink()
    return metadata


def _rewrite_artifact(
    output_directory: Path, source: Artifact[OnnxMetadata], spec: GraphSpec, transform: Callable[..., None], *args: Any
) -> OnnxMetadata:
    """Call `transform(context, *args)` on the graph of `source`, and save the result."""
    runner = _open_runner(source)
    context = RewriteContext(runner, spec)
    with translate_export_errors("rewriting the ONNX graph"), runner.annotate_shapes():
        transform(context, *args)
    return serialization.save_derived_model(runner.model, output_directory, source, context.columns)


def _open_runner(source: Artifact[OnnxMetadata]) -> GraphRunner:
    model = ir.load(source.path)  # The weights stay on disk until they are read.
    return GraphRunner(model, source.directory, examples.load_inputs(source.directory), source.metadata["max_length"])
