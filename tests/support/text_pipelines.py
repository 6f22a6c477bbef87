"""Tiny text checkpoints with each kind of tokenizer, and their pipelines on eager fp32."""

import json
import random
import string

from exporters.pipeline.pipeline import Pipeline
from exporters.pipeline.rows import parse_row
from exporters.pipeline.settings import PipelineOptions
from exporters.spec import ModelSpec
from tests.support.tiny_models import save_model

LETTERS = string.ascii_lowercase[:6]
SYLLABLES = [first + second for first in LETTERS for second in LETTERS[:3]]
MAX_TOKENS = 48


def make_text(word_count, seed=0):
    """Return words of one or more tokens each, with punctuation, capitals and characters outside the vocabulary."""
    rng = random.Random(seed)
    words = ["".join(rng.choices(SYLLABLES, k=rng.randint(1, 3))) for _ in range(word_count)]
    return " ".join(word + rng.choice([""] * 8 + [",", ".", " 你", "É"]) for word in words)


def make_varied_texts():
    """Return texts of unlike length. One has surrounding whitespace, and the last two exceed `MAX_TOKENS`."""
    return [make_text(1), f"  {make_text(4, 1)} \n", make_text(6, 2), make_text(40, 3), make_text(250, 4)]


def create_tokenizer(kind, **options):
    import tokenizers
    import transformers

    options = {"model_max_length": MAX_TOKENS} | options
    pieces = [*SYLLABLES, *LETTERS, ",", "."]
    if kind == "word_piece":
        tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *pieces, *(f"##{piece}" for piece in pieces)]
        return transformers.BertTokenizer(vocab={token: index for index, token in enumerate(tokens)}, **options)
    if kind == "byte_level":
        merges = [tuple(syllable) for syllable in SYLLABLES] + [("Ġ", syllable) for syllable in SYLLABLES]
        alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        tokens = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", *alphabet, *map("".join, merges)]
        vocabulary = {token: index for index, token in enumerate(tokens)}
        return transformers.RobertaTokenizer(vocab=vocabulary, merges=merges, **options)
    special_tokens = ["<unk>", "<s>", "</s>", "<cls>", "<sep>", "<pad>", "<mask>"]
    tokens = [*special_tokens, "▁", *pieces, *(f"▁{syllable}" for syllable in SYLLABLES)]
    return transformers.XLNetTokenizer(
        vocab=[(token, -1 - index / 100) for index, token in enumerate(tokens)], **options
    )


def save_text_model(directory, architecture, model_class, tokenizer, **overrides):
    """Save a checkpoint whose outputs depend strongly on its input, and return its path."""
    save_model(architecture, directory, model_class, vocab_size=len(tokenizer), initializer_range=0.2, **overrides)
    tokenizer.save_pretrained(directory)
    return str(directory)


class EagerPipeline:
    """Exports the pipeline of a checkpoint, and runs rows through it."""

    def __init__(self, model_directory, model_class, output_directory):
        from exporters.models.loading import load_model
        from exporters.models.pipeline_export import write_pipeline

        self.wrapper = load_model(ModelSpec("tiny", str(model_directory), "identity", model_class, input_count=3))
        self.directory = output_directory
        self.settings = write_pipeline(output_directory, self.wrapper, generates=False)

    def predict(self, rows, role="", batch_size=4, **options):
        pipeline = Pipeline(self.directory, PipelineOptions(**options))
        responses = pipeline.run(self.wrapper.compute_outputs, [parse_row(row, role) for row in rows], batch_size)
        return json.loads(json.dumps(responses))
