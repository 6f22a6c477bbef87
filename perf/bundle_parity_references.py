"""Each model's responses from its own library, one row at a time, for `perf.bundle_parity`.

A response has the keys that are compared. `truncated` is None where a bundle must omit that key.
"""

from collections.abc import Sequence
from typing import Any

import soundfile
import torch
import transformers
from scipy.signal import resample_poly
from sentence_transformers import CrossEncoder, SentenceTransformer

Responses = list[dict[str, Any]]
PROMPTS = {"query": "query: ", "document": "passage: "}
MAX_NEW_TOKENS = 8
MAX_TRANSCRIPT_TOKENS = 160
"""Enough for a whole window, so that the transcripts of adjacent windows overlap."""
OVERLAP_TOKENS = 128
MAX_ANSWER_TOKENS = 30
SQUAD_WINDOW_TOKENS = 384
"""The window length that SQuAD models are trained with."""
WHISPER_WINDOW_SECONDS = 30
GREEDY = {"do_sample": False, "num_beams": 1}


def load_pipeline(task: Any, model: str, **options: Any) -> Any:
    return transformers.pipeline(task, model, device="cpu", dtype=torch.float32, **options)


def detect_truncation(tokenizer: Any, *texts: str) -> dict[str, bool | None]:
    return {"truncated": len(tokenizer(*texts, verbose=False).input_ids) > tokenizer.model_max_length or None}


def embed_texts(model: str, texts: Sequence[str], role: str = "") -> Responses:
    encoder, prompt = SentenceTransformer(model, device="cpu"), PROMPTS.get(role, "")
    return [
        {"embedding": encoder.encode(text, prompt=prompt).tolist()}
        | detect_truncation(encoder.tokenizer, prompt + text)
        for text in texts
    ]


def score_pairs(model: str, pairs: Sequence[list[str]]) -> Responses:
    encoder = CrossEncoder(model, device="cpu")
    return [{"score": encoder.predict([pair])[0]} | detect_truncation(encoder.tokenizer, *pair) for pair in pairs]


def classify_texts(model: str, texts: Sequence[str]) -> Responses:
    pipeline = load_pipeline("text-classification", model)
    return [
        _to_class_response(pipeline(text, truncation=True)) | detect_truncation(pipeline.tokenizer, text)
        for text in texts
    ]


def classify_images(model: str, paths: Sequence[str]) -> Responses:
    pipeline = load_pipeline("image-classification", model)
    return [_to_class_response(pipeline(path)) for path in paths]


def _to_class_response(predictions: Responses) -> dict[str, Any]:
    return {"label": predictions[0]["label"], "probability": predictions[0]["score"], "truncated": None}


def find_entities(model: str, texts: Sequence[str]) -> Responses:
    pipeline = load_pipeline("token-classification", model, aggregation_strategy="first", stride=OVERLAP_TOKENS)
    responses: Responses = []
    for text in texts:
        entities = [
            {"text": text[entity["start"] : entity["end"]], "label": entity["entity_group"]}
            | {key: entity[key] for key in ("start", "end", "score")}
            for entity in pipeline(text)
        ]
        responses.append({"entities": entities, "truncated": None})
    return responses


def fill_masks(model: str, texts: Sequence[str]) -> Responses:
    pipeline = load_pipeline("fill-mask", model)
    return [
        {"predictions": pipeline(text, tokenizer_kwargs={"truncation": True})}
        | detect_truncation(pipeline.tokenizer, text)
        for text in texts
    ]


@torch.no_grad()
def answer_questions(model: str, pairs: Sequence[list[str]]) -> Responses:
    """transformers has no pipeline for this task, so score every span of each of the tokenizer's windows."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    module = transformers.AutoModelForQuestionAnswering.from_pretrained(model)
    options = {"truncation": "only_second", "stride": OVERLAP_TOKENS, "return_overflowing_tokens": True}
    options["max_length"] = min(tokenizer.model_max_length, SQUAD_WINDOW_TOKENS)
    input_names, responses = tokenizer.model_input_names, []
    for question, context in pairs:
        spans = []
        for window in tokenizer(question, context, **options).encodings:
            inputs = {"input_ids": window.ids, "token_type_ids": window.type_ids}
            outputs = module(**{name: torch.tensor([inputs[name]]) for name in inputs.keys() & input_names})
            # The softmax includes the CLS token, to which the model points if the window has no answer.
            indices = [0, *(index for index, sequence in enumerate(window.sequence_ids) if sequence == 1)]
            start_probabilities = outputs.start_logits[0, indices].softmax(0).tolist()
            end_probabilities = outputs.end_logits[0, indices].softmax(0).tolist()
            for first in range(1, len(indices)):
                for last in range(first, min(first + MAX_ANSWER_TOKENS, len(indices))):
                    score = start_probabilities[first] * end_probabilities[last]
                    spans.append((score, window.offsets[indices[first]][0], window.offsets[indices[last]][1]))
        score, start, end = max(spans)
        responses.append({"answer": context[start:end], "start": start, "end": end, "score": score, "truncated": None})
    return responses


def generate_texts(model: str, texts: Sequence[str]) -> Responses:
    """T5 has relative positions, so `generate` takes a prompt of any length."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    module: Any = transformers.AutoModelForSeq2SeqLM.from_pretrained(model, dtype=torch.float32)
    responses = []
    for text in texts:
        [tokens] = module.generate(**tokenizer(text, return_tensors="pt"), max_new_tokens=MAX_NEW_TOKENS, **GREEDY)
        responses.append({"text": tokenizer.decode(tokens, skip_special_tokens=True), "truncated": None})
    return responses


def generate_replies(model: str, rows: Sequence[Any]) -> Responses:
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(model)
    module: Any = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    responses = []
    for row in rows:
        messages = [{"role": "user", "content": row}] if isinstance(row, str) else row
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        [tokens] = module.generate(**inputs, max_new_tokens=MAX_NEW_TOKENS, **GREEDY)
        text = tokenizer.decode(tokens[inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        responses.append({"text": text, "truncated": None})
    return responses


def transcribe_clips(model: str, paths: Sequence[str], max_new_tokens: int) -> Responses:
    """The pipeline needs FFmpeg to read a file and torchaudio to resample it, so it gets samples instead."""
    pipeline = load_pipeline("automatic-speech-recognition", model, chunk_length_s=WHISPER_WINDOW_SECONDS)
    responses = []
    for path in paths:
        samples, file_rate = soundfile.read(path, dtype="float32", always_2d=True)
        samples = resample_poly(samples.mean(1), pipeline.feature_extractor.sampling_rate, file_rate)
        result = pipeline(samples, generate_kwargs=GREEDY | {"max_new_tokens": max_new_tokens})
        responses.append({"text": result["text"].strip(), "truncated": None})
    return responses
