"""Select the encoder of a modality. Only that encoder's dependencies are imported."""

from pathlib import Path
from typing import Protocol

from .request import EncodedRequest, Request
from .settings import PipelineOptions, PipelineSettings


class Encoder(Protocol):
    def encode(self, request: Request) -> EncodedRequest: ...


def create_encoder(directory: Path, settings: PipelineSettings, options: PipelineOptions) -> Encoder:
    if settings["modality"] == "vision":
        from .image_encoder import ImageEncoder

        return ImageEncoder(directory, settings, options)
    if settings["modality"] == "speech":
        from .audio_encoder import AudioEncoder

        return AudioEncoder(directory, settings, options)
    from .text_encoder import TextEncoder

    return TextEncoder(directory, settings, options)
