"""Checkpoints with the dimensions of published Llama models and seeded bf16 weights."""

import json
from pathlib import Path
from typing import Any

MAX_SHARD_BYTES = 10**9
CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
LLAMA_3_ROPE = {"rope_type": "llama3", "rope_theta": 500_000.0, "original_max_position_embeddings": 8192} | {
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
}
LLAMA_3: dict[str, Any] = {"vocab_size": 128_256, "max_position_embeddings": 131_072, "rms_norm_eps": 1e-5} | {
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
LLAMA_1B = LLAMA_3 | {
    "num_hidden_layers": 16,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "tie_word_embeddings": True,
    "rope_parameters": LLAMA_3_ROPE | {"factor": 32.0},
}
"""The config of Llama 3.2 1B."""
LLAMA_8B = LLAMA_3 | {
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "tie_word_embeddings": False,
    "rope_parameters": LLAMA_3_ROPE | {"factor": 8.0},
}
"""The config of Llama 3.1 8B."""


def save_checkpoint(config_values: dict[str, Any], model_directory: Path) -> None:
    """Write the model with a tokenizer of single bytes. Only one shard is in memory at a time."""
    import torch
    import transformers
    from huggingface_hub import split_torch_state_dict_into_shards
    from safetensors.torch import save_file

    tokenizer = _create_byte_tokenizer()
    tokenizer.save_pretrained(model_directory)
    special_ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    config = transformers.LlamaConfig(
        architectures=["LlamaForCausalLM"], dtype="bfloat16", **(config_values | special_ids)
    )
    config.save_pretrained(model_directory)
    transformers.GenerationConfig(**special_ids).save_pretrained(model_directory)
    with torch.device("meta"):
        parameters = dict(transformers.LlamaForCausalLM(config).bfloat16().named_parameters())
    shards = split_torch_state_dict_into_shards(parameters, max_shard_size=MAX_SHARD_BYTES)
    generator = torch.Generator().manual_seed(0)

    def create_weight(name: str) -> torch.Tensor:
        weight = torch.ones(parameters[name].shape)
        if weight.ndim > 1:
            weight.normal_(0, _get_standard_deviation(name, config), generator=generator)
        return weight.bfloat16()

    for filename, names in shards.filename_to_tensors.items():
        weights = {name: create_weight(name) for name in names}
        save_file(weights, model_directory / filename, {"format": "pt"})
    if shards.is_sharded:
        index = {"metadata": shards.metadata, "weight_map": shards.tensor_to_filename}
        (model_directory / "model.safetensors.index.json").write_text(json.dumps(index, indent=1))


def _get_standard_deviation(weight_name: str, config: Any) -> float:
    """Return transformers' value for a tied model. An untied one gets unit embeddings and GPT-2's residual scaling.

    With transformers' values, 32 layers amplify int4's rounding to a relative error of 1, which no check can pass.
    Unit embeddings would saturate a tied head.
    """
    if config.tie_word_embeddings:
        return config.initializer_range
    if weight_name.endswith(("o_proj.weight", "down_proj.weight")):
        return config.initializer_range / (2 * config.num_hidden_layers) ** 0.5
    return 1 if weight_name.endswith("embed_tokens.weight") else config.initializer_range


def _create_byte_tokenizer() -> Any:
    import transformers
    from tokenizers.pre_tokenizers import ByteLevel

    vocabulary = {token: index for index, token in enumerate(["<|endoftext|>", *sorted(ByteLevel.alphabet())])}
    return transformers.GPT2Tokenizer(vocab=vocabulary, merges=[], chat_template=CHAT_TEMPLATE)
