"""Compare tiny architectures with their libraries: `python -m perf.architecture_parity DIRECTORY [MODEL_TYPE ...]`.

Each gets a `--data` run on ONNX Runtime. The graph and the pipeline of an `ok` row are then bundled, and answer rows
that the parity check does not use. The expected responses share no code with that check. The exit code is 1 if an
`ok` row has a wrong response, or if too few architectures run.
"""

import argparse
import contextlib
import json
import os
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import soundfile
import torch
import transformers
from sentence_transformers import SentenceTransformer

import benchmark
from benchmark.deploy.bundle import writer
from benchmark.execution import runner
from benchmark.execution.workers.manager import WorkerManager
from exporters.steps import TORCH_PRELOAD
from perf import bundle_parity_references as references
from perf.bundle_parity import report_agreement
from perf.bundle_parity_references import Responses
from perf.common import print_verdict
from perf.parity_architectures import MODEL_CLASSES, PARITY_ARCHITECTURES, save_checkpoint
from tests.support import datasets
from tests.support.bundles import load_predictor
from tests.support.paths import NO_CONTENTION_SITE, ROOT
from tests.support.text_pipelines import make_text

MIN_RUNNING_SHARE = 0.9
GENERATION_TASKS = ("generation", "seq2seq")
RUN_OPTIONS = {"engines": ["onnxruntime"], "batch_sizes": [4], "num_threads": [1], "test_times": 1, "rounds": 1}
CORRECT, WRONG, REFUSED, NOT_RUN = "correct", "wrong", "refused by the parity check", "not run"


def write_clips(output_directory: Path) -> list[str]:
    output_directory.mkdir()
    rng, paths = np.random.default_rng(0), [str(output_directory / f"{index}.wav") for index in range(6)]
    for path, sample_count in zip(paths, (3000, 9000, 3000, 16_000, 5555, 800)):
        soundfile.write(path, rng.normal(0, 0.1, sample_count), 16_000)
    return paths


def make_rows(task: str, model_directory: Path, input_directory: Path) -> list[Any]:
    if task == "image":
        return list(map(str, datasets.write_images(input_directory, ["images"] * 6)))
    if task in ("audio", "ctc"):
        return write_clips(input_directory)
    texts = [make_text(word_count, seed=10 + word_count) for word_count in (2, 5, 1, 4, 3)]
    texts.append(f"\t{make_text(2, seed=20)}  ")
    if task in GENERATION_TASKS:  # `generate` does not truncate.
        return [text[:28] for text in texts]
    texts += [make_text(60, seed=21), make_text(450, seed=22)]
    if task in ("cross_encoder", "question_answering"):
        return [[make_text(2, seed=30 + index), text] for index, text in enumerate(texts)]
    if task == "fill_mask":
        mask = transformers.AutoTokenizer.from_pretrained(model_directory).mask_token
        return [f"{text[:6]} {mask}{text[6:]}" for text in texts]
    return texts


def classify_texts(model: str, texts: Sequence[str]) -> Responses:
    pipeline, responses = references.load_pipeline("text-classification", model), []
    problem_type, classes = pipeline.model.config.problem_type, pipeline.model.config.id2label.values()
    for text in texts:
        scores = {result["label"]: result["score"] for result in pipeline(text, truncation=True, top_k=None)}
        label = max(scores, key=lambda name: scores[name])
        response = {"score": scores[label]} if len(scores) == 1 else {"label": label, "probability": scores[label]}
        if problem_type == "regression":
            response = {"values": [scores[name] for name in classes]}
        elif problem_type == "multi_label_classification":
            response = {"labels": [name for name in classes if scores[name] > 0.5]}
        responses.append(response | references.detect_truncation(pipeline.tokenizer, text))
    return responses


def embed_texts(model: str, texts: Sequence[str]) -> Responses:
    encoder = SentenceTransformer(model, device="cpu")
    return [{"embedding": encoder.encode(text).tolist()} for text in texts]


@torch.no_grad()
def predict_next_tokens(model: str, texts: Sequence[str]) -> Responses:
    pipeline = references.load_pipeline("text-generation", model)
    encodings = (pipeline.tokenizer(text, truncation=True, return_tensors="pt") for text in texts)
    tokens = [pipeline.model(**encoding).logits[0, -1].argmax() for encoding in encodings]
    return [{"next_token": pipeline.tokenizer.decode([token], skip_special_tokens=True)} for token in tokens]


def continue_texts(model: str, texts: Sequence[str]) -> Responses:
    pipeline = references.load_pipeline("text-generation", model)
    options = references.GREEDY | {"max_new_tokens": references.MAX_NEW_TOKENS, "return_full_text": False}
    prompts = [[{"role": "user", "content": text}] if pipeline.tokenizer.chat_template else text for text in texts]
    return [{"text": pipeline(prompt, **options)[0]["generated_text"]} for prompt in prompts]


def transcribe_clips(model: str, paths: Sequence[str]) -> Responses:
    pipeline = references.load_pipeline("automatic-speech-recognition", model)
    return [pipeline(soundfile.read(path, dtype="float32")[0]) for path in paths]


