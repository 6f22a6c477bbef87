"""`DynamicBatcher`: serves single requests in batches. `--request_rate` times it, and `Predictor.submit` uses it."""

import atexit
import os
import threading
import time
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from .batch_limits import BatchLimits, resolve_max_tokens
from .instance import Instance
from .pipeline import Pipeline
from .request import Request
from .request_queue import (
    BatcherClosedError,
    DeadInstanceError,
    QueueFullError,
    RequestQueue,
    RequestTiming,
    ResponseFuture,
)
from .sampling import GREEDY, DecodingOptions, SamplingOptions

__all__ = [
    "BatcherClosedError",
    "BatcherOptions",
    "DeadInstanceError",
    "DynamicBatcher",
    "QueueFullError",
    "RequestTiming",
    "ResponseFuture",
    "resolve_max_tokens",
]

EXIT_TIMEOUT_SECONDS = 10


@dataclass(frozen=True)
class BatcherOptions(BatchLimits):
    max_queue_size: int = 1024
    """The number of requests that may wait for an instance."""
    max_new_tokens: int = 0
    """For generation: the default of `submit`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_queue_size < 1:
            raise ValueError(f"max_queue_size is {self.max_queue_size}: expected at least 1")


class DynamicBatcher:
    """Runs one thread for each of `sessions`: a function from Arrays to Arrays, or a `CachedDecoder` for generation.

    An idle instance takes the oldest requests that fit in a batch, and never waits for more. It also preprocesses and
    postprocesses them. A batcher that is garbage-collected serves its queue, and then ends its threads.
    """

    def __init__(self, pipeline: Pipeline, sessions: Sequence[Any], options: BatcherOptions) -> None:
        if not sessions:
            raise ValueError("sessions is empty: expected one session for each instance")
        self.options, self._is_generation = options, pipeline.settings["task"] == "generation"
        self._process_id = os.getpid()
        self._queue = queue = RequestQueue(options.max_queue_size, len(sessions))
        for index, session in enumerate(sessions):
            target = Instance(pipeline, session, options, queue).serve_requests
            queue.instance_threads.append(threading.Thread(target=target, name=f"batcher-{index}", daemon=True))
        self._callback_thread = threading.Thread(target=queue.run_callbacks, name="batcher-callbacks", daemon=True)
        # A finalizer can interrupt a thread that holds the queue's lock. Only `SimpleQueue.put` is safe there.
        weakref.finalize(self, queue.callbacks.put, queue.close).atexit = False
        _queues.add(queue)
        for thread in (self._callback_thread, *queue.instance_threads):
            thread.start()

    def submit(
        self, request: Request, max_new_tokens: int | None = None, sampling: SamplingOptions = GREEDY
    ) -> ResponseFuture:
        """Queue `request` and return at once. Raise `QueueFullError` or `BatcherClosedError` if it is not queued.

        The future raises `RequestError` if the model cannot take `request`.
        """
        if os.getpid() != self._process_id:
            raise BatcherClosedError("the batcher's threads are in the parent process: create it after the fork")
        decoding = None
        if self._is_generation:
            token_count = self.options.max_new_tokens if max_new_tokens is None else max_new_tokens
            decoding = DecodingOptions(token_count, sampling)
        elif max_new_tokens is not None or sampling is not GREEDY:
            raise ValueError("max_new_tokens and sampling apply only to generation")
        return self._queue.put(request, decoding)

    def close(self, cancel_pending: bool = False) -> None:
        """Reject new requests, serve the queued ones unless `cancel_pending`, and wait for the threads to end."""
        if os.getpid() != self._process_id:
            return
        self._queue.close(cancel_pending)
        current_thread = threading.current_thread()
        if current_thread not in self._queue.instance_threads:
            for thread in (*self._queue.instance_threads, self._callback_thread):
                if thread is not current_thread:
                    thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *_: object) -> None:
        self.close(cancel_pending=exception_type is not None)


_queues: weakref.WeakSet[RequestQueue] = weakref.WeakSet()


@atexit.register
def _stop_instances() -> None:
    """Cancel what is queued, and wait for the running batches: an engine can crash if the process exits in a call."""
    deadline, queues = time.monotonic() + EXIT_TIMEOUT_SECONDS, list(_queues)
    for queue in queues:
        queue.close(cancel_pending=True)
    for thread in (thread for queue in queues for thread in queue.instance_threads if thread.is_alive()):
        thread.join(max(0, deadline - time.monotonic()))


if hasattr(os, "register_at_fork"):  # In a child, a queue's lock may be held by a thread that no longer exists.
    os.register_at_fork(after_in_child=_queues.clear)
