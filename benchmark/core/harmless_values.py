"""The allow-lists of environment variables and provider options whose values may be saved in clear."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

# fmt: off
TEXT_VARIABLES = (
    "OMP_WAIT_POLICY", "OMP_SCHEDULE", "OMP_NUM_THREADS", "OMP_DISPLAY_ENV", "OMP_TARGET_OFFLOAD", "GOMP_SPINCOUNT",
    "KMP_LIBRARY", "KMP_BLOCKTIME", "KMP_SCHEDULE", "KMP_TOPOLOGY_METHOD", "MKL_CBWR", "MKL_THREADING_LAYER",
    "MKL_INTERFACE_LAYER", "OPENBLAS_CORETYPE", "ONEDNN_VERBOSE", "DNNL_VERBOSE", "ONEDNN_CPU_ISA_HINTS",
    "DNNL_CPU_ISA_HINTS", "LD_PRELOAD", "GLIBC_TUNABLES", "MALLOC_CONF", "PYTHONMALLOC", "PYTORCH_*ALLOC_CONF",
    "TORCHINDUCTOR_MAX_AUTOTUNE_*_BACKENDS", "TORCHINDUCTOR_MAX_AUTOTUNE_GEMM_SEARCH_SPACE", "XLA_FLAGS",
    "TF_XLA_FLAGS", "CUDA_MODULE_LOADING", "CUBLAS_WORKSPACE_CONFIG",
)
"""Patterns of the variables that take words or paths. Any other is harmless only if it is a number or a switch."""
PROVIDER_OPTIONS = (
    # CUDA, ROCm and MIGraphX.
    "device_id", "gpu_mem_limit", "arena_extend_strategy", "cudnn_conv*", "user_compute_stream", "sdpa_kernel",
    "tunable_op_*", "migraphx_*_enable", "migraphx_mem_limit", "migraphx_arena_extend_strategy", "migraphx_*_dir",
    "migraphx_int8_calibration_table_name",
    # TensorRT.
    "trt_profile_*_shapes", "trt_max_*", "trt_min_subgraph_size", "trt_tactic_sources", "trt_*_path", "trt_*_paths",
    "trt_engine_cache_prefix", "trt_int8_calibration_table_name", "trt_op_types_to_exclude", "trt_preview_features",
    # Core ML and DirectML.
    "MLComputeUnits", "ModelFormat", "SpecializationStrategy", "ModelCacheDirectory", "performance_preference",
    "device_filter",
    # OpenVINO, QNN, Vitis AI and WebGPU.
    "device_type", "precision", "model_priority", "load_config", "reshape_input", "layout", "cache_dir", "cache_key",
    "backend_type", "backend_path", "htp_performance_mode", "profiling_level", "qnn_context_priority",
    "rpc_control_latency", "soc_model", "config_file", "target", "preferredLayout", "powerPreference",
)
"""Patterns of the options of ONNX Runtime's providers that take more than a switch or a small number."""
# fmt: on

_SWITCH_OR_SMALL_NUMBER = re.compile(r"|true|false|on|off|yes|no|-?[0-9]{1,3}(\.[0-9]{1,6})?", re.IGNORECASE)
_QUANTITY = re.compile(r"-?[0-9]{1,15}(\.[0-9]+)?([kmg]i?b?|b|ms|us)?", re.IGNORECASE)
_CREDENTIAL_WORD = re.compile(r"key|token|secret|pass|pwd|credential|auth|(?<![a-z])pin(?![a-z])", re.IGNORECASE)
_EMBEDDED_CREDENTIAL = re.compile(rf"://|:[^\s/]*@|\bhf_\w{{30}}|(?:{_CREDENTIAL_WORD.pattern})s?=", re.IGNORECASE)


def is_trivial(value: str) -> bool:
    """Return whether `value` is a switch or a small number, and so too short to be a secret under any name."""
    return bool(_SWITCH_OR_SMALL_NUMBER.fullmatch(value.strip()))


def is_harmless_variable(name: str, value: str) -> bool:
    """Return whether the value of `name`, which belongs to a library's family of tuning variables, is harmless."""
    is_quantity = bool(_QUANTITY.fullmatch(value)) and not _CREDENTIAL_WORD.search(name)
    return is_trivial(value) or is_quantity or _is_listed(name, value, TEXT_VARIABLES)


def is_harmless_provider_option(key: str, value: str) -> bool:
    return is_trivial(value) or _is_listed(key, value, PROVIDER_OPTIONS)


def is_harmless_url_path(path: str) -> bool:
    """Return whether `path` has only short words, such as `/triton/v1`, before an optional `/v2/models/NAME`."""
    return bool(re.fullmatch(r"(/([a-z]{1,12}[0-9]{0,2}([_.-][a-z]{1,12}[0-9]{0,2}){0,2})?)*(/v2/models/.+)?", path))


def matches_any_pattern(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _is_listed(name: str, value: str, patterns: Iterable[str]) -> bool:
    return matches_any_pattern(name, patterns) and not _EMBEDDED_CREDENTIAL.search(value)
