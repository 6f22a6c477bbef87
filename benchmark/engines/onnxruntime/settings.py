"""The session settings of a Config, which the engine, the generator and a bundle all pass to `open_session`."""

from pathlib import Path
from typing import Any

from benchmark.core.config import Config
from benchmark.engines.base import Job
from benchmark.engines.entry import copy_graph
from benchmark.engines.onnxruntime.providers import CUDA, DML, TENSORRT, build_provider_list
from benchmark.engines.onnxruntime.session import SessionSettings
from exporters.spec import Precision

STOP_SPINNING_KEY = "session.force_spinning_stop"
FAST_MATH_KEY = "mlas.enable_gemm_fastmath_arm64_bfloat16"


def build_session_settings(config: Config) -> SessionSettings:
    """Return the settings of a session that serves every shape, with no CUDA graph."""
    entries, environment = {"session.record_ep_graph_assignment_info": "1"}, {}
    if config.component:  # Its threads must not spin-wait while the next submodule runs.
        entries[STOP_SPINNING_KEY] = "1"
    if config.fast_math:
        entries[FAST_MATH_KEY] = "1"
    if config.provider == TENSORRT and not config.tf32:
        environment["NVIDIA_TF32_OVERRIDE"] = "0"  # TensorRT defaults to TF32, and has no provider option for it.
    if config.provider == CUDA and (config.precision == Precision.BF16 or config.is_packed):
        # This limit is meant for fp32, but it also disables the memory-efficient kernel for bf16 below 256 tokens.
        # Without that kernel, packed attention restores the padding and synchronizes in every layer.
        environment["ORT_MIN_SEQ_LEN_EFFICIENT_ATTENTION_FP32"] = "0"
    return SessionSettings(
        providers=build_provider_list(config),
        threads=config.threads,
        entries=entries,
        environment=environment,
        memory_pattern=config.provider != DML,  # DirectML does not support it.
        axis_sizes={},
    )


def build_generation_settings(job: Job) -> SessionSettings:
    """Return the settings of each session of a generator."""
    settings = build_session_settings(job.config)
    if job.encoder:  # One session's threads must not spin-wait while another runs.
        settings.entries[STOP_SPINNING_KEY] = "1"
    return settings


def enable_cuda_graph(settings: SessionSettings) -> SessionSettings:
    """Return a copy of `settings` whose requested provider captures a CUDA graph."""
    (provider, options), *fallback_providers = settings.providers
    return settings._replace(providers=[(provider, options | {"enable_cuda_graph": "1"}), *fallback_providers])


def write_bundle(job: Job, bundle_directory: Path) -> dict[str, Any]:
    """Copy the graphs of `job` to `bundle_directory`, and return the settings for session.py."""
    graph_file = copy_graph(job, bundle_directory)
    if not job.model.stage:
        return {"file": graph_file, **build_session_settings(job.config)._asdict()}
    encoder_file = job.encoder and f"encoder/{copy_graph(job.encoder, bundle_directory / 'encoder')}"
    return {
        "graphs": [graph_file, encoder_file],
        "device": [job.config.device, job.config.device_id],
        **build_generation_settings(job)._asdict(),
    }
