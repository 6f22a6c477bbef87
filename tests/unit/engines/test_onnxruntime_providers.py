"""The options that each execution provider receives."""

import sys
from pathlib import Path

import onnxruntime
import pytest

from benchmark.core.config import Config
from benchmark.core.errors import UsageError
from benchmark.engines.onnxruntime.providers import (
    COREML,
    CPU,
    CUDA,
    DML,
    MIGRAPHX,
    PROFILE_OPTIONS,
    TENSORRT,
    build_provider_list,
    parse_options,
    require_precision,
)
from benchmark.engines.onnxruntime.settings import build_session_settings
from exporters.spec import Unsupported
from tests.support.onnxruntime_jobs import make_config


def get_primary_options(config, cache_directory=None):
    """Return the options of the first provider in the provider list."""
    return build_provider_list(config, cache_directory)[0][1]


def test_tensorrt_gets_precision_engine_cache_and_cuda_fallback():
    config = make_config(TENSORRT, precision="fp16", device_id=1)
    (_, options), cuda_entry, cpu_entry = build_provider_list(config, Path("engines"))
    assert not options.keys() & set(PROFILE_OPTIONS)
    assert options["trt_fp16_enable"] == "True"
    assert options["device_id"] == "1"
    assert options["trt_engine_cache_enable"] == "True"
    assert options["trt_engine_cache_path"] == "engines"
    assert cuda_entry == (CUDA, {"device_id": "1", "use_tf32": "0"})
    assert cpu_entry == (CPU, {})
    assert get_primary_options(make_config(TENSORRT))["trt_fp16_enable"] == "False"


def test_tensorrt_option_names_exist_in_installed_wheel():
    if TENSORRT not in onnxruntime.get_available_providers():
        pytest.skip("needs onnxruntime-gpu")
    [library] = Path(onnxruntime.__file__).parent.glob("capi/onnxruntime_pybind11_state*")
    binary = library.read_bytes()
    option_names = [*get_primary_options(make_config(TENSORRT), Path("engines")), *PROFILE_OPTIONS]
    assert [name for name in option_names if name.encode() not in binary] == []


def test_installed_tensorrt_provider_links_library_whose_version_is_queried():
    if sys.platform != "linux" or TENSORRT not in onnxruntime.get_available_providers():
        pytest.skip("needs onnxruntime-gpu on Linux")
    library = Path(onnxruntime.__file__).parent / "capi" / "libonnxruntime_providers_tensorrt.so"
    assert b"libnvinfer.so.10\0" in library.read_bytes()


def test_user_options_override_defaults_and_may_contain_lists():
    assignments = [f"{name}=ids:1x8,mask:1x8" for name in PROFILE_OPTIONS] + ["trt_tactic_sources=-CUDNN,+CUBLAS"]
    tensorrt_options = get_primary_options(make_config(TENSORRT, ",".join(assignments)))
    assert tensorrt_options["trt_profile_opt_shapes"] == "ids:1x8,mask:1x8"
    assert tensorrt_options["trt_tactic_sources"] == "-CUDNN,+CUBLAS"
    coreml_options = get_primary_options(make_config(COREML, "MLComputeUnits=CPUOnly"))
    assert coreml_options["MLComputeUnits"] == "CPUOnly"
    assert coreml_options["ModelFormat"] == "MLProgram"


def test_directml_disables_memory_pattern_and_gets_one_adapter_selector():
    assert not build_session_settings(make_config(DML)).memory_pattern
    assert build_session_settings(make_config(CPU)).memory_pattern
    assert get_primary_options(make_config(DML, device_id=1)) == {"device_id": "1"}
    assert get_primary_options(make_config(DML, "device_filter=npu")) == {"device_filter": "npu"}


@pytest.mark.parametrize("options_string", ["a", "a=", "=1", "a=1,b", "a=1,a=2"])
def test_parse_options_rejects_malformed_string(options_string):
    with pytest.raises(UsageError, match="KEY=VALUE"):
        parse_options(options_string)


@pytest.mark.parametrize("provider", [TENSORRT, COREML, DML, MIGRAPHX])
@pytest.mark.parametrize("precision", ["int8", "int4", "bf16"])
def test_compiling_providers_reject_precisions_other_than_fp32_and_fp16(provider, precision):
    with pytest.raises(Unsupported, match=precision):
        require_precision(Config("m", "onnxruntime", precision=precision), provider)
