"""Runs the model in this directory. It depends only on the packages in requirements.txt.

    python predict.py TEXT...             print one result line per text, image file or audio file
    python predict.py --pairs TEXT...     pair the first text with each of the others; automatic for a reranker
    python predict.py QUESTION CONTEXT    answer a question
    python predict.py < texts.txt         read one text per line; a tab separates a pair, if the model takes pairs

In Python, `Predictor()(rows)` returns one dictionary per row, and `Predictor().submit(row)` a future of one.
bundle.json has the settings and the benchmark results.
"""

import argparse
import copy
import functools
import importlib
import json
import os
import sys
import threading
import types
import uuid
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Self

import numpy as np

BUNDLE_DIRECTORY = Path(__file__).resolve().parent
PACKAGE_NAME = f"_bundle_{uuid.uuid4().hex}"
"""The parent package of this bundle's modules. It is unique, so that several bundles can share a process."""
PAIR_TASKS = ("score", "question_answering")
OPTIONAL_PAIR_TASKS = ("classification", "multi_label", "regression")
TRUNCATION_WARNING = "rows[{}] is longer than the model's input, and was truncated"
CONTROL_ESCAPES = str.maketrans({"\n": "\\n", "\r": "\\r", "\t": "\\t"})
BATCHER_ERROR_NAMES = ("QueueFullError", "BatcherClosedError", "DeadInstanceError")
Arrays = dict[str, Any]

os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1")
if _hub_constants := sys.modules.get("huggingface_hub.constants"):  # It has already read the variable.
    vars(_hub_constants)["HF_HUB_DISABLE_TELEMETRY"] = True
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")


