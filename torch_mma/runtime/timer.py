"""Times work on a GPU, for `autotune`, the command line and the benchmarks."""

import time
from collections.abc import Callable, Mapping
from typing import TypeVar

import torch

from .._compat import keep_gpu_busy

BURST_SECONDS = 3e-3
_REST_FACTOR = 3
_LONGEST_REST_SECONDS = 0.05
_HEAD_START_CYCLES = 1_000_000

_Name = TypeVar("_Name")


def elapsed(work: Callable[[], object], head_start_cycles: int = _HEAD_START_CYCLES) -> float:
    """Returns the seconds that the GPU spends on what `work` puts on the current stream.

    The GPU is kept busy while the host queues the work, so the host's own time does not count.
    """
    start = torch.cuda.Event(enable_timing=True)
    end = torch.cuda.Event(enable_timing=True)
    keep_gpu_busy(head_start_cycles)
    start.record()
    work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e-3


def wall_seconds(work: Callable[[], object], device: torch.device) -> float:
    """Returns the seconds that `work` takes by the wall clock. That suits work which itself waits for the GPU."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    work()
    synchronize()
    return time.perf_counter() - start


def calls_in_burst(call_seconds: float, most: int, burst_seconds: float = BURST_SECONDS) -> int:
    """Returns how many calls of that length fill a burst."""
    return max(1, min(most, round(burst_seconds / call_seconds)))


def take_turns(bursts: Mapping[_Name, Callable[[], float]], turns: int) -> dict[_Name, float]:
    """Returns the median seconds of each burst. A burst is a function that does some work and returns its seconds.

    The bursts take turns, because the GPU's clock drifts. A rest follows each, because a loaded chip hits its power
    limit and slows down.
    """
    samples: dict[_Name, list[float]] = {name: [] for name in bursts}
    for _ in range(turns):
        for name, burst in bursts.items():
            seconds = burst()
            samples[name].append(seconds)
            time.sleep(min(_REST_FACTOR * seconds, _LONGEST_REST_SECONDS))
    # Not by `statistics`: torch does not import that, so a program may have a module of its own by that name.
    return {name: sorted(times)[turns // 2] for name, times in samples.items()}
