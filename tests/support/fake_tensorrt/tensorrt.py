"""Fake TensorRT that computes with ONNX Runtime on the CPU. FAKE_TENSORRT_FAULT names the step that fails."""

import enum
import json
import os
from types import SimpleNamespace

import numpy as np
import onnxruntime as ort
from cuda.bindings import runtime as _cudart

__version__ = "11.4.0"
BuilderFlag = enum.Enum("BuilderFlag", "TF32")
_NUMPY_DTYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16, "tensor(int64)": np.int64}


class ILogger:
    Severity = enum.Enum("Severity", "INTERNAL_ERROR ERROR WARNING")

    def log(self, severity, msg):
        raise NotImplementedError


def _inject_fault(step, logger):
    if os.environ.get("FAKE_TENSORRT_FAULT") != step:
        return False
    if os.environ.get("FAKE_TENSORRT_OUT_OF_MEMORY"):
        logger.log(ILogger.Severity.ERROR, "Error Code 2: OutOfMemory")
    logger.log(ILogger.Severity.ERROR, f"injected fault in {step}")
    logger.log(ILogger.Severity.WARNING, "a later warning")
    return True


def _create_session(model_path):
    return ort.InferenceSession(model_path, providers=["CPUExecutionProvider"])


def nptype(trt_type):
    return _NUMPY_DTYPES[trt_type]


class Builder:
    def __init__(self, logger):
        self._logger = logger
        if _inject_fault("start", logger):
            raise TypeError("pybind11::init(): factory function returned nullptr")

    def create_network(self, flags=0):
        return INetworkDefinition()

    def create_builder_config(self):
        return IBuilderConfig()

    def build_serialized_network(self, network, config):
        if _inject_fault("build", self._logger):
            return None
        _cudart._log_event("build with TF32" if config._flags else "build")
        return json.dumps([network._model_path, {tensor.name: tensor.shape for tensor in network._inputs}]).encode()


class IBuilderConfig:
    def __init__(self):
        self._flags = {BuilderFlag.TF32}

    def clear_flag(self, flag):
        self._flags.remove(flag)


class INetworkDefinition:
    @property
    def num_inputs(self):
        return len(self._inputs)

    def get_input(self, index):
        return self._inputs[index]


class ParserError:
    def desc(self):
        return "no importer for this operator"


class OnnxParser:
    num_errors = 1

    def __init__(self, network, logger):
        self._network, self._logger = network, logger

    def parse_from_file(self, model):
        self._network._model_path = model
        self._network._inputs = [SimpleNamespace(name=tensor.name) for tensor in _create_session(model).get_inputs()]
        return not _inject_fault("parse", self._logger)

    def get_error(self, index):
        return ParserError()


class Runtime:
    def __init__(self, logger):
        self._logger = logger

    def deserialize_cuda_engine(self, serialized_engine):
        return (
            None if _inject_fault("load", self._logger) else ICudaEngine(*json.loads(serialized_engine), self._logger)
        )


class ICudaEngine:
    def __init__(self, model_path, input_shapes, logger):
        self._session, self._logger = _create_session(model_path), logger
        self._inputs, self._outputs = list(input_shapes), [tensor.name for tensor in self._session.get_outputs()]
        self._types = {tensor.name: tensor.type for tensor in self._session.get_inputs() + self._session.get_outputs()}
        results = self._session.run(
            None, {name: np.ones(input_shapes[name], nptype(self._types[name])) for name in input_shapes}
        )
        self._shapes = input_shapes | {name: result.shape for name, result in zip(self._outputs, results)}

    @property
    def num_io_tensors(self):
        return len(self._types)

    def get_tensor_name(self, index):
        return list(self._types)[index]

    def get_tensor_dtype(self, name):
        return self._types[name]

    def create_execution_context(self):
        return IExecutionContext(self)


class IExecutionContext:
    def __init__(self, engine):
        self._engine, self._addresses = engine, {}

    def get_tensor_shape(self, name):
        return (-1,) if _inject_fault("shape", self._engine._logger) else self._engine._shapes[name]

    def set_tensor_address(self, name, memory):
        self._addresses[name] = memory
        return True

    def execute_async_v3(self, stream_handle):
        if stream_handle in _cudart._captures and _inject_fault("capture", self._engine._logger):
            return False
        _cudart._enqueue_work(stream_handle, self._run_session)
        return True

    def _run_session(self):
        engine = self._engine
        results = engine._session.run(None, {name: self._get_array(name) for name in engine._inputs})
        for name, result in zip(engine._outputs, results):
            self._get_array(name)[:] = result

    def _get_array(self, name):
        flat = np.frombuffer(_cudart._allocations[self._addresses[name]], nptype(self._engine._types[name]))
        return flat.reshape(self._engine._shapes[name])
