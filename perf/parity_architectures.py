"""The tiny seeded checkpoints of perf/architecture_parity.py."""

import copy
import json
import string
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from tests.support.generative_models import CHAT_TEMPLATE, make_byte_tokenizer
from tests.support.text_pipelines import MAX_TOKENS, create_tokenizer
from tests.support.tiny_models import ARCHITECTURES, AUDIO, BART, BERT, GPT, IDS, LLAMA, T5, VIT

MODEL_CLASSES = {
    "classification": "AutoModelForSequenceClassification",
    "cross_encoder": "AutoModelForSequenceClassification",
    "token_classification": "AutoModelForTokenClassification",
    "question_answering": "AutoModelForQuestionAnswering",
    "fill_mask": "AutoModelForMaskedLM",
    "embedding": "AutoModel",
    "next_token": "AutoModelForCausalLM",
    "generation": "AutoModelForCausalLM",
    "seq2seq": "AutoModelForSeq2SeqLM",
    "image": "AutoModelForImageClassification",
    "audio": "AutoModelForAudioClassification",
    "ctc": "AutoModelForCTC",
}
WINDOWED_TASKS = ("token_classification", "question_answering")
WINDOW_TOKENS = 512
TAGS = ("O", "B-PER", "I-PER", "B-LOC", "I-LOC")
CLASSES = ("negative", "neutral", "positive")
SMALL_EMBEDDING = BERT | {"embedding_size": 16}
WINDOWED = LLAMA | {"sliding_window": 12}
CROPPED = {"size": {"height": 36, "width": 36}, "crop_size": {"height": 32, "width": 32}, "do_center_crop": True}
RESIZED = {"size": {"height": 32, "width": 32}}
SPEECH = AUDIO | {"conv_stride": (20, 8), "conv_kernel": (40, 8)}


class Architecture(NamedTuple):
    task: str
    """A key of `MODEL_CLASSES`."""
    config: dict[str, Any]
    preprocessor: Any = "word_piece"
    """The kind of tokenizer, or the settings of the image processor."""
    pooling_mode: str = "mean"


def _make_architecture(name: str, task: str, preprocessor: Any = "word_piece", **overrides: Any) -> dict[str, Any]:
    return {name: Architecture(task, ARCHITECTURES[name] | overrides, preprocessor)}


PARITY_ARCHITECTURES: dict[str, Architecture] = {
    **_make_architecture("albert", "classification"),
    **_make_architecture("deberta-v2", "classification", problem_type="multi_label_classification"),
    **_make_architecture("mpnet", "classification", "byte_level", problem_type="regression"),
    **_make_architecture("bart", "classification", "byte_level"),
    **_make_architecture("gpt_neox", "classification", "bytes"),
    **_make_architecture("xlm", "classification"),
    "bloom": Architecture("classification", IDS | {"hidden_size": 32, "n_layer": 2, "n_head": 4}, "bytes"),
    "gemma": Architecture("classification", LLAMA | {"num_labels": 1}, "bytes"),
    "roformer": Architecture("classification", BERT),
    **_make_architecture("xlm-roberta", "cross_encoder", "byte_level", num_labels=1),
    **_make_architecture("electra", "cross_encoder", num_labels=1),
    **_make_architecture("roberta", "token_classification", "byte_level"),
    **_make_architecture("modernbert", "token_classification", "byte_level"),
    "deberta": Architecture("token_classification", BERT, "unigram"),
    "megatron-bert": Architecture("token_classification", BERT),
    **_make_architecture("camembert", "question_answering", "byte_level"),
    **_make_architecture("squeezebert", "question_answering"),
    "ernie": Architecture("question_answering", BERT),
    "convbert": Architecture("question_answering", SMALL_EMBEDDING),
    "data2vec-text": Architecture("fill_mask", BERT, "byte_level"),
    "rembert": Architecture("fill_mask", BERT | {"input_embedding_size": 16, "output_embedding_size": 16}),
    "mobilebert": Architecture("fill_mask", SMALL_EMBEDDING | {"intra_bottleneck_size": 16}),
    "nomic_bert": Architecture("embedding", BERT),
    "roberta-prelayernorm": Architecture("embedding", BERT, "byte_level", "cls"),
    "eurobert": Architecture("embedding", LLAMA | {"mask_token_id": 4}, "byte_level", "max"),
    "mistral": Architecture("embedding", WINDOWED, "chat", "lasttoken"),
    **_make_architecture("opt", "next_token", "bytes"),
    "gptj": Architecture("next_token", GPT | {"rotary_dim": 4}, "bytes"),
    **_make_architecture("gemma3_text", "generation", "chat"),
    **_make_architecture("mixtral", "generation", "bytes", sliding_window=12),
    "olmo2": Architecture("generation", LLAMA, "chat"),
    "starcoder2": Architecture("generation", WINDOWED, "bytes"),
    "cohere2": Architecture("generation", WINDOWED, "chat"),
    "phi": Architecture("generation", LLAMA, "bytes"),
    "granite": Architecture("generation", LLAMA | {"logits_scaling": 4.0, "attention_multiplier": 0.2}, "chat"),
    "pegasus": Architecture("seq2seq", BART, "byte_level"),
    "mt5": Architecture("seq2seq", T5 | {"decoder_start_token_id": 1, "num_decoder_layers": 2}, "byte_level"),
    **_make_architecture("swin", "image", RESIZED),
    "deit": Architecture("image", VIT | {"architectures": ["DeiTForImageClassificationWithTeacher"]}, CROPPED),
    "convnext": Architecture(
        "image",
        {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1], "image_size": 32},
        {"size": {"shortest_edge": 32}},
    ),
    "beit": Architecture("image", VIT, RESIZED | {"do_center_crop": False}),
    "hubert": Architecture("ctc", SPEECH, "letters"),
    "unispeech": Architecture("ctc", SPEECH, "letters"),
    "wavlm": Architecture("audio", SPEECH | {"classifier_proj_size": 16}, None),
}


