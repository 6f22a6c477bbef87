"""Convert an image file to model inputs with transformers' image processor."""

from functools import cached_property
from pathlib import Path
from typing import Any, TypedDict

import numpy as np

from .media import get_media_path, load_image, load_processor
from .request import EncodedRequest, Request, RequestError, Window
from .settings import PipelineOptions, PipelineSettings


class ImageSettings(TypedDict):
    image_shape: list[int]
    """Channels, height and width."""
    trust_remote_code: bool


class ImageEncoder:
    def __init__(self, directory: Path, settings: PipelineSettings, options: PipelineOptions) -> None:
        image_settings: ImageSettings = settings["encoder"]
        self.image_shape = tuple(image_settings["image_shape"])
        self.directory, self.trust_remote_code = directory, image_settings["trust_remote_code"]

    @cached_property
    def processor(self) -> Any:
        """Loaded on first use, so that a process that only postprocesses does not import transformers."""
        return load_processor("AutoImageProcessor", self.directory, self.trust_remote_code)

    def encode(self, request: Request) -> EncodedRequest:
        image = load_image(get_media_path(request), self.image_shape[0])
        pixels = self.processor(image, return_tensors="np")["pixel_values"][0]
        if pixels.shape != self.image_shape:
            raise RequestError(f"is processed to the shape {pixels.shape}, and the model takes {self.image_shape}")
        return EncodedRequest([Window({"pixel_values": pixels.astype(np.float32)}, 1)])
