"""Trains one complex64 MLP twice, as plain PyTorch and inside accelerate(), and prints both loss curves."""

import argparse
import contextlib
from collections.abc import Callable

import torch
from timing import DEVICE, compare
from torch import Tensor

import torch_mma


class SplitTanh(torch.nn.Module):
    def forward(self, z: Tensor) -> Tensor:
        return torch.view_as_complex(torch.view_as_real(z).tanh())


def trainer(size: int, backend: str | None, context: Callable) -> Callable[[], Tensor]:
    """One training step. The model knows nothing of torch_mma."""
    torch.manual_seed(0)
    first, second, third = (torch.nn.Linear(size, size, device=DEVICE, dtype=torch.complex64) for _ in range(3))
    model = torch.nn.Sequential(first, SplitTanh(), second, SplitTanh(), third)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    x = torch.randn(size, size, device=DEVICE, dtype=torch.complex64)
    target = x * x.abs()

    def loss_of(x: Tensor) -> Tensor:
        return torch.view_as_real(model(x) - target).square().sum() / size

    forward = torch.compile(loss_of, fullgraph=True, backend=backend) if backend else loss_of

    def step() -> Tensor:
        optimizer.zero_grad()
        with context():
            loss = forward(x)
            loss.backward()
        optimizer.step()
        return loss.detach() / size

    return step


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, help="width and batch size (default: 256, or 4096 with --time)")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--backend", default="inductor", help="for torch.compile")
    parser.add_argument("--time", action="store_true", help="also time a step against plain torch")
    args = parser.parse_args(argv)
    size = args.size or (4096 if args.time else 256)

    for name, backend in ("eager", None), ("compiled", args.backend):
        plain, ours = (trainer(size, backend, context) for context in (contextlib.nullcontext, torch_mma.accelerate))
        for step in range(args.steps):
            print(f"{name} step {step}: loss {plain():.6f} with torch, {ours():.6f} with torch_mma")
        if args.time:
            compare(f"{name} training step", plain, ours)


if __name__ == "__main__":
    main()
