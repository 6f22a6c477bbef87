"""Probing of a provider, the causes of a session's errors, and inspection of what a session runs."""

import contextlib
import os
import re
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from typing import IO, Any, TypeVar

import numpy as np

from benchmark.core.config import Config
from benchmark.core.errors import Unavailable, format_one_line
from benchmark.core.redaction import redact_secrets
from benchmark.engines.onnxruntime.providers import COREML, CPU, CUDA, DML, MIGRAPHX, TENSORRT
from benchmark.engines.onnxruntime.session import open_session
from benchmark.engines.onnxruntime.settings import build_session_settings
from benchmark.measure import gpu
from exporters.spec import Device

Result = TypeVar("Result")

# y = x + x for one float, at opset 13: the smallest graph that makes a provider initialize its device.
PROBE_GRAPH = bytes.fromhex(
    "08083a350a0e0a01780a017812017922034164641201675a0f0a0178120a0a08080112040a020801"
    "620f0a0179120a0a08080112040a0208014202100d"
)
CUDA_PROBE_GRAPH = """
<ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1]>
trial (float[1] x) => (float[1, 1, 8] y) <int64[3] tokens = {1, 1, 8}, int64[2] matrix = {8, 24}, int64[1] row = {24}> {
    input = Expand(x, tokens)
    weights = Expand(x, matrix)
    bias = Expand(x, row)
    y = com.microsoft.Attention <num_heads = 1> (input, weights, bias)
}
"""
"""The CUDA provider loads cuDNN only when an operator requires it, as Attention does."""
KERNEL_DEBUG_VARIABLE = "ORT_ENABLE_ATTENTION_KERNEL_DEBUG_INFO"
STDOUT_DESCRIPTOR, STDERR_DESCRIPTOR = 1, 2
PROVIDER_REQUIREMENTS = {
    CUDA: "an NVIDIA GPU, its driver, and the libraries of onnxruntime-gpu[cuda,cudnn]",
    TENSORRT: "an NVIDIA GPU, its driver, TensorRT 10, and the libraries of onnxruntime-gpu[cuda,cudnn]",
    DML: "Windows, a DirectX 12 GPU and the onnxruntime-directml wheel",
    MIGRAPHX: "Linux, an AMD GPU, ROCm with MIGraphX, and the onnxruntime-migraphx wheel",
    COREML: "macOS and the onnxruntime wheel",
}


def load_with_capture_fallback(load: Callable[[bool], Result], use_cuda_graph: bool) -> tuple[Result, str]:
    """Call `load(use_cuda_graph)`, then `load(False)` if CUDA graph capture fails. Return its result and that error."""
    try:
        return load(use_cuda_graph), ""
    except Exception as error:
        # Capture fails in the session on copies or control flow, and in CUDA on a kernel that waits for the host.
        if not use_cuda_graph or "captur" not in str(error).lower():
            raise
        capture_error = extract_root_cause(error)
    return load(False), capture_error  # Outside `except`, where the traceback no longer keeps the failed session alive.


def probe_provider(config: Config) -> None:
    """Run the probe graph on `config.provider`. Raise `Unavailable` with the cause if that fails."""
    settings = build_session_settings(config)
    with _capture_native_output(STDERR_DESCRIPTOR) as log:
        try:
            inputs = {"x": np.ones(1, np.float32)}
            open_session(PROBE_GRAPH, settings).run(None, inputs)
            if config.device == Device.CUDA:
                cuda_providers = settings.providers[-2:]  # TensorRT falls back to CUDA for unsupported operators.
                session = open_session(_build_cuda_probe_graph(), settings._replace(providers=cuda_providers))
                session.run(None, inputs)
        except Exception as error:
            log.seek(0)
            raise Unavailable(_format_probe_error(config, error, log.read().decode(errors="replace"))) from error


def _build_cuda_probe_graph() -> bytes:
    import onnx.parser  # A module-level import would add to the measured memory of every session.

    return onnx.parser.parse_model(CUDA_PROBE_GRAPH).SerializeToString()


def _format_probe_error(config: Config, error: Exception, log: str) -> str:
    cause = redact_secrets(extract_root_cause(error, log), config.provider_options)
    if config.provider_options and re.search(r"option|for the key|parse", cause, re.IGNORECASE):
        return f"{config.provider} rejected --provider_options {config.provider_options}: {cause}"
    causes = filter(None, [gpu.get_driver_error() if config.device == Device.CUDA else "", cause.rstrip(".")])
    requirements = PROVIDER_REQUIREMENTS.get(config.provider, "its hardware, and a build of onnxruntime that has it")
    return f"{config.provider} did not start: {'; '.join(causes)}. It needs {requirements} (docs/devices.md)"


def extract_root_cause(error: Exception, log: str = "") -> str:
    """Return the message of `error` without its C++ signatures. A missing library is reported only in `log`."""
    error_output = f"{log}\n{error}"
    if "cuDNN is unavailable" in error_output:
        return "cuDNN 9 was not found"
    if match := re.search(r'(\S+): cannot open shared object file|depends on "(.+?)" which is missing', error_output):
        return f"{match[1] or match[2]} was not found"
    if match := re.search(r"(CUDA|CUDNN|CUBLAS|HIP) failure \d+: [^;\n]+", error_output):
        return match[0].strip()
    return format_one_line(re.split(r"\[ONNXRuntimeError\] : \d+ : \w+ : ", str(error))[-1])


@contextlib.contextmanager
def _capture_native_output(descriptor: int) -> Iterator[IO[bytes]]:
    """Capture what native code writes to the file descriptor `descriptor`, and forward it on exit."""
    with tempfile.TemporaryFile() as log, os.fdopen(os.dup(descriptor), "wb") as original_stream:
        os.dup2(log.fileno(), descriptor)
        try:
            yield log
        finally:
            os.dup2(original_stream.fileno(), descriptor)
            log.seek(0)
            original_stream.write(log.read())


@contextlib.contextmanager
def capture_attention_kernels() -> Iterator[set[str]]:
    """Yield a set that, on exit, contains the names of the attention kernels that were selected.

    Create and run the CUDA session inside the context.
    """
    kernel_names: set[str] = set()
    os.environ[KERNEL_DEBUG_VARIABLE] = "1"
    try:
        with _capture_native_output(STDOUT_DESCRIPTOR) as log:
            yield kernel_names
            log.seek(0)
            kernel_names.update(re.findall(r"SdpaKernel=(\w+)", log.read().decode()))
    finally:
        del os.environ[KERNEL_DEBUG_VARIABLE]


def get_operator_placement(session: Any) -> dict[str, Counter[str]]:
    """Return, for each provider, the count of each operator type assigned to it."""
    operator_placement: dict[str, Counter[str]] = {}
    for subgraph in session.get_provider_graph_assignment_info():
        operator_placement.setdefault(subgraph.ep_name, Counter()).update(node.op_type for node in subgraph.get_nodes())
    return operator_placement or {CPU: Counter()}


def compute_provider_share(operator_placement: dict[str, Counter[str]], provider: str) -> float:
    """Return the fraction of the operators that are assigned to `provider`, or 1 for a graph with no operators."""
    total_count = sum(operators.total() for operators in operator_placement.values())
    return operator_placement[provider].total() / total_count if total_count else 1
