"""A GPU as the launcher needs it: its figures, its context, and the kernels loaded on it."""

import ctypes
import functools
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from ..schedule.gpu import Gpu
from ..schedule.launch import Kernel
from . import compiler

# In the order of `Driver` in launcher.cpp, which ends with torch's function for the current stream.
_DRIVER_FUNCTIONS = (
    "cuCtxPushCurrent_v2",
    "cuCtxPopCurrent_v2",
    "cuLaunchKernelEx",
    "cuTensorMapEncodeTiled",
    "cuGetErrorString",
)


class Device:
    def __init__(self, gpu: Gpu, context: int, functions: list[Any]) -> None:
        self.gpu = gpu
        self.context = context
        self.driver = (ctypes.c_void_p * len(functions))(*(ctypes.cast(f, ctypes.c_void_p) for f in functions))
        self._handles: dict[Kernel, int] = {}

    def handles(self, kernels: list[Kernel]) -> list[int]:
        """The driver's handle of each kernel. New ones are built side by side."""
        if missing := list(set(kernels).difference(self._handles)):
            with ThreadPoolExecutor() as pool:
                for kernel, binary in zip(missing, pool.map(self.build, missing)):
                    self._handles[kernel] = self.load(kernel, binary)
        return [self._handles[kernel] for kernel in kernels]

    def build(self, kernel: Kernel) -> Path:
        return compiler.cubin(kernel, self.gpu.arch)

    def load(self, kernel: Kernel, binary: Path) -> int:
        _call("cuCtxPushCurrent", self.context)
        try:
            module = _call("cuModuleLoad", bytes(binary))
            function = _call("cuModuleGetFunction", module, compiler.entry_point(kernel).encode())
            limit = _driver().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _call("cuFuncSetAttribute", function, limit, self.gpu.shared_bytes)
        finally:
            _call("cuCtxPopCurrent")
        return int(function)


def device_of(device: torch.device) -> Device:
    return _cuda_device(device.index)


@functools.cache
def query_gpu(index: int) -> Gpu:
    chip: Any = torch.cuda.get_device_properties(index)
    return Gpu(
        name=chip.name,
        arch=10 * chip.major + chip.minor,
        sms=chip.multi_processor_count,
        shared_bytes=chip.shared_memory_per_block_optin,
        threads_per_sm=chip.max_threads_per_multi_processor,
        l2_bytes=chip.L2_cache_size,
        clock_hz=chip.clock_rate * 1e3,
        memory_bytes_per_second=2 * chip.memory_clock_rate * 1e3 * chip.memory_bus_width / 8,
    )


@functools.cache
def _cuda_device(index: int) -> Device:
    gpu = query_gpu(index)
    libcuda = ctypes.CDLL("libcuda.so.1")
    current_stream = ctypes.CDLL("libtorch_cuda.so").aoti_torch_get_current_cuda_stream
    context = _call("cuDevicePrimaryCtxRetain", _call("cuDeviceGet", index))
    return Device(gpu, int(context), [*(libcuda[name] for name in _DRIVER_FUNCTIONS), current_stream])


def _driver() -> Any:
    from cuda.bindings import driver  # importing it takes longer than importing this package

    return driver


def _call(name: str, *arguments: object) -> Any:
    error, *results = getattr(_driver(), name)(*arguments)
    if error:
        raise RuntimeError(f"torch_mma: {name} failed with {error.name}")
    return results[0] if results else None
