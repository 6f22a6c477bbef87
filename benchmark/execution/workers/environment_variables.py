"""Environment variables that affect latency. Each is either removed for the workers or recorded in the row."""

import os
from collections.abc import Mapping

from benchmark.core.harmless_values import matches_any_pattern
from benchmark.core.redaction import format_variables

# fmt: off
REMOVED_VARIABLES = (
    # Thread count and affinity.
    "OMP_THREAD_LIMIT", "OMP_DYNAMIC", "OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY",
    "KMP_HW_SUBSET", "KMP_PLACE_THREADS", "KMP_ALL_THREADS", "KMP_DEVICE_THREAD_LIMIT", "MKL_NUM_THREADS",
    "MKL_DOMAIN_NUM_THREADS", "TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS",
    # Instruction set.
    "ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA", "MKL_ENABLE_INSTRUCTIONS", "ATEN_CPU_CAPABILITY",
    # Precision and device.
    "ONEDNN_DEFAULT_FPMATH_MODE", "DNNL_DEFAULT_FPMATH_MODE", "NVIDIA_TF32_OVERRIDE",
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "PYTORCH_ENABLE_MPS_FALLBACK", "PYTORCH_MPS_FAST_MATH",
)
"""Variables that would contradict the row's thread count, CPU, precision or device."""
RECORDED_PATTERNS = (
    "OMP_*", "GOMP_*", "KMP_*", "MKL_*", "OPENBLAS_*", "ONEDNN_*", "DNNL_*",
    "LD_PRELOAD", "GLIBC_TUNABLES", "MALLOC_*", "TCMALLOC_*", "MIMALLOC_*", "THP_MEM_ALLOC_ENABLE", "PYTHONMALLOC",
    "TORCHINDUCTOR_*", "TORCHDYNAMO_*", "TORCH_CUDNN_*", "PYTORCH_JIT*", "PYTORCH_*ALLOC_CONF", "PYTORCH_NO_*_CACHING",
    "XLA_FLAGS", "TF_XLA_FLAGS", "TF_ENABLE_*", "TF_ONEDNN_*", "TF_DETERMINISTIC_OPS",
    "ORT_ENABLE_*", "ORT_DISABLE_*ATTENTION*", "ORT_TENSORRT_*",
    "CUDA_LAUNCH_BLOCKING", "CUDA_MODULE_LOADING", "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", "CUBLAS_WORKSPACE_CONFIG",
)
"""Patterns of variables that tune an engine, as a deployment might."""
# fmt: on
UNRECORDED_PATTERNS = ("*_DIR", "*_PATH", "*_URL", "*REDIS*")
"""Patterns of paths and URLs, which do not affect latency."""


def get_worker_environment(environment: Mapping[str, str], keep_tuning: bool = True) -> dict[str, str]:
    """Return `environment` without REMOVED_VARIABLES, and without RECORDED_PATTERNS unless `keep_tuning` is set.

    The control does not keep tuning variables: it would be affected by a tuning change, and so mask it.
    """
    removed_patterns = REMOVED_VARIABLES if keep_tuning else REMOVED_VARIABLES + RECORDED_PATTERNS
    return {name: value for name, value in environment.items() if not matches_any_pattern(name, removed_patterns)}


def format_recorded_variables(environment: Mapping[str, str]) -> str:
    """Return the value of the `variables` column: shell-quoted assignments."""
    variables = {
        name: value
        for name, value in sorted(environment.items())
        if matches_any_pattern(name, RECORDED_PATTERNS) and not matches_any_pattern(name, UNRECORDED_PATTERNS)
    }
    return os.fsencode(format_variables(variables)).decode(errors="replace")
