"""Tiny generative checkpoints with a byte-level tokenizer, and their pipelines on eager fp32."""

import json
from dataclasses import replace
from pathlib import Path
from unittest import mock

from tests.support.tiny_models import ARCHITECTURES, GENERATORS, MOE, save_model

LOCAL_MASK_ARCHITECTURES = {
    "qwen2_moe": ARCHITECTURES["qwen2_moe"] | {"use_sliding_window": True, "sliding_window": 12},
    "phimoe": MOE | {"num_local_experts": 4, "sliding_window": 12},
    "llama4_text": MOE
    | {"num_local_experts": 4, "intermediate_size_mlp": 48}
    | {"attention_chunk_size": 12, "no_rope_layers": [1, 0], "floor_scale": 5, "attn_scale": 1.0},
}
"""Their window or chunk size reaches a layer only through its mask."""
MODEL_CLASSES = GENERATORS | dict.fromkeys(LOCAL_MASK_ARCHITECTURES, "AutoModelForCausalLM")
SPECIAL_TOKENS = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>"}
VOCABULARY_SIZE = len(SPECIAL_TOKENS) + 256
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}[{{ message.role }}]{{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def make_byte_tokenizer(**settings):
    """Return a tokenizer with one token per byte, which starts each text with <s>."""
    import tokenizers
    import transformers

    tokens = [*SPECIAL_TOKENS.values(), *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({token: index for index, token in enumerate(tokens)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return transformers.TokenizersBackend(tokenizer_object=backend, **SPECIAL_TOKENS, **settings)


def save_generative_model(architecture, directory, generation_config=None, chat_template=None, **overrides):
    """Save a checkpoint with a byte tokenizer. `generation_config` has fields to add to generation_config.json."""
    settings = {"vocab_size": VOCABULARY_SIZE, "initializer_range": 0.2, "init_std": 0.2} | overrides
    with mock.patch.dict(ARCHITECTURES, LOCAL_MASK_ARCHITECTURES):
        save_model(architecture, directory, MODEL_CLASSES[architecture], **settings)
    make_byte_tokenizer(chat_template=chat_template).save_pretrained(directory)
    config_path = directory / "generation_config.json"
    fields = json.loads(config_path.read_bytes()) | {"_from_model_config": False} | (generation_config or {})
    config_path.write_text(json.dumps(fields))
    return directory


def open_generation_pipeline(directory: Path, architecture, **options):
    """Return the checkpoint's `GenerationTask` and an eager decoder. `options` are those of `PipelineOptions`."""
    from exporters.models.eager_decoder import EagerDecoder
    from exporters.models.loading import load_model
    from exporters.models.pipeline_export import write_pipeline
    from exporters.pipeline.pipeline import Pipeline
    from exporters.pipeline.settings import PipelineOptions
    from exporters.spec import DECODE, ModelSpec

    spec = ModelSpec("tiny", str(directory), "identity", MODEL_CLASSES[architecture], input_count=2)
    write_pipeline(directory / "pipeline", load_model(spec), generates=True)
    task = Pipeline(directory / "pipeline", PipelineOptions(**options)).task
    return task, EagerDecoder(load_model(replace(spec, stage=DECODE)))


def generate_expected_tokens(directory, architecture, prompts, max_new_tokens):
    """Return the new tokens of transformers' greedy `generate` for each of `prompts` alone: a text or token ids."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    model = getattr(transformers, MODEL_CLASSES[architecture]).from_pretrained(directory)
    options = {"max_new_tokens": max_new_tokens, "do_sample": False, "num_beams": 1, "tokenizer": tokenizer}
    rows = []
    for prompt in prompts:
        input_ids = torch.tensor([tokenizer(prompt).input_ids if isinstance(prompt, str) else prompt])
        [sequence] = model.generate(input_ids, attention_mask=torch.ones_like(input_ids), **options)
        rows.append(sequence[1 if model.config.is_encoder_decoder else input_ids.shape[1] :].tolist())
    return rows
