"""Infer a model's input signature from its config and its `forward` parameters."""

import inspect
import json
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoTokenizer

from exporters.data.base import Signature, Tokenizer
from exporters.models.layout import CORRUPT_FILE_HINT, has_tokenizer
from exporters.spec import GENERATION_HEADS, ModelError, ModelInfo, ModelSpec

MODALITIES = {"input_ids": "text", "pixel_values": "vision", "input_features": "speech", "input_values": "speech"}
AUXILIARY_INPUTS = ("bbox", "pixel_values", "visual_feats", "visual_pos")
"""The inputs that a text model also requires if its `forward` has such a parameter."""
DEFAULT_IMAGE_SIZE = 224
REGION_COUNT = 36
"""Detected objects per image, for models that take region features."""
CHOICE_COUNT = 4
"""Choices per multiple-choice question, as in SWAG and RACE."""
MAX_PAGE_COORDINATE = 1000
"""Layout models normalize page coordinates to the range from 0 to this value."""


def infer_signature(model: Any, spec: ModelSpec) -> tuple[Signature, ModelInfo]:
    config = model.config
    text_config = getattr(config, "text_config", None) or getattr(config, "decoder", config)
    vocabulary_size = getattr(text_config, "vocab_size", 0)

    def get_token_id(source_config: Any, name: str) -> int | None:
        value = getattr(source_config, name, None)
        return value if isinstance(value, int) and 0 <= value < vocabulary_size else None

    selectable_names, required_names = _get_input_names(model, spec)
    names = (*selectable_names[: spec.input_count], *required_names)
    has_tokens, has_audio = any(name.endswith("input_ids") for name in names), "input_values" in names
    signature = Signature(
        names=names,
        sizes={name: get_feature_shape(name, config, spec) for name in names},
        choice_count=CHOICE_COUNT if type(model).__name__.endswith("ForMultipleChoice") else 0,
        vocabulary_size=vocabulary_size,
        pad_token=get_token_id(text_config, "pad_token_id") or 0,
        start_token=get_token_id(config, "decoder_start_token_id"),
        end_token=get_token_id(text_config, "eos_token_id"),
        page_size=min(MAX_PAGE_COORDINATE, getattr(config, "max_2d_position_embeddings", MAX_PAGE_COORDINATE + 1) - 1),
        has_normalized_boxes=hasattr(config, "bbox_scale"),  # As in BROS.
        convolutions=tuple(zip(config.conv_kernel, config.conv_stride)) if has_audio else (),
        tokenizer=cache(partial(load_tokenizer_adapter, spec)),
    )
    info = ModelInfo(
        modality=MODALITIES[selectable_names[0]],
        has_sequence=has_tokens or has_audio,
        max_length=_get_max_length(model, text_config) if has_tokens else 0,
        max_inputs=len(selectable_names),
        parts=_get_default_components(model),
    )
    return signature, info


def _get_input_names(model: Any, spec: ModelSpec) -> tuple[list[str], list[str]]:
    """Return the inputs that `-i` selects from, main input first, and the inputs that are always required."""
    config, parameters = model.config, inspect.signature(model.forward).parameters
    main_input = model.main_input_name if model.main_input_name in parameters else "input_ids"
    if main_input == "pixel_values" and "input_ids" in parameters:  # BLIP's captions continue a prompt.
        main_input = "input_ids"
    if main_input not in MODALITIES or main_input not in parameters:
        raise ModelError(f"{spec.name} takes {model.main_input_name}; the supported inputs are {', '.join(MODALITIES)}")
    selectable_names, required_names = [main_input], []
    if main_input == "input_ids":
        if "attention_mask" in parameters:
            selectable_names.append("attention_mask")
        if "token_type_ids" in parameters and _uses_token_types(config, spec):
            selectable_names.append("token_type_ids")
        required_names = [name for name in AUXILIARY_INPUTS if name in parameters]
        if not getattr(config, "visual_embed", True):  # A text-only LayoutLMv3.
            required_names.remove("pixel_values")
    if config.is_encoder_decoder and "decoder_input_ids" in parameters:
        required_names.append("decoder_input_ids")
    return selectable_names, required_names


