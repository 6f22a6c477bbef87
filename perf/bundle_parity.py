"""Compare fp32 bundles of pretrained models with their libraries: `python -m perf.bundle_parity DIRECTORY [NAME ...]`.

Each bundle is written by `recommend --bundle`, and runs in an environment that has only its requirements.txt.
DIRECTORY keeps the logs, the bundles and both sets of responses. The exit code is 1 unless every response agrees.
"""

import argparse
import hashlib
import json
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from perf import bundle_parity_references as references
from perf import bundle_parity_rows as inputs
from perf.common import BENCHMARK, print_verdict

TOLERANCE = 1e-4
"""The maximum absolute difference of a probability, a score or an element of an embedding."""
BENCHMARK_FLAGS = ("-e", "onnxruntime", "-p", "fp32", "-b", "4", "-s", "16", "-t", "3", "--rounds", "1")
GENERATE_FLAGS = ("--generate", str(references.MAX_NEW_TOKENS))
PREDICT_SCRIPT = """
import json, sys
from pathlib import Path

bundle_directory, calls_path, responses_path = sys.argv[1:]
sys.path.insert(0, bundle_directory)
from predict import Predictor

predictor, calls = Predictor(), json.loads(Path(calls_path).read_text())
responses = [response for rows, keywords in calls for response in predictor(rows, **keywords)]
Path(responses_path).write_text(json.dumps(responses))
"""


class ModelCase(NamedTuple):
    model: str
    make_rows: Callable[[Path], Sequence[Any]]
    compute_expected: Callable[..., list[dict[str, Any]]]
    """Takes the model, the rows and one element of `call_keywords`."""
    flags: tuple[str, ...] = ()
    call_keywords: tuple[dict[str, Any], ...] = ({},)
    """The rows are passed to the `Predictor` once with each element."""


MODEL_CASES = [
    ModelCase("sentence-transformers/all-MiniLM-L6-v2", inputs.make_texts, references.embed_texts),
    ModelCase("cross-encoder/ms-marco-MiniLM-L6-v2", inputs.make_pairs, references.score_pairs),
    ModelCase(
        "intfloat/e5-small-v2",
        inputs.make_texts,
        references.embed_texts,
        ("--prompt", *references.PROMPTS.values()),
        tuple({"role": role} for role in references.PROMPTS),
    ),
    ModelCase(
        "openai/whisper-tiny",
        inputs.synthesize_clips,
        references.transcribe_clips,
        GENERATE_FLAGS,
        ({"max_new_tokens": references.MAX_TRANSCRIPT_TOKENS},),
    ),
    ModelCase("distilbert/distilbert-base-cased-distilled-squad", inputs.make_questions, references.answer_questions),
    ModelCase(
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english", inputs.make_texts, references.classify_texts
    ),
    ModelCase("google/flan-t5-small", inputs.make_instructions, references.generate_texts, GENERATE_FLAGS),
    ModelCase("google/vit-base-patch16-224", inputs.write_images, references.classify_images),
    ModelCase("dslim/bert-base-NER", inputs.make_entity_texts, references.find_entities),
    ModelCase(
        "google-bert/bert-base-cased",
        inputs.make_masked_texts,
        references.fill_masks,
        ("--model_class", "AutoModelForMaskedLM"),
    ),
    ModelCase("HuggingFaceTB/SmolLM2-135M-Instruct", inputs.make_chats, references.generate_replies, GENERATE_FLAGS),
]
CASES_BY_NAME = {case.model.split("/")[1]: case for case in MODEL_CASES}


def run_command(command: Sequence[Any], log_path: Path) -> None:
    """Run `command` in the directory of `log_path`. Raise `RuntimeError` if it fails."""
    with log_path.open("w") as log:
        process = subprocess.run(list(map(str, command)), cwd=log_path.parent, stdout=log, stderr=subprocess.STDOUT)
    if process.returncode:
        raise RuntimeError(f"exit code {process.returncode}, see {log_path}")


def write_bundle(case: ModelCase, directory: Path) -> Path:
    shutil.rmtree(directory / "csv", ignore_errors=True)
    command = [sys.executable, *BENCHMARK]
    flags = ["-m", case.model, *BENCHMARK_FLAGS, *case.flags]
    run_command([*command, *flags], directory / "benchmark.log")
    run_command([*command, "recommend", "csv", "--bundle", "bundle"], directory / "recommend.log")
    return directory / "bundle"


