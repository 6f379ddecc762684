"""A GPU as the launcher needs it: its figures, its context, and the kernels loaded on it."""

import ctypes
import dataclasses
import functools
import sys
from concurrent.futures import wait
from pathlib import Path
from typing import Any

import torch

from ..schedule.gpu import Gpu
from ..schedule.launch import Kernel
from . import cache, compiler, pool, translation

# In the order of `Driver` in plan.cpp, which begins with the context and ends with torch's function for the stream.
_DRIVER_FUNCTIONS = (
    "cuCtxPushCurrent_v2",
    "cuCtxPopCurrent_v2",
    "cuLaunchKernelEx",
    "cuTensorMapEncodeTiled",
    "cuGetErrorString",
    "cuStreamGetCtx",
    "cuCtxGetCurrent",
    "cuCtxGetDevice",
    "cuStreamGetGreenCtx",  # a driver from before CUDA 12.4 lacks these two
    "cuGreenCtxGetDevResource",
)
_SM_RESOURCE, _RESOURCE_WORDS, _SM_COUNT_WORD = 1, 36, 24  # a CUdevResourceType, and CUdevResource in 32-bit words
_MAX_DYNAMIC_SHARED_BYTES = 8  # a CUfunction_attribute
_SILENT_SECONDS = 1.5
_SLOW_MEMORY = 2e11  # bytes a second, for a GPU that shares the CPU's memory and reports no clock for it


class Device:
    def __init__(self, gpu: Gpu, context: int, functions: list[Any], index: int = -1) -> None:
        self.gpu = gpu
        self.context = context
        self.functions = functions
        self.index = index
        table = [ctypes.cast(x, ctypes.c_void_p) for x in (context, *functions)]
        self.driver = (ctypes.c_void_p * len(table))(*table)
        self._handles: dict[Kernel, int] = {}

    def current_gpu(self) -> Gpu:
        """If torch's stream belongs to a green context, with only its SMs. plan.cpp keys plans by the same count."""
        *_, current_device, green_of, resource_of, current_stream = self.functions
        stream, green, index = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_int()
        if not green_of or current_stream(self.index, ctypes.byref(stream)) or green_of(stream, ctypes.byref(green)):
            return self.gpu
        # The null stream belongs to whichever context is current, which may be another device's.
        if not green or (not stream and (current_device(ctypes.byref(index)) or index.value != self.index)):
            return self.gpu
        resource = (ctypes.c_uint32 * _RESOURCE_WORDS)()
        resource_of(green, resource, _SM_RESOURCE)
        return dataclasses.replace(self.gpu, sms=resource[_SM_COUNT_WORD] or self.gpu.sms)

    def handles(self, kernels: list[Kernel]) -> list[int]:
        """The driver's handle of each kernel. New ones are built side by side."""
        if missing := [kernel for kernel in dict.fromkeys(kernels) if kernel not in self._handles]:
            compiler.toolchain(self.gpu.arch)  # or on a first call each thread would find NVRTC and read the headers
            with pool.started([functools.partial(self.build, kernel) for kernel in missing]) as jobs:
                if late := wait(jobs, _SILENT_SECONDS).not_done:
                    names = ", ".join(kernel.name for kernel, job in zip(missing, jobs) if job in late)
                    print(f"torch_mma: building {names}, once, into {cache.directory()}", file=sys.stderr)
                for kernel, job in zip(missing, jobs):
                    self._handles[kernel] = self.load(kernel, job.result())
        return [self._handles[kernel] for kernel in kernels]

    def prefetch(self, kernels: list[Kernel]) -> None:
        """Returns at once. Those not on disk are built in this order, on idle cores, with NVRTC and not `build`."""
        pool.prefetch(kernels, self.gpu.arch)

    def build(self, kernel: Kernel) -> Path:
        return compiler.cubin(kernel, self.gpu.arch)

    def load(self, kernel: Kernel, binary: Path) -> int:
        module, function = ctypes.c_void_p(), ctypes.c_void_p()
        _call("cuCtxPushCurrent_v2", ctypes.c_void_p(self.context))
        try:
            _call("cuModuleLoad", ctypes.byref(module), bytes(binary))
            _call("cuModuleGetFunction", ctypes.byref(function), module, translation.entry_point(kernel).encode())
            _call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_BYTES, self.gpu.shared_bytes)
        finally:
            _call("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))
        return function.value or 0


def device_of(device: torch.device) -> Device:
    return _cuda_device(device.index)


def driver_version() -> str:
    """The newest CUDA that it supports."""
    _call("cuDriverGetVersion", ctypes.byref(version := ctypes.c_int()))
    return f"{version.value // 1000}.{version.value % 1000 // 10}"


def check_platform() -> None:
    if torch.version.hip or sys.platform != "linux":
        found = "a ROCm build of torch" if torch.version.hip else sys.platform
        raise RuntimeError(f"torch_mma's kernels need Linux and CUDA, not {found}, where only CPU tensors work.")


def query_gpu(index: int) -> Gpu:
    """As a call on torch's current stream would find it."""
    return _cuda_device(index).current_gpu()


def _whole_gpu(index: int) -> Gpu:
    check_platform()
    chip: Any = torch.cuda.get_device_properties(index)
    return Gpu(
        name=chip.name,
        arch=10 * chip.major + chip.minor,
        sms=chip.multi_processor_count,
        shared_bytes=chip.shared_memory_per_block_optin,
        threads_per_sm=chip.max_threads_per_multi_processor,
        l2_bytes=chip.L2_cache_size,
        clock_hz=chip.clock_rate * 1e3,
        memory_bytes_per_second=2 * chip.memory_clock_rate * 1e3 * chip.memory_bus_width / 8 or _SLOW_MEMORY,
    )


@functools.cache
def _cuda_device(index: int) -> Device:
    gpu, handle, context = _whole_gpu(index), ctypes.c_int(), ctypes.c_void_p()
    _call("cuDeviceGet", ctypes.byref(handle), index)
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), handle)
    current_stream = ctypes.CDLL("libtorch_cuda.so").aoti_torch_get_current_cuda_stream
    functions = [getattr(_driver(), name, None) for name in _DRIVER_FUNCTIONS]
    return Device(gpu, context.value or 0, [*functions, current_stream], index)


@functools.cache
def _driver() -> ctypes.CDLL:
    """cuda-bindings would probe for every function that it knows, which compute-sanitizer reports as errors."""
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: object) -> None:
    if error := _driver()[name](*arguments):
        text = ctypes.c_char_p()
        _driver().cuGetErrorString(error, ctypes.byref(text))
        raise RuntimeError(f"torch_mma: {name} failed: {(text.value or b'unknown error').decode()}")
