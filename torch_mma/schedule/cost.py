"""The part of the cost model that all kernels share: from a kernel's demands to seconds on one GPU.

Cycles are counted at the GPU's highest clock. The constants were fitted to timings on a Hopper GPU.
"""

from typing import NamedTuple

from .gpu import Gpu
from .launch import ceil_div

LAUNCH_SECONDS = 1.5e-6
MEMORY_EFFICIENCY = 0.88  # of the bus's rate
FEED_BYTES_PER_CYCLE = 30.0  # from L2 to an SM, when all SMs ask
LONE_FEED_BYTES_PER_CYCLE = 50.0  # and when only a few do
LOAD_LATENCY_CYCLES = 1300.0
OVERLAP = 5.0  # the norm that joins the limits: near ones add up a little

# float16 multiply-adds an SM does in a cycle, with float32 accumulation.
_TENSOR_RATES = {70: 512, 75: 512, 80: 1024, 86: 256, 89: 256, 90: 1100, 100: 1024, 120: 256}


class Traffic(NamedTuple):
    """A problem as the cost model sees it."""

    batches: int
    m: int
    n: int
    k: int
    input_bytes: int  # in memory, as the kernel reads them
    output_bytes: int
    out_number_bytes: int  # of all parts


def mma_sync_rate(gpu: Gpu) -> int:
    return _TENSOR_RATES.get(gpu.arch, 512)


def kernel_seconds(
    gpu: Gpu,
    blocks: int,
    resident: int,
    busy_cycles: float,
    latency_cycles: float,
    feed_bytes: float,
    memory_bytes: float,
) -> float:
    """`busy_cycles` is how long a block keeps its SM's busiest unit, `latency_cycles` how long it would take with no
    neighbours if it were never short of a unit, and `feed_bytes` what it moves to and from L2."""
    per_sm = ceil_div(blocks, gpu.sms)
    feed = feed_bytes * max(blocks / (gpu.sms * FEED_BYTES_PER_CYCLE), per_sm / LONE_FEED_BYTES_PER_CYCLE)
    memory = memory_bytes * gpu.clock_hz / (MEMORY_EFFICIENCY * gpu.memory_bytes_per_second)
    latency = ceil_div(per_sm, resident) * latency_cycles
    total = (per_sm * busy_cycles) ** OVERLAP + feed**OVERLAP + memory**OVERLAP + latency**OVERLAP
    return LAUNCH_SECONDS + total ** (1 / OVERLAP) / gpu.clock_hz


def slice_counts(tiles: int, steps: int, slots: int, least_steps: int) -> set[int]:
    """Numbers of slices of K that are worth an estimate: none, and those that fill the GPU's `slots` for blocks."""
    most = min(steps // least_steps, 1024)
    if most < 2 or tiles >= 2 * slots:
        return {1}
    fill = slots // tiles
    return {1, *(min(count, most) for count in ((fill, fill // 2) if fill > 1 else (3 * slots // tiles,)) if count)}
