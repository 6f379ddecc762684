"""Builds a kernel of your own on torch_mma's named barrier and warp reduction, and checks it. Needs a GPU and nvcc."""

import os
import sys
from pathlib import Path

import ninja
import torch
from torch.utils import cpp_extension

import torch_mma


def build() -> None:
    os.environ["PATH"] += os.pathsep + ninja.BIN_DIR
    sources = [str(Path(__file__).with_name(name)) for name in ("binding.cpp", "softmax.cu")]
    cpp_extension.load("custom_kernel", sources, extra_include_paths=[torch_mma.include_dir()], is_python_module=False)


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("This example needs a CUDA GPU, and torch finds none.")
    build()
    x = torch.randn(1001, 777, device="cuda")
    torch.testing.assert_close(torch.ops.example.softmax(x), torch.softmax(x, 1))
    print("The custom kernel agrees with torch.softmax.")


if __name__ == "__main__":
    main()
