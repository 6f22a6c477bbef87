"""Builders on the user's dataset: calibration inputs, and batches of windows with each request's fp32 prediction."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from exporters.cache.metadata import CalibrationMetadata, DatasetReferenceMetadata
from exporters.cache.store import Artifact
from exporters.data import examples, ground_truth, predictions
from exporters.data.batching import (
    Batch,
    BatchingConfig,
    count_calls_per_round,
    plan_batches,
    plan_unpadded_batches,
    save_sizes,
)
from exporters.data.dataset import TEXT, Dataset
from exporters.data.dataset_requests import preprocess_item, require_modality, split_embedder_pairs
from exporters.data.examples import Example
from exporters.data.object_store import ObjectStore
from exporters.data.predictions import PredictionCollector, ReferenceRow, WindowLocation
from exporters.data.response_digest import DIGESTS_FILENAME, ResponseDigest, compute_digest
from exporters.models.loading import load_shared_model
from exporters.models.model_wrapper import ModelWrapper
from exporters.pipeline.pipeline import Pipeline
from exporters.pipeline.request import EncodedRequest, Window
from exporters.pipeline.settings import PipelineOptions
from exporters.reference import get_output_metadata, sample_expected_outputs
from exporters.spec import SENTENCE_TRANSFORMER, Arrays, ModelError, ModelSpec, Unsupported

STORED_VALUES_PER_ROW = 2048
"""Stored per output, for the relative error. The task score is computed from the full outputs."""
DEFAULT_SIMILARITY = "cosine"


def build_dataset_reference(
    output_directory: Path, pipeline_artifact: Artifact, spec: ModelSpec, dataset: Dataset, batching: BatchingConfig
) -> DatasetReferenceMetadata:
    """Save the batches, the preprocessed requests and the predictions. Only one batch is in memory at a time."""
    wrapper = load_shared_model(spec)
    predictions.save_pipeline(output_directory, pipeline_artifact.directory, batching.to_pipeline_options())
    pipeline = predictions.open_pipeline(output_directory)
    require_modality(dataset, pipeline.settings)
    dataset, label_note = ground_truth.drop_unscored_labels(dataset, pipeline.settings["task"])
    row_numbers = (item.row for item in dataset.items)
    labels_by_row = dict(zip(row_numbers, ground_truth.collect_labels(dataset, pipeline.settings)))
    request_dataset = split_embedder_pairs(dataset, pipeline)
    query_indices = _index_queries(request_dataset)
    windows: ObjectStore[Window] = ObjectStore.create_temporary_file(output_directory)
    locations, truncated_count = _save_requests(output_directory, pipeline, request_dataset, windows)
    batch_plan = _plan_window_batches(wrapper, pipeline, [location.length for location in locations], batching)
    collector = PredictionCollector(output_directory)

    def iter_examples() -> Iterator[Example]:
        for batch in batch_plan:
            batch_windows = [windows[index] for index in batch.item_indices]
            inputs = _select_inputs(wrapper, pipeline.collate(batch_windows, batch.row_count, batch.length))
            outputs = wrapper.compute_outputs(inputs)
            expected = sample_expected_outputs(wrapper, inputs, outputs, STORED_VALUES_PER_ROW * batch.row_count)
            annotations = {"windows": np.array([locations[index] for index in batch.item_indices])}
            for index, prediction, response in collector.add_batch(inputs, annotations, outputs):
                digests.append((index, compute_digest(response)))
                row = request_dataset.items[index].row
                reference_rows.append(ReferenceRow(row, prediction, labels_by_row[row], query_indices.get(row)))
            yield Example(inputs, expected, annotations)

    reference_rows = ObjectStore[ReferenceRow].create_file(output_directory / predictions.REFERENCE_ROWS_FILENAME)
    digests = ObjectStore[tuple[int, ResponseDigest]].create_file(output_directory / DIGESTS_FILENAME)
    with windows, reference_rows, digests:
        examples.save_examples(output_directory, iter_examples())
        label_pairs = ((reference.label, reference.prediction) for reference in reference_rows)
        ground_truth.require_same_numbering(dataset, pipeline.settings, label_pairs)
    save_sizes(output_directory, batch_plan, [location.length for location in locations])
    return {
        "task": pipeline.settings["task"],
        "rows": len(dataset.items),
        "requests": len(request_dataset.items),
        "cut": truncated_count,
        "label_note": label_note,
        "calls": count_calls_per_round(len(batch_plan), batching.size, wrapper.info.has_sequence),
        "padding": batching.padding,
        "similarity": _read_similarity(spec),
        **get_output_metadata(wrapper, examples.StoredExamples(output_directory)[0]),
    }


def build_calibration_inputs(
    output_directory: Path, pipeline_artifact: Artifact, spec: ModelSpec, dataset: Dataset
) -> CalibrationMetadata:
    """Save each request's first window with batch size 1, so that padding does not affect the activation ranges."""
    if not dataset.items:
        raise ModelError("this graph was calibrated on your rows, and is no longer cached: measure it again")
    wrapper = load_shared_model(spec)
    fixed_batch_size, fixed_length = spec.fixed_shape or wrapper.info.fixed_sizes
    options = PipelineOptions(fixed_batch_size=fixed_batch_size, fixed_length=fixed_length)
    pipeline = Pipeline(pipeline_artifact.directory, options)
    require_modality(dataset, pipeline.settings)
    dataset = split_embedder_pairs(dataset, pipeline)
    batches = (pipeline.collate(preprocess_item(pipeline, dataset, item).windows[:1]) for item in dataset.items)
    examples.save_examples(output_directory, (Example(_select_inputs(wrapper, inputs)) for inputs in batches))
    return {"head_width": wrapper.head_width}


