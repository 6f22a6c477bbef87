"""One instance of an engine under load, and the thread on which it may be called."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from benchmark.engines import registry
from benchmark.engines.base import Job

ResultT = TypeVar("ResultT")


class EngineInstance:
    """Loads an engine.

    An engine that a bundle runs as it is may be called from any thread, so the batcher calls it directly. Any other may
    have thread-local state, such as a CUDA graph, PyTorch's grad mode or a connection, and gets a thread of its own.
    """

    def __init__(self, job: Job) -> None:
        entry = registry.get_entry(job.config.engine)
        is_thread_bound = not entry.bundler or entry.needs_shape_bucketing(job.config)
        self.executor = ThreadPoolExecutor(1) if is_thread_bound else None
        self.engine = self.call_function(registry.open_engine, job)

    def call_function(self, function: Callable[..., ResultT], *arguments: Any) -> ResultT:
        """Call `function`, which may use the engine."""
        return self.executor.submit(function, *arguments).result() if self.executor else function(*arguments)

    def create_proxy(self, target: Any) -> Any:
        """Return an object with the methods of `target`, which may use the engine."""
        return _MethodProxy(self, target) if self.executor else target


class _MethodProxy:
    def __init__(self, instance: EngineInstance, target: Any) -> None:
        self._instance, self._target = instance, target

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return partial(self._instance.call_function, getattr(self._target, name))
