"""Merge a PEFT adapter, such as LoRA, into its base model with the peft library."""

import contextlib
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import transformers

from exporters.models.layout import ADAPTER_CONFIG_FILENAME, ADAPTER_WEIGHT_FILENAMES, has_adapter, read_json

TASK_CLASSES = {
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "FEATURE_EXTRACTION": "AutoModel",
}
"""Keyed by the adapter's `task_type`."""
CLASSIFIER_WEIGHT_PATTERN = re.compile(r"base_model\.model\.(classifier|classifier\.out_proj|score)\.weight")


def apply_adapter_config(config: Any, directory: Path) -> None:
    """Set `architectures` and `num_labels` of the base model's `config` to those that the adapter was trained with."""
    adapter_config = read_json(directory / ADAPTER_CONFIG_FILENAME)
    if task_class := TASK_CLASSES.get(adapter_config.get("task_type")):
        training_class = getattr(transformers, task_class)._model_mapping.get(type(config), None)
        config.architectures = [training_class.__name__] if isinstance(training_class, type) else config.architectures
    elif name := (adapter_config.get("auto_mapping") or {}).get("base_model_class"):
        config.architectures = [name]
    for name, weight in _load_adapter_weights(directory).items():
        if (
            CLASSIFIER_WEIGHT_PATTERN.fullmatch(name)
            and len(weight) != config.num_labels
            and adapter_config.get("task_type")
        ):
            config.num_labels = len(weight)


def merge_adapter(
    directory: Path, config: Any, load_base: Callable[[Any], tuple[Any, dict[str, Any]]]
) -> dict[str, Any]:
    """Return the merged state dict, without the weights that neither the base model nor the adapter provides.

    `load_base` takes a model class and returns the model and its loading info. Call `apply_adapter_config` on `config`
    first.
    """
    import peft

    adapter_config = peft.PeftConfig.from_pretrained(str(directory))
    if adapter_config.is_prompt_learning:
        raise ValueError(
            f"its {adapter_config.peft_type.value} adapter adds tokens, and cannot be merged into the weights"
        )
    training_class = getattr(transformers, (config.architectures or ["AutoModel"])[0], None)
    task_class = getattr(transformers, TASK_CLASSES.get(adapter_config.task_type, "AutoModel"))
    base_model, loading_info = load_base(training_class or task_class)
    peft_model = peft.get_peft_model(base_model, adapter_config)
    expected_weights = peft.get_peft_model_state_dict(peft_model, save_embedding_layers=False)
    stored_weights = _load_adapter_weights(directory)
    if missing := [name for name in expected_weights if name not in stored_weights]:
        raise ValueError(
            f"its adapter lacks {missing[0]}, so it was not trained on this base model as {type(base_model).__name__}"
        )
    if unexpected := peft.set_peft_model_state_dict(peft_model, stored_weights).unexpected_keys:
        raise ValueError(f"its adapter has {unexpected[0]}, which matches no parameter of the base model")

    trained = {name.removeprefix("base_model.model.") for name in stored_weights}
    untrained = {*loading_info["missing_keys"], *(name for name, *_ in loading_info["mismatched_keys"])} - trained
    return {
        name: weight for name, weight in peft_model.merge_and_unload().state_dict().items() if name not in untrained
    }


@contextlib.contextmanager
def hide_adapter_files(directory: Path) -> Iterator[Path]:
    """Yield a view of `directory` without its adapter, which transformers would otherwise load and leave unmerged."""
    if not has_adapter(directory):
        yield directory
        return
    with tempfile.TemporaryDirectory() as view_directory:
        for file in directory.iterdir():
            if file.name not in (ADAPTER_CONFIG_FILENAME, *ADAPTER_WEIGHT_FILENAMES):
                Path(view_directory, file.name).symlink_to(file)
        yield Path(view_directory)


def _load_adapter_weights(directory: Path) -> dict[str, Any]:
    import peft

    return peft.load_peft_weights(str(directory), device="cpu")
