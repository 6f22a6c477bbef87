"""Workloads that run on the batches of a user's dataset: their base class, and the forward pass."""

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, cast

from benchmark.core.config import Config
from benchmark.engines import registry
from benchmark.engines.base import Engine
from benchmark.results.row import Accuracy
from benchmark.workloads.base import EngineT, Workload
from exporters import steps
from exporters.cache.store import Artifact, BuildStep
from exporters.data import batching
from exporters.data.base import DataSource
from exporters.data.dataset import Dataset
from exporters.spec import GENERATION_HEADS, Arrays, ModelInfo, ModelSpec, Precision, Shape

if TYPE_CHECKING:
    from exporters.cache.metadata import DatasetReferenceMetadata
    from exporters.data.examples import Example

LOGITS_KEY = "note/logits"
"""The key of the reference logits for generation in a stored example."""


def get_batching(config: Config, model: ModelSpec, shape: Shape) -> batching.BatchingConfig:
    padding = batching.BUCKETS if registry.get_entry(config.engine).needs_shape_bucketing(config) else batching.LONGEST
    if model.fixed_shape:
        padding = batching.FIXED
    size = shape.batch_size
    # Under load the batcher forms the batches, so all values of -b share one reference. The exceptions are engines with
    # fixed shapes, a KV cache that is allocated for the reference, and a recipe whose scales depend on the batch.
    depends_on_size = padding != batching.LONGEST or config.is_generation or config.recipe == "per_tensor"
    if config.request_rate and not depends_on_size:
        size = 1
    return batching.BatchingConfig(size, config.batch_order, shape.sequence_length, padding, config.prompts)


class DatasetWorkload(Workload[EngineT]):
    """Base class for `--data`. Every batch is checked; the timed batches are sampled evenly in order of size."""

    default_heads = GENERATION_HEADS

    @classmethod
    def fit_shape(cls, shape: Shape, info: ModelInfo) -> Shape:
        """Apply the `-s` truncation length to text models only."""
        return super().fit_shape(shape if info.modality == "text" else Shape(shape.batch_size, 0), info)

    def __init__(self, engine: EngineT, reference: Artifact) -> None:
        from exporters.data import examples  # Import lazily, so that `--help` does not import NumPy.

        super().__init__(engine, reference)
        self.examples = examples.StoredExamples(reference.directory)
        self.sizes = batching.load_sizes(reference.directory)
        self.indices_by_cost = sorted(range(len(self.sizes)), key=lambda index: self.sizes[index].padded_size)
        self.work_units = [size.token_count if engine.config.is_packed else size.padded_size for size in self.sizes]
        self.items_per_work_unit = reference.metadata["requests"] / sum(self.work_units)

    @abstractmethod
    def set_up_batch(self, index: int, example: "Example") -> None:
        """Set up the next step to run `example`, the batch at `index`."""

    def get_setup_actions(self, step_indices: range) -> list[Callable[[], object]]:
        return [
            partial(self.set_up_batch, index, self.examples.read_example(index, LOGITS_KEY))
            for index in self._get_timed_batch_indices(step_indices)
        ]

    def count_items(self, step_indices: range) -> float:
        return self.items_per_work_unit * sum(
            self.work_units[index] for index in self._get_timed_batch_indices(step_indices)
        )

    def _get_timed_batch_indices(self, step_indices: range) -> list[int]:
        return [
            self.indices_by_cost[rank] for rank in batching.select_batch_ranks(step_indices, len(self.indices_by_cost))
        ]


class DatasetForward(DatasetWorkload[Engine]):
    @classmethod
    def reference(cls, config: Config, model: ModelSpec, data: DataSource, shape: Shape) -> BuildStep:
        assert isinstance(data, Dataset)
        return steps.make_dataset_reference_step(model, data, get_batching(config, model, shape))

    def __init__(self, engine: Engine, reference: "Artifact[DatasetReferenceMetadata]") -> None:
        super().__init__(engine, reference)
        self.metadata, self.reference_directory = reference.metadata, reference.directory
        self.initial_engine = engine
        self.reloads_per_shape = registry.get_entry(engine.job.config.engine).needs_reload_per_shape(engine.job.config)
        self.engines_by_shape: dict[tuple[object, ...], Engine] = {}

    def prepare(self) -> None:
        """Compile for every bucket, then bind the largest batch, so that the first call reaches the peak memory."""
        config = self.engine.config
        buckets = {self.sizes[index].length: index for index in self.indices_by_cost}
        for index in buckets.values() if registry.get_entry(config.engine).needs_shape_bucketing(config) else ():
            self.set_up_batch(index, self.examples[index])
        self.set_up_batch(self.indices_by_cost[-1], self.examples[self.indices_by_cost[-1]])

    def select_engine(self, inputs: Arrays) -> Engine:
        """Return the engine for `inputs`. One that would reload at each shape change is loaded once per shape."""
        if not self.reloads_per_shape:
            return self.initial_engine
        if (shapes := tuple(inputs[name].shape for name in sorted(inputs))) not in self.engines_by_shape:
            engine = registry.open_engine(self.initial_engine.job) if self.engines_by_shape else self.initial_engine
            self.engines_by_shape[shapes] = cast(Engine, engine)
        return self.engines_by_shape[shapes]

    def set_up_batch(self, index: int, example: "Example") -> None:
        self.engine, self.example = self.select_engine(example.inputs), example
        self.engine.bind(example.inputs)

    def step(self) -> None:
        self.engine.run()

    def check(self, tolerance: float, thorough: bool) -> tuple[Accuracy, str]:
        from benchmark.workloads.output_check import OutputCheck
        from benchmark.workloads.task_scores import TaskScores
        from exporters.data.predictions import PredictionCollector, open_reference_rows

        output_check = OutputCheck(self.metadata["vocabulary"], self.engine.job)
        # One row's rounding error is not significant, and the first round has validated all rows together.
        if not thorough:
            output_check.add_outputs(self.example, self.engine.get_named_outputs())
            return output_check.get_result(tolerance if self.engine.config.precision == Precision.FP32 else math.inf)
        scores, collector = TaskScores(self.metadata), PredictionCollector(self.reference_directory)
        reference_rows = iter(open_reference_rows(self.reference_directory))
        for index, example in enumerate(self.examples):
            self.set_up_batch(index, example)
            self.step()
            self.synchronize()
            actual_outputs = self.engine.get_named_outputs()
            output_check.add_outputs(example, actual_outputs)
            if output_check.failure_reason:
                return output_check.get_result(tolerance)
            for _, prediction, _ in collector.add_batch(example.inputs, example.annotations, actual_outputs):
                reference = next(reference_rows)
                scores.add_row(reference.row, prediction, reference.prediction, reference.label, reference.query)
        accuracy, mismatch = output_check.get_result(tolerance)
        return replace(accuracy, **scores.compute_scores()), mismatch
