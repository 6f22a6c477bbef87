"""Builders of the checkpoint metadata that a run needs before it can select its cells."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from exporters.cache.metadata import DefaultClassMetadata
from exporters.models import generation_settings, heads, loading, size, weights
from exporters.models.model_wrapper import ModelWrapper
from exporters.spec import PROMPT_MASK, ModelSpec


def build_default_class(
    output_directory: Path, spec: ModelSpec, language_heads: tuple[str, ...], generates: bool
) -> DefaultClassMetadata:
    return {"model_class": loading.detect_default_class(spec, language_heads, generates)}


def describe_model(output_directory: Path, spec: ModelSpec) -> dict[str, Any]:
    """Return the `ModelInfo` of `spec` as a dict.

    Also reject a checkpoint with missing biases. That check is here because it must run the model.
    """
    wrapper = loading.load_shared_model(spec)
    if spec.graph:
        return asdict(wrapper.info)
    weights.require_vectors(wrapper, bool(spec.layers))
    affected_outputs = weights.find_affected_outputs(wrapper, wrapper.missing_weights)
    void_outputs = weights.select_void_outputs(affected_outputs)
    if wrapper.info.max_inputs > 1:
        wrapper.signature.tokenizer()  # Raises a clear error if the tokenizer is corrupt.
    all_inputs = min(heads.count_tokenizer_inputs(spec), wrapper.info.max_inputs) if wrapper.info.max_inputs > 1 else 1
    info = replace(
        wrapper.info,
        default_inputs=all_inputs if heads.has_task_head(spec.model_class) else 1,
        all_inputs=all_inputs,
        seeded_weights=wrapper.missing_weights if affected_outputs != void_outputs else [],
        void_outputs=void_outputs,
        can_generate=heads.can_generate(spec.model_class, wrapper.model.config),
        most_positions=generation_settings.get_max_positions(wrapper),
        id_limits=_get_id_limits(wrapper),
        padding_side=wrapper.padding_side,
        size=list(size.measure_size(wrapper.model)),
    )
    return asdict(info)


def _get_id_limits(wrapper: ModelWrapper) -> dict[str, int]:
    config = wrapper.model.config
    limits = {
        "input_ids": getattr(getattr(config, "encoder", None), "vocab_size", wrapper.signature.vocabulary_size),
        "decoder_input_ids": getattr(config, "decoder_vocab_size", None) or wrapper.signature.vocabulary_size,
        "token_type_ids": getattr(config, "type_vocab_size", 0),
        "attention_mask": 2,
        PROMPT_MASK: 2 if PROMPT_MASK in wrapper.input_names else 0,
    }
    return {name: limit for name, limit in limits.items() if limit}
