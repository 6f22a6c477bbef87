"""Load what sentence-transformers adds to a transformer: the text preprocessing before it and the modules after it."""

import copy
from pathlib import Path
from typing import Any, NamedTuple, Protocol
from unittest import mock

import torch

from exporters.error_messages import describe_load_error
from exporters.models.layout import MODULES_FILENAME, read_json
from exporters.spec import CROSS_ENCODER, PROMPT_MASK, SENTENCE_TRANSFORMER, ModelError, ModelSpec

SUPPORTED_MODULES = ("Pooling", "Dense", "Normalize", "LayerNorm", "Dropout", "CNN", "WordWeights", "LogitScore")
"""These need only the transformer's main output."""
CONFIG_OVERRIDE_KEYS = ("model_args", "config_args", "model_kwargs", "config_kwargs")
MODEL_CONFIG_FILENAME = "config_sentence_transformers.json"
UNSUPPORTED_MODULE_HINT = "to time its transformer alone, pass --model_class AutoModel"
FEATURE_EXTRACTION, TEXT_GENERATION = "feature-extraction", "text-generation"


class LoadedModel(Protocol):
    """The attributes of a `ModelWrapper` that this module reads. That class imports this module."""

    spec: ModelSpec
    model: Any

    @property
    def config(self) -> Any: ...


class TransformerTask(NamedTuple):
    auto_class: str
    output_name: str
    """The transformer's output that the modules take."""
    feature_name: str
    """The name under which the modules take it."""


TRANSFORMER_TASKS = {
    FEATURE_EXTRACTION: TransformerTask(SENTENCE_TRANSFORMER, "last_hidden_state", "token_embeddings"),
    "sequence-classification": TransformerTask("AutoModelForSequenceClassification", "logits", "scores"),
    TEXT_GENERATION: TransformerTask("AutoModelForCausalLM", "logits", "causal_logits"),
}


class ChatPreprocessing(NamedTuple):
    """How sentence-transformers passes a text through the tokenizer's chat template.

    A text is one `user` message, a pair is a `query` and a `document` message, and a non-empty prompt is a leading
    `system` message. The rendered text is tokenized without special tokens.
    """

    is_structured: bool
    """A message's content is `[{"type": "text", "text": text}]` instead of the text."""
    template_variables: dict[str, Any]
    """Such as `add_generation_prompt`. A request's non-empty role is also passed, as `task`."""
    restores_suffix: bool
    """The last tokens of a truncated row are overwritten with the tokens that the template puts after the text."""


class TextPreprocessing(NamedTuple):
    """What sentence-transformers does before and after the model. It does not strip whitespace from a text."""

    tokenizer: Any
    """The tokenizer of transformers. Its normalizer includes the checkpoint's `do_lower_case`."""
    prompts: dict[str, str]
    """By role: "" for `encode` and `predict`, "query" and "document". A pair has the prompt before its first text."""
    max_tokens: dict[str, int]
    """By role. A value above 10**6 means no limit."""
    truncate_dim: int
    """The number of leading values of an embedding that are returned, without normalizing again; 0 for all."""
    chat: ChatPreprocessing | None
    activation: str
    """The class name of the `torch.nn` module that a cross-encoder applies to its logits; empty for an embedder."""


def read_text_preprocessing(wrapper: LoadedModel) -> TextPreprocessing | None:
    """Return the settings of a sentence-transformers embedder or cross-encoder, or None for any other model."""
    if wrapper.spec.model_class != SENTENCE_TRANSFORMER and not is_cross_encoder(wrapper):
        return None
    model = _load_library_model(wrapper)
    transformer = model[0]
    default_prompt = model.prompts.get(model.default_prompt_name) or ""
    forced_length = transformer.processing_kwargs.get("text", {}).get("max_length")
    role_lengths = {"": None, "query": transformer.query_length, "document": transformer.document_length}
    return TextPreprocessing(
        tokenizer=transformer.tokenizer,
        prompts={role: model.prompts.get(role, default_prompt) if role else default_prompt for role in role_lengths},
        max_tokens={role: forced_length or length or model.max_seq_length for role, length in role_lengths.items()},
        truncate_dim=getattr(model, "truncate_dim", None) or 0,
        chat=_get_chat_preprocessing(transformer),
        activation=type(model.activation_fn).__name__ if hasattr(model, "activation_fn") else "",
    )


def is_cross_encoder(wrapper: LoadedModel) -> bool:
    """Return whether `wrapper` is a model that `CrossEncoder` saved, with modules or with a classification head."""
    spec = wrapper.spec
    if spec.model_class != "AutoModelForSequenceClassification":
        return spec.model_class == CROSS_ENCODER
    config_keys = ("sentence_transformers", "sbert_ce_default_activation_function")
    has_config_key = any(getattr(wrapper.config, key, None) for key in config_keys)
    return has_config_key or _read_model_type(spec.requested_directory) == CROSS_ENCODER


