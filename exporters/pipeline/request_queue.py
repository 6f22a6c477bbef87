"""The queue that the instances of a `DynamicBatcher` share, and the futures of its requests."""

import logging
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from queue import Full, SimpleQueue
from typing import Any, NamedTuple

from .batch_limits import BatchBudget
from .request import Arrays, EncodedRequest, Request, Response, Window
from .sampling import DecodingOptions


class QueueFullError(Full, RuntimeError):
    """The request was rejected, because `max_queue_size` requests are waiting. It may be submitted again later."""


class BatcherClosedError(RuntimeError):
    """The batcher takes no more requests: it was closed, all of its instances are dead, or the process has forked."""


class DeadInstanceError(RuntimeError):
    """The instance that had the request, or the last one that could have served it, has stopped working."""


@dataclass
class RequestTiming:
    """It is complete once the future has a result or an exception. The times are those of `time.perf_counter`."""

    submit_time: float
    completion_time: float = 0.0
    preprocess_seconds: float = 0.0
    """Encoding this request, and collating its batches."""
    model_seconds: float = 0.0
    """The whole duration of each model call that had a window of this request."""
    postprocess_seconds: float = 0.0
    batch_rows: int = 0
    """The number of windows in its last batch."""

    @property
    def queue_seconds(self) -> float:
        """The rest of the latency, in which the request waited for an instance or for the others in its batch."""
        service_seconds = self.preprocess_seconds + self.model_seconds + self.postprocess_seconds
        return max(0.0, self.completion_time - self.submit_time - service_seconds)


class ResponseFuture(Future[Response]):
    """It can be cancelled until an instance starts to preprocess its request."""

    def __init__(self, queue: "RequestQueue") -> None:
        super().__init__()
        self.timing, self._queue = RequestTiming(time.perf_counter()), queue

    def cancel(self) -> bool:
        is_cancelled = super().cancel()
        if is_cancelled:
            self._queue.remove_cancelled(self)
        return is_cancelled

    def add_done_callback(self, fn: Callable[[Future[Response]], object]) -> None:
        """`fn` never runs in an instance's thread, so a slow callback delays only other callbacks."""
        super().add_done_callback(partial(self._queue.dispatch_callback, fn))


@dataclass(eq=False)
class PendingRequest:
    request: Request
    decoding: DecodingOptions | None
    future: ResponseFuture
    encoded: EncodedRequest = field(init=False)
    window_outputs: dict[int, Arrays] = field(default_factory=dict)


class PendingWindow(NamedTuple):
    pending: PendingRequest
    window_index: int
    window: Window


class RequestQueue:
    """Requests in arrival order, preceded by the preprocessed windows that are in no batch yet. It is thread-safe."""

    def __init__(self, max_size: int, instance_count: int) -> None:
        self.max_size, self.instance_count = max_size, instance_count
        self.condition = threading.Condition()
        self.requests: OrderedDict[ResponseFuture, PendingRequest] = OrderedDict()
        self.windows: deque[PendingWindow] = deque()
        self.started: set[PendingRequest] = set()
        self.callbacks: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self.instance_threads: list[threading.Thread] = []
        self.closed_reason = ""

    def put(self, request: Request, decoding: DecodingOptions | None) -> ResponseFuture:
        future = ResponseFuture(self)
        with self.condition:
            if self.closed_reason:
                raise BatcherClosedError(self.closed_reason)
            if len(self.requests) >= self.max_size:
                raise QueueFullError(f"the queue is full: {self.max_size} requests are waiting (max_queue_size)")
            self.requests[future] = PendingRequest(request, decoding, future)
            self.condition.notify()
        return future

    def fill_batch(self, batch: list[PendingWindow], budget: BatchBudget) -> PendingRequest | None:
        """Move the oldest windows to `batch` while they fit. Return a request to preprocess if there is room for more.

        It blocks only while `batch` is empty, and leaves it empty only if the queue is closed and drained.
        """
        with self.condition:
            while not budget.is_full:
                if self.windows:
                    pending, _, window = self.windows[0]
                    if pending not in self.started:  # Another of its windows has failed.
                        self.windows.popleft()
                    elif (not batch or pending.decoding == batch[0].pending.decoding) and budget.try_add(window.length):
                        batch.append(self.windows.popleft())
                    else:
                        break
                elif self.requests:
                    future, pending = self.requests.popitem(last=False)
                    if future.set_running_or_notify_cancel():
                        self.started.add(pending)
                        return pending
                elif batch or self.closed_reason:
                    break
                else:
                    self.condition.wait()
            if self.windows:
                self.condition.notify()
        return None

    def add_windows(self, pending: PendingRequest) -> None:
        with self.condition:
            self.windows.extend(PendingWindow(pending, *item) for item in enumerate(pending.encoded.windows))

    def add_outputs(self, item: PendingWindow, outputs: Arrays) -> bool:
        """Store the outputs of one window. Return whether they are the last that its request needs."""
        with self.condition:
            item.pending.window_outputs[item.window_index] = outputs
            return len(item.pending.window_outputs) == len(item.pending.encoded.windows)

    def complete(self, pending: PendingRequest, result: Response | BaseException) -> None:
        """Set the result or the exception of a started request, unless it has one."""
        with self.condition:
            if pending not in self.started:
                return
            self.started.remove(pending)
        pending.future.timing.completion_time = time.perf_counter()
        if isinstance(result, BaseException):
            pending.future.set_exception(result)
        else:
            pending.future.set_result(result)

    def remove_cancelled(self, future: ResponseFuture) -> None:
        with self.condition:
            if self.requests.pop(future, None):
                future.set_running_or_notify_cancel()  # Wakes `concurrent.futures.wait`.

    def close(self, cancel_pending: bool = False) -> None:
        with self.condition:
            self.closed_reason = self.closed_reason or "the batcher is closed"
            self.condition.notify_all()
            futures = list(self.requests) if cancel_pending else []
        for future in reversed(futures):  # The instances take requests from the front in the meantime.
            future.cancel()

    def remove_instance(self, error: DeadInstanceError | None) -> None:
        """Called by each instance as its thread ends. The last one fails every remaining request with `error`."""
        with self.condition:
            self.instance_count -= 1
            self.condition.notify_all()
            if self.instance_count:
                return
            self.closed_reason = self.closed_reason or f"all instances are dead: {error}"
            while self.requests:
                future, pending = self.requests.popitem(last=False)
                if future.set_running_or_notify_cancel():
                    self.started.add(pending)
            self.windows.clear()
            remaining = list(self.started)
        for pending in remaining:
            self.complete(pending, error or DeadInstanceError("the instance that had this request is dead"))
        self.callbacks.put(None)

    def dispatch_callback(self, callback: Callable[[Any], object], future: Future[Response]) -> None:
        if threading.current_thread() in self.instance_threads:
            self.callbacks.put(partial(callback, future))
        else:
            callback(future)

    def run_callbacks(self) -> None:
        """Run the dispatched callbacks in order, until the last instance has ended."""
        while callback := self.callbacks.get():
            try:
                callback()
            except BaseException:  # Even SystemExit must not end this thread, which the other futures depend on.
                logging.getLogger(__name__).exception("a done callback has raised an exception")
            del callback  # It may hold the last reference to the batcher.
