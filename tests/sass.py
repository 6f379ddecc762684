"""The machine code that NVRTC makes of a kernel. None of this needs a GPU."""

import functools
import os
import shutil
import subprocess
import sysconfig

from torch_mma.runtime import compiler

_SEARCH_PATH = os.pathsep.join([f"{sysconfig.get_path('platlib')}/nvidia/cu13/bin", os.environ["PATH"]])


@functools.cache
def disassemble(kernel, arch):
    nvdisasm = shutil.which("nvdisasm", path=_SEARCH_PATH)
    assert nvdisasm, "install nvidia-cuda-nvdisasm"
    return subprocess.check_output([nvdisasm, "--print-code", compiler.cubin(kernel, arch)], text=True)
