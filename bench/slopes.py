"""Prints the slopes of docs/accuracy.md on this GPU: by how much a product grows or shrinks, for each route."""

import functools
import math
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

import torch_mma

SIZE = 1024
OPTIONS = {
    "packed": "HOPPER_64_128_16 cta=128x128x64 warp=64x128x64",
    "direct": "HOPPER_64_64_16 cta=64x64x16 warp=64x64x16 route=direct",
    "direct, mma.sync": "AMPERE_16_8_8 cta=64x64x16 warp=32x32x16",
    "residues": "HOPPER_64_256_32 cta=128x256x128 warp=64x256x128 route=residues",
}


class Pair(NamedTuple):
    name: str
    a: Tensor
    b: Tensor
    most: float  # of its slope's size


def slope(result: Tensor, exact: Tensor) -> float:
    """In units of 2^-24."""
    return float(((result - exact) * exact.conj()).real.sum() / exact.abs().square().sum()) * 2**24


def pairs(a: Tensor, b: Tensor) -> Iterator[Pair]:
    """From a square Gaussian `a` and any Gaussian `b`, in their dtypes and with full mantissas."""
    x = torch.randn_like(a, dtype=torch.promote_types(a.dtype, torch.float64))
    generator = (x - x.mH) / math.sqrt(x.shape[-1])
    yield Pair("unitary", torch.linalg.qr(x).Q.to(a.dtype), b, 0.25)
    yield Pair("randn", a, b, 0.45)
    yield Pair("|randn|", _positive(a), _positive(b), 0.45)
    for step in 0.01, 0.1, 0.5:
        yield Pair(f"exp({step} H)", torch.matrix_exp(step * generator).to(a.dtype), b, 0.45)
    yield Pair("diagonal", a.tril().triu(), b, 1.2)
    yield Pair("banded", a.tril(3).triu(-3), b, 1.2)
    yield Pair("signs", a.real.sign().to(a.dtype), b, 1.2)


def slopes(multiply: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor) -> Iterator[tuple[Pair, float]]:
    wide = torch.promote_types(torch.result_type(a, b), torch.float64)
    for pair in pairs(a, b):
        yield pair, slope(multiply(pair.a, pair.b), pair.a.to(wide) @ pair.b.to(wide))


def _positive(x: Tensor) -> Tensor:
    return torch.complex(x.real.abs(), x.imag.abs()) if x.is_complex() else x.abs()


def _show(name: str, multiply: Callable[[Tensor, Tensor], Tensor], dtype: torch.dtype) -> None:
    a, b = torch.randn(2, SIZE, SIZE, dtype=dtype, device="cuda")
    print(f"{name}, {dtype}:", ", ".join(f"{pair.name} {found:+.2f}" for pair, found in slopes(multiply, a, b)))


def main() -> None:
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0):
        sys.exit("These routes need a Hopper GPU, and torch finds none.")
    torch.manual_seed(0)
    for dtype in torch.float32, torch.complex64:
        for name, text in OPTIONS.items():
            multiply = functools.partial(torch_mma.matmul, options=torch_mma.MmaOptions.parse(text))
            _show(name, multiply, dtype)
        _show("torch", torch.matmul, dtype)


if __name__ == "__main__":
    main()
