"""`ImageTokenWrapper`: a model such as LLaVA, whose `input_ids` contain one placeholder token per image feature."""

import contextlib
import inspect
from typing import Any

import numpy as np
import torch

from exporters.data.base import BatchGenerator
from exporters.data.built_in import CHECK
from exporters.models.model_wrapper import ModelWrapper
from exporters.spec import TEXT_INPUT_NAMES, Arrays, Shape


def requires_image_tokens(model: Any) -> bool:
    """Return whether `model` checks that its `input_ids` have as many image tokens as its image has features."""
    get_mask = getattr(model.base_model, "get_placeholder_mask", None)
    return (
        get_mask is not None
        and "image_features" in inspect.signature(get_mask).parameters
        and getattr(model.config, "image_token_id", None) is not None
    )


class ImageTokenWrapper(ModelWrapper):
    """Each synthetic row has the tokens of one image, followed by `sequence_length` tokens of text."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        # A model that needs more than `pixel_values` can still generate from text, so it must load.
        with contextlib.suppress(Exception), torch.no_grad():
            image = torch.zeros(1, *self.signature.sizes["pixel_values"])
            self.image_token_count = self.model.base_model.get_image_features(image).pooler_output[0].shape[-2]

    def make_inputs(self, shape: Shape, variant: int = 0, padded: bool = False, data: BatchGenerator = CHECK) -> Arrays:
        inputs, image_token = super().make_inputs(shape, variant, padded, data), self.config.image_token_id
        inputs["input_ids"][inputs["input_ids"] == image_token] = abs(image_token - 1)
        for name, value in zip(TEXT_INPUT_NAMES, (image_token, 1, 0)):
            if name in inputs:
                inputs[name] = np.pad(inputs[name], ((0, 0), (self.image_token_count, 0)), constant_values=value)
        return inputs
