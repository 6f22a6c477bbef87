"""Builds a TensorRT engine for one shape."""

from functools import partial
from pathlib import Path

import tensorrt as trt

from benchmark.engines.base import InputShapes, Job
from benchmark.engines.compile_cache import get_compiled_directory
from exporters.error_messages import OUT_OF_MEMORY_PATTERN
from exporters.spec import Unsupported

ENGINE_FILE = "model.engine"


class ErrorLogger(trt.ILogger):
    """Stores the last error. A failed TensorRT call returns None or False, and only logs the cause."""

    def __init__(self) -> None:
        trt.ILogger.__init__(self)
        self.clear_error()

    def clear_error(self) -> None:
        self.last_error = "no error was logged"

    def log(self, severity: trt.ILogger.Severity, message: str) -> None:
        is_error = severity in (trt.ILogger.Severity.INTERNAL_ERROR, trt.ILogger.Severity.ERROR)
        # TensorRT follows an out-of-memory error with generic ones, which would hide the cause from the scheduler.
        if is_error and not OUT_OF_MEMORY_PATTERN.search(self.last_error):
            self.last_error = message


ERROR_LOGGER = ErrorLogger()
"""TensorRT uses the first logger that it receives for the lifetime of the process."""


def get_engine_path(job: Job, input_shapes: InputShapes) -> Path:
    """Return the path of the serialized engine for `input_shapes`, building it on a cache miss."""
    cache_key = {"sizes": input_shapes, "tensorrt": trt.__version__}
    build = partial(_build_engine, job, input_shapes)
    return get_compiled_directory(job, "tensorrt_engine", cache_key, build) / ENGINE_FILE


def _build_engine(job: Job, input_shapes: InputShapes, output_directory: Path) -> None:
    builder = trt.Builder(ERROR_LOGGER)
    network = builder.create_network()
    parser = trt.OnnxParser(network, ERROR_LOGGER)
    if not parser.parse_from_file(str(job.artifact)):
        cause = parser.get_error(0).desc() if parser.num_errors else ERROR_LOGGER.last_error
        raise Unsupported(f"TensorRT cannot read this graph: {cause}")
    for index in range(network.num_inputs):
        tensor = network.get_input(index)
        tensor.shape = input_shapes[tensor.name]
    builder_config = builder.create_builder_config()
    if not job.config.tf32:
        builder_config.clear_flag(trt.BuilderFlag.TF32)
    if (serialized_engine := builder.build_serialized_network(network, builder_config)) is None:
        raise RuntimeError(f"TensorRT could not build an engine: {ERROR_LOGGER.last_error}")
    (output_directory / ENGINE_FILE).write_bytes(serialized_engine)
