"""Kernel launches as plain data.

A kernel's `Params` struct is a row of 8-byte words, with any tensor maps first. Here it is a tuple of arguments in the
same order: integers, and placeholders for what only the call knows.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

OUTPUT_SLOT = -1
WORKSPACE_SLOT = -2
VECTOR_BYTES = 16
MAX_BLOCKS = 2**31 - 1

CUDA_TYPES = {
    torch.float16: "Half",
    torch.bfloat16: "BFloat16",
    torch.float32: "float",
    torch.complex32: "Complex<Half>",
    torch.complex64: "Complex<float>",
}


class Pointer(NamedTuple):
    """An address: a byte offset into the op's argument at position `slot`, the output or the workspace."""

    slot: int
    offset: int = 0

    def moved(self, bytes_: int) -> Pointer:
        return Pointer(self.slot, self.offset + bytes_)


class Scalar(NamedTuple):
    """The op's Scalar argument at position `slot`, as a Complex<float>."""

    slot: int


class TensorMap(NamedTuple):
    """A TMA descriptor with the 128-byte swizzle. The first of its three dimensions is contiguous."""

    pointer: Pointer
    element_bytes: int
    sizes: tuple[int, int, int]
    byte_strides: tuple[int, int]
    box: tuple[int, int]


Argument = int | Pointer | Scalar | TensorMap


class Config(tuple[tuple[str, "int | str | Config"], ...]):
    """A kernel's template argument: a struct of constants (bool, int), types (str) and nested structs (Config)."""

    @staticmethod
    def of(**members: int | str | Config) -> Config:
        return Config(members.items())


class Kernel(NamedTuple):
    """The instance `name<config>` of a struct template in `header`. It has no sizes in it, so many plans share it."""

    header: str
    name: str
    config: Config
    threads: int
    resident_blocks: int = 1  # caps the registers, so that an SM holds this many blocks


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    blocks: int
    arguments: tuple[Argument, ...]
    shared_bytes: int = 0
    cluster: int = 1
    may_start_early: bool = True  # from sm_90 on, while the kernel ahead in the stream still runs


class Workspace:
    """Hands out parts of a call's one scratch allocation, whose contents start as garbage."""

    def __init__(self) -> None:
        self.bytes = 0

    def take(self, bytes_: int) -> Pointer:
        start = round_up(self.bytes, 256)
        self.bytes = start + bytes_
        return Pointer(WORKSPACE_SLOT, start)


class View(NamedTuple):
    """All that a plan may know of a tensor: the launcher keeps one plan for each combination."""

    slot: int
    dtype: torch.dtype
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    misalignment: int = 0  # the address modulo VECTOR_BYTES
    conj: bool = False
    neg: bool = False

    @staticmethod
    def of(slot: int, x: torch.Tensor, *, conj: bool = False, neg: bool = False) -> View:
        """`conj` and `neg` apply on top of the tensor's own lazy bits."""
        address = int(x.storage_offset()) * x.element_size() if x.is_meta else x.data_ptr()
        return View(
            slot, x.dtype, tuple(x.shape), x.stride(), address % VECTOR_BYTES, x.is_conj() != conj, x.is_neg() != neg
        )


class Axis(NamedTuple):
    """One dimension of a loop over several tensors, with each tensor's stride along it."""

    size: int
    strides: tuple[int, ...]


def merge_axes(axes: Iterable[Axis]) -> list[Axis]:
    """Drops unit axes, and joins neighbours that every tensor crosses as one. The first axis runs fastest."""
    merged: list[Axis] = []
    for axis in axes:
        if axis.size == 1:
            continue
        if merged and axis.strides == tuple(merged[-1].size * stride for stride in merged[-1].strides):
            merged[-1] = Axis(merged[-1].size * axis.size, merged[-1].strides)
        else:
            merged.append(axis)
    return merged


def divisor(value: int) -> tuple[int, int]:
    """The words of a Divisor (primitives/axes.cuh)."""
    return value, (2**64 - 1) // value


def axes_rank(axes: Sequence[Axis]) -> int:
    """The rank to compile for. Rare ranks are rounded up, so that they share kernels."""
    return max(len(axes), 1) if len(axes) <= 4 else round_up(len(axes), 4)


def axes_words(axes: Sequence[Axis], tensors: int, rank: int = 0) -> tuple[int, ...]:
    """The words of an Axes<rank, tensors> (primitives/axes.cuh). `rank` defaults to `axes_rank(axes)`."""
    padding = [Axis(1, (0,) * tensors)] * ((rank or axes_rank(axes)) - len(axes))
    return tuple(word for axis in (*padding, *axes) for word in (*divisor(axis.size), *axis.strides))


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return -(-a // b) * b


def next_power_of_two(value: int) -> int:
    return 1 << max(value - 1, 0).bit_length()
