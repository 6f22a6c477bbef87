"""The file names in a model directory, and checks for their presence."""

import json
import os
from pathlib import Path
from typing import Any

from exporters.spec import ModelError

CONFIG_FILENAME = "config.json"
CONFIG_FILE_PATTERNS = ("*.json", "*.txt", "*.model", "*.tiktoken", "*.codes", "*.py")
"""The configs, tokenizer files and remote code in a local model's identity. Stored plans depend on these patterns."""
TOKENIZER_EXTRA_PATTERNS = ("*.spm", "*.jinja")
"""Marian's SentencePiece models and chat templates. They are part of cache keys, but not of a model's identity."""
NON_WEIGHT_PATTERNS = CONFIG_FILE_PATTERNS + TOKENIZER_EXTRA_PATTERNS
TOKENIZER_FILE_PATTERNS = ("tokenizer.json", "vocab.txt", "vocab.json", "*.model")
WEIGHT_FORMATS = (("model.safetensors", "model-*.safetensors"), ("pytorch_model.bin", "pytorch_model-*.bin"))
"""Pairs of a single file's name and its shards' pattern, in order of preference."""
WEIGHT_FILE_PATTERNS = ("*.safetensors", "pytorch_model*.bin", "adapter_model.bin")
"""The weights in a local model's identity. Broader than `WEIGHT_FORMATS`: a shard index can name any file."""
ADAPTER_CONFIG_FILENAME = "adapter_config.json"
ADAPTER_WEIGHT_FILENAMES = ("adapter_model.safetensors", "adapter_model.bin")
MODULES_FILENAME = "modules.json"
MODULE_FILE_PATTERNS = ("[1-9]*_*/config.json", "[1-9]*_*/model.safetensors", "[1-9]*_*/pytorch_model.bin")
"""The files of the sentence-transformers modules that follow the transformer, such as 1_Pooling."""
CORRUPT_FILE_HINT = "copy, save or download the model again"


def is_onnx_file(name: str) -> bool:
    """Return whether the model name `name` refers to an ONNX file."""
    return name.lower().endswith(".onnx") and not os.path.isdir(os.path.expanduser(name))  # noqa: PTH111, PTH112


def has_tokenizer(directory: Path) -> bool:
    return any(any(directory.glob(pattern)) for pattern in TOKENIZER_FILE_PATTERNS)


def has_adapter(directory: Path) -> bool:
    return (directory / ADAPTER_CONFIG_FILENAME).is_file()


def has_weights(directory: Path) -> bool:
    """Return whether `directory` has a full model's weights, as one file or a complete set of shards."""
    for filename, _ in WEIGHT_FORMATS:
        index = directory / f"{filename}.index.json"
        if (directory / filename).is_file() or (index.is_file() and all(map(Path.is_file, _list_shards(index)))):
            return True
    return False


def read_json(file: Path) -> Any:
    try:
        return json.loads(file.read_bytes())
    except ValueError as error:
        raise ModelError(f"{file} is damaged: {CORRUPT_FILE_HINT}") from error


def _list_shards(index: Path) -> set[Path]:
    try:
        return {index.parent / name for name in read_json(index)["weight_map"].values()}
    except (KeyError, TypeError, AttributeError) as error:
        raise ModelError(f"{index} is damaged: {CORRUPT_FILE_HINT}") from error