def create_environment(requirements_path: Path, parent_directory: Path) -> Path:
    """Return the Python of an environment with only those requirements. Equal requirements share an environment."""
    directory = parent_directory / hashlib.sha256(requirements_path.read_bytes()).hexdigest()[:12]
    python, uv = directory / "venv/bin/python", shutil.which("uv") or Path(sys.executable).with_name("uv")
    directory.mkdir(parents=True, exist_ok=True)
    if not python.exists():
        run_command([uv, "venv", "--no-project", "--python", sys.executable, "venv"], directory / "venv.log")
    run_command([uv, "pip", "install", "--python", python, "-r", requirements_path], directory / "install.log")
    return python


def iterate_differences(actual: Any, expected: Any, path: str = "response") -> Iterator[tuple[str, float]]:
    """Yield the path and the absolute difference of each value in `expected`: infinity if it is not numeric."""
    if isinstance(expected, dict) and isinstance(actual, dict):
        for key, value in expected.items():
            yield from iterate_differences(actual.get(key), value, f"{path}.{key}")
    elif isinstance(expected, list) and isinstance(actual, list) and len(actual) == len(expected):
        for index, values in enumerate(zip(actual, expected)):
            yield from iterate_differences(*values, f"{path}[{index}]")
    elif isinstance(expected, float) and isinstance(actual, float):
        yield path, abs(actual - expected)
    elif actual != expected:
        yield f"{path} is {actual!r:.200}, expected {expected!r:.200}", float("inf")


def report_agreement(name: str, responses: list[Any], expected_responses: list[Any]) -> bool:
    mismatches, max_difference = [], 0.0
    for index, (actual, expected) in enumerate(zip(responses, expected_responses, strict=True)):
        differences = list(iterate_differences(actual, expected))
        failures = [(path, difference) for path, difference in differences if not difference <= TOLERANCE]
        mismatches += [f"      row {index}: {path} ({difference:.2g})" for path, difference in failures[:1]]
        max_difference = max([max_difference, *(difference for _, difference in differences)])
    summary = f"{len(responses) - len(mismatches)} of {len(responses)} agree, max difference {max_difference:.1g}"
    print_verdict(name, "\n".join([summary, *mismatches]), not mismatches)
    return not mismatches


def load_expected(case: ModelCase, rows: Sequence[Any], directory: Path, reuse: bool) -> list[Any]:
    """Return the library's responses. With `reuse`, read those that an earlier run stored in `directory`."""
    path = directory / "expected.json"
    if not (reuse and path.is_file()):
        calls = (case.compute_expected(case.model, rows, **keywords) for keywords in case.call_keywords)
        path.write_text(json.dumps([response for responses in calls for response in responses], default=float))
    return json.loads(path.read_bytes())


def make_rows(case: ModelCase, input_directory: Path, clip_directory: Path | None) -> Sequence[Any]:
    input_directory.mkdir(parents=True, exist_ok=True)
    if clip_directory and case.make_rows is inputs.synthesize_clips:
        return inputs.find_clips(clip_directory.resolve())
    return case.make_rows(input_directory)


def check_model(name: str, arguments: argparse.Namespace) -> bool:
    case, directory = CASES_BY_NAME[name], arguments.directory.resolve() / name
    rows = make_rows(case, directory / "inputs", arguments.clips)
    (directory / "calls.json").write_text(json.dumps([(rows, keywords) for keywords in case.call_keywords]))
    bundle = write_bundle(case, directory)
    python = create_environment(bundle / "requirements.txt", directory.parent / "environments")
    run_command([python, "-I", "-c", PREDICT_SCRIPT, bundle, "calls.json", "actual.json"], directory / "predict.log")
    responses = json.loads((directory / "actual.json").read_bytes())
    return report_agreement(name, responses, load_expected(case, rows, directory, arguments.reuse_expected))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"by default all: {', '.join(CASES_BY_NAME)}")
    parser.add_argument("--clips", type=Path, help="a directory of speech; by default espeak-ng synthesizes it")
    parser.add_argument("--reuse_expected", action="store_true", help="keep the library's responses of an earlier run")
    arguments = parser.parse_intermixed_args()
    if unknown_names := set(arguments.names) - set(CASES_BY_NAME):
        parser.error(f"unknown names {sorted(unknown_names)}; expected any of {', '.join(CASES_BY_NAME)}")
    failure_count = 0
    for name in arguments.names or CASES_BY_NAME:
        try:
            failure_count += not check_model(name, arguments)
        except RuntimeError as error:
            print_verdict(name, str(error), False)
            failure_count += 1
    return int(failure_count > 0)


if __name__ == "__main__":
    sys.exit(main())
