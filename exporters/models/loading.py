"""Load a Hugging Face checkpoint as a `ModelWrapper`."""

import contextlib
import gc
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
import transformers.modeling_utils  # noqa: F401  Slow to import: done here so that forked workers inherit it.
from safetensors import SafetensorError
from transformers import AutoConfig, GenerationConfig
from transformers.utils import GENERATION_CONFIG_NAME

from exporters.error_messages import describe_load_error
from exporters.models import adapters, heads, sentence_modules, signature, weights
from exporters.models.components import ComponentWrapper
from exporters.models.identity import require_unchanged
from exporters.models.image_tokens import ImageTokenWrapper, requires_image_tokens
from exporters.models.layout import CONFIG_FILENAME, CORRUPT_FILE_HINT
from exporters.models.model_wrapper import CrossEncoderWrapper, ModelWrapper, SentenceTransformerWrapper
from exporters.models.stages import DecoderWrapper, EncoderWrapper
from exporters.spec import CROSS_ENCODER, DECODE, SENTENCE_CLASSES, SENTENCE_TRANSFORMER, ModelError, ModelSpec

SEED = 0
LAYER_COUNT_ATTRIBUTES = ("num_hidden_layers", "encoder_layers", "decoder_layers", "num_decoder_layers")
WRAPPER_CLASSES = {SENTENCE_TRANSFORMER: SentenceTransformerWrapper, CROSS_ENCODER: CrossEncoderWrapper}


def load_model(spec: ModelSpec) -> ModelWrapper:
    """Load the model, component or generation stage that `spec` selects, in fp32 on the CPU."""
    if spec.graph:
        from exporters.models.graph_wrapper import GraphWrapper  # Only this branch needs ONNX Runtime.

        return GraphWrapper(spec, read_config(spec) if (Path(spec.directory) / CONFIG_FILENAME).is_file() else None)
    if spec.stage:
        decoder = DecoderWrapper(_load_full_model(spec))
        return decoder if spec.stage == DECODE else EncoderWrapper(decoder)
    if not spec.component:
        return _load_full_model(spec)
    return ComponentWrapper(spec.component, lambda: _load_full_model(spec))


_shared_models: dict[ModelSpec, ModelWrapper] = {}


def load_shared_model(spec: ModelSpec) -> ModelWrapper:
    """Load `spec` for a builder that does not modify it, and keep it until another is requested."""
    if spec not in _shared_models:
        release_shared_model()
        _shared_models[spec] = load_model(spec)
    return _shared_models[spec]


def release_shared_model() -> None:
    """Free the shared model's weights, so that they are not in memory together with the next model's."""
    if _shared_models:
        _shared_models.clear()
        gc.collect()  # A model's hooks form reference cycles.


def _load_full_model(spec: ModelSpec) -> ModelWrapper:
    """Load the model with a fixed seed, so missing weights are equal in every process. Preserve the caller's RNG."""
    with _translate_load_errors(spec), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(SEED)
        model, missing_weights = _instantiate_model(spec, read_config(spec))
        default_class = ImageTokenWrapper if requires_image_tokens(model) and not spec.stage else ModelWrapper
        wrapper_class = WRAPPER_CLASSES.get(spec.model_class, default_class)
        return wrapper_class(
            model.requires_grad_(False), spec, *signature.infer_signature(model, spec), missing_weights
        )


def get_auto_class(spec: ModelSpec, config: Any) -> Any:
    """Return the transformers class that loads `spec`, or the transformer of a sentence-transformers model."""
    model_class = spec.model_class
    if model_class in SENTENCE_CLASSES:
        model_class = sentence_modules.read_transformer_task(spec.requested_directory, model_class).auto_class
    return heads.get_auto_class(model_class, config)