class Predictor:
    """The bundle's model, from rows to results. It is thread-safe.

    A row is a text, a pair of texts, the path of an image or audio file, or a list of chat messages.
    """

    def __init__(self, threads: int | None = None, *, instances: int | None = None, max_queue_size: int = 1024) -> None:
        """`threads`, which is for each instance, and `instances` override the measured counts."""
        for name, count in (("threads", threads or None), ("instances", instances)):
            if count is not None and (not isinstance(count, int) or count < 1):
                raise ValueError(f"{name} is {count!r}: expected an integer of at least 1")
        self.settings = json.loads((BUNDLE_DIRECTORY / "bundle.json").read_bytes())
        for name, value in self.settings["environment"].items():
            os.environ.setdefault(name, value)
        options = _import_pipeline_module("settings").PipelineOptions(**self.settings["model"]["options"])
        options = options._replace(prompts=tuple(options.prompts))
        self.pipeline = _import_pipeline_module("pipeline").Pipeline(BUNDLE_DIRECTORY / "preprocessor", options)
        self.task_name = self.pipeline.settings["task"]
        self._is_generation = self.task_name == "generation"
        batching, options_class = self.settings["batching"], _import_pipeline_module("batcher").BatcherOptions
        self._batcher_options, self._list_limits = (
            options_class(self.settings["batch_size"], batching[name], batching["is_packed"], max_queue_size)
            for name in ("max_tokens", "list_max_tokens")
        )
        self._batcher: Any = None
        self._batcher_lock, self._is_closed = threading.Lock(), False
        core_count = os.cpu_count() or 1
        threads = threads or min(self.settings["engine"]["threads"], core_count)
        if instances is None:  # A host with fewer cores than the measured one gets proportionally fewer.
            instances = self.settings["instances"]
            instances = max(1, min(instances, instances * core_count // self.settings["built_for"]["cores"]))
        self._sessions = [self._load_session(threads) for _ in range(instances)]
        if max_draft_length := self.settings.get("speculative_tokens"):
            self.pipeline.task.enable_speculation(self._get_sessions()[0], max_draft_length, _load_example()[0])

    def __call__(
        self,
        rows: Iterable[Any],
        max_new_tokens: int | None = None,
        *,
        raw: bool = False,
        role: str = "",
        **sampling: Any,
    ) -> list[dict[str, Any]]:
        """Return one result per row, in the order of `rows`.

        `raw` passes a text to a chat model as it is, instead of as a user message. `role`, which is "query" or
        "document", selects an embedding model's prompt. Generation is greedy unless `sampling` has `temperature`,
        optionally with `top_p`, `top_k` and `seed`. A row that the model cannot take raises `ValueError`.
        """
        if isinstance(rows, (str, bytes, os.PathLike)):
            raise TypeError(f"rows must be a list, not a {type(rows).__name__}: wrap a single row in a list")
        requests, decoding = _parse_rows(rows, role, raw), self._get_decoding(max_new_tokens, sampling)
        encoded_requests = self.pipeline.preprocess(requests, decoding)
        return self.pipeline.run_encoded(self._get_sessions(), encoded_requests, self._list_limits, decoding)

    def submit(
        self, row: Any, max_new_tokens: int | None = None, *, raw: bool = False, role: str = "", **sampling: Any
    ) -> Future[dict[str, Any]]:
        """Queue `row` for the dynamic batcher, and return the future of its result. The keywords are those of a call.

        Raise `QueueFullError`, which is a `queue.Full`, if `max_queue_size` rows are waiting. The future raises
        `ValueError` if the model cannot take `row`.
        """
        decoding, batcher = self._get_decoding(max_new_tokens, sampling), self._get_batcher()
        try:
            request = _import_pipeline_module("rows").parse_row(row, role, raw)
        except _import_pipeline_module("request").RequestError as error:
            future: Future[dict[str, Any]] = Future()
            future.set_exception(type(error)(f"the row {error.cause}"))
            return future
        if decoding:
            return batcher.submit(request, decoding.max_new_tokens, decoding.sampling)
        return batcher.submit(request)

    def stream(
        self, row: Any, max_new_tokens: int | None = None, *, raw: bool = False, **sampling: Any
    ) -> Iterator[str]:
        """Yield the text for `row` as it is generated. Warn if the prompt is truncated."""
        decoding = self._get_decoding(max_new_tokens, sampling, is_required=True)
        [request] = _parse_rows([row], "", raw)
        if self.pipeline.preprocess([request], decoding)[0].truncated:
            warnings.warn(TRUNCATION_WARNING.format(0), stacklevel=2)
        return self.pipeline.task.stream(self._get_sessions()[0], request, decoding.max_new_tokens, decoding.sampling)

    def close(self, cancel_pending: bool = False) -> None:
        """Make `submit` raise, and wait for the submitted rows. With `cancel_pending`, cancel those that are queued."""
        with self._batcher_lock:
            self._is_closed = True
        if self._batcher:
            self._batcher.close(cancel_pending)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *_: object) -> None:
        self.close(cancel_pending=exception_type is not None)

    def _load_session(self, threads: int) -> Any:
        runtime = _import_bundle_module("runtime")
        load = runtime.load_generator if self._is_generation else runtime.load
        output_names = self.settings["model"].get("outputs", self.settings["engine"]["outputs"])
        session = load(BUNDLE_DIRECTORY, self.settings["engine"] | {"threads": threads, "outputs": output_names})
        self._check_outputs(session)
        return session if self._is_generation else _LockedSession(session)

    def _get_sessions(self) -> list[Any]:
        """Return each instance's session, the idle ones first.

        A copy of a decoder shares the weights and allocates its own KV cache, so no call waits for another.
        """
        if self._is_generation:
            return list(map(copy.copy, self._sessions))
        return sorted(self._sessions, key=lambda session: session.lock.locked())

    def _get_batcher(self) -> Any:
        """Start the batcher's threads on first use, so that a program that never calls `submit` has none."""
        with self._batcher_lock:
            if self._is_closed:
                raise _import_pipeline_module("batcher").BatcherClosedError("the Predictor is closed")
            if self._batcher is None:
                batcher_class = _import_pipeline_module("batcher").DynamicBatcher
                self._batcher = batcher_class(self.pipeline, self._get_sessions(), self._batcher_options)
            return self._batcher

    def _get_decoding(self, max_new_tokens: int | None, sampling: dict[str, Any], is_required: bool = False) -> Any:
        """Return the `DecodingOptions` of one call, or None for a forward pass."""
        if not (self._is_generation or is_required or sampling) and max_new_tokens is None:
            return None
        module = _import_pipeline_module("sampling")
        options = module.SamplingOptions(**{name: value for name, value in sampling.items() if value is not None})
        if not self._is_generation:
            raise ValueError(
                "streaming, sampling and max_new_tokens need a bundle measured with --generate, "
                f"and this bundle's task is {self.task_name}"
            )
        if max_new_tokens is None:  # A recording is transcribed in full, whatever number of tokens was timed.
            task = self.pipeline.task
            max_new_tokens = task.task_settings["max_positions"] if task.is_speech else self.settings["new_tokens"]
        return module.DecodingOptions(max_new_tokens, options)

    def _check_outputs(self, session: Any) -> None:
        """Run the stored example, and raise `RuntimeError` if an output's relative error exceeds the tolerance."""
        inputs, expected = _load_example()
        if self._is_generation:
            decoding, start_token = _import_pipeline_module("decoding"), self.settings["model"]["start_token"]
            outputs = {"logits": decoding.compute_check_logits(copy.copy(session), inputs, start_token)}
        else:
            outputs = session(inputs)
        for name, values in expected.items():
            difference = outputs[name].ravel()[: len(values)].astype(np.float64) - values
            error = np.linalg.norm(difference) / (np.linalg.norm(values) or 1)
            if not error <= self.settings["tolerance"]:
                built_for = self.settings["built_for"]["gpu"] or self.settings["built_for"]["cpu"]
                raise RuntimeError(
                    f'output "{name}" has relative error {error:.2g} (tolerance {self.settings["tolerance"]:g}) '
                    f"on this machine; the bundle was built for {built_for}"
                )


class _LockedSession:
    """A session that `submit` and calls from any thread share, one batch at a time."""

    def __init__(self, session: Callable[[Arrays], Arrays]) -> None:
        self.session, self.lock = session, threading.Lock()

    def __call__(self, inputs: Arrays) -> Arrays:
        with self.lock:
            return self.session(inputs)


def __getattr__(name: str) -> Any:
    """Export the batcher's exceptions, as in `from predict import QueueFullError`."""
    if name not in BATCHER_ERROR_NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_import_pipeline_module("batcher"), name)


