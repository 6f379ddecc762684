"""Run in a process of its own by host.py: prints the seconds that each first use takes, as JSON."""

import importlib
import json
import statistics
import sys
import time

import torch


def main(device: str) -> dict[str, float]:
    z = torch.randn(2048, 2048, dtype=torch.complex64, device=device)
    x = torch.randn(2048, 2048, dtype=torch.float16, device=device)

    def call(a: torch.Tensor, b: torch.Tensor) -> float:
        torch.get_device_module(z.device).synchronize()
        start = time.perf_counter()
        importlib.import_module("torch_mma").matmul(a, b)
        return time.perf_counter() - start

    return {
        "first_call": call(z, z),
        "new_schedule": call(x, x),
        "new_size": statistics.median(call(z[:-fewer], z) for fewer in range(1, 32)),
    }


if __name__ == "__main__":
    print(json.dumps(main(sys.argv[1])))