def classify_clips(model: str, paths: Sequence[str]) -> Responses:
    pipeline = references.load_pipeline("audio-classification", model)
    results = [pipeline(soundfile.read(path, dtype="float32")[0])[0] for path in paths]
    return [{"label": result["label"], "probability": result["score"]} for result in results]


REFERENCE_FUNCTIONS: dict[str, Callable[..., Responses]] = {
    "classification": classify_texts,
    "cross_encoder": references.score_pairs,
    "token_classification": references.find_entities,
    "question_answering": references.answer_questions,
    "fill_mask": references.fill_masks,
    "embedding": embed_texts,
    "next_token": predict_next_tokens,
    "generation": continue_texts,
    "seq2seq": references.generate_texts,
    "image": references.classify_images,
    "audio": classify_clips,
    "ctc": transcribe_clips,
}


def write_dataset(path: Path, task: str, rows: list[Any], expected: Responses) -> None:
    """Write `rows` as JSON Lines. A classifier's labels are its library's, so its accuracy must be 1.

    A text with surrounding whitespace is omitted, because `--data` strips that from a cell. The bundle still gets it.
    """
    column_names = ["path"] if task in ("image", "audio", "ctc") else ["text"]
    column_names = ["question", "context"] if isinstance(rows[0], list) else column_names
    records = [
        dict(zip(column_names, row if isinstance(row, list) else [row]))
        | ({"label": response["label"]} if "label" in response else {})
        for row, response in zip(rows, expected)
        if isinstance(row, list) or row == row.strip()
    ]
    path.write_text("".join(f"{json.dumps(record)}\n" for record in records))


def check_architecture(model_type: str, output_directory: Path) -> str:
    """Print and return the outcome for one architecture."""
    task, directory = PARITY_ARCHITECTURES[model_type].task, output_directory / model_type
    model_directory, data_path = directory / "model", directory / "rows.jsonl"
    shutil.rmtree(directory, ignore_errors=True)
    save_checkpoint(model_type, model_directory)
    rows = make_rows(task, model_directory, directory / "inputs")
    expected = json.loads(json.dumps(REFERENCE_FUNCTIONS[task](str(model_directory), rows), default=float))
    write_dataset(data_path, task, rows, expected)
    cache_directory = str(output_directory / "cache")
    options: dict[str, Any] = {"generate": references.MAX_NEW_TOKENS} if task in GENERATION_TASKS else {}
    options |= {"model_class": MODEL_CLASSES[task]} if task == "fill_mask" else {}
    with contextlib.chdir(directory):
        results = benchmark.run(
            models=[str(model_directory)], data=str(data_path), onnx_dir=cache_directory, **RUN_OPTIONS, **options
        )
    [row] = results.itertuples()
    if row.status != "ok":
        print_verdict(model_type, f"{row.status}: {row.reason}", False)
        return REFUSED if "request pipeline" in row.reason else NOT_RUN
    if "label" in expected[0] and row.task_score != 1:
        print_verdict(model_type, f"accuracy {row.task_score} on the library's labels", False)
        return WRONG
    benchmark.recommend(directory / "csv", bundle=directory / "bundle", onnx_dir=cache_directory)
    return CORRECT if report_agreement(model_type, load_predictor(directory / "bundle")(rows), expected) else WRONG


@contextlib.contextmanager
def share_workers() -> Iterator[None]:
    """Make every run and bundle use one `WorkerManager`, so that each framework is imported once.

    No latency is used, so as in the tests, the workers report no contention and the runs have a private TMPDIR.
    """
    with contextlib.ExitStack() as stack:
        tempfile.tempdir = stack.enter_context(tempfile.TemporaryDirectory())
        python_path = os.pathsep.join(map(str, (NO_CONTENTION_SITE, ROOT)))
        stack.enter_context(mock.patch.dict(os.environ, PYTHONPATH=python_path, TMPDIR=tempfile.tempdir))
        manager = stack.enter_context(WorkerManager())
        manager.fork_servers[TORCH_PRELOAD] = manager.get_fork_server((*TORCH_PRELOAD, "tests.support.warm_exporter"))
        for module in (runner, writer):
            stack.enter_context(
                mock.patch.object(module, "WorkerManager", lambda *_, **__: contextlib.nullcontext(manager))
            )
        yield


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("model_types", nargs="*", metavar="MODEL_TYPE", help=", ".join(PARITY_ARCHITECTURES))
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    counts: Counter[str] = Counter()
    with share_workers():
        for model_type in arguments.model_types or PARITY_ARCHITECTURES:
            try:
                counts[check_architecture(model_type, arguments.directory.resolve())] += 1
            except Exception as error:  # One architecture's failure must not hide the outcomes of the others.
                print_verdict(model_type, repr(error), False)
                counts[NOT_RUN] += 1
    is_met = not counts[WRONG] and counts[CORRECT] >= MIN_RUNNING_SHARE * counts.total()
    summary = ", ".join(f"{counts[outcome]} {outcome}" for outcome in (CORRECT, WRONG, REFUSED, NOT_RUN))
    print_verdict(f"{counts.total()} architectures", summary, is_met)
    return int(not is_met)


if __name__ == "__main__":
    sys.exit(main())
