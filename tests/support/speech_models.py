"""A tiny multilingual Whisper checkpoint, with its tokenizer and feature extractor."""

from tests.support.generative_models import save_generative_model

CONTROL_TOKENS = [
    "endoftext",
    "startoftranscript",
    "en",
    "de",
    "translate",
    "transcribe",
    "startofprev",
    "notimestamps",
]
END, START, ENGLISH, GERMAN, TRANSLATE, TRANSCRIBE, _, NO_TIMESTAMPS = range(256, 256 + len(CONTROL_TOKENS))
SAMPLING_RATE = 16_000
GENERATION_CONFIG = {
    "is_multilingual": True,
    "lang_to_id": {"<|en|>": ENGLISH, "<|de|>": GERMAN},
    "task_to_id": {"translate": TRANSLATE, "transcribe": TRANSCRIBE},
    "forced_decoder_ids": [[1, None], [2, TRANSCRIBE]],
    "no_timestamps_token_id": NO_TIMESTAMPS,
    "suppress_tokens": [*range(94, 256), *range(START, NO_TIMESTAMPS + 1)],
    "begin_suppress_tokens": [*range(60), END],
}


def save_whisper(directory, **generation_config):
    """Save a model whose window is 1 s."""
    import tokenizers
    import transformers

    token_ids = {"decoder_start_token_id": START, "bos_token_id": END, "eos_token_id": END, "pad_token_id": END}
    generation_config = GENERATION_CONFIG | generation_config
    save_generative_model("whisper", directory, generation_config, vocab_size=NO_TIMESTAMPS + 1, **token_ids)
    control_tokens = [f"<|{name}|>" for name in CONTROL_TOKENS]
    tokens = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *control_tokens]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = transformers.WhisperTokenizer(vocabulary, [], extra_special_tokens=control_tokens[1:])
    tokenizer.save_pretrained(directory)
    transformers.WhisperFeatureExtractor(feature_size=8, chunk_length=1, hop_length=400).save_pretrained(directory)
    return directory
