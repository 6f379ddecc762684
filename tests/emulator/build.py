"""Builds the emulator's libraries and kernels with g++, through the package's disk cache."""

import ctypes
import functools
import hashlib
import subprocess
import tempfile
from pathlib import Path

import torch

from torch_mma.runtime import cache, compiler, translation

HERE = Path(__file__).parent
HOST_CUDA = ["-std=c++17", "-fno-strict-aliasing", f"-I{HERE}", f"-I{compiler.SOURCE_DIR}", "-include", "cuda.cuh"]


def kernel(instance, arch):
    """The text that NVRTC would get, compiled against the host headers."""
    flags = [*HOST_CUDA, f"-D__CUDA_ARCH__={10 * arch}", "-O0", "-g1", "-fvisibility=hidden", "-fno-exceptions"]
    header = (compiler.SOURCE_DIR / instance.header).read_bytes()  # a test's own lies outside csrc/
    inputs = (header, compiler.headers_digest(), _digest("*.cuh"))
    return _shared_object(instance.name, translation.source(instance), [*flags, "-nostdlib"], inputs)


@functools.cache
def allocator():
    """From the first call on, the emulator knows the extent of every new CPU tensor."""
    root = Path(torch.__file__).parent
    flags = ["-std=c++20", "-O1", f"-I{root / 'include'}", f"-L{root / 'lib'}", "-lc10"]
    binary = _shared_object("allocator", (HERE / "allocator.cpp").read_text(), flags, torch.__version__)
    library = ctypes.CDLL(str(binary), ctypes.RTLD_GLOBAL)
    library.emulator_track_tensors()
    return library


@functools.cache
def runtime():
    allocator()
    text = "".join(f"#include <runtime/{path.name}>\n" for path in sorted(HERE.glob("runtime/*.cpp")))
    flags = [*HOST_CUDA, "-O2", "-fno-semantic-interposition", "-Wl,-Bsymbolic"]
    flags += ["-fvect-cost-model=dynamic", "-fno-trapping-math"]  # which vectorise the tensor cores' loops
    base = (compiler.SOURCE_DIR / "primitives/base.cuh").read_bytes()
    binary = _shared_object("runtime", text, flags, (base, _digest("*.cuh"), _digest("runtime/*")))
    return ctypes.CDLL(str(binary), ctypes.RTLD_GLOBAL)


@functools.cache
def _digest(pattern):
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(HERE.rglob(pattern)))).hexdigest()


def _shared_object(name, text, flags, inputs):
    def build():
        with tempfile.TemporaryDirectory() as folder:
            output = Path(folder, "built.so")
            command = ["g++", "-shared", "-fPIC", "-pipe", "-xc++", "-", *flags, "-o", output]
            result = subprocess.run(command, input=text, text=True, capture_output=True)
            if result.returncode:
                raise RuntimeError(f"g++ could not build {name} for the emulator:\n{result.stderr}\n{text}")
            return output.read_bytes()

    return cache.fetch(f"emulated-{name}.so", (text, flags, inputs), build)