def _uses_token_types(config: Any, spec: ModelSpec) -> bool:
    """XLNet, Funnel and others have no `type_vocab_size`, and use token types whenever the tokenizer returns them."""
    if hasattr(config, "type_vocab_size"):
        return (config.type_vocab_size or 0) > 1
    if spec.model_class in GENERATION_HEADS or not has_tokenizer(Path(spec.directory)):
        return False
    try:
        return "token_type_ids" in load_tokenizer(spec).model_input_names
    except Exception:  # `load_tokenizer_adapter` reports a tokenizer that does not load.
        return False


def get_feature_shape(name: str, config: Any, spec: ModelSpec) -> tuple[int, ...]:
    """Return the static shape of the input `name` without its batch axis, or () if it has none."""
    match name:
        case "pixel_values":
            return _get_image_shape(config, Path(spec.directory))
        case "input_features":
            if not hasattr(config, "num_mel_bins") or not hasattr(config, "max_source_positions"):
                raise ModelError(f"{spec.name} takes input_features, and its config does not give their size")
            return config.num_mel_bins, 2 * config.max_source_positions
        case "visual_feats":
            return REGION_COUNT, config.visual_feat_dim
        case "visual_pos":
            return REGION_COUNT, config.visual_pos_dim
    return ()


def _get_image_shape(config: Any, directory: Path) -> tuple[int, ...]:
    """Return (channels, height, width). Prefer the crop size, then the model's size, then the resize target."""
    vision_config = getattr(config, "vision_config", None) or getattr(config, "encoder", config)
    file = directory / "preprocessor_config.json"
    preprocessor_config = json.loads(file.read_bytes()) if file.is_file() else {}
    crop_size = preprocessor_config.get("crop_size") if preprocessor_config.get("do_center_crop") else None
    model_size = getattr(vision_config, "image_size", None) or getattr(vision_config, "input_size", None)
    size = crop_size or model_size or preprocessor_config.get("size") or DEFAULT_IMAGE_SIZE
    if isinstance(size, dict) and "height" in size:
        size = size["height"], size["width"]
    elif isinstance(size, dict):
        size = size.get("shortest_edge") or size.get("longest_edge") or DEFAULT_IMAGE_SIZE
    return (getattr(vision_config, "num_channels", 3), *np.broadcast_to(size, 2).tolist())


def load_tokenizer(spec: ModelSpec) -> Any:
    return AutoTokenizer.from_pretrained(spec.directory, trust_remote_code=spec.trust_remote_code)


def load_tokenizer_adapter(spec: ModelSpec) -> Tokenizer | None:
    """Return the model's tokenizer behind the interface that synthetic data uses, or None if it is unavailable."""
    if not has_tokenizer(Path(spec.directory)):
        return None
    try:
        tokenizer = load_tokenizer(spec)
        text_ids, all_ids = _encode_text(tokenizer, "a"), _encode_text(tokenizer, "a", add_special_tokens=True)
        start = all_ids.index(text_ids[0])
    except ImportError:  # The XLM and FlauBERT tokenizers need an extra package.
        return None
    except Exception as error:
        raise ModelError(f"the tokenizer in {spec.directory} does not work: {CORRUPT_FILE_HINT} ({error})") from error
    return Tokenizer(partial(_encode_text, tokenizer), tuple(all_ids[:start]), tuple(all_ids[start + len(text_ids) :]))


def _encode_text(tokenizer: Any, text: str, add_special_tokens: bool = False) -> list[int]:
    if "boxes" not in inspect.signature(tokenizer.__call__).parameters:
        return tokenizer(text, add_special_tokens=add_special_tokens)["input_ids"]
    words = text.split()  # A layout model's tokenizer takes words, each with a bounding box.
    return tokenizer(words, boxes=[[0, 0, 0, 0]] * len(words), add_special_tokens=add_special_tokens)["input_ids"]


def _get_max_length(model: Any, config: Any) -> int:
    limit = getattr(config, "max_target_positions", None) or getattr(config, "max_position_embeddings", None) or 0
    for module in model.modules():
        # RoBERTa-style models number positions from padding_idx + 1.
        embedding = getattr(module, "position_embeddings", None)
        if isinstance(embedding, torch.nn.Embedding) and getattr(module, "padding_idx", None) is not None:
            return embedding.num_embeddings - module.padding_idx - 1
    return max(0, limit)


def _get_default_components(model: Any) -> list[str]:
    if not model.config.is_encoder_decoder:
        return []
    components = (model.get_encoder(), model.get_decoder())
    return [
        name for name, module in model.named_modules() if name and any(module is component for component in components)
    ]
