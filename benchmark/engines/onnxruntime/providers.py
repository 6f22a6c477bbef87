"""ONNX Runtime's execution providers: their names, devices and options."""

import re
from collections.abc import Mapping
from pathlib import Path

from benchmark.core.config import Config
from benchmark.core.errors import UsageError, format_suggestion
from benchmark.core.redaction import get_unredacted, restore_secret
from exporters.precision.policy import INT8_PRECISIONS
from exporters.spec import Device, Precision, Unsupported

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"
TENSORRT = "TensorrtExecutionProvider"
DML = "DmlExecutionProvider"
MIGRAPHX = "MIGraphXExecutionProvider"
COREML = "CoreMLExecutionProvider"
PROVIDERS_BY_ALIAS = {
    "cpu": CPU,
    "cuda": CUDA,
    "tensorrt": TENSORRT,
    "dml": DML,
    "migraphx": MIGRAPHX,
    "coreml": COREML,
}

COMPILING_PROVIDERS = (TENSORRT, DML, MIGRAPHX, COREML)
"""Providers that compile the graph. They perform best with a fixed shape."""
DEVICE_ID_PROVIDERS = (CUDA, TENSORRT, DML, MIGRAPHX)
"""Providers that accept `device_id`."""
CACHE_OPTION_BY_PROVIDER = {
    TENSORRT: "trt_engine_cache_path",
    MIGRAPHX: "migraphx_model_cache_dir",
    COREML: "ModelCacheDirectory",
}
PROFILE_OPTIONS = ("trt_profile_min_shapes", "trt_profile_opt_shapes", "trt_profile_max_shapes")
ADAPTER_OPTIONS = ("performance_preference", "device_filter")
"""DirectML reads these options only when `device_id` is not set."""

_BOOLEAN_VALUES = ("0", "1")
ALLOWED_OPTIONS: dict[str, dict[str, tuple[str, ...]]] = {
    CPU: {},
    DML: {
        "performance_preference": ("default", "high_performance", "minimum_power"),
        "device_filter": ("gpu", "npu", "any"),
        "disable_metacommands": ("true", "false", "True", "False"),
    },
    COREML: {
        "MLComputeUnits": ("ALL", "CPUAndGPU", "CPUAndNeuralEngine", "CPUOnly"),
        "ModelFormat": ("MLProgram", "NeuralNetwork"),
        "SpecializationStrategy": ("Default", "FastPrediction"),
        "RequireStaticInputShapes": _BOOLEAN_VALUES,
        "EnableOnSubgraphs": _BOOLEAN_VALUES,
        "ProfileComputePlan": _BOOLEAN_VALUES,
        "AllowLowPrecisionAccumulationOnGPU": _BOOLEAN_VALUES,
    },
}
"""Allowed options and values of the providers that silently ignore invalid ones.

CUDA, TensorRT and MIGraphX reject an invalid name or value themselves.
"""
RESERVED_OPTIONS = {
    "device_id": "use --device_id",
    "use_tf32": "use --tf32",
    "enable_cuda_graph": "CUDA graphs are on unless --disable_cuda_graph is given",
    **dict.fromkeys(
        [*CACHE_OPTION_BY_PROVIDER.values(), "trt_engine_cache_enable"], "compiled models are kept in --onnx_dir"
    ),
}
"""Options that would make a row's columns incorrect or allow a stale engine to load, each with its error message."""

ProviderList = list[tuple[str, dict[str, str]]]


def resolve_provider_name(requested_name: str) -> str:
    """Return the full provider name for `requested_name`, which is an alias or a full name."""
    providers_by_name = PROVIDERS_BY_ALIAS | {name.lower(): name for name in PROVIDERS_BY_ALIAS.values()}
    if requested_name.lower() not in providers_by_name and not requested_name.endswith("ExecutionProvider"):
        raise UsageError(
            f"--provider takes {', '.join(PROVIDERS_BY_ALIAS)} or a full name, "
            f"not {requested_name}{format_suggestion(requested_name, PROVIDERS_BY_ALIAS)}"
        )
    return providers_by_name.get(requested_name.lower(), requested_name)


def get_provider_device(provider: str) -> str:
    return Device.CUDA if provider == TENSORRT else provider.removesuffix("ExecutionProvider").lower()


def parse_options(options_string: str) -> dict[str, str]:
    """Parse `KEY=VALUE,KEY=VALUE` into a dict.

    A comma starts a new option only before `KEY=`, because TensorRT's shape lists also contain commas.
    """
    pairs = [assignment.partition("=") for assignment in re.split(r",(?![^,=]*:|[+-])", options_string) if assignment]
    options = {key.strip(): value.strip() for key, _, value in pairs}
    if len(options) < len(pairs) or not all(key and value for key, value in options.items()):
        raise UsageError(f"--provider_options takes KEY=VALUE,KEY=VALUE with each key once, not {options_string}")
    return options


