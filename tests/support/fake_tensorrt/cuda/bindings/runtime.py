"""Fake CUDA runtime bindings. Device memory is host memory, and a stream runs its work only when synchronized."""

import ctypes
import enum
import os

cudaError_t = enum.IntEnum("cudaError_t", {"cudaSuccess": 0, "cudaErrorInvalidDevice": 101})
cudaMemcpyKind = enum.IntEnum("cudaMemcpyKind", {"cudaMemcpyHostToDevice": 1, "cudaMemcpyDeviceToHost": 2})
cudaStreamCaptureMode = enum.IntEnum("cudaStreamCaptureMode", {"cudaStreamCaptureModeThreadLocal": 1})
_SUCCESS = cudaError_t.cudaSuccess
_allocations, _queues, _captures = {}, {}, {}


def _log_event(event):
    with open(os.environ["FAKE_TENSORRT_LOG"], "a") as log:  # noqa: PTH123
        print(event, file=log)


def _enqueue_work(stream, work):
    _captures.get(stream, _queues[stream]).append(work)


def cudaSetDevice(device):
    return (_SUCCESS if device == 0 else cudaError_t.cudaErrorInvalidDevice,)


def cudaGetErrorString(error):
    return _SUCCESS, b"invalid device ordinal"


def cudaGetLastError():
    return (_SUCCESS,)


def cudaMalloc(size):
    buffer = ctypes.create_string_buffer(size)
    _allocations[ctypes.addressof(buffer)] = buffer
    return _SUCCESS, ctypes.addressof(buffer)


def cudaFree(devPtr):
    del _allocations[devPtr]
    return (_SUCCESS,)


def cudaMemcpy(dst, src, count, kind):
    assert not any(_queues.values()), "cudaMemcpy was called before the stream was synchronized"
    assert count == len(_allocations[dst if kind == cudaMemcpyKind.cudaMemcpyHostToDevice else src])
    ctypes.memmove(dst, src, count)
    return (_SUCCESS,)


def cudaStreamCreate():
    _queues[len(_queues) + 1] = []
    return _SUCCESS, len(_queues)


def cudaStreamDestroy(stream):
    return (_SUCCESS,)


def cudaStreamSynchronize(stream):
    while _queues[stream]:
        _queues[stream].pop(0)()
    return (_SUCCESS,)


def cudaStreamBeginCapture(stream, mode):
    _captures[stream] = []
    return (_SUCCESS,)


def cudaStreamEndCapture(stream):
    return _SUCCESS, _captures.pop(stream)


def cudaGraphInstantiate(graph, flags):
    return _SUCCESS, list(graph)


def cudaGraphDestroy(graph):
    graph.clear()
    return (_SUCCESS,)


def cudaGraphExecDestroy(graphExec):
    graphExec.clear()
    return (_SUCCESS,)


def cudaGraphLaunch(graphExec, stream):
    _log_event("replay")
    _queues[stream] += graphExec
    return (_SUCCESS,)