def save_checkpoint(model_type: str, output_directory: Path) -> None:
    architecture = PARITY_ARCHITECTURES[model_type]
    output_directory.mkdir(parents=True)
    settings = copy.deepcopy(architecture.config) | {"initializer_range": 0.2, "init_std": 0.2}
    if architecture.task in WINDOWED_TASKS:
        settings["max_position_embeddings"] = WINDOW_TOKENS + 2
    if "num_labels" not in settings and architecture.task != "question_answering":
        settings["id2label"] = dict(enumerate(TAGS if architecture.task == "token_classification" else CLASSES))
    settings |= _save_preprocessor(model_type, output_directory)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **settings)
    model = getattr(transformers, MODEL_CLASSES[architecture.task]).from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.08 * torch.randn_like(parameter) * parameter.requires_grad
    model.save_pretrained(output_directory)
    if architecture.task in ("embedding", "cross_encoder"):
        _save_sentence_model(architecture, output_directory)


def _save_preprocessor(model_type: str, output_directory: Path) -> dict[str, Any]:
    """Save the tokenizer or processor, and return the config settings that must agree with it."""
    task, _, kind, _ = PARITY_ARCHITECTURES[model_type]
    if task == "image":
        from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES

        settings = kind | {"image_processor_type": IMAGE_PROCESSOR_MAPPING_NAMES[model_type]["torchvision"]}
        (output_directory / "preprocessor_config.json").write_text(json.dumps(settings))
        return {}
    if task in ("audio", "ctc"):
        transformers.Wav2Vec2FeatureExtractor().save_pretrained(output_directory)
    if kind is None:
        return {}
    if kind == "letters":
        letters = ["<pad>", "<s>", "</s>", "<unk>", "|", *string.ascii_uppercase]
        vocabulary_path = output_directory / "vocab.json"
        vocabulary_path.write_text(json.dumps({letter: index for index, letter in enumerate(letters)}))
        tokenizer = transformers.Wav2Vec2CTCTokenizer(str(vocabulary_path))
    elif kind in ("bytes", "chat"):
        tokenizer = make_byte_tokenizer(chat_template=CHAT_TEMPLATE if kind == "chat" else None, model_max_length=64)
    else:
        max_length = WINDOW_TOKENS if task in WINDOWED_TASKS else MAX_TOKENS
        # The library pads a text's last window. On the left, that would shift its absolute positions.
        tokenizer = create_tokenizer(kind, model_max_length=max_length, padding_side="right")
    tokenizer.save_pretrained(output_directory)
    token_ids = {name: getattr(tokenizer, name) for name in IDS}
    return {"vocab_size": len(tokenizer)} | {name: value for name, value in token_ids.items() if value is not None}


def _save_sentence_model(architecture: Architecture, directory: Path) -> None:
    from sentence_transformers import CrossEncoder, SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Pooling, Transformer

    model: Any
    if architecture.task == "cross_encoder":
        model = CrossEncoder(str(directory), device="cpu", local_files_only=True)
    else:
        modules = [Transformer(str(directory)), Pooling(BERT["hidden_size"], architecture.pooling_mode)]
        model = SentenceTransformer(modules=modules, prompts={"query": "ab: "}, default_prompt_name="query")
    model.save(str(directory), create_model_card=False)
