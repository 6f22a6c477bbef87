"""Tiny random-weight checkpoints of many architectures."""

import copy
from pathlib import Path

BERT = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 48,
    "vocab_size": 120,
    "max_position_embeddings": 64,
}
IDS = {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
LLAMA = BERT | IDS | {"num_key_value_heads": 2, "head_dim": 8}
GPT = IDS | {"n_embd": 32, "n_layer": 2, "n_head": 4, "vocab_size": 120, "n_positions": 64}
XLM = {"emb_dim": 32, "n_layers": 2, "n_heads": 4, "vocab_size": 120, "max_position_embeddings": 64}
T5 = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4, "vocab_size": 120}
STACK = {"layers": 2, "attention_heads": 4, "ffn_dim": 48}
SEQ2SEQ = IDS | {f"{stack}_{key}": value for stack in ("encoder", "decoder") for key, value in STACK.items()}
SEQ2SEQ |= {"d_model": 32, "vocab_size": 120, "decoder_start_token_id": 2}
BART = SEQ2SEQ | {"max_position_embeddings": 64}
LAYERS = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
VIT = LAYERS | {"intermediate_size": 48, "image_size": 32, "patch_size": 8}
AUDIO = LAYERS | {"intermediate_size": 48, "conv_dim": (16, 16), "conv_stride": (5, 2), "conv_kernel": (10, 3)}
AUDIO |= {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
MOE = LLAMA | {"num_experts_per_tok": 2}
QWEN_MOE = MOE | {"num_experts": 4, "moe_intermediate_size": 24}
LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8}
ALTERNATING = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
BLOCKS = {"block_size": 4, "num_random_blocks": 2}
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [1.0, 2.0, 4.0, 8.0]}
LAYOUT = BERT | {"max_2d_position_embeddings": 1024}
TROCR = IDS | {"model_type": "trocr", "d_model": 32, "vocab_size": 120, "max_position_embeddings": 64}
TROCR |= {f"decoder_{key}": value for key, value in STACK.items()}
CAPTIONING = {"encoder": VIT | {"model_type": "vit"}, "decoder_start_token_id": 2, "pad_token_id": 1}
RESNET = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]}