def _select_inputs(wrapper: ModelWrapper, inputs: Arrays) -> Arrays:
    """Return the inputs that `wrapper` takes. An ONNX file or `--input_counts` can leave out some of the pipeline's."""
    if missing_names := [name for name in wrapper.input_names if name not in inputs]:
        raise Unsupported(f"this model takes {missing_names[0]}, which dataset rows do not provide")
    return {name: inputs[name] for name in wrapper.input_names}


def _index_queries(dataset: Dataset) -> dict[int, int]:
    """Map the row of each text pair to the first row that has the same first text."""
    first_rows: dict[str, int] = {}
    return {
        item.row: first_rows.setdefault(item.sources[0], item.row) for item in dataset.items if len(item.sources) == 2
    }


def _save_requests(
    output_directory: Path, pipeline: Pipeline, dataset: Dataset, windows: ObjectStore[Window]
) -> tuple[list[WindowLocation], int]:
    """Preprocess each item and append its windows to `windows`. Return their locations and the truncated row count."""
    locations, truncated_rows = [], set()
    with ObjectStore[EncodedRequest].create_file(output_directory / predictions.REQUESTS_FILENAME) as requests:
        for request_index, item in enumerate(dataset.items):
            encoded = preprocess_item(pipeline, dataset, item)
            for window_index, window in enumerate(encoded.windows):
                windows.append(window)
                locations.append(WindowLocation(request_index, window_index, len(encoded.windows), window.length))
            if encoded.truncated:
                truncated_rows.add(item.row)
            if dataset.modality != TEXT:  # Postprocessing reads neither pixels nor samples.
                encoded = replace(encoded, windows=[Window({}, window.length) for window in encoded.windows])
            requests.append(encoded)
    return locations, len(truncated_rows)


def _plan_window_batches(
    wrapper: ModelWrapper, pipeline: Pipeline, lengths: list[int], batching: BatchingConfig
) -> list[Batch]:
    lacks_mask = "attention_mask" in set(pipeline.settings["input_names"]) - set(wrapper.input_names)
    if pipeline.requires_equal_lengths or lacks_mask:
        return plan_unpadded_batches(lengths, batching)
    return plan_batches(lengths, batching, pipeline.max_length or max(lengths))


def _read_similarity(spec: ModelSpec) -> str:
    config_path = spec.requested_directory / "config_sentence_transformers.json"
    if spec.model_class != SENTENCE_TRANSFORMER or not config_path.is_file():
        return DEFAULT_SIMILARITY
    return json.loads(config_path.read_bytes()).get("similarity_fn_name") or DEFAULT_SIMILARITY
