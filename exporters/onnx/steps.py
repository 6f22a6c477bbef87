"""The build steps of an ONNX graph."""

from dataclasses import asdict, replace
from typing import TYPE_CHECKING

from exporters.cache.store import BuildStep
from exporters.cache.versions import get_versions
from exporters.data.base import DataSource
from exporters.precision.policy import QUANTIZED_PRECISIONS
from exporters.spec import AS_SAVED, DECODE, Device, GraphSpec, ModelSpec, Precision
from exporters.steps import from_model, make_calibration_step, make_mix_step

if TYPE_CHECKING:
    from exporters.cache.metadata import OnnxMetadata

ONNX_WORKER_IMPORTS = ("exporters.onnx.build",)
"""The modules to preload in a worker that rewrites a graph."""
FUSION_PRECISIONS = {Precision.INT4: Precision.INT8, Precision.MIXED: Precision.INT8, Precision.FP16: Precision.FP32}
"""The precision only restricts which operators fusion may use, so each key shares the fused graph of its value."""


def graph_steps(model: ModelSpec, graph: GraphSpec, data: DataSource) -> "list[BuildStep[OnnxMetadata]]":
    """Return the export step, then the steps that each rewrite the previous step's graph.

    The last step builds the graph to run. `data` is the calibration data.
    """
    steps, is_packed = [_make_export_step(model, graph)], graph.is_packed
    graph = replace(graph, stage=model.stage, is_packed=False)  # Steps that packing does not affect are shared.

    def add_step(label: str, builder: str, spec: GraphSpec, *dependencies: BuildStep) -> None:
        """Append a step that rewrites the last step's graph. `builder` is relative to `exporters.onnx`."""
        source = steps[-1]
        label, builder = f"{source.label.removesuffix('_export')}_{label}", f"exporters.onnx.{builder}"
        key = asdict(spec) | get_versions("onnx", "onnx-ir", "onnxruntime")
        steps.append(
            BuildStep(source.group, label, key, builder, (spec,), (source, *dependencies), ONNX_WORKER_IMPORTS)
        )

    if model.graph:
        is_unmodified = graph.recipe == AS_SAVED or (graph.precision, graph.optimizer) == (Precision.FP32, "no_opt")
        if is_unmodified and not is_packed:
            return steps
        add_step("upgraded", "upgrade:upgrade_model", GraphSpec())
        if is_unmodified:
            graph = GraphSpec(target=graph.target, optimizer="no_opt")
    is_quantized = graph.precision in QUANTIZED_PRECISIONS
    if graph.optimizer == "by_script" and graph.target != "standard":
        fusion_precision = FUSION_PRECISIONS.get(graph.precision, graph.precision)
        fusion_spec = replace(graph, precision=fusion_precision, recipe="", target_error=0, host=None)
        if (graph.target, fusion_precision) != (Device.CPU, Precision.INT8):  # That fusion already suits packing.
            fusion_spec = replace(fusion_spec, is_packed=is_packed)
        add_step(f"fused_{graph.target}", "build:build_fused_graph", fusion_spec)
    unquantized_step = steps[-1]
    if graph.precision == Precision.MIXED:
        search_step = make_mix_step(model, data, graph.target_error)
        add_step(graph.precision, "build:build_mixed_graph", graph, make_calibration_step(model, data), search_step)
    elif is_quantized:
        add_step(graph.precision, "build:build_quantized_graph", graph, make_calibration_step(model, data))
    # This precedes the cast: the optimizer runs on the CPU provider, which would convert 16-bit operators to fp32.
    if graph.optimizer == "by_ort" and graph.target != "standard":
        optimizer_spec = graph if is_quantized else replace(graph, precision=Precision.FP32)
        add_step(f"by_ort_{graph.target}", "build:build_ort_optimized_graph", optimizer_spec)
    cast_dependencies = [make_calibration_step(model, data)] if graph.float_type != Precision.FP32 else []
    if is_packed:
        label = f"{graph.float_type}_packed" if cast_dependencies else "packed"
        add_step(
            label, "build:build_packed_graph", replace(graph, is_packed=True), unquantized_step, *cast_dependencies
        )
    elif cast_dependencies:
        add_step(graph.float_type, "build:build_cast_graph", graph, *cast_dependencies)
    return steps


def _make_export_step(model: ModelSpec, graph: GraphSpec) -> "BuildStep[OnnxMetadata]":
    if model.graph:
        return from_model(model, "file_export", "exporters.onnx.file_import:import_model", libraries=("onnxscript",))
    if graph.source == "tf":
        return from_model(
            model, "export_tf", "exporters.tensorflow.build:build_onnx_model", libraries=("tensorflow", "tf2onnx")
        )
    libraries = ("onnx", "onnx-ir", "onnxscript")
    lacks_attention_kernel = (graph.target, graph.float_type) == (Device.CUDA, Precision.FP32)
    is_fusion_disabled = graph.optimizer == "no_opt" or "disable_attention" in graph.switches
    if model.stage == DECODE and (lacks_attention_kernel or is_fusion_disabled):
        return from_model(model, "unfused_export", "exporters.onnx.export:export_model", False, libraries=libraries)
    return from_model(model, "export", "exporters.onnx.export:export_model", libraries=libraries)
