"""The kernels of csrc/attention/ that exist: a closed menu, which depends on no length."""

from __future__ import annotations

import enum
import functools
from typing import NamedTuple

from ..gpu import TYPICAL_GPUS
from ..launch import Config, Kernel, declared

OCTET_TOKENS = 8
CONSUMER_ROWS = 64
PACK_THREADS = 256
WIDTHS = (32, 48, 64, 96, 128)  # a head is padded with zeros to the next of these

_GROUP_THREADS = 128
_RECORD_BYTES = 128  # of an octet, after its planes
_JOB_BYTES = 128  # of a stage of kept tokens, after them
_BARRIER_BYTES = 128  # of a ring, after its stages
_SHARED_LIMIT = TYPICAL_GPUS["sm_90"].shared_bytes
# The best first: those of the kept tokens, where a second lets the next job load early, and those of each stream.
_STAGES = (2, 4), (2, 3), (2, 2), (1, 3), (1, 2)


@declared
class AttentionLayout(enum.IntEnum):
    OCTET_TOKENS = OCTET_TOKENS
    CONSUMER_ROWS = CONSUMER_ROWS


class Role(enum.Enum):
    """A main kernel, by its name."""

    FORWARD = "AttentionForward"
    QUERY_GRADIENT = "AttentionQueryGradient"
    KEY_GRADIENTS = "AttentionKeyGradients"


class Format(NamedTuple):
    """How tokens are packed: see octet.cuh."""

    width: int
    is_range_free: bool

    @staticmethod
    def for_channels(channels: int) -> tuple[Format, Format]:
        """The two formats between which the range check decides."""
        width = next(width for width in WIDTHS if width >= channels)
        return Format(width, is_range_free=False), Format(width, is_range_free=True)

    @property
    def octet_bytes(self) -> int:
        planes = 3 if self.is_range_free else 2
        return planes * OCTET_TOKENS * self.width * 2 + _RECORD_BYTES

    def config(self, **members: int) -> Config:
        return Config.of(Element="BFloat16" if self.is_range_free else "Half", kChannels=self.width, **members)


class Tiling(NamedTuple):
    consumers: int  # warpgroups, each of which keeps 64 tokens
    tile: int  # streamed tokens in a step
    held_planes: int = 0  # of the kept tokens, which stay in registers
    strips: int = 1  # into which the backward pass cuts the channels of a weighted sum, to save registers
    overlaps: bool = False  # the forward pass sums one tile's values during the next one's softmax

    @property
    def rows(self) -> int:
        return self.consumers * CONSUMER_ROWS


class Tilings(NamedTuple):
    plain: Tiling
    biased: Tiling  # the bias's tile takes as many registers as the scores
    range_free: Tiling


# Registers and shared memory bound these, and timings on an H200 chose among the rest. No forward tile is over 64:
# the tensor cores then shrink the output about as much as the scores, which the backward pass subtracts.
TILINGS = {
    Role.FORWARD: {
        32: Tilings(Tiling(3, 64, 2, overlaps=True), Tiling(3, 64, overlaps=True), Tiling(2, 64, 1, overlaps=True)),
        48: Tilings(Tiling(3, 64, 1, overlaps=True), Tiling(3, 64, 1), Tiling(2, 64, 1, overlaps=True)),
        64: Tilings(Tiling(2, 64, 2, overlaps=True), Tiling(2, 64, 2, overlaps=True), Tiling(2, 64, 1, overlaps=True)),
        96: Tilings(Tiling(2, 64, overlaps=True), Tiling(2, 64, 1), Tiling(2, 48, 1)),
        128: Tilings(Tiling(2, 64, 1), Tiling(2, 64), Tiling(2, 32, 1)),
    },
    Role.QUERY_GRADIENT: {
        32: Tilings(Tiling(3, 64, 2), Tiling(3, 64, 1), Tiling(2, 64, 1)),
        48: Tilings(Tiling(2, 64, 2), Tiling(2, 64, 2), Tiling(2, 64, 1)),
        64: Tilings(Tiling(2, 64, 2), Tiling(2, 64, 2), Tiling(2, 64, 1)),
        96: Tilings(Tiling(2, 48, 1), Tiling(2, 48, 1), Tiling(1, 48, 1)),
        128: Tilings(Tiling(2, 32, 1), Tiling(2, 32, 1), Tiling(1, 32, 1)),
    },
    Role.KEY_GRADIENTS: {
        32: Tilings(Tiling(3, 64), Tiling(2, 96, 1), Tiling(2, 64, 1)),
        48: Tilings(Tiling(2, 64, 2), Tiling(2, 64, 1), Tiling(2, 48, 1)),
        64: Tilings(Tiling(2, 64, 1), Tiling(2, 64), Tiling(2, 48, 1)),
        96: Tilings(Tiling(2, 48), Tiling(2, 32), Tiling(1, 32, strips=2)),
        128: Tilings(Tiling(2, 32, strips=2), Tiling(2, 32, strips=2), Tiling(1, 32, strips=2)),
    },
}


