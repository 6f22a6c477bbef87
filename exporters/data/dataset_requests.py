"""Preprocessing of a dataset's items by a pipeline, with errors that name the dataset's row."""

from dataclasses import replace

from exporters.data.dataset import SPEECH, TEXT, VISION, Dataset, DatasetItem
from exporters.pipeline.pipeline import Pipeline
from exporters.pipeline.request import EncodedRequest, RequestError
from exporters.pipeline.settings import PipelineSettings
from exporters.spec import ModelError, Unsupported

MODALITY_LABELS = {TEXT: "text", VISION: "images", SPEECH: "audio"}


def require_modality(dataset: Dataset, settings: PipelineSettings) -> None:
    if dataset.modality != settings["modality"]:
        raise Unsupported(
            f"{dataset.name} has {MODALITY_LABELS[dataset.modality]}, "
            f"and this model takes {MODALITY_LABELS[settings['modality']]}"
        )


def preprocess_item(pipeline: Pipeline, dataset: Dataset, item: DatasetItem) -> EncodedRequest:
    """Preprocess `item`. Raise ModelError, with its row number in `dataset`, if the pipeline rejects it."""
    try:
        return pipeline.preprocess([item.to_request()])[0]
    except RequestError as error:
        raise ModelError(f"row {item.row} of {dataset.name} {error.cause}") from error


def split_embedder_pairs(dataset: Dataset, pipeline: Pipeline) -> Dataset:
    """Return a dataset with one item per request. With two prompts, a pair is a query and a document."""
    if pipeline.settings["task"] != "embedding" or not dataset.has_pairs:
        return dataset
    dataset = dataset.flatten_pairs()
    if len(pipeline.options.prompts) < 2:
        return dataset
    items = (item._replace(role="document" if index % 2 else "query") for index, item in enumerate(dataset.items))
    return replace(dataset, items=tuple(items))
