"""Read a checkpoint's generation settings from its generation_config and its tokenizer."""

import copy
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from exporters.generation.longrope import get_rescale_length
from exporters.models import text_settings
from exporters.models.model_wrapper import ModelWrapper
from exporters.models.signature import load_tokenizer
from exporters.pipeline.decoding import NOT_FORCED
from exporters.pipeline.generation_settings import GenerationTaskSettings
from exporters.pipeline.token_selection import TokenRules
from exporters.spec import GENERATION_HEADS, GenerationSettings, Unsupported

MAX_POSITIONS = 32_768
"""Limits the graph's size, because it stores the rotary tables for every position."""
UNSUPPORTED_FIELDS = {"guidance_scale": 1, "watermarking_config": None, "token_healing": False}
"""The fields of generation_config that change greedy decoding and are not implemented, with their neutral values."""


def get_generation_settings(wrapper: ModelWrapper) -> GenerationSettings:
    return {
        "start_token": get_decoder_start_token(wrapper),
        "first_tokens": get_forced_prefix(wrapper),
        "end_tokens": get_end_tokens(wrapper),
        "most_positions": get_max_positions(wrapper),
        "rescale_length": get_rescale_length(wrapper.config),
    }


def get_task_settings(wrapper: ModelWrapper) -> GenerationTaskSettings:
    start_token = get_decoder_start_token(wrapper)
    text_settings.require_tokenizer(wrapper.spec)
    config, tokenizer = wrapper.model.generation_config, text_settings.load_checkpoint_tokenizer(wrapper.spec)
    for name, neutral_value in UNSUPPORTED_FIELDS.items():
        if getattr(config, name, None) not in (None, neutral_value):
            raise Unsupported(f"{name} in this model's generation_config is not supported: remove it")
    rules = {name: value for name in TokenRules._fields if (value := getattr(config, name, None)) is not None}
    stop_strings = config.stop_strings or []
    no_timestamps_token = getattr(config, "no_timestamps_token_id", None)
    has_chat_template = wrapper.info.modality == "text" and tokenizer.chat_template
    return {
        **text_settings.read_tokenizer_settings(tokenizer),
        "start_token": start_token,
        "prefix_tokens": _get_whisper_prefix(wrapper),
        "language_tokens": sorted(getattr(config, "lang_to_id", {}).values()),
        "end_tokens": get_end_tokens(wrapper),
        "stop_strings": [stop_strings] if isinstance(stop_strings, str) else list(stop_strings),
        "rules": rules,
        "max_positions": get_max_positions(wrapper),
        "rescale_length": get_rescale_length(wrapper.config),
        "chat_template": tokenizer.get_chat_template() if has_chat_template else None,
        "special_tokens": dict(tokenizer.special_tokens_map),
        "special_token_ids": list(tokenizer.all_special_ids),
        "first_timestamp_token": None if no_timestamps_token is None else no_timestamps_token + 1,
    }


def write_tokenizer(wrapper: ModelWrapper, output_directory: Path) -> None:
    """Save tokenizer.json, which the tokenizers package loads without transformers."""
    load_tokenizer(wrapper.spec).backend_tokenizer.save(str(output_directory / "tokenizer.json"))


def get_decoder_start_token(wrapper: ModelWrapper) -> int | None:
    """Return the decoder's start token id, or None for a decoder-only model. Reject a model that cannot generate."""
    if wrapper.spec.model_class not in GENERATION_HEADS:
        heads = ", ".join(GENERATION_HEADS)
        raise Unsupported(f"this model runs as {wrapper.spec.model_class}, which does not generate; these do: {heads}")
    if not wrapper.config.is_encoder_decoder:
        return None
    config = wrapper.model.generation_config
    for token in (config.decoder_start_token_id, config.bos_token_id, wrapper.signature.start_token):
        if token is not None:
            return token
    raise Unsupported("this model's generation_config has no decoder_start_token_id: add it")


def get_forced_prefix(wrapper: ModelWrapper) -> list[int]:
    """Return the tokens to force in the first timed steps."""
    bos_token = wrapper.model.generation_config.forced_bos_token_id
    forces_bos = bos_token is not None and wrapper.config.is_encoder_decoder
    return _get_whisper_prefix(wrapper) or ([bos_token] if forces_bos else [])


def _get_whisper_prefix(wrapper: ModelWrapper) -> list[int]:
    """Return Whisper's language, task and no-timestamps tokens. A language to detect is `NOT_FORCED`."""
    if not hasattr(wrapper.model, "_retrieve_init_tokens"):
        return []
    config = copy.copy(wrapper.model.generation_config)
    config.return_timestamps, config.decoder_start_token_id = False, get_decoder_start_token(wrapper)
    model_stub = SimpleNamespace(device="cpu", detect_language=lambda **_: torch.tensor([NOT_FORCED]))
    try:
        tokens = type(wrapper.model)._retrieve_init_tokens(model_stub, None, 1, config, wrapper.config, 0, {})
    except (AttributeError, ValueError) as error:
        raise Unsupported(f"the language or task in this model's generation_config is invalid: {error}") from error
    return tokens[0, 1:].tolist()


def get_end_tokens(wrapper: ModelWrapper) -> list[int]:
    eos_ids: Any = wrapper.model.generation_config.eos_token_id
    return [] if eos_ids is None else [eos_ids] if isinstance(eos_ids, int) else list(eos_ids)


def get_max_positions(wrapper: ModelWrapper) -> int:
    """Return the maximum capacity of the KV cache, in tokens.

    Beyond longrope's original length the rotary frequencies change and invalidate the cache. That length is the limit,
    unless the model's `generate` recomputes the cache there.
    """
    limit = wrapper.info.max_length or MAX_POSITIONS
    rope = getattr(wrapper.config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope" and not get_rescale_length(wrapper.config):
        limit = rope.get("original_max_position_embeddings") or wrapper.config.original_max_position_embeddings
    return min(limit, MAX_POSITIONS)
