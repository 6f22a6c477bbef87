"""The CUDA control. It uses only the NVIDIA driver, so library upgrades cannot change its latency."""

import ctypes
from typing import Any

from benchmark.core.errors import Unavailable
from benchmark.measure.gpu import DRIVER_LIBRARY

LAUNCHES_PER_CALL, BLOCK_SIZE, HIDDEN_SIZE = 96, 256, 768
KERNEL_PTX = b"""
.version 7.0
.target sm_75
.address_size 64
.visible .entry work(.param .u64 values) {
    .reg .u32 %block, %size, %index, %step;
    .reg .u64 %address;
    .reg .f32 %value;
    .reg .pred %more;
    mov.u32 %block, %ctaid.x;
    mov.u32 %size, %ntid.x;
    mov.u32 %index, %tid.x;
    mad.lo.u32 %index, %block, %size, %index;
    ld.param.u64 %address, [values];
    cvta.to.global.u64 %address, %address;
    mad.wide.u32 %address, %index, 4, %address;
    ld.global.f32 %value, [%address];
    mov.u32 %step, 0;
again:
    fma.rn.f32 %value, %value, 0.5, 1.0;
    add.u32 %step, %step, 1;
    setp.lt.u32 %more, %step, 768;
    @%more bra again;
    st.global.f32 [%address], %value;
    ret;
}
"""
"""Each thread computes the multiply-adds of one output element of a linear layer."""


class CudaControlKernel:
    def __init__(self, device_id: int, max_tokens: int) -> None:
        self.driver = ctypes.CDLL(DRIVER_LIBRARY)
        device, module = ctypes.c_int(), ctypes.c_void_p()
        self.context, self.kernel, self.device_buffer = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_uint64()
        self._call_driver("cuInit", 0)
        self._call_driver("cuDeviceGet", ctypes.byref(device), device_id)
        self._call_driver("cuDevicePrimaryCtxRetain", ctypes.byref(self.context), device)
        self._call_driver("cuCtxSetCurrent", self.context)
        self._call_driver("cuModuleLoadData", ctypes.byref(module), KERNEL_PTX)
        self._call_driver("cuModuleGetFunction", ctypes.byref(self.kernel), module, b"work")
        self._call_driver(
            "cuMemAlloc_v2", ctypes.byref(self.device_buffer), ctypes.c_size_t(4 * HIDDEN_SIZE * max_tokens)
        )
        self.arguments = (ctypes.c_void_p * 1)(ctypes.addressof(self.device_buffer))

    def launch_kernels(self, token_count: int) -> None:
        """Launch the kernel LAUNCHES_PER_CALL times, roughly the kernel count of a model's forward pass."""
        self._call_driver("cuCtxSetCurrent", self.context)
        block_count = token_count * HIDDEN_SIZE // BLOCK_SIZE
        for _ in range(LAUNCHES_PER_CALL):
            self._call_driver(
                "cuLaunchKernel", self.kernel, block_count, 1, 1, BLOCK_SIZE, 1, 1, 0, None, self.arguments, None
            )

    def synchronize(self) -> None:
        self._call_driver("cuCtxSynchronize")

    def _call_driver(self, function_name: str, *arguments: Any) -> None:
        if error_code := getattr(self.driver, function_name)(*arguments):
            raise Unavailable(f"the NVIDIA driver's {function_name} returned error {error_code}")
