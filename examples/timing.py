"""What the examples share: the device, and the comparison that --time prints."""

import statistics
import time
from collections.abc import Callable

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def compare(name: str, plain: Callable[[], object], ours: Callable[[], object], rounds: int = 7) -> None:
    """Alternates the two, so that both meet the same clocks. The first two rounds compile and warm up."""
    seconds = [(_seconds(plain), _seconds(ours)) for _ in range(2 + rounds)][2:]
    before, after = map(statistics.median, zip(*seconds))
    place = torch.cuda.get_device_name() if DEVICE == "cuda" else "the CPU, where torch computes both"
    print(f"{name}: torch {before * 1e3:.2f} ms, torch_mma {after * 1e3:.2f} ms, {before / after:.2f}x on {place}")


def _seconds(function: Callable[[], object]) -> float:
    synchronize = torch.get_device_module(DEVICE).synchronize
    synchronize()
    start = time.perf_counter()
    function()
    synchronize()
    return time.perf_counter() - start
