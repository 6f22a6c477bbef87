"""One vector per request."""

from pathlib import Path
from typing import TypedDict

import numpy as np

from ..request import Arrays, EncodedRequest, Response
from ..settings import PipelineOptions, PipelineSettings
from .base import SingleWindowTask


class EmbeddingSettings(TypedDict):
    output_name: str
    """The output that contains the embedding. One with a vector per token is mean-pooled."""
    truncate_dim: int | None
    """The number of leading values to return; None for all."""


class EmbeddingTask(SingleWindowTask):
    def __init__(self, directory: Path, settings: PipelineSettings, options: PipelineOptions) -> None:
        super().__init__(directory, settings, options)
        self.output_names = (settings["task_settings"]["output_name"],)

    def postprocess(self, encoded: EncodedRequest, outputs: list[Arrays]) -> Response:
        [window_outputs] = outputs
        settings: EmbeddingSettings = self.settings["task_settings"]
        vectors = window_outputs[settings["output_name"]].astype(np.float32, copy=False)
        embedding = vectors.mean(0) if vectors.ndim == 2 else vectors.ravel()
        return {"embedding": embedding[: settings["truncate_dim"]].tolist()}
