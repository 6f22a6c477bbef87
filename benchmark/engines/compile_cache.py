"""A cache of compiled graphs, so that later workers and runs do not compile them again."""

import platform
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmark.engines.base import Job
from benchmark.measure.gpu import list_gpu_names
from exporters.cache.store import ArtifactCache, BuildStep
from exporters.cache.versions import hash_library

COMPILER_LIBRARIES = ("onnxruntime", "tensorrt", "tensorrt_libs", "tensorrt_bindings")


def get_compiled_directory(job: Job, label: str, key: dict[str, Any], compile_callback: Callable[[Path], None]) -> Path:
    """Return the cache directory of a compiled graph. On a cache miss, `compile_callback` populates it.

    `key` must contain everything that the result depends on, except the graph and the host.
    """
    step: BuildStep = BuildStep(
        job.scratch.name, label, key | _get_environment_key(job), f"{__name__}:populate_directory", (compile_callback,)
    )
    step = replace(step, reads_user_data=bool(job.config.calibration_id))
    return ArtifactCache(job.scratch.parent).build_artifact(step, []).directory


def _get_environment_key(job: Job) -> dict[str, Any]:
    assert job.artifact
    return {
        "graph": [job.artifact.parent.name, job.artifact.stat().st_mtime_ns],
        "libraries": [hash_library(name) for name in COMPILER_LIBRARIES],
        "tf32": job.config.tf32,
        "device_id": job.config.device_id,
        "gpus": list_gpu_names(),
        "host": [platform.node(), platform.platform()],
    }


def populate_directory(output_directory: Path, compile_callback: Callable[[Path], None]) -> dict[str, Any]:
    """Call `compile_callback` on `output_directory`. This is the builder of the cache's `BuildStep`."""
    compile_callback(output_directory)
    return {}