class MainKernel(NamedTuple):
    role: Role
    format: Format
    tiling: Tiling
    kernel: Kernel
    shared_bytes: int


@functools.cache
def main_kernel(role: Role, format: Format, has_bias: bool) -> MainKernel:
    tilings = TILINGS[role][format.width]
    tiling = tilings.range_free if format.is_range_free else tilings.biased if has_bias else tilings.plain
    sizes = {stages: _shared_bytes(role, format, tiling, *stages) for stages in _STAGES}
    kept_stages, stages = next(stages for stages, size in sizes.items() if size <= _SHARED_LIMIT)
    shared_bytes = sizes[kept_stages, stages]
    config = format.config(
        kConsumers=tiling.consumers,
        kTile=tiling.tile,
        kHeldPlanes=tiling.held_planes,
        kStrips=tiling.strips,
        kOverlaps=bool(tiling.overlaps),
        kMayHaveBias=has_bias or format.is_range_free,  # that rare kernel serves both kinds of call
        kKeptStages=kept_stages,
        kStages=stages,
        kSharedBytes=shared_bytes,
    )
    header = "attention/forward.cuh" if role is Role.FORWARD else "attention/backward.cuh"
    kernel = Kernel(header, role.value, config, threads=_GROUP_THREADS * (1 + tiling.consumers))
    return MainKernel(role, format, tiling, kernel, shared_bytes)


def _shared_bytes(role: Role, format: Format, tiling: Tiling, kept_stages: int, stages: int) -> int:
    """The size of Frame::Shared."""
    kept_tensors = 1 if role is Role.FORWARD else 2
    kept = kept_tensors * tiling.rows // OCTET_TOKENS * format.octet_bytes + _JOB_BYTES
    streamed = tiling.tile // OCTET_TOKENS * format.octet_bytes
    return kept_stages * kept + 2 * stages * streamed + 3 * _BARRIER_BYTES


CLEAR = Kernel("attention/control.cuh", "AttentionClear", Config.of(kThreads=1024), 1024)


@functools.cache
def pack_kernel(format: Format) -> Kernel:
    resident_blocks = 4 if format.width <= 64 else 2  # a thread holds a quarter of two tokens
    config = format.config(kThreads=PACK_THREADS)
    return Kernel("attention/pack.cuh", "AttentionPack", config, PACK_THREADS, resident_blocks)


def catalogue() -> list[Kernel]:
    """Every kernel, those of the commonest heads first."""
    kernels = [CLEAR]
    for width in sorted(WIDTHS, key=lambda width: width not in (64, 128)):
        for format in Format.for_channels(width):
            kernels.append(pack_kernel(format))
            kernels += [main_kernel(role, format, bias).kernel for role in Role for bias in (False, True)]
    return list(dict.fromkeys(kernels))
