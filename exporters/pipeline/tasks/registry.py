"""The task classes by name. A task's module is imported when it is used, so a bundle needs only its dependencies."""

import importlib
from pathlib import Path

from ..settings import PipelineOptions, PipelineSettings
from .base import PipelineTask

TASKS = {
    "classification": ("classification", "ClassificationTask"),
    "multi_label": ("classification", "MultiLabelTask"),
    "score": ("classification", "ScoreTask"),
    "regression": ("classification", "RegressionTask"),
    "embedding": ("embedding", "EmbeddingTask"),
    "token_classification": ("token_classification", "TokenClassificationTask"),
    "fill_mask": ("fill_mask", "FillMaskTask"),
    "question_answering": ("question_answering", "QuestionAnsweringTask"),
    "ctc": ("ctc", "CtcTask"),
    "next_token": ("next_token", "NextTokenTask"),
    "generation": ("generation", "GenerationTask"),
    "raw": ("raw", "RawTask"),
}
"""The module and class of each task."""


def create_task(directory: Path, settings: PipelineSettings, options: PipelineOptions) -> PipelineTask:
    module_name, class_name = TASKS[settings["task"]]
    task_class = getattr(importlib.import_module(f".{module_name}", __package__), class_name)
    return task_class(directory, settings, options)
