"""A Config's instances behind a `DynamicBatcher`, with the user's rows as requests."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cache, partial
from typing import Any, ClassVar, Generic, TypeVar, cast

from benchmark.engines import registry
from benchmark.measure.load import ServedResponse
from benchmark.results.row import Accuracy
from benchmark.workloads.dataset_workload import DatasetForward
from benchmark.workloads.generate import DatasetGenerate
from benchmark.workloads.serving import response_check
from benchmark.workloads.serving.buckets import BucketedDecoder, BucketedPipeline
from benchmark.workloads.serving.instance import EngineInstance
from exporters.cache.store import Artifact
from exporters.data import batching, predictions
from exporters.data.dataset import Dataset
from exporters.data.dataset_requests import split_embedder_pairs
from exporters.data.object_store import ObjectStore
from exporters.data.response_digest import DIGESTS_FILENAME, ResponseDigest, compute_digest
from exporters.pipeline.batch_limits import BatchLimits
from exporters.pipeline.batcher import BatcherOptions, DynamicBatcher, resolve_max_tokens
from exporters.pipeline.pipeline import Pipeline
from exporters.pipeline.sampling import DecodingOptions
from exporters.pipeline.tasks.generation import GenerationTask
from exporters.spec import Arrays

WorkloadT = TypeVar("WorkloadT", DatasetForward, DatasetGenerate)

CHECKED_RESPONSES, CHECKED_RAW_RESPONSES, CHECKED_TEXTS = 500, 16, 8
"""Per burst. A raw response has all of the model's outputs, and a text is checked by generating it again."""


class Service(ABC, Generic[WorkloadT]):
    """Each instance has a workload, which prepares its engine. The first also checks the reference's batches."""

    workload_type: ClassVar[type[Any]]
    max_response_count: int
    """The number of a burst's responses to pass to `check_responses`."""

    def __init__(
        self, instances: Sequence[EngineInstance], reference: Artifact, dataset: Dataset, max_rows: int
    ) -> None:
        self.instances, self.reference, self.max_rows = instances, reference, max_rows
        self.config = instances[0].engine.job.config
        self.has_buckets = registry.get_entry(self.config.engine).needs_shape_bucketing(self.config)
        self.workloads: list[WorkloadT] = [self.workload_type(instance.engine, reference) for instance in instances]
        self.bucket_indices = {size.length: index for index, size in enumerate(self.workloads[0].sizes)}
        """For each padded length, the index of a reference batch that has it."""
        self.pipeline = self.open_pipeline()
        self.requests = [item.to_request() for item in split_embedder_pairs(dataset, self.pipeline).items]
        self.session_error: Exception | None = None
        """The first error of an engine. The batcher hides it if the batch's rows succeed one at a time."""

    def open_pipeline(self) -> Pipeline:
        return predictions.open_pipeline(self.reference.directory)

    def open_batcher(self) -> DynamicBatcher:
        config = self.config
        max_tokens = resolve_max_tokens(config.max_batch_tokens, config.device, config.threads, config.is_generation)
        options = BatcherOptions(
            max_rows=self.max_rows,
            # A padded batch costs the same however many of its rows are used.
            max_tokens=config.max_batch_tokens if self.has_buckets else max_tokens,
            is_packed=config.is_packed,
            max_new_tokens=config.generation.new_token_count if config.is_generation else 0,
        )
        return DynamicBatcher(self.pipeline, list(map(self.create_session, range(len(self.instances)))), options)

    @abstractmethod
    def create_session(self, instance_index: int) -> Any:
        """Return what the batcher calls for one instance."""

    @abstractmethod
    def prepare_instance(self, instance_index: int) -> None:
        """Compile every shape that the batcher can produce, and set up the workload's step."""

    def check_reference(self, tolerance: float) -> tuple[Accuracy, str]:
        """Check and score the reference's batches, as without load. The batcher must be idle."""
        return self.instances[0].call_function(self.workloads[0].check, tolerance, True)

    @abstractmethod
    def check_responses(self, responses: Sequence[ServedResponse], tolerance: float) -> str:
        """Return why `responses` are wrong, or "". The batcher must be idle."""


