"""Write a model's pipeline directory: pipeline.json, and the files of its tokenizer or processor."""

import json
from pathlib import Path
from typing import Any

from exporters.models import generation_settings, text_settings
from exporters.models.media_settings import write_media_settings
from exporters.models.model_wrapper import ModelWrapper
from exporters.models.sentence_modules import read_text_preprocessing
from exporters.models.task_detection import detect_task, read_task_settings
from exporters.pipeline.settings import SETTINGS_FILENAME, PipelineSettings
from exporters.spec import Unsupported

NON_PROMPT_INPUTS = ("decoder_input_ids", "token_type_ids")
MODEL_TYPES_WITHOUT_START_TOKEN = ("mbart", "plbart")
"""Their task heads start the decoder with the input's last token, which is a language code."""


def write_pipeline(output_directory: Path, wrapper: ModelWrapper, generates: bool) -> PipelineSettings:
    """Write the pipeline of `wrapper`, which is a full model and not a generation stage, and return its settings."""
    modality: Any = wrapper.info.modality
    if modality not in ("text", "vision", "speech"):
        raise Unsupported("this graph takes neither tokens, images nor audio, so it cannot run on dataset rows")
    output_directory.mkdir(parents=True, exist_ok=True)
    has_start_token = getattr(wrapper.config, "model_type", "") not in MODEL_TYPES_WITHOUT_START_TOKEN
    settings: PipelineSettings = {
        "task": "generation" if generates else detect_task(wrapper),
        "modality": modality,
        "input_names": [name for name in wrapper.input_names if not (generates and name in NON_PROMPT_INPUTS)],
        "pad_token": wrapper.signature.pad_token,
        "padding_side": "right" if generates else wrapper.padding_side,
        "allows_padding": "input_values" not in wrapper.input_names,
        "sequence_axes": {},
        "decoder_start_token": (wrapper.signature.start_token or 0) if has_start_token else None,
        "encoder": None,
        "task_settings": generation_settings.get_task_settings(wrapper) if generates else None,
    }
    if modality == "text":
        _write_text_pipeline(output_directory, wrapper, settings)
    else:
        settings["encoder"] = write_media_settings(output_directory, wrapper)
        if generates:
            generation_settings.write_tokenizer(wrapper, output_directory)
        else:
            settings["task_settings"] = read_task_settings(wrapper, settings["task"], None, None)
    (output_directory / SETTINGS_FILENAME).write_text(json.dumps(settings, indent=1), encoding="utf-8")
    return settings


def _write_text_pipeline(output_directory: Path, wrapper: ModelWrapper, settings: PipelineSettings) -> None:
    """Save the tokenizer, and complete `settings`."""
    text_settings.require_tokenizer(wrapper.spec)
    text_settings.require_text_inputs(wrapper)
    preprocessing = read_text_preprocessing(wrapper)
    tokenizer = preprocessing.tokenizer if preprocessing else text_settings.load_checkpoint_tokenizer(wrapper.spec)
    tokenizer.save_pretrained(output_directory)
    settings["encoder"] = text_settings.read_text_settings(wrapper, settings["task"], tokenizer, preprocessing)
    if settings["task"] == "generation":
        return
    settings["task_settings"] = read_task_settings(wrapper, settings["task"], tokenizer, preprocessing)
    settings["sequence_axes"] = text_settings.get_sequence_axes(wrapper)
    if not wrapper.info.fixed_sizes[1]:  # A file with a static length has no unpadded result to differ from.
        settings["allows_padding"] = text_settings.is_padding_invariant(wrapper, settings)
