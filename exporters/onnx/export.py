"""Export of a PyTorch model to standard ONNX operators."""

import contextlib
import math
import operator
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnxscript import opset21 as op

from exporters.cache.metadata import OnnxMetadata
from exporters.error_messages import translate_export_errors
from exporters.models import loading
from exporters.models.stages import DecoderWrapper
from exporters.onnx.cached_attention import patch_for_export
from exporters.onnx.composite_operators import replace_composite_operators
from exporters.onnx.serialization import OPSET, save_export
from exporters.spec import ModelSpec
from exporters.torch import program

MASK_FILL_VALUE = float(np.finfo(np.float32).min)


def export_model(output_directory: Path, spec: ModelSpec, fuse_attention: bool = True) -> OnnxMetadata:
    """Export the model and return the artifact's metadata. `fuse_attention` applies only to a cached decoder."""
    wrapper = loading.load_model(spec)
    export_patches = (
        patch_for_export(wrapper, fuse_attention) if isinstance(wrapper, DecoderWrapper) else contextlib.nullcontext()
    )
    with (
        translate_export_errors("the ONNX exporter", may_fix_shape=not spec.fixed_shape and not spec.stage),
        export_patches,
    ):
        try:
            model = _run_exporter(wrapper, may_skip_decomposition=True)
        except torch.onnx.OnnxExporterError:  # Some operators are registered with the exporter but not implemented.
            model = _run_exporter(wrapper, may_skip_decomposition=False)
        return save_export(model, wrapper, output_directory)


def _run_exporter(wrapper: loading.ModelWrapper, may_skip_decomposition: bool) -> ir.Model:
    exported_program = _rewrite_reverse_subtraction(program.capture_program(wrapper))
    if exported_program.graph.find_nodes(op="call_function", target=torch.ops.aten._is_all_true.default):
        program.remove_assertions(exported_program.graph_module)  # ONNX has no operator that checks a value.
    if may_skip_decomposition:
        if not wrapper.spec.stage:
            replace_composite_operators(exported_program.graph_module)
        exported_program.run_decompositions = partial(_decompose_if_needed, exported_program)
    translations = {
        torch.ops.aten.scaled_dot_product_attention.default: _translate_attention,
        torch.ops.exporters.routed_product.default: _translate_routed_product,
    }
    return torch.onnx.export(
        exported_program, custom_translation_table=translations, opset_version=OPSET, optimize=False, verbose=False
    ).model


def _decompose_if_needed(
    exported_program: torch.export.ExportedProgram, decomposition_table: Any
) -> torch.export.ExportedProgram:
    """Skip decomposition if no operator needs it: it retraces the model, which takes a third of the export time."""
    operators = {node.target for node in exported_program.graph.nodes if node.op == "call_function"}
    operators.discard(operator.eq)  # The assertions on input sizes need no decomposition.
    if all(
        isinstance(target, torch._ops.OpOverload)
        and not target._schema.is_mutable
        and target not in decomposition_table
        and target.overloadpacket is not torch.ops.aten.to
        for target in operators
    ):
        return exported_program
    return torch.export.ExportedProgram.run_decompositions(exported_program, decomposition_table)


def _rewrite_reverse_subtraction(exported_program: torch.export.ExportedProgram) -> torch.export.ExportedProgram:
    """Rewrite `c - x` as `-x + c`, because the exporter fails on `1.0 - mask` for an integer mask."""
    aten, graph = torch.ops.aten, exported_program.graph
    for node in graph.find_nodes(op="call_function", target=aten.rsub.Scalar):
        if len(node.args) == 2 and not node.kwargs:
            with graph.inserting_before(node):
                negated = graph.call_function(aten.neg.default, node.args[:1])
            negated.meta.update(node.meta | {"val": node.args[0].meta["val"]})
            node.target, node.args = aten.add.Tensor, (negated, node.args[1])
    exported_program.graph_module.recompile()
    return exported_program


def _translate_routed_product(rows: Any, experts: Any, matrices: Sequence[Any]) -> Any:
    """Split `rows` by each expert's row count, so that an expert that no token selected does no work."""
    if len(matrices) == 1:
        return op.MatMul(rows, matrices[0])
    expert_ids = op.Constant(value_ints=list(range(len(matrices))))
    one_hot = op.Cast(op.Equal(op.Unsqueeze(experts, op.Constant(value_ints=[1])), expert_ids), to=ir.DataType.INT64)
    row_counts = op.ReduceSum(one_hot, op.Constant(value_ints=[0]), keepdims=0)
    parts = _split_rows(rows, row_counts, len(matrices))
    return op.Concat(*map(op.MatMul, parts, matrices), axis=0)


def _split_rows(rows: Any, row_counts: Any, output_count: int) -> Any:
    """Split `rows` by `row_counts`.

    The exporter needs `num_outputs` to create the outputs, but ONNX forbids that attribute together with split sizes.
    """
    parts = op.Split(rows, axis=0, num_outputs=output_count)
    node = parts[0].producer()
    del node.attributes["num_outputs"]
    node.resize_inputs(2)
    node.replace_input_with(1, row_counts)
    return parts


def _translate_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """Emit MatMul, Softmax and MatMul, as models with custom attention code do, so that one fusion matches both."""
    if enable_gqa:
        kv_head_indices = np.arange(query.shape[1]) // (query.shape[1] // key.shape[1])
        key, value = (
            op.Gather(operand, op.Constant(value_ints=kv_head_indices.tolist()), axis=1) for operand in (key, value)
        )
    rank = len(query.shape)
    scores = op.MatMul(query, op.Transpose(key, perm=[*range(rank - 2), rank - 1, rank - 2]))
    scores = op.Mul(scores, op.Constant(value_float=1 / math.sqrt(query.shape[-1]) if scale is None else scale))
    masked_bias, zero_bias = op.Constant(value_float=MASK_FILL_VALUE), op.Constant(value_float=0.0)
    if is_causal:
        mask_shape = op.Concat(op.Shape(query, start=-2, end=-1), op.Shape(key, start=-2, end=-1), axis=0)
        scores = op.Add(scores, op.Trilu(op.Expand(masked_bias, mask_shape), op.Constant(value_int=1)))
    elif attn_mask is not None:
        is_boolean_mask = attn_mask.dtype == ir.DataType.BOOL
        scores = op.Add(scores, op.Where(attn_mask, zero_bias, masked_bias) if is_boolean_mask else attn_mask)
    return op.MatMul(op.Softmax(scores, axis=-1), value)