class ForwardService(Service[DatasetForward]):
    workload_type = DatasetForward

    def __init__(
        self, instances: Sequence[EngineInstance], reference: Artifact, dataset: Dataset, max_rows: int
    ) -> None:
        super().__init__(instances, reference, dataset, max_rows)
        self.input_names = list(self.workloads[0].examples[0].inputs)
        if "attention_mask" in set(self.pipeline.settings["input_names"]) - set(self.input_names):
            self.pipeline.settings["allows_padding"] = False
        is_raw = self.pipeline.settings["task"] == "raw"
        self.max_response_count = CHECKED_RAW_RESPONSES if is_raw else CHECKED_RESPONSES
        self.get_engine_digests = cache(partial(instances[0].call_function, self._compute_engine_digests))

    def open_pipeline(self) -> Pipeline:
        pipeline, sizes = super().open_pipeline(), self.workloads[0].sizes
        if self.reference.metadata["padding"] == batching.FIXED:
            length = sizes[0].length if len(self.bucket_indices) == 1 else 0
            options = pipeline.options._replace(fixed_batch_size=sizes[0].row_count, fixed_length=length)
            return Pipeline(pipeline.directory, options)
        return BucketedPipeline(pipeline, (1, self.max_rows), self.bucket_indices) if self.has_buckets else pipeline

    def create_session(self, instance_index: int) -> Any:
        return partial(self.instances[instance_index].call_function, self._run_inference, instance_index)

    def _run_inference(self, instance_index: int, batch: Arrays) -> Arrays:
        inputs = {name: batch[name] for name in self.input_names}
        try:
            return self.workloads[instance_index].select_engine(inputs).run_inference(inputs)
        except Exception as error:
            self.session_error = self.session_error or error
            raise

    def prepare_instance(self, instance_index: int) -> None:
        workload = self.workloads[instance_index]
        row_counts = self.pipeline.row_counts if isinstance(self.pipeline, BucketedPipeline) else {None}
        for index in self.bucket_indices.values() if self.has_buckets else ():
            for row_count in row_counts:
                inputs = workload.examples[index].inputs
                self._run_inference(instance_index, {name: values[:row_count] for name, values in inputs.items()})
        workload.prepare()

    def check_responses(self, responses: Sequence[ServedResponse], tolerance: float) -> str:
        served_digests = [(index, compute_digest(response)) for index, response in responses]
        served_indices = {index for index, _ in responses}
        with ObjectStore[tuple[int, ResponseDigest]].open_file(self.reference.directory / DIGESTS_FILENAME) as store:
            expected_digests = {index: digest for index, digest in store if index in served_indices}
        return response_check.check_digests(served_digests, expected_digests, tolerance, self.get_engine_digests)

    def _compute_engine_digests(self) -> dict[int, ResponseDigest]:
        collector, digests = predictions.PredictionCollector(self.reference.directory), {}
        for example in self.workloads[0].examples:
            outputs = self._run_inference(0, example.inputs)
            for index, _, response in collector.add_batch(example.inputs, example.annotations, outputs):
                digests[index] = compute_digest(response)
        return digests


class GenerationService(Service[DatasetGenerate]):
    workload_type = DatasetGenerate
    max_response_count = CHECKED_TEXTS

    def __init__(
        self, instances: Sequence[EngineInstance], reference: Artifact, dataset: Dataset, max_rows: int
    ) -> None:
        super().__init__(instances, reference, dataset, max_rows)
        self.task = cast(GenerationTask, self.pipeline.task)
        self.generate_alone = cache(self._generate_text)

    def create_session(self, instance_index: int) -> Any:
        instance = self.instances[instance_index]
        decoder = instance.create_proxy(instance.engine)
        return BucketedDecoder(decoder, self.max_rows, self.bucket_indices) if self.has_buckets else decoder

    def prepare_instance(self, instance_index: int) -> None:
        workload = self.workloads[instance_index]
        # A served request's new tokens follow the forced prefix, whereas the reference counts the prefix among them.
        capacity = 1 + len(self.task.task_settings["prefix_tokens"]) + workload.new_token_count
        capacity = max(workload.metadata["capacity"], min(capacity, workload.metadata["most_positions"]))
        workload.metadata = {**workload.metadata, "capacity": capacity}
        workload.prepare()
        self.task.step_costs = self.task.step_costs or workload.step_costs

    def check_reference(self, tolerance: float) -> tuple[Accuracy, str]:
        if not self.has_buckets:  # The batcher has replaced the KV cache.
            self.instances[0].call_function(self.workloads[0].prepare)
        return super().check_reference(tolerance)

    def check_responses(self, responses: Sequence[ServedResponse], tolerance: float) -> str:
        responses = responses[:: math.ceil(len(responses) / CHECKED_TEXTS) or 1]
        expected_texts = [self.generate_alone(index) for index, _ in responses]
        return response_check.check_texts([response["text"] for _, response in responses], expected_texts, tolerance)

    def _generate_text(self, request_index: int) -> str:
        decoding = DecodingOptions(self.config.generation.new_token_count)
        encoded_requests = self.pipeline.preprocess([self.requests[request_index]], decoding)
        [response] = self.pipeline.run_encoded([self.create_session(0)], encoded_requests, BatchLimits(), decoding)
        return response["text"]
