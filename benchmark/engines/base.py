"""The `Engine` and `Generator` interfaces, and the `Job` that they load.

Iteration over shapes, timing and reporting are outside the engines.
"""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmark.core.config import Config
from benchmark.engines.process_settings import ProcessSetting
from exporters.spec import Arrays, ModelSpec, Shape, Unsupported

InputShapes = Mapping[str, tuple[int, ...]]
"""The shape of each input, by input name."""
OperatorTimes = list[tuple[str, str, float]]
"""(operator type, provider, milliseconds) for each operator execution."""
CAPTURE_RUNS = 3
"""The runs after which a library has warmed up, captured and replayed a CUDA graph."""


@dataclass(frozen=True)
class Job:
    """Everything that an engine needs to load a model."""

    config: Config
    model: ModelSpec
    artifact: Path | None
    """The output path of the engine's last build step, already built."""
    output_names: tuple[str, ...]
    shapes: tuple[Shape, ...]
    """Every Shape that will be bound."""
    scratch: Path
    """A directory for compiled code that persists between runs."""
    parts: tuple["Job", ...] = ()
    """Jobs for submodules that run on separate engines. Non-empty only in a plan."""
    encoder: "Job | None" = None
    """The encoder's Job, for generation where `model` is the decoder of an encoder-decoder model."""
    serving: bool = False
    """True if every call has new inputs, as in a deployed plan."""
    bundle: Path | None = None
    """A bundle directory whose runtime module and model run instead of the engine's class and `artifact`."""
    is_intermediate: bool = False
    """True if `artifact` is from an earlier build step, which `-v` checks, and so may not have the precision yet."""

    def has_switch(self, switch: str) -> bool:
        """Return whether this Job or one of its `parts` runs a graph built with the fusion switch `switch`."""
        return any(switch in job.config.switches.split() for job in (self, *self.parts))


class BaseEngine:
    """The base of `Engine` and `Generator`, which run a model in a dedicated worker process.

    The constructor sets the thread count and loads the model.
    """

    load_time_s = 0.0
    """Seconds that the last `bind` spent loading the model, for an engine that reloads it for each new shape."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.config = job.config

    @classmethod
    def check(cls, config: Config) -> None:
        """Probe the device without loading a model.

        Raise `Unavailable` if the device is missing, and `Unsupported` if it cannot run `config`.
        """

    @classmethod
    def get_server_version(cls, config: Config) -> str:
        """Return the server's version for a remote engine, and an empty string for a local one."""
        return ""

    @classmethod
    def get_process_settings(cls, config: Config) -> list[ProcessSetting]:
        """Return the process-wide settings that loading changes, except environment variables. A plan restores them."""
        return []

    @classmethod
    def create_scope(cls) -> contextlib.AbstractContextManager[Any]:
        """Return a context manager that a plan enters around each use, for state that the engine sets at run time."""
        return contextlib.nullcontext()

    def synchronize(self) -> None:
        """Wait until the device has finished. Part of each timed call."""

    def facts(self) -> dict[str, Any]:
        """Return metadata on what actually ran, keyed by engine column or plug-in metric. Called after each cell."""
        return {}

    def collect_extra_metadata(self) -> dict[str, Any]:
        """Return additional `facts` entries that are expensive to collect.

        Called at the end of a cell's first round. The next call to the engine is `bind`.
        """
        return {}


class Engine(BaseEngine, ABC):
    """An engine for a forward pass: `bind` the inputs, `run`, then read the `outputs`."""

    def delegate_parts(self, parts: Mapping[str, "Engine"]) -> None:
        """Delegate each submodule named in `parts` to its engine."""
        raise Unsupported("this engine cannot delegate submodules to other engines")

    @abstractmethod
    def bind(self, inputs: Arrays) -> None:
        """Copy `inputs` to the device and, if the engine compiles, compile for their shape."""

    @abstractmethod
    def run(self) -> None:
        """Run the model on the bound inputs. This is the timed call."""

    @abstractmethod
    def outputs(self) -> list[Any]:
        """Return the last run's outputs as NumPy arrays, in the order of `job.output_names`."""

    def run_inference(self, inputs: Arrays) -> Arrays:
        """Bind `inputs`, run, synchronize, and return the outputs by name."""
        self.bind(inputs)
        self.run()
        self.synchronize()
        return self.get_named_outputs()

    def get_named_outputs(self) -> Arrays:
        return dict(zip(self.job.output_names, self.outputs()))

    def profile_operators(self, call_count: int, trace_path: Path) -> OperatorTimes:
        """Profile `call_count` runs on the bound inputs, and write a Perfetto trace to `trace_path`."""
        raise Unsupported("this engine has no profiler")


class Generator(BaseEngine, ABC):
    """An engine for generation. The greedy loop calls `encode` and `advance`, as `decoding.CachedDecoder` specifies."""

    @abstractmethod
    def allocate(self, rows: int, capacity: int) -> None:
        """Allocate a device KV cache for `rows` sequences of `capacity` tokens, replacing any existing cache."""

    @abstractmethod
    def encode(self, inputs: Mapping[str, Any]) -> None: ...

    @abstractmethod
    def advance(self, tokens: Any, positions: Any, lengths: Any) -> Any: ...

    @abstractmethod
    def logits(self) -> Any:
        """Return the logits from which the last step selected its tokens, as a NumPy array."""

    def get_speculation_unsupported_reason(self) -> str:
        """Return why `verify_tokens` cannot be used, or an empty string if it can."""
        return "this engine has no step that verifies several tokens"

    def verify_tokens(self, tokens: Any, positions: Any, lengths: Any) -> Any:
        raise Unsupported(self.get_speculation_unsupported_reason())


class SessionGenerator(Generator):
    """A `Generator` that forwards to `session`, the decoder that a bundle also runs."""

    session: Any

    def allocate(self, rows: int, capacity: int) -> None:
        self.session.allocate(rows, capacity)

    def encode(self, inputs: Mapping[str, Any]) -> None:
        self.session.encode(inputs)

    def advance(self, tokens: Any, positions: Any, lengths: Any) -> Any:
        return self.session.advance(tokens, positions, lengths)

    def logits(self) -> Any:
        return self.session.logits()

    def get_speculation_unsupported_reason(self) -> str:
        return self.session.get_speculation_unsupported_reason()

    def verify_tokens(self, tokens: Any, positions: Any, lengths: Any) -> Any:
        return self.session.verify_tokens(tokens, positions, lengths)
