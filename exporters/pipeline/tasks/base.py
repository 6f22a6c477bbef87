"""The interface of a task."""

from abc import ABC, abstractmethod
from pathlib import Path

from ..encoders import create_encoder
from ..request import Arrays, EncodedRequest, Request, Response
from ..settings import PipelineOptions, PipelineSettings


class PipelineTask(ABC):
    """Converts a request to model inputs, and the model's outputs to a response. Its methods are thread-safe."""

    output_names: tuple[str, ...] = ()
    """The model's outputs that `postprocess` reads. Empty means all."""

    def __init__(self, directory: Path, settings: PipelineSettings, options: PipelineOptions) -> None:
        self.directory, self.settings, self.options = directory, settings, options

    @abstractmethod
    def preprocess(self, request: Request) -> EncodedRequest:
        """Raise `RequestError` if the task cannot take `request`."""

    @abstractmethod
    def postprocess(self, encoded: EncodedRequest, outputs: list[Arrays]) -> Response:
        """Return the response. `outputs` has one element per window, without the batch axis and without padding."""


class SingleWindowTask(PipelineTask):
    """A task of any modality, whose preprocessing is that of the modality's encoder."""

    def __init__(self, directory: Path, settings: PipelineSettings, options: PipelineOptions) -> None:
        super().__init__(directory, settings, options)
        self.encoder = create_encoder(directory, settings, options)

    def preprocess(self, request: Request) -> EncodedRequest:
        return self.encoder.encode(request)
