"""One instance of a `DynamicBatcher`: a loop that takes a batch from the queue, runs it and completes its futures."""

import time
from typing import Any

from .batch_limits import BatchBudget, BatchLimits
from .pipeline import Pipeline
from .request import Arrays, RequestError, Window
from .request_queue import DeadInstanceError, PendingRequest, PendingWindow, RequestQueue
from .sampling import DecodingOptions

MAX_FAILED_HEALTH_CHECKS = 3
"""An instance is dead after this many in a row. Fewer may be a transient error, such as a lack of memory."""


class Instance:
    def __init__(self, pipeline: Pipeline, session: Any, limits: BatchLimits, queue: RequestQueue) -> None:
        self.pipeline, self.session, self.limits, self.queue = pipeline, session, limits, queue
        self.batch: list[PendingWindow] = []
        self.preprocessing: PendingRequest | None = None
        self.health_check_window: Window | None = None
        self.failed_health_checks = 0

    def serve_requests(self) -> None:
        """Return once the queue is closed and drained, or the instance is dead."""
        error = None
        try:
            while self._take_batch():
                self._run_batch(self.batch)
        except BaseException as cause:
            error = DeadInstanceError(f"an instance has stopped after {type(cause).__name__}: {cause}")
            error.__cause__ = cause
            for pending in filter(None, (self.preprocessing, *(item.pending for item in self.batch))):
                self.queue.complete(pending, error)
        finally:
            self.queue.remove_instance(error)

    def _take_batch(self) -> bool:
        self.batch, self.preprocessing = [], None
        budget = BatchBudget(self.pipeline.settings, self.pipeline.options, self.limits)
        while pending := self.queue.fill_batch(self.batch, budget):
            self.preprocessing = pending
            self._preprocess_request(pending)
            self.preprocessing = pending = None
        return bool(self.batch)

    def _preprocess_request(self, pending: PendingRequest) -> None:
        start_time = time.perf_counter()
        try:
            pending.encoded = self.pipeline.encode_request(pending.request, pending.decoding)
        except Exception as error:
            if isinstance(error, RequestError):
                error.args = (f"the row {error.cause}",)
            self.queue.complete(pending, error)
            return
        pending.future.timing.preprocess_seconds = time.perf_counter() - start_time
        self.queue.add_windows(pending)

    def _run_batch(self, batch: list[PendingWindow]) -> None:
        """If the batch fails, run each window alone, so that only the request that causes the failure gets an error."""
        windows, decoding = [item.window for item in batch], batch[0].pending.decoding
        try:
            window_outputs, collate_seconds, model_seconds = self.pipeline.run_batch(self.session, windows, decoding)
        except Exception as error:
            if len(batch) == 1:
                self._check_health(decoding)
                self.queue.complete(batch[0].pending, error)
                return
        else:
            self.failed_health_checks = 0
            if self.health_check_window is None or windows[0].length < self.health_check_window.length:
                self.health_check_window = windows[0]
            for timing in (pending.future.timing for pending in {item.pending for item in batch}):
                timing.preprocess_seconds += collate_seconds
                timing.model_seconds += model_seconds
                timing.batch_rows = len(batch)
            for item, outputs in zip(batch, window_outputs, strict=True):
                self._postprocess_window(item, outputs)
            return
        for item in batch:  # Outside the `except` block, whose traceback holds the failed call's memory.
            if not item.pending.future.done():
                self._run_batch([item])

    def _check_health(self, decoding: DecodingOptions | None) -> None:
        """Tell a broken session from a bad request, by running a window that has succeeded before."""
        if self.health_check_window is None:
            return
        try:
            self.pipeline.run_batch(self.session, [self.health_check_window], decoding and DecodingOptions(1))
            self.failed_health_checks = 0
        except Exception:
            self.failed_health_checks += 1
            if self.failed_health_checks >= MAX_FAILED_HEALTH_CHECKS:
                raise

    def _postprocess_window(self, item: PendingWindow, outputs: Arrays) -> None:
        pending, start_time = item.pending, time.perf_counter()
        window_outputs = [outputs]
        if (window_count := len(pending.encoded.windows)) > 1:
            # The session may reuse its output buffers in the next call.
            if not self.queue.add_outputs(item, {name: value.copy() for name, value in outputs.items()}):
                return
            window_outputs = [pending.window_outputs[index] for index in range(window_count)]
        try:
            response = self.pipeline.postprocess(pending.encoded, window_outputs)
        except Exception as error:
            self.queue.complete(pending, error)
            return
        pending.future.timing.postprocess_seconds = time.perf_counter() - start_time
        self.queue.complete(pending, response)
