"""csrc/scattered/gather.cuh, which brings a tensor into the order that a matrix product needs, or back."""

import functools
from collections.abc import Sequence
from typing import Annotated, NamedTuple

from ..gpu import Gpu
from ..launch import Axis, Config, Kernel, Launch, Pointer, declared, merge_axes, round_up
from .walks import OUT, RING_BYTES, SECTOR_BYTES, A, Steps, Tile, Walk, count_of, largest_divisor

_THREADS, _RESIDENT_BLOCKS = 256, 3
_LEAST_TILE_BYTES, _MOST_TILE_BYTES = 2**13, 2**15
LINE_BYTES = 128
_LEAST_RUN = 16


@declared
class GatherParams(NamedTuple):
    source: Annotated[Pointer, "const Number*"]
    target: Annotated[Pointer, "Number*"]
    first_stage: int
    stage_bytes: int
    reading: Annotated[Walk, "Walk"]
    writing: Annotated[Walk, "Walk"]
    steps: Annotated[Steps, "Steps"]


def launch(axes: Sequence[Axis], source: Pointer, target: Pointer, number_bytes: int, gpu: Gpu) -> Launch:
    """The axes have the source's strides in A's place and the target's in the result's. The fastest is the target's."""
    tile, size = Tile(merge_axes(axes), (number_bytes, 0, number_bytes)), max(number_bytes, 4)
    most = min(max(tile.bytes[OUT] // (2 * _RESIDENT_BLOCKS * gpu.sms), _LEAST_TILE_BYTES), _MOST_TILE_BYTES)
    if most == _MOST_TILE_BYTES and _is_written_whole(row := tile.axes[0].size, number_bytes, gpu):
        tile.extents[0], size, most = row, size * row, max(most, row * LINE_BYTES)
    most = min(most, gpu.shared_bytes // 4)

    def accept(axis: int, extent: int, longer: int) -> bool:
        nonlocal size
        if fits := size // extent * longer <= most:
            size = size // extent * longer
        return fits

    tile.grow(accept)
    in_shared, count = {}, 1
    for i in sorted(tile.extents):
        in_shared[i], count = count, count * tile.extents[i]
    reading = tile.walk(A, in_shared, number_bytes, _THREADS, RING_BYTES)
    writing = tile.walk(OUT, in_shared, number_bytes, _THREADS, reading.end)
    first, stage, steps = round_up(writing.end, 128), round_up(count * number_bytes, 128), tile.steps()
    resident = min(gpu.resident_blocks(_THREADS, 64, first + 2 * stage), _RESIDENT_BLOCKS)
    blocks = min(count_of(steps), gpu.sms * resident)
    arguments = GatherParams(source, target, first, stage, reading, writing, Steps.of(steps, 1, blocks))
    return Launch(kernel(number_bytes), blocks, arguments, first + 2 * stage)


def _is_written_whole(row: int, number_bytes: int, gpu: Gpu) -> bool:
    """Writes that end inside a sector are slow, so a tile should not cut such rows of the target. It must still have
    room for a line of the source beside each number, and a walk must find runs in the row."""
    has_room = row * LINE_BYTES <= gpu.shared_bytes // 4
    return row * number_bytes % SECTOR_BYTES > 0 and has_room and largest_divisor(row, _THREADS) >= _LEAST_RUN


@functools.cache
def kernel(number_bytes: int) -> Kernel:
    config = Config.of(kBytes=number_bytes, kThreads=_THREADS)
    return Kernel("scattered/gather.cuh", "Gather", config, _THREADS, _RESIDENT_BLOCKS)
