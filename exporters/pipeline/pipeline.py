"""`Pipeline`: the path from a request to its response."""

import json
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, get_args

from .batch_limits import BatchLimits, group_windows
from .collation import collate_windows, split_batch_outputs
from .request import Arrays, EncodedRequest, Request, RequestError, Response, TextRole, Window
from .sampling import DecodingOptions
from .settings import SETTINGS_FILENAME, PipelineOptions, PipelineSettings
from .tasks.registry import create_task
from .text_encoder import get_window_length

DEFAULT_OPTIONS = PipelineOptions()


class BatchResult(NamedTuple):
    window_outputs: list[Arrays]
    collate_seconds: float
    model_seconds: float


class Pipeline:
    """The preprocessing and postprocessing that `directory` describes. Its methods are thread-safe."""

    def __init__(self, directory: Path, options: PipelineOptions = DEFAULT_OPTIONS) -> None:
        self.directory, self.options = directory, options
        self.settings: PipelineSettings = json.loads((directory / SETTINGS_FILENAME).read_bytes())
        self.task = create_task(directory, self.settings, options)

    @property
    def requires_equal_lengths(self) -> bool:
        """Whether padding changes the model's result, so that only windows of equal length may share a batch."""
        return not self.settings["allows_padding"]

    @property
    def max_length(self) -> int:
        """The maximum `Window.length` of a text model; 0 for another modality."""
        if self.settings["modality"] != "text":
            return 0
        return max(get_window_length(self.settings, self.options, role) for role in get_args(TextRole))

    def encode_request(self, request: Request, decoding: DecodingOptions | None = None) -> EncodedRequest:
        task: Any = self.task
        return task.preprocess(request, decoding.max_new_tokens) if decoding else task.preprocess(request)

    def preprocess(self, requests: Iterable[Request], decoding: DecodingOptions | None = None) -> list[EncodedRequest]:
        """Raise `RequestError`, with the request's index, if the model cannot take one of `requests`."""
        encoded_requests = []
        for index, request in enumerate(requests):
            try:
                encoded_requests.append(self.encode_request(request, decoding))
            except RequestError as error:
                raise RequestError(error.cause, index) from error.__cause__
        return encoded_requests

    def collate(self, windows: Sequence[Window], row_count: int = 0, length: int = 0) -> Arrays:
        """Return one batch, padded to `length` and `row_count`. The graph's fixed sizes override both."""
        row_count, length = self.options.fixed_batch_size or row_count, self.options.fixed_length or length
        is_padded = any(window.length != (length or windows[0].length) for window in windows)
        if is_padded and self.requires_equal_lengths:
            raise ValueError("padding changes this model's result, so a batch must have rows of one length")
        return collate_windows(self.settings, windows, row_count, length)

    def split_outputs(self, outputs: Arrays, windows: Sequence[Window], inputs: Arrays) -> list[Arrays]:
        """Return each window's outputs, with no batch axis and no padding. They are views of `outputs`."""
        return split_batch_outputs(self.settings, outputs, windows, inputs)

    def postprocess(self, encoded: EncodedRequest, window_outputs: list[Arrays]) -> Response:
        response = self.task.postprocess(encoded, window_outputs)
        return response | {"truncated": True} if encoded.truncated else response

    def run_batch(self, session: Any, windows: Sequence[Window], decoding: DecodingOptions | None) -> BatchResult:
        """Run one batch. `session` maps Arrays to Arrays, or with `decoding` it is a `CachedDecoder`."""
        start_time = time.perf_counter()
        if decoding:
            task: Any = self.task
            requests = [EncodedRequest([window]) for window in windows]
            token_count, sampling = decoding.max_new_tokens, decoding.sampling
            results = task.generate_token_ids(session, requests, token_count, len(windows), sampling)
            return BatchResult([outputs for [outputs] in results], 0.0, time.perf_counter() - start_time)
        inputs = self.collate(windows)
        call_time = time.perf_counter()
        outputs = session(inputs)
        model_seconds = time.perf_counter() - call_time
        return BatchResult(self.split_outputs(outputs, windows, inputs), call_time - start_time, model_seconds)

    def run(self, session: Callable[[Arrays], Arrays], requests: Iterable[Request], batch_size: int) -> list[Response]:
        """Return one response per request, in order. `session` gets at most `batch_size` windows per call."""
        return self.run_encoded([session], self.preprocess(requests), BatchLimits(batch_size))

    def run_encoded(
        self,
        sessions: Sequence[Any],
        encoded_requests: Sequence[EncodedRequest],
        limits: BatchLimits,
        decoding: DecodingOptions | None = None,
    ) -> list[Response]:
        """Return one response per request, from batches sorted by length, which all `sessions` run concurrently.

        The first session runs in the calling thread. A request's outputs are released once its last window has run.
        """
        windows = [window for encoded in encoded_requests for window in encoded.windows]
        request_indices = [index for index, encoded in enumerate(encoded_requests) for _ in encoded.windows]
        batches = deque(group_windows(self.settings, self.options, windows, limits))
        pending_outputs: dict[int, dict[int, Arrays]] = {}
        responses: dict[int, Response] = {}
        lock = threading.Lock()

        def add_outputs(window_index: int, outputs: Arrays) -> None:
            index = request_indices[window_index]
            encoded = encoded_requests[index]
            received = {window_index: outputs}
            if len(encoded.windows) > 1:
                with lock:  # The session may reuse its output buffers in the next call.
                    received = pending_outputs.setdefault(index, {})
                    received[window_index] = {name: value.copy() for name, value in outputs.items()}
                    if len(received) < len(encoded.windows):
                        return
                    del pending_outputs[index]
            responses[index] = self.postprocess(encoded, [received[key] for key in sorted(received)])

        def take_batch() -> list[int]:
            with lock:
                return batches.popleft() if batches else []

        def run_batches(session: Any) -> None:
            try:
                for window_indices in iter(take_batch, []):
                    result = self.run_batch(session, [windows[index] for index in window_indices], decoding)
                    for window_index, outputs in zip(window_indices, result.window_outputs):
                        add_outputs(window_index, outputs)
            finally:  # After an error or Ctrl-C, the other sessions stop at the end of their batch.
                with lock:
                    batches.clear()

        if other_sessions := sessions[1 : len(batches)]:
            with ThreadPoolExecutor(len(other_sessions)) as executor:
                futures = [executor.submit(run_batches, session) for session in other_sessions]
                run_batches(sessions[0])
            for future in futures:
                future.result()
        else:
            run_batches(sessions[0])
        return [responses[index] for index in range(len(encoded_requests))]
