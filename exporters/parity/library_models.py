"""Load a second instance of the model as its library does, with its own config, tokenizer and generation_config.

It takes from the wrapper only what no file has: random or seeded weights, a forced layer count and an adapter's
label count.
"""

import contextlib
import tempfile
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file

from exporters.models.layout import CONFIG_FILENAME, WEIGHT_FILE_PATTERNS
from exporters.models.model_wrapper import ModelWrapper

MAX_RELOADED_PARAMETERS = 1_000_000_000
"""A larger model shares the wrapper's tensors instead of reading its weights again, so that memory does not double."""
LAYER_ATTRIBUTES = ("num_hidden_layers", "encoder_layers", "decoder_layers", "num_decoder_layers", "layer_types")


def load_transformers_model(wrapper: ModelWrapper) -> Any:
    spec = wrapper.spec
    directory = spec.requested_directory if (spec.requested_directory / CONFIG_FILENAME).is_file() else spec.directory
    config = transformers.AutoConfig.from_pretrained(directory, trust_remote_code=spec.trust_remote_code)
    if type(wrapper.config) is config.sub_configs.get("text_config"):  # The text model of a multimodal checkpoint.
        config = config.get_text_config()
    config.update({"return_dict": True, **_get_config_overrides(wrapper)})
    model_class: Any = type(wrapper.model)
    if spec.random_weights or wrapper.model.num_parameters() > MAX_RELOADED_PARAMETERS:
        state_dict = wrapper.model.state_dict()
        model = model_class.from_pretrained(None, config=config, state_dict=state_dict, dtype=torch.float32)
        if model.can_generate():
            with contextlib.suppress(OSError):  # Without the file, the library derives it from `config`.
                model.generation_config = transformers.GenerationConfig.from_pretrained(spec.directory)
        return model.eval()
    with _link_files(Path(spec.directory), ["adapter_*"]) as base_directory:
        model = model_class.from_pretrained(base_directory, config=config, dtype=torch.float32)
    _copy_seeded_weights(wrapper, model)
    if spec.adapter:
        import peft

        model = peft.PeftModel.from_pretrained(model, spec.requested_directory, torch_device="cpu").get_base_model()
    return model.eval()


def load_sentence_model(wrapper: ModelWrapper, class_name: str) -> Any:
    """Load the model as sentence-transformers' `class_name`: `SentenceTransformer` or `CrossEncoder`."""
    import sentence_transformers

    spec = wrapper.spec
    excluded_patterns = [*WEIGHT_FILE_PATTERNS, "*.index.json"] if spec.random_weights else []
    excluded_patterns += ["adapter_*"] if spec.random_weights or not spec.adapter else []
    with _link_files(spec.requested_directory, excluded_patterns) as directory:
        if spec.random_weights:
            save_file(
                {name: tensor.clone() for name, tensor in wrapper.model.state_dict().items()},
                directory / "model.safetensors",
            )
        model = getattr(sentence_transformers, class_name)(
            str(directory),
            device="cpu",
            local_files_only=True,
            trust_remote_code=spec.trust_remote_code,
            model_kwargs={"dtype": torch.float32},
            config_kwargs=_get_config_overrides(wrapper),
        )
    _copy_seeded_weights(wrapper, model.transformers_model)
    return model.eval()


def load_preprocessor(wrapper: ModelWrapper, auto_class: Any, **options: Any) -> Any:
    """Load the checkpoint's tokenizer, image processor or feature extractor with `auto_class`."""
    spec = wrapper.spec
    return auto_class.from_pretrained(spec.directory, trust_remote_code=spec.trust_remote_code, **options)


def _get_config_overrides(wrapper: ModelWrapper) -> dict[str, Any]:
    names = (*(LAYER_ATTRIBUTES if wrapper.spec.layers else ()), *(["id2label"] if wrapper.spec.adapter else ()))
    return {name: value for name in names if (value := getattr(wrapper.config, name, None)) is not None}


def _copy_seeded_weights(wrapper: ModelWrapper, model: Any) -> None:
    state_dict = wrapper.model.state_dict()
    model.load_state_dict({name: state_dict[name] for name in wrapper.missing_weights if name in state_dict}, False)


@contextlib.contextmanager
def _link_files(directory: Path, excluded_patterns: list[str]) -> Iterator[Path]:
    """Yield a temporary directory with a symlink to each entry of `directory` that matches no excluded pattern."""
    with tempfile.TemporaryDirectory() as view_directory:
        for path in directory.iterdir():
            if not any(fnmatch(path.name, pattern) for pattern in excluded_patterns):
                Path(view_directory, path.name).symlink_to(path.absolute())
        yield Path(view_directory)
