"""The TensorRT engine, which builds one serialized engine per shape."""

import time
from pathlib import Path
from typing import Any

import tensorrt as trt

from benchmark.core.config import Config
from benchmark.core.errors import Unavailable, format_one_line
from benchmark.engines.base import Engine, InputShapes, Job
from benchmark.engines.tensorrt.device import CudaGraph, CudaStream, DeviceArray
from benchmark.engines.tensorrt.engine_builder import ERROR_LOGGER, get_engine_path
from exporters.spec import Arrays, Unsupported


class TensorRt(Engine):
    @classmethod
    def check(cls, config: Config) -> None:
        try:
            CudaStream(config.device_id)
            trt.Builder(ERROR_LOGGER)
        except (RuntimeError, TypeError) as error:  # A Builder that cannot start raises TypeError.
            cause = ERROR_LOGGER.last_error if isinstance(error, TypeError) else error
            raise Unavailable(f"TensorRT cannot use GPU {config.device_id}: {format_one_line(cause)}") from error

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.stream = CudaStream(self.config.device_id)
        self.runtime = trt.Runtime(ERROR_LOGGER)
        self.input_shapes: InputShapes = {}

    def bind(self, inputs: Arrays) -> None:
        self.stream.select_device()
        input_shapes = {name: value.shape for name, value in inputs.items()}
        is_new_shape, self.load_time_s = input_shapes != self.input_shapes, 0.0
        if is_new_shape:
            self._unload_engine()
            ERROR_LOGGER.clear_error()
            self._load_engine(get_engine_path(self.job, input_shapes))
            self.input_shapes = input_shapes
        for name in inputs.keys() & self.device_arrays.keys():  # TensorRT removes unused inputs.
            self.device_arrays[name].copy_from_host(inputs[name])
        if is_new_shape and self.config.cuda_graph:
            self._capture_cuda_graph()

    def _unload_engine(self) -> None:
        """Free the previous shape's memory before the next build. The context must be released before its engine."""
        self.input_shapes, self.capture_error = {}, ""
        self.cuda_graph: CudaGraph | None = None
        self.context: Any = None
        self.engine: Any = None
        self.device_arrays: dict[str, DeviceArray] = {}

    def _load_engine(self, engine_path: Path) -> None:
        start_time = time.perf_counter()
        self.engine = self.runtime.deserialize_cuda_engine(engine_path.read_bytes())
        self.context = None if self.engine is None else self.engine.create_execution_context()
        if self.context is None:
            raise RuntimeError(f"TensorRT could not load its engine: {ERROR_LOGGER.last_error}")
        self.load_time_s = time.perf_counter() - start_time
        for name in map(self.engine.get_tensor_name, range(self.engine.num_io_tensors)):
            shape = tuple(self.context.get_tensor_shape(name))
            if min(shape, default=0) < 0:
                raise Unsupported(f"the shape of {name} depends on the inputs' values, so it has no fixed buffer")
            self.device_arrays[name] = DeviceArray(shape, trt.nptype(self.engine.get_tensor_dtype(name)))
            self.context.set_tensor_address(name, self.device_arrays[name].address)

    def _capture_cuda_graph(self) -> None:
        self._enqueue_inference()  # The first run initializes resources, which is not allowed during capture.
        self.synchronize()
        try:
            self.cuda_graph = CudaGraph(self.stream, self._enqueue_inference)
        except RuntimeError as error:
            self.capture_error = format_one_line(error)

    def _enqueue_inference(self) -> None:
        if not self.context.execute_async_v3(int(self.stream.handle)):
            raise RuntimeError(f"TensorRT could not run its engine: {ERROR_LOGGER.last_error}")

    def run(self) -> None:
        if self.cuda_graph:
            self.cuda_graph.launch_graph()
        else:
            self._enqueue_inference()

    def synchronize(self) -> None:
        self.stream.synchronize()

    def outputs(self) -> list[Any]:
        return [self.device_arrays[name].copy_to_host() for name in self.job.output_names]

    def facts(self) -> dict[str, Any]:
        note = self.capture_error and f"no CUDA graph: {self.capture_error}"
        return {"providers": "TensorRT", "cuda_graph_used": self.cuda_graph is not None, "note": note}
