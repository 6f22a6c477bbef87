"""The fusion passes, one per module, and the order in which they run."""

from exporters.onnx.fusions import (
    alignment,
    attention,
    embedding,
    first_token,
    fusion_barriers,
    gelu,
    group_query_attention,
    layer_norm,
    linear,
    merged_heads,
    rms_norm,
    rotary,
    skip_norm,
)
from exporters.onnx.fusions.context import RewriteContext
from exporters.onnx.graph import iter_nodes
from exporters.spec import DECODE, Device

PASSES = (
    (linear.split_gemms, ()),
    (group_query_attention.fuse_cached_attention, ("disable_attention",)),
    (merged_heads.unmerge_heads, ("disable_attention",)),
    (gelu.normalize_gelu, ("disable_gelu",)),
    (rms_norm.fuse_rms_norm, ("disable_layer_norm",)),
    (rotary.fuse_rotary_embedding, ("disable_rotary_embeddings",)),
    (attention.fuse_attention, ("disable_attention",)),
    (embedding.fuse_embed_layer_norm, ("disable_embed_layer_norm", "disable_layer_norm")),
    (skip_norm.fuse_skip_layer_norm, ("disable_skip_layer_norm", "disable_layer_norm")),
    (gelu.fuse_gelu, ("disable_gelu",)),
)
"""Each pass, with the switches that disable it."""
NON_DECODE_PASSES = (rotary.fuse_rotary_embedding, attention.fuse_attention, embedding.fuse_embed_layer_norm)

UNFUSE_PASSES = {
    "disable_skip_layer_norm": fusion_barriers.block_skip_layer_norm,
    "disable_bias_gelu": fusion_barriers.block_bias_gelu,
    "disable_gelu": gelu.expand_gelu,
    "disable_layer_norm": layer_norm.expand_layer_norm,
}
"""The extra pass that a switch needs, because the exporter or ONNX Runtime applies that fusion by itself."""


def apply_fusions(context: RewriteContext) -> None:
    # Checked on the graph as exported, before any fusion.
    should_pad = not context.spec.stage and alignment.needs_padding(context) and alignment.is_padding_invariant(context)
    for run_pass, switches in PASSES:
        is_skipped_for_decode = context.spec.stage == DECODE and run_pass in NON_DECODE_PASSES
        if not any(map(context.has_switch, switches)) and not is_skipped_for_decode:
            run_pass(context)
    if context.is_switch_implied("disable_skip_layer_norm"):
        norms = iter_nodes(context.graph, "LayerNormalization")
        context.columns["fusions_left_out"] = sum(map(skip_norm.is_fusable, norms))
    if context.spec.target == Device.CPU and not context.spec.stage:
        first_token.restrict_to_first_token(context)
    for switch, unfuse in UNFUSE_PASSES.items():
        if context.has_switch(switch):
            unfuse(context)
    if should_pad and any(iter_nodes(context.graph, "Attention", "MultiHeadAttention")):
        alignment.pad_sequences(context)
