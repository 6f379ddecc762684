"""The machine code that NVRTC makes of a kernel. None of this needs a GPU."""

import functools
import importlib.metadata
import subprocess

from torch_mma.runtime import compiler


@functools.cache
def disassemble(kernel, arch):
    files = importlib.metadata.files("nvidia-cuda-nvdisasm")
    nvdisasm = next(file for file in files if file.stem == "nvdisasm").locate()
    return subprocess.check_output([nvdisasm, "--print-code", compiler.cubin(kernel, arch)], text=True)
