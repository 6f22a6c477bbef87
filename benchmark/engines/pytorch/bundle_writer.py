"""Saves a model for a bundle, as an exported program that depends only on PyTorch."""

from pathlib import Path
from typing import Any

import torch

from benchmark.engines.base import Job
from benchmark.engines.pytorch.eager import build_session_settings
from exporters.models import loading
from exporters.spec import NeedsFixedShape, Precision, Unsupported
from exporters.torch import casting, experts, program

PROGRAM_FILE = "model.pt2"


def write_bundle(job: Job, bundle_directory: Path) -> dict[str, Any]:
    """Export the model of `job` to `bundle_directory`, and return the settings for session.py."""
    config, wrapper = job.config, loading.load_model(job.model)
    if any(map(experts.get_replacement_class, wrapper.modules())):
        raise Unsupported("a mixture-of-experts model can be bundled only on ONNX Runtime")
    settings = build_session_settings(config)
    _ = wrapper.dimensions  # Compute this cached property while the model is still in fp32.
    if config.precision != Precision.FP32:
        casting.cast_model(wrapper, Precision(config.precision))
    try:
        exported_program = program.capture_program(wrapper, getattr(torch, settings["float_type"]))
    except NeedsFixedShape as error:
        raise Unsupported(f"{error}: bundle it on ONNX Runtime, or use --plan") from error
    exported_program.example_inputs = None
    for node in exported_program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It contains this machine's file paths.
    torch.export.save(exported_program, bundle_directory / PROGRAM_FILE)
    return {"file": PROGRAM_FILE, "inputs": wrapper.input_names, **settings}