ARCHITECTURES = {
    "albert": BERT | {"embedding_size": 16},
    "bert": BERT,
    "camembert": BERT,
    "deberta-v2": BERT | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 16},
    "distilbert": {"dim": 32, "n_layers": 2, "n_heads": 4, "hidden_dim": 48, "vocab_size": 120},
    "electra": BERT | {"embedding_size": 16},
    "flaubert": XLM,
    "layoutlm": BERT | {"max_2d_position_embeddings": 16},
    "lxmert": {k: v for k, v in BERT.items() if k != "num_hidden_layers"}
    | {"l_layers": 1, "x_layers": 1, "r_layers": 1, "visual_feat_dim": 16},
    "mpnet": BERT,
    "roberta": BERT,
    "squeezebert": BERT | {"embedding_size": 32},
    "xlm": XLM,
    "xlm-roberta": BERT,
    "xlnet": {"d_model": 32, "n_layer": 2, "n_head": 4, "d_head": 8, "d_inner": 48, "vocab_size": 120},
    "ctrl": GPT | {"dff": 48},
    "gpt2": GPT,
    "gpt_neox": BERT | IDS,
    "llama": LLAMA,
    "mistral": LLAMA | {"sliding_window": 12},
    "opt": {k: v for k, v in BERT.items() if k != "intermediate_size"} | {"ffn_dim": 48, "word_embed_proj_dim": 32},
    "qwen2": LLAMA,
    "bart": BART,
    "marian": BART,
    "t5": T5 | {"decoder_start_token_id": 0},
    "dinov2": LAYERS | {"image_size": 32, "patch_size": 8},
    "resnet": RESNET,
    "swin": {
        "image_size": 32,
        "patch_size": 2,
        "embed_dim": 16,
        "depths": [2, 2],
        "num_heads": [2, 4],
        "window_size": 4,
    },
    "vit": VIT,
    "wav2vec2": AUDIO,
    "whisper": SEQ2SEQ | {"num_mel_bins": 8, "max_source_positions": 20, "max_target_positions": 64},
    "mixtral": MOE | {"num_local_experts": 4},
    "qwen2_moe": QWEN_MOE | {"shared_expert_intermediate_size": 24},
    "qwen3_moe": QWEN_MOE,
    "granitemoe": MOE | {"num_local_experts": 4},
    "gpt_oss": MOE | ALTERNATING | {"num_local_experts": 4},
    "deepseek_v3": BERT
    | IDS
    | LATENT
    | {"num_key_value_heads": 4, "n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
    | {"n_group": 2, "topk_group": 1, "first_k_dense_replace": 1},
    "switch_transformers": T5
    | {"num_decoder_layers": 2, "num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1}
    | {"num_experts": 4, "expert_capacity": 3, "decoder_start_token_id": 0},
    "longformer": BERT | {"attention_window": 16, "max_position_embeddings": 130},
    "led": SEQ2SEQ
    | {"attention_window": 16, "max_encoder_position_embeddings": 64, "max_decoder_position_embeddings": 64},
    "big_bird": BERT | BLOCKS | {"max_position_embeddings": 128, "sep_token_id": 3},
    "bigbird_pegasus": BART | BLOCKS,
    "modernbert": BERT | IDS | {"local_attention": 8, "cls_token_id": 0, "sep_token_id": 2},
    "gemma2": LLAMA | ALTERNATING,
    "gemma3_text": LLAMA | ALTERNATING,
    "phi3": LLAMA | {"original_max_position_embeddings": 32, "rope_parameters": LONG_ROPE},
    "xlm-roberta-multiple-choice": BERT,
    "trocr": CAPTIONING | {"decoder": TROCR},
    "vit-gpt2": CAPTIONING | {"decoder": GPT | {"model_type": "gpt2", "add_cross_attention": True}},
    "blip": {"vision_config": VIT, "text_config": BERT | IDS | {"sep_token_id": 2}},
    "layoutlmv3": LAYOUT | {"coordinate_size": 6, "shape_size": 4, "input_size": 32, "patch_size": 8},
    "lilt": LAYOUT | {"hidden_size": 48, "channel_shrink_ratio": 2},
    "detr": {key: value for key, value in SEQ2SEQ.items() if key.startswith(("d_model", "encoder", "decoder"))}
    | {"num_queries": 5, "backbone_config": RESNET | {"model_type": "resnet", "out_features": ["stage2"]}},
}
DELTA_NET = LLAMA | {"head_dim": 32, "layer_types": ["linear_attention", "full_attention"]}
DELTA_NET |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
DELTA_NET |= {"linear_key_head_dim": 8, "linear_value_head_dim": 12}
MROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]}
MAMBA = IDS | {"hidden_size": 32, "num_hidden_layers": 2, "vocab_size": 120, "state_size": 8}
MAMBA |= {"time_step_min": 0.2, "time_step_max": 1.0}
MAMBA2_HYBRID = BERT | IDS | {"num_key_value_heads": 2, "mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 8}
HYBRID_ARCHITECTURES = {
    "qwen3_5_text": DELTA_NET | {"rope_parameters": MROPE},
    "qwen3_next": QWEN_MOE | DELTA_NET | {"shared_expert_intermediate_size": 24},
    "lfm2": BERT | IDS | {"num_key_value_heads": 2, "layer_types": ["conv", "full_attention"], "block_multiple_of": 8},
    "mamba": MAMBA,
    "mamba2": MAMBA | {"num_heads": 4, "head_dim": 16, "n_groups": 2, "chunk_size": 8},
    "jamba": BERT
    | IDS
    | {"num_key_value_heads": 2, "num_experts": 1, "num_experts_per_tok": 1, "mamba_d_state": 8}
    | {"attn_layer_period": 2, "attn_layer_offset": 1},
    "granitemoehybrid": MAMBA2_HYBRID
    | {"layer_types": ["mamba", "attention"], "num_local_experts": 0, "shared_intermediate_size": 48},
    "falcon_h1": MAMBA2_HYBRID | {"mamba_d_ssm": 64},
}
"""Decoders with convolution or recurrent state. Only the tests of generation use them."""
MODEL_TYPES = {
    "xlm-roberta-multiple-choice": "xlm-roberta",
    "trocr": "vision-encoder-decoder",
    "vit-gpt2": "vision-encoder-decoder",
}
"""transformers' `model_type` for each ARCHITECTURES key that differs from it."""
HEADS = {
    "xlm-roberta-multiple-choice": "AutoModelForMultipleChoice",
    "trocr": "AutoModelForImageTextToText",
    "vit-gpt2": "AutoModelForImageTextToText",
    "blip": "AutoModelForImageTextToText",
    "detr": "AutoModelForObjectDetection",
}
"""Auto class of each architecture that is only used with a task head."""
SPEECH_MODELS, SEQ2SEQ_MODELS = ["whisper"], ["bart", "marian", "t5"]
CAUSAL_MODELS = ["gpt2", "gpt_neox", "opt", "llama", "mistral", "qwen2", "gemma2", "gemma3_text", "phi3", "ctrl"]
CAUSAL_MODELS += ["mixtral", "qwen3_moe", "gpt_oss", "deepseek_v3", "qwen3_5_text", "lfm2", "mamba"]
GENERATORS = dict.fromkeys(CAUSAL_MODELS, "AutoModelForCausalLM") | dict.fromkeys(
    SEQ2SEQ_MODELS, "AutoModelForSeq2SeqLM"
)
GENERATORS |= dict.fromkeys(SPEECH_MODELS, "AutoModelForSpeechSeq2Seq")
"""Auto class of each architecture that supports generation."""
FIXED_SHAPE_MODELS = {"big_bird", "bigbird_pegasus", "led", "longformer", "phi3"}
"""Architectures that need one exported graph per input shape."""
LENGTH_DEPENDENT_MODELS = FIXED_SHAPE_MODELS | {"gemma2", "gemma3_text", "gpt_oss", "modernbert"}
"""Architectures whose sliding windows, sparse blocks or RoPE scaling take effect at 50 tokens but not at 7."""
WIDE_BERT = {"hidden_size": 128, "num_attention_heads": 2, "intermediate_size": 256}
WIDE_STACK = {"attention_heads": 2, "ffn_dim": 256}
WIDE = {
    "bert": WIDE_BERT,
    "gpt2": {"n_embd": 128, "n_head": 2},
    "bart": {"d_model": 128}
    | {f"{stack}_{key}": value for stack in ("encoder", "decoder") for key, value in WIDE_STACK.items()},
}
"""Config overrides for head size 64 and hidden size 128, which the fastest CUDA kernels require."""


def save_model(
    architecture: str, output_directory: Path, model_class: str = "AutoModel", seed: int = 0, **overrides
) -> Path:
    """Save a seeded random-weight checkpoint with config `overrides`, and return `output_directory`.

    Biases and norm weights get noise too: at their default zeros and ones, an export that omits them would pass.
    """
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    torch.manual_seed(seed)
    settings = (ARCHITECTURES | HYBRID_ARCHITECTURES)[architecture] | overrides
    settings = copy.deepcopy(settings)  # Constructors pop keys from nested configs.
    config = transformers.AutoConfig.for_model(MODEL_TYPES.get(architecture, architecture), **settings)
    model = getattr(transformers, HEADS.get(architecture, model_class)).from_config(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter += 0.08 * torch.randn_like(parameter)
            if name.endswith("A_log"):  # At its initial decay rates, a recurrent state keeps only the last token.
                parameter -= 4
    model.save_pretrained(output_directory)
    return output_directory
