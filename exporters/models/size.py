"""The size of a model's weights, which its config determines."""

from dataclasses import replace
from typing import Any

import torch

from exporters.models import loading
from exporters.spec import ModelSize, ModelSpec


def estimate_size(spec: ModelSpec, language_heads: tuple[str, ...] | None, generates: bool) -> ModelSize:
    """Return the size of `spec` without reading or allocating a weight.

    Unless `language_heads` is None, the class is the one that `loading.detect_default_class` selects with them.
    """
    if language_heads is not None:
        spec = replace(spec, model_class=loading.detect_default_class(spec, language_heads, generates))
    config = loading.read_config(spec)
    is_quantized = getattr(config, "quantization_config", None) is not None
    stored_bytes_per_parameter = 0 if is_quantized else getattr(config.dtype, "itemsize", torch.float16.itemsize)
    with torch.device("meta"):
        model = loading.get_auto_class(spec, config).from_config(config, trust_remote_code=spec.trust_remote_code)
    size = measure_size(model)
    return size._replace(checkpoint_bytes=size.parameter_count * stored_bytes_per_parameter)


def measure_size(model: Any) -> ModelSize:
    has_media_encoder = not model.config.is_encoder_decoder and model.config.get_text_config() is not model.config
    generating_module = model.get_decoder() if has_media_encoder else model
    return ModelSize(_count_parameters(model), _count_parameters(generating_module))


def _count_parameters(module: torch.nn.Module) -> int:
    """Count a tied parameter once."""
    return sum(parameter.numel() for parameter in module.parameters())
