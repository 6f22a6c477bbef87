"""The translation rules, with one module per operator category."""

from exporters.tensorflow.operators import (
    cached_attention,
    convolutions,
    elementwise,
    factories,
    indexing,
    layers,
    linear_attention,
    reductions,
    routing,
    shapes,
)

__all__ = [
    "cached_attention",
    "convolutions",
    "elementwise",
    "factories",
    "indexing",
    "layers",
    "linear_attention",
    "reductions",
    "routing",
    "shapes",
]