def _load_example() -> tuple[Arrays, Arrays]:
    """Return the stored example's inputs and expected outputs."""
    with np.load(BUNDLE_DIRECTORY / "check.npz") as check_data:
        inputs = {name: check_data[name] for name in check_data if not name.startswith("output/")}
        return inputs, {name.removeprefix("output/"): check_data[name] for name in check_data if name not in inputs}


@functools.cache
def _import_bundle_module(name: str) -> Any:
    """Import the module `name` from the bundle directory, regardless of `sys.path` and of other modules' names."""
    package = types.ModuleType(PACKAGE_NAME)
    package.__path__ = [str(BUNDLE_DIRECTORY)]
    sys.modules.setdefault(PACKAGE_NAME, package)
    return importlib.import_module(f"{PACKAGE_NAME}.{name}")


def _import_pipeline_module(name: str) -> Any:
    return _import_bundle_module(f"request_pipeline.{name}")


def _parse_rows(rows: Iterable[Any], role: str, raw: bool) -> list[Any]:
    parse_row, error_class = _import_pipeline_module("rows").parse_row, _import_pipeline_module("request").RequestError
    requests = []
    for index, row in enumerate(rows):
        try:
            requests.append(parse_row(row, role, raw))
        except error_class as error:
            raise error_class(error.cause, index) from None
    return requests


def _create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("texts", nargs="*", metavar="TEXT")
    parser.add_argument("--pairs", action=argparse.BooleanOptionalAction, help="whether the texts form pairs")
    parser.add_argument("--role", choices=("query", "document"), default="", help="select an embedding model's prompt")
    parser.add_argument("--json", action="store_true", help="print a JSON object for each row")
    group = parser.add_argument_group("generation")
    group.add_argument("--raw", action="store_true", help="pass each text as it is, without the chat template")
    group.add_argument("--max_new_tokens", type=int, metavar="N", help="maximum number of tokens to generate")
    group.add_argument("--temperature", type=float, metavar="T", help="sample at this temperature (default: greedy)")
    group.add_argument("--top_p", type=float, metavar="P", help="sample from the top tokens of total probability P")
    group.add_argument("--top_k", type=int, metavar="K", help="sample from the K most probable tokens")
    group.add_argument("--seed", type=int, metavar="N", help="the seed for sampling")
    return parser


def _read_rows(arguments: argparse.Namespace, predictor: Predictor) -> list[Any]:
    """Return the rows in the arguments, or else one row for each line of standard input, blank lines included."""
    texts, as_pairs = arguments.texts, arguments.pairs
    if as_pairs is None:
        pair_tasks = PAIR_TASKS if texts else PAIR_TASKS + OPTIONAL_PAIR_TASKS
        as_pairs = predictor.pipeline.settings["modality"] == "text" and predictor.task_name in pair_tasks
    if texts:
        return [(texts[0], text) for text in texts[1:]] if as_pairs and len(texts) > 1 else texts
    lines = (line.rstrip("\r\n") for line in sys.stdin)
    return [tuple(line.split("\t", 1)) if as_pairs and "\t" in line else line for line in lines]


def _format_value(value: Any) -> str:
    if isinstance(value, str):
        return value.translate(CONTROL_ESCAPES)
    return f"{value:.4f}" if isinstance(value, float) else json.dumps(value, ensure_ascii=False)


def _print_results(arguments: argparse.Namespace, predictor: Predictor) -> None:
    rows = _read_rows(arguments, predictor)
    keywords = ("raw", "max_new_tokens", "temperature", "top_p", "top_k", "seed")
    options = {name: value for name in keywords if (value := getattr(arguments, name)) is not None}
    if predictor.task_name == "generation" and len(rows) == 1 and not arguments.json:
        for text in predictor.stream(rows[0], **options):
            print(text if arguments.texts else _format_value(text), end="", flush=True)
        print()
        return
    for index, result in enumerate(predictor(rows, role=arguments.role, **options)):
        if arguments.json:
            print(json.dumps(result, ensure_ascii=False))
            continue
        if result.pop("truncated", False):
            print(f"warning: {TRUNCATION_WARNING.format(index)}", file=sys.stderr)
        print("\t".join(map(_format_value, result.values())))


def main() -> int:
    arguments = _create_parser().parse_intermixed_args()
    warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
    try:
        _print_results(arguments, Predictor(instances=1 if len(arguments.texts) == 1 else None))
    except (OSError, ValueError, RuntimeError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
