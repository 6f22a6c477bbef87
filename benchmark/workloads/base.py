"""The Workload base class: a workload's options, reference, timed step and output check."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, Generic, TypeVar

from benchmark.core.config import Config
from benchmark.core.options import Options
from benchmark.engines.base import BaseEngine
from benchmark.results.row import Accuracy
from exporters import steps
from exporters.cache.store import Artifact, BuildStep
from exporters.data.base import DataSource
from exporters.data.dataset import Dataset
from exporters.spec import ModelInfo, ModelSpec, Shape

EngineT = TypeVar("EngineT", bound=BaseEngine)


class Workload(ABC, Generic[EngineT]):
    """Base class of workloads. A worker creates one instance per cell.

    The parent process imports the class, so its module must not import an ML framework.
    """

    options: ClassVar[tuple[type[Options], ...]] = ()
    """The workload's option groups. Specifying any of their options selects the workload."""
    default_heads: ClassVar[tuple[str, ...]] = ()
    """If non-empty, a model takes all its inputs by default, and one without a task head gets the matching head."""
    stage: ClassVar[str] = ""
    """`decode` if the workload needs the engine's `Generator`."""
    min_paired_iterations: ClassVar[int] = 5
    """Minimum number of iterations per round when several Configs are interleaved."""

    @classmethod
    def get_static_columns(cls, config: Config) -> dict[str, Any]:
        """Return the column values that are known for `config` before measurement."""
        return {}

    @classmethod
    def get_unsupported_reason(cls, config: Config, model: ModelSpec) -> str:
        """Return why `config` is `unsupported`, or "" if it is supported."""
        return ""

    @classmethod
    def fit_shape(cls, shape: Shape, info: ModelInfo) -> Shape:
        """Return the Shape of the cell that represents the grid's `shape` for this model."""
        return info.clamp_shape(shape) if not info.has_sequence or any(info.fixed_sizes) else shape

    @classmethod
    def get_length_error(cls, config: Config, shape: Shape, info: ModelInfo) -> str:
        """Return why `shape` is too long for the model, which makes the cell `skipped`, or "" if it fits."""
        exceeds_max_length = 0 < info.max_length < shape.sequence_length
        return f"this model takes at most {info.max_length} tokens" if exceeds_max_length else ""

    @classmethod
    def reference(cls, config: Config, model: ModelSpec, data: DataSource, shape: Shape) -> BuildStep:
        """Return the build step for the inputs and their expected outputs.

        If the artifact's metadata has the key `calls`, it fixes the number of steps per round.
        """
        assert not isinstance(data, Dataset)
        return steps.make_reference_step(model, data, shape, config.precision)

    def __init__(self, engine: EngineT, reference: Artifact) -> None:
        self.engine = engine
        self.series: dict[str, list[float]] = {}
        """Maps a metric name to one value per executed step, for durations measured inside a step."""

    @abstractmethod
    def prepare(self) -> None:
        """Bind the inputs to the engine."""

    @abstractmethod
    def step(self) -> None:
        """Execute the timed call. The sample ends after the engine's `synchronize`."""

    def synchronize(self) -> None:
        self.engine.synchronize()

    def get_setup_actions(self, step_indices: range) -> list[Callable[[], object]]:
        """Return an untimed setup function for each of `step_indices`, or [] if all steps are identical.

        The round has `step_indices.stop` steps in total.
        """
        return []

    def count_items(self, step_indices: range) -> float:
        """Return the number of texts, images or requests that the steps at `step_indices` represent."""
        raise NotImplementedError

    @abstractmethod
    def check(self, tolerance: float, thorough: bool) -> tuple[Accuracy, str]:
        """Validate the last step's outputs, and those of the other inputs if `thorough`.

        Return the accuracy and the mismatch reason, which is "" if the outputs are within `tolerance`.
        """
