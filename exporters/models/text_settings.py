"""Read the tokenizer and the encoder settings of a text model's pipeline."""

from pathlib import Path
from typing import Any, get_args

import numpy as np

from exporters.error_messages import describe_load_error
from exporters.models.layout import has_tokenizer
from exporters.models.model_wrapper import ModelWrapper
from exporters.models.sentence_modules import TextPreprocessing
from exporters.models.signature import load_tokenizer
from exporters.pipeline.chat_input import ChatInputSettings
from exporters.pipeline.collation import collate_windows, split_batch_outputs
from exporters.pipeline.request import TextRole, Window
from exporters.pipeline.settings import PipelineSettings
from exporters.pipeline.text_encoder import TEXT_INPUTS, TextEncoderSettings
from exporters.pipeline.tokenizer import TokenizerSettings
from exporters.spec import ModelError, ModelSpec, Shape, Unsupported

UNLIMITED_LENGTH = 10**6
"""A tokenizer with no limit reports a `model_max_length` above this."""
DEFAULT_MAX_TOKENS = 512
"""Used when neither the model nor its tokenizer has a length limit."""
QUESTION_ANSWERING_MAX_TOKENS = 384
"""The window of transformers' SQuAD training script. A model tuned with it misses answers at later positions."""
PROBE_SHAPE, PROBE_PADDING = Shape(1, 9), 7
PADDING_TOLERANCE = 1e-4
"""The relative change of an output that rounding can explain."""


def require_text_inputs(wrapper: ModelWrapper) -> None:
    extra_inputs = [name for name in wrapper.input_names if name not in TEXT_INPUTS]
    if extra_inputs or wrapper.signature.choice_count:
        raise Unsupported(f"--data provides only text, and this model also takes {(extra_inputs or ['choices'])[0]}")


def require_tokenizer(spec: ModelSpec) -> None:
    if not has_tokenizer(Path(spec.directory)):
        hint = "name its checkpoint with --reference" if spec.graph else "save one in the model directory"
        raise ModelError(f"this requires the model's tokenizer or processor, and it has none: {hint}")


def load_checkpoint_tokenizer(spec: ModelSpec) -> Any:
    try:
        return load_tokenizer(spec)
    except Exception as error:
        raise ModelError(f"the tokenizer of {spec.name} does not load: {describe_load_error(error)}") from error


def read_text_settings(
    wrapper: ModelWrapper, task: str, tokenizer: Any, preprocessing: TextPreprocessing | None
) -> TextEncoderSettings:
    """Return the value of `PipelineSettings["encoder"]`."""
    max_positions = wrapper.info.max_length
    lengths = (
        preprocessing.max_tokens if preprocessing else dict.fromkeys(get_args(TextRole), tokenizer.model_max_length)
    )
    if task == "question_answering":
        lengths = {role: min(length, QUESTION_ANSWERING_MAX_TOKENS) for role, length in lengths.items()}
    return {
        **read_tokenizer_settings(tokenizer),
        "max_tokens": {
            role: int(length) if 0 < length < UNLIMITED_LENGTH else max_positions or DEFAULT_MAX_TOKENS
            for role, length in lengths.items()
        },
        "max_positions": max_positions,
        "truncation_side": tokenizer.truncation_side,
        "has_token_types": "token_type_ids" in tokenizer.model_input_names,
        "keeps_empty_pair": preprocessing is not None,
        "prompts": preprocessing.prompts if preprocessing else {},
        "special_tokens": tokenizer.all_special_ids,
        "chat": _read_chat_settings(preprocessing) if preprocessing else None,
    }


def read_tokenizer_settings(tokenizer: Any) -> TokenizerSettings:
    """transformers ignores `clean_up_tokenization_spaces` for a BPE tokenizer."""
    is_bpe = tokenizer.is_fast and type(tokenizer.backend_tokenizer.model).__name__ == "BPE"
    return {
        "split_special_tokens": tokenizer.split_special_tokens,
        "clean_up_spaces": bool(tokenizer.clean_up_tokenization_spaces) and not is_bpe,
        "has_remote_code": type(tokenizer).__module__.startswith("transformers_modules."),
    }


def _read_chat_settings(preprocessing: TextPreprocessing) -> ChatInputSettings | None:
    tokenizer, chat = preprocessing.tokenizer, preprocessing.chat
    if chat is None:
        return None
    return {
        "template": tokenizer.get_chat_template(chat.template_variables.get("chat_template")),
        "variables": tokenizer.special_tokens_map | chat.template_variables,
        "is_structured": chat.is_structured,
        "restores_suffix": chat.restores_suffix,
    }


def get_sequence_axes(wrapper: ModelWrapper) -> dict[str, list[int]]:
    """Return the axes of each output that have one element per token."""
    fixed_length = wrapper.info.fixed_sizes[1]
    sequence_axes = {}
    for name in wrapper.output_names:
        sizes = wrapper.dimensions[name]
        sequence_axes[name] = [axis for axis, size in enumerate(sizes) if size == "sequence_length"]
        if sizes[1:2] == [fixed_length] and (len(sizes) > 2 or name in ("start_logits", "end_logits")):
            sequence_axes[name] = [1]
    return sequence_axes


def is_padding_invariant(wrapper: ModelWrapper, settings: PipelineSettings) -> bool:
    """Return whether padding leaves a row's outputs unchanged. It does not in FNet, ConvBERT or Funnel, for example."""
    if getattr(wrapper.config, "attention_type", "") == "block_sparse":
        return False  # BigBird selects its attention pattern by the padded length, at lengths beyond the probe's.
    inputs = wrapper.make_inputs(PROBE_SHAPE)
    window = Window({name: values[0] for name, values in inputs.items()}, PROBE_SHAPE.sequence_length)
    expected, actual = (
        _run_window(wrapper, settings, window, window.length + padding) for padding in (0, PROBE_PADDING)
    )
    return all(
        values.shape == actual[name].shape
        and np.linalg.norm(actual[name] - values) <= PADDING_TOLERANCE * np.linalg.norm(values)
        for name, values in expected.items()
    )


def _run_window(wrapper: ModelWrapper, settings: PipelineSettings, window: Window, length: int) -> dict[str, Any]:
    inputs = collate_windows(settings, [window], wrapper.info.fixed_sizes[0], length)
    [outputs] = split_batch_outputs(settings, wrapper.compute_outputs(inputs), [window], inputs)
    return {name: values.astype(np.float64) for name, values in outputs.items()}