def _instantiate_model(spec: ModelSpec, config: Any) -> tuple[Any, Iterable[str]]:
    """Return the model and the names of the weights that are missing from its checkpoint."""
    auto_class = get_auto_class(spec, config)
    if spec.random_weights:
        model = auto_class.from_config(config, dtype=torch.float32, trust_remote_code=spec.trust_remote_code)
        if model.can_generate() and (Path(spec.directory) / GENERATION_CONFIG_NAME).is_file():
            model.generation_config = GenerationConfig.from_pretrained(spec.directory)
        return model, ()
    with adapters.hide_adapter_files(Path(spec.directory)) as directory:
        load_base = partial(_load_pretrained, spec, config, directory)
        model, loading_info = load_base(auto_class)
        if spec.adapter:
            merged_weights = adapters.merge_adapter(spec.requested_directory, config, load_base)
            generation_config = getattr(model, "generation_config", None)
            model, loading_info = _load_pretrained(spec, config, None, type(model), state_dict=merged_weights)
            if generation_config:  # The second load has no directory to read it from.
                model.generation_config = generation_config
    loading_info["missing_keys"] = set(loading_info["missing_keys"]) - weights.find_computed_weights(model)
    weights.require_matrices(model, loading_info, bool(spec.layers))
    return model, loading_info["missing_keys"]


def _load_pretrained(
    spec: ModelSpec, config: Any, directory: Path | None, model_class: Any, **options: Any
) -> tuple[Any, Any]:
    """Return the model and its loading info. The `weights` module checks for missing and mismatched weights."""
    options |= {"dtype": torch.float32, "trust_remote_code": spec.trust_remote_code}
    return model_class.from_pretrained(
        directory, config=config, output_loading_info=True, ignore_mismatched_sizes=True, **options
    )


@contextlib.contextmanager
def _translate_load_errors(spec: ModelSpec) -> Iterator[None]:
    """Re-raise any error from reading the model's files as a `ModelError` that gives the remedy."""
    try:
        yield
    except ModelError:
        raise
    except (SafetensorError, UnpicklingError, EOFError) as error:
        raise ModelError(
            f"the weights in {spec.requested_directory} are damaged or incomplete: {CORRUPT_FILE_HINT}"
        ) from error
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise ModelError(
                f"{spec.name} needs its own Python code: read it, then pass --trust_remote_code"
            ) from error
        raise ModelError(f"{spec.name} does not load as {spec.model_class}: {describe_load_error(error)}") from error
    finally:
        require_unchanged(spec)


def detect_default_class(spec: ModelSpec, language_heads: tuple[str, ...] = (), generates: bool = False) -> str:
    """Return the default model class.

    In order of preference: `CROSS_ENCODER`, the saved task head, `SENTENCE_TRANSFORMER`, one of `language_heads`,
    `spec.model_class`. A model for images and text, such as Qwen3.5, `generates` with its language head if it has one.
    """
    if spec.graph and not (Path(spec.directory) / CONFIG_FILENAME).is_file():
        return spec.model_class
    with _translate_load_errors(spec):
        config = read_config(spec)
        if sentence_modules.has_scoring_modules(spec.requested_directory) and not spec.graph:
            return CROSS_ENCODER
        if head := heads.get_saved_head(config):
            prefers_language_head = generates and head == "AutoModelForImageTextToText"
            return (prefers_language_head and heads.find_language_head(config, language_heads)) or head
        if sentence_modules.is_sentence_model(spec.requested_directory) and not spec.graph:
            return SENTENCE_TRANSFORMER
        return heads.find_language_head(config, language_heads) or spec.model_class


def read_config(spec: ModelSpec) -> Any:
    directory = spec.requested_directory if (spec.requested_directory / CONFIG_FILENAME).is_file() else spec.directory
    config = AutoConfig.from_pretrained(directory, trust_remote_code=spec.trust_remote_code)
    config.return_dict = True
    config.output_attentions = config.output_hidden_states = False
    if hasattr(config, "use_cache"):
        config.use_cache = False
    if spec.adapter:
        adapters.apply_adapter_config(config, spec.requested_directory)
    if spec.layers:
        _set_layer_count(config, spec.layers)
    return config


def _set_layer_count(config: Any, layer_count: int) -> None:
    attributes = [name for name in LAYER_COUNT_ATTRIBUTES if isinstance(getattr(config, name, None), int)]
    if not attributes or hasattr(config, "depths"):
        raise ValueError("it has no single layer count for --force_num_layers to set")
    if layer_types := getattr(config, "layer_types", None):
        config.layer_types = (layer_types * layer_count)[:layer_count]
    for name in attributes:
        setattr(config, name, layer_count)