def _load_library_model(wrapper: LoadedModel) -> Any:
    """Load the checkpoint with sentence-transformers, which gets `wrapper.model` instead of reading weights again."""
    import sentence_transformers
    from sentence_transformers.base.modules import Transformer

    spec = wrapper.spec
    model_class = SENTENCE_TRANSFORMER if spec.model_class == SENTENCE_TRANSFORMER else CROSS_ENCODER
    config = copy.deepcopy(wrapper.config)  # CrossEncoder deletes the key of the activation that it reads.
    try:
        with (
            mock.patch.object(wrapper.model, "config", config),
            mock.patch.object(Transformer, "_load_config", return_value=(config, False)),
            mock.patch.object(Transformer, "_load_model", return_value=wrapper.model),
        ):
            return getattr(sentence_transformers, model_class)(
                str(spec.requested_directory),
                device="cpu",
                local_files_only=True,
                trust_remote_code=spec.trust_remote_code,
            )
    except Exception as error:
        raise ModelError(f"{spec.name} does not load as {model_class}: {describe_load_error(error)}") from error


def _get_chat_preprocessing(transformer: Any) -> ChatPreprocessing | None:
    if "message" not in transformer.modality_config:
        return None
    template_variables = dict(transformer.processing_kwargs.get("chat_template", {}))
    restores_suffix = template_variables.pop("restore_suffix", True)
    return ChatPreprocessing(transformer.input_formatter.message_format != "flat", template_variables, restores_suffix)


def _read_model_type(directory: Path) -> str:
    file = directory / MODEL_CONFIG_FILENAME
    return (read_json(file) if file.is_file() else {}).get("model_type", SENTENCE_TRANSFORMER)


def is_sentence_model(directory: Path) -> bool:
    return (directory / MODULES_FILENAME).is_file()


def has_scoring_modules(directory: Path) -> bool:
    """Return whether `directory` contains a cross-encoder whose scores come from modules after its transformer."""
    return (
        is_sentence_model(directory)
        and _read_model_type(directory) == CROSS_ENCODER
        and len(read_json(directory / MODULES_FILENAME)) > 1
    )


def read_transformer_task(directory: Path, model_class: str) -> TransformerTask:
    """Return the task of the first module. Raise `ModelError` unless that is a transformer that `model_class` runs."""
    from sentence_transformers.base.modules import Transformer

    if not is_sentence_model(directory):
        raise ModelError(f"{directory} has no {MODULES_FILENAME}, so it is not a sentence-transformers model")
    module_type = read_json(directory / MODULES_FILENAME)[0]["type"]
    config = Transformer.load_config(str(directory), local_files_only=True)
    task_name = config.get("transformer_task", FEATURE_EXTRACTION)
    if (
        not (module_type.startswith("sentence_transformers.") and module_type.endswith(".Transformer"))
        or task_name not in (TRANSFORMER_TASKS if model_class == CROSS_ENCODER else [FEATURE_EXTRACTION])
        or any(config.get(name) for name in CONFIG_OVERRIDE_KEYS)
    ):
        raise ModelError(f"its first module, {module_type}, is not a standard text encoder: {UNSUPPORTED_MODULE_HINT}")
    return TRANSFORMER_TASKS[task_name]


def load_modules(directory: Path) -> torch.nn.ModuleList:
    """Load the modules that follow the transformer."""
    from sentence_transformers.util import import_from_string

    modules = torch.nn.ModuleList()
    for entry in read_json(directory / MODULES_FILENAME)[1:]:
        package, *_, class_name = entry["type"].split(".")
        if package != "sentence_transformers" or class_name not in SUPPORTED_MODULES:
            raise ModelError(f"its module {entry['type']} is not supported: {UNSUPPORTED_MODULE_HINT}")
        module_class = import_from_string(entry["type"])
        modules.append(module_class.load(str(directory), subfolder=entry["path"], local_files_only=True))
    return modules.float().requires_grad_(False)


def excludes_prompt(module: torch.nn.Module) -> bool:
    return not getattr(module, "include_prompt", True)


def run_modules(modules: torch.nn.ModuleList, features: dict[str, torch.Tensor], result_name: str) -> torch.Tensor:
    """Run `modules` on `features`, which are the model's inputs and the transformer's output."""
    for module in modules:
        features = _pool_without_prompt(module, features) if excludes_prompt(module) else module(features)
    if result_name not in features:
        raise ModelError(f"its modules return no {result_name}: {UNSUPPORTED_MODULE_HINT}")
    return features[result_name]


def _pool_without_prompt(pooling: Any, features: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Pool the tokens outside `PROMPT_MASK`. The library's `prompt_length` would be a constant in an export."""
    token_embeddings = features["token_embeddings"]
    pooled_mask = features.get("attention_mask", 1) * (1 - features[PROMPT_MASK])
    overrides = {"attention_mask": pooled_mask}
    if pooling.pooling_mode == "weightedmean":  # The weights are positions that count from the prompt's first token.
        positions = torch.ones_like(pooled_mask).cumsum(1)
        overrides = {
            "token_embeddings": token_embeddings * pooled_mask.unsqueeze(-1),
            "token_weights_sum": (positions * pooled_mask).sum(1),
        }
    return features | {"sentence_embedding": pooling(features | overrides)["sentence_embedding"]}
