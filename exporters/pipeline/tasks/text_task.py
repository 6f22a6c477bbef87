"""The base class of the tasks that only text models have."""

from pathlib import Path

from ..request import EncodedRequest, Request
from ..settings import PipelineOptions, PipelineSettings
from ..text_encoder import TextEncoder
from .base import PipelineTask


class TextTask(PipelineTask):
    def __init__(self, directory: Path, settings: PipelineSettings, options: PipelineOptions) -> None:
        super().__init__(directory, settings, options)
        self.encoder = TextEncoder(directory, settings, options)
        self.tokenizer = self.encoder.tokenizer

    def preprocess(self, request: Request) -> EncodedRequest:
        return self.encoder.encode(request)