def get_requested_options(config: Config) -> dict[str, str]:
    """Parse `config.provider_options`. Raise `UsageError` for an option that the provider would silently ignore."""
    provider, options = config.provider, parse_options(config.provider_options)
    for key, value in options.items():
        if option_error := _get_option_error(provider, key, value):
            raise UsageError(f"--provider_options {key}={value}: {option_error}")
    # If the three name different inputs, TensorRT ignores them with a warning and builds for each shape it receives.
    min_inputs, opt_inputs, max_inputs = (_parse_profile_input_names(options.get(key, "")) for key in PROFILE_OPTIONS)
    if not min_inputs == opt_inputs == max_inputs:
        raise UsageError(f"--provider_options needs all of {', '.join(PROFILE_OPTIONS)} for the same inputs, or none")
    if config.device_id and not _supports_device_id(provider, options):
        raise UsageError(f"--device_id has no effect on {provider} here: choose its device with --provider_options")
    return options


def has_profile(config: Config) -> bool:
    """Return whether `config` sets a TensorRT optimization profile: one engine for a range of shapes."""
    return config.provider == TENSORRT and set(PROFILE_OPTIONS) <= get_requested_options(config).keys()


def _parse_profile_input_names(shapes: str) -> list[str]:
    """Return the sorted input names in `shapes`, such as `input_ids:1x8,attention_mask:1x8`, once per profile."""
    return sorted(shape_spec.rpartition(":")[0] for shape_spec in shapes.split(",") if shape_spec)


def _get_option_error(provider: str, key: str, value: str) -> str:
    if key in RESERVED_OPTIONS and provider in PROVIDERS_BY_ALIAS.values():
        return RESERVED_OPTIONS[key]
    if (allowed_options := ALLOWED_OPTIONS.get(provider)) is None:
        return ""
    if key not in allowed_options:
        return f"{provider} takes {', '.join(allowed_options) or 'no options'}{format_suggestion(key, allowed_options)}"
    return "" if value in allowed_options[key] else f"{key} takes {', '.join(allowed_options[key])}"


def _supports_device_id(provider: str, options: Mapping[str, str]) -> bool:
    return provider in DEVICE_ID_PROVIDERS and not options.keys() & set(ADAPTER_OPTIONS)


def has_session_per_shape(config: Config) -> bool:
    """Return whether ONNX Runtime compiles, captures or selects kernels for a single shape at load time."""
    int4_on_cuda = config.provider == CUDA and config.precision == Precision.INT4 and not config.is_packed
    return config.cuda_graph or config.provider in COMPILING_PROVIDERS or int4_on_cuda


def require_precision(config: Config, provider: str) -> None:
    if config.precision in INT8_PRECISIONS and provider != CPU:
        raise Unsupported("ONNX Runtime has dynamic int8 kernels on the CPU only: on a GPU use fp16 or int4")
    if config.precision == Precision.INT4 and provider not in (CPU, CUDA):
        raise Unsupported("int4 needs the CPU or CUDA provider")
    if config.precision == Precision.BF16 and provider != CUDA and not config.fast_math:
        raise Unsupported("ONNX Runtime has bf16 on CUDA, and on Arm with --enable_arm64_bfloat16_fastmath_mlas_gemm")


def build_provider_list(config: Config, cache_directory: Path | None = None) -> ProviderList:
    """Return the requested provider and then its fallback providers, each with its options.

    `cache_directory` is where the provider stores compiled models.
    """
    provider, requested_options = config.provider, get_requested_options(config)
    device_options = {"device_id": str(config.device_id)}
    cuda_options = device_options | {"use_tf32": str(int(config.tf32))}
    options = dict(device_options) if _supports_device_id(provider, requested_options) else {}
    if provider == CUDA:
        options |= cuda_options
    elif provider == TENSORRT:
        options |= _build_tensorrt_options(config, cached=cache_directory is not None)
    elif provider == COREML:  # The other format, NeuralNetwork, computes in fp16 regardless of the graph's dtypes.
        options |= {"ModelFormat": "MLProgram", "MLComputeUnits": "ALL", "SpecializationStrategy": "FastPrediction"}
    if cache_directory:
        options[CACHE_OPTION_BY_PROVIDER[provider]] = str(cache_directory)

    unredacted_options = get_unredacted(restore_secret("provider_options", config.provider_options))
    provider_chain = [(provider, options | parse_options(unredacted_options))]
    if provider == TENSORRT:
        provider_chain.append((CUDA, cuda_options))
    if provider != CPU:
        provider_chain.append((CPU, {}))
    return provider_chain


def _build_tensorrt_options(config: Config, cached: bool) -> dict[str, str]:
    """Return TensorRT's default options.

    They set no optimization profile, which would have to name the inputs of every subgraph that TensorRT creates.
    """
    # TensorRT 10 selects fp16 kernels only if they are enabled, regardless of the graph's dtypes.
    fp16_enabled = str(config.precision == Precision.FP16)
    return {
        "trt_fp16_enable": fp16_enabled,
        "trt_layer_norm_fp32_fallback": fp16_enabled,
        "trt_engine_cache_enable": str(cached),
    }
