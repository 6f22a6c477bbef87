"""The suite's models: pretrained if the Hugging Face cache has them, and otherwise seeded with the same dimensions."""

import string
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import filelock
from huggingface_hub import try_to_load_from_cache

from perf import seeded_llama
from perf.gpu_suite.runner import PartRunner

REHEARSAL_LAYER_COUNT, REHEARSAL_VOCABULARY_SIZE = 1, 512
REHEARSAL_LLAMA = {
    "num_hidden_layers": REHEARSAL_LAYER_COUNT,
    "vocab_size": REHEARSAL_VOCABULARY_SIZE,
    "hidden_size": 256,
    "intermediate_size": 384,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
}


@dataclass(frozen=True)
class Checkpoint:
    hub_id: str
    model_class: str
    config: dict[str, Any]
    """The values that differ from the defaults of the class's config."""
    layer_counts: dict[str, int]
    token_type_ids: bool = False


BERT = Checkpoint("bert-base-cased", "BertModel", {"vocab_size": 28_996}, {"num_hidden_layers": 12}, True)
CLASSIFIER = Checkpoint(
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "DistilBertForSequenceClassification",
    {},
    {"n_layers": 6},
)
DECODER = Checkpoint(
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "LlamaForCausalLM",
    {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
    | {"vocab_size": 49_152, "max_position_embeddings": 8192, "tie_word_embeddings": True, "initializer_range": 0.04},
    {"num_hidden_layers": 30},
)
T5 = Checkpoint("google-t5/t5-small", "T5ForConditionalGeneration", {"decoder_start_token_id": 0}, {"num_layers": 6})
WHISPER = Checkpoint(
    "openai/whisper-tiny",
    "WhisperForConditionalGeneration",
    {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 3}
    | {"begin_suppress_tokens": None},
    {"encoder_layers": 4, "decoder_layers": 4},
)


def find_pretrained(runner: PartRunner, checkpoint: Checkpoint) -> Path | None:
    cached_weights = try_to_load_from_cache(checkpoint.hub_id, "model.safetensors")
    return Path(cached_weights).parent if isinstance(cached_weights, str) and not runner.is_rehearsal else None


def prepare_checkpoint(runner: PartRunner, checkpoint: Checkpoint) -> str:
    """Link the model into the working directory, and return its name there. Upstream accepts that name too."""
    name = checkpoint.hub_id.rpartition("/")[2]
    if not (model_directory := find_pretrained(runner, checkpoint)):
        return _link_seeded(runner, name, partial(_save_seeded_checkpoint, checkpoint, is_small=runner.is_rehearsal))
    runner.log(f"{name} has pretrained weights")
    (runner.working_directory / name).symlink_to(model_directory)
    return name


def prepare_llama(runner: PartRunner, name: str, config: dict[str, Any]) -> str:
    """Link a seeded Llama into the working directory as `name`, and return that."""
    config = config | REHEARSAL_LLAMA if runner.is_rehearsal else config
    return _link_seeded(runner, name, partial(seeded_llama.save_checkpoint, config))


def _link_seeded(runner: PartRunner, name: str, save_checkpoint: Callable[[Path], None]) -> str:
    model_directory = runner.output_directory / "models" / f"{name}{'-small' if runner.is_rehearsal else ''}"
    model_directory.parent.mkdir(exist_ok=True)
    with filelock.FileLock(f"{model_directory}.lock"):
        if not model_directory.exists():
            staging_directory = Path(f"{model_directory}.partial")
            save_checkpoint(staging_directory)
            staging_directory.rename(model_directory)
    runner.log(f"{name} has seeded weights")
    (runner.working_directory / name).symlink_to(model_directory)
    return name


def _save_seeded_checkpoint(checkpoint: Checkpoint, model_directory: Path, is_small: bool) -> None:
    import transformers

    transformers.logging.disable_progress_bar()
    characters = string.ascii_letters + string.digits + string.punctuation
    tokens = ["[PAD]", "[UNK]", "[SEP]", "[CLS]", "[MASK]", *characters, *(f"##{letter}" for letter in characters)]
    input_names = ["input_ids", *(["token_type_ids"] if checkpoint.token_type_ids else []), "attention_mask"]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = transformers.BertTokenizer(vocab=vocabulary, do_lower_case=False, model_input_names=input_names)
    tokenizer.chat_template = seeded_llama.CHAT_TEMPLATE if checkpoint is DECODER else None
    tokenizer.save_pretrained(model_directory)
    if checkpoint is WHISPER:
        transformers.WhisperFeatureExtractor().save_pretrained(model_directory)

    config = checkpoint.config | checkpoint.layer_counts
    if is_small:
        config |= dict.fromkeys(checkpoint.layer_counts, REHEARSAL_LAYER_COUNT)
        config |= {"vocab_size": REHEARSAL_VOCABULARY_SIZE}
    model_class = getattr(transformers, checkpoint.model_class)
    transformers.set_seed(0)
    model_class(model_class.config_class(**config)).save_pretrained(model_directory)
