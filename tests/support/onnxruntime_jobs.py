"""Factories for ONNX Runtime Configs and Jobs, for tests that use the engine without a worker."""

import onnx

from benchmark.core.config import Config
from benchmark.engines.base import Job
from benchmark.engines.onnxruntime.providers import get_provider_device


def make_config(provider, provider_options="", **overrides):
    device = get_provider_device(provider)
    return Config("m", "onnxruntime", device, provider=provider, provider_options=provider_options, **overrides)


def make_job(config, artifact, output_names=("y",)):
    """Return a Job whose compile cache is the directory `compiled` next to `artifact`."""
    return Job(config, None, artifact, output_names, (), artifact.parent / "compiled")


def save_graph(graph_text, directory):
    """Parse `graph_text`, in ONNX's text syntax, and save it as model.onnx in `directory`. Return its path."""
    artifact = directory / "model.onnx"
    onnx.save(onnx.parser.parse_model(graph_text), artifact)
    return artifact
