"""Wrappers for CUDA device memory, streams and graphs."""

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from cuda.bindings import runtime as cudart


def check_cuda_result(result: tuple[Any, ...]) -> Any:
    """Unpack a CUDA runtime `result`, a status and an optional value. Return the value, or raise `RuntimeError`."""
    status, *values = result
    if status != cudart.cudaError_t.cudaSuccess:
        raise RuntimeError(f"CUDA error: {cudart.cudaGetErrorString(status)[1].decode()}")
    return values[0] if values else None


class DeviceArray:
    """An array in device memory. Its address is fixed, as a CUDA graph requires."""

    def __init__(self, shape: tuple[int, ...], dtype: Any) -> None:
        self.shape, self.dtype = shape, dtype
        self.address = check_cuda_result(cudart.cudaMalloc(max(1, np.empty(shape, dtype).nbytes)))
        weakref.finalize(self, cudart.cudaFree, self.address)

    def copy_from_host(self, values: Any) -> None:
        host_array = np.ascontiguousarray(values, self.dtype)
        copy_direction = cudart.cudaMemcpyKind.cudaMemcpyHostToDevice
        check_cuda_result(cudart.cudaMemcpy(self.address, host_array.ctypes.data, host_array.nbytes, copy_direction))

    def copy_to_host(self) -> Any:
        host_array = np.empty(self.shape, self.dtype)
        copy_direction = cudart.cudaMemcpyKind.cudaMemcpyDeviceToHost
        check_cuda_result(cudart.cudaMemcpy(host_array.ctypes.data, self.address, host_array.nbytes, copy_direction))
        return host_array


class CudaStream:
    def __init__(self, device_id: int) -> None:
        self.device_id = device_id
        self.select_device()
        self.handle = check_cuda_result(cudart.cudaStreamCreate())
        weakref.finalize(self, cudart.cudaStreamDestroy, self.handle)

    def select_device(self) -> None:
        """Make `device_id` the current device. The selection applies only to the calling thread."""
        check_cuda_result(cudart.cudaSetDevice(self.device_id))

    def synchronize(self) -> None:
        check_cuda_result(cudart.cudaStreamSynchronize(self.handle))


class CudaGraph:
    """A CUDA graph of the work that `enqueue` submits to `stream`, captured once."""

    def __init__(self, stream: CudaStream, enqueue: Callable[[], None]) -> None:
        self.stream = stream
        capture_mode = cudart.cudaStreamCaptureMode.cudaStreamCaptureModeThreadLocal
        check_cuda_result(cudart.cudaStreamBeginCapture(stream.handle, capture_mode))
        try:
            enqueue()
        finally:
            capture_result = cudart.cudaStreamEndCapture(stream.handle)
            cudart.cudaGetLastError()  # Clears the error state of a failed capture.
        graph = check_cuda_result(capture_result)
        self.executable = check_cuda_result(cudart.cudaGraphInstantiate(graph, 0))
        check_cuda_result(cudart.cudaGraphDestroy(graph))
        weakref.finalize(self, cudart.cudaGraphExecDestroy, self.executable)

    def launch_graph(self) -> None:
        check_cuda_result(cudart.cudaGraphLaunch(self.executable, self.stream.handle))
