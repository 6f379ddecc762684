"""Trains a Fourier neural operator to solve u - Δu / 100 = f on a periodic square."""

import argparse
import math
from collections.abc import Callable

import torch
from timing import DEVICE, compare
from torch import Tensor

import torch_mma

BATCH = 16


class FourierLayer(torch.nn.Module):
    """Mixes the channels of each low mode with a matrix of its own, and those of all points with one more."""

    def __init__(self, width: int, modes: int, einsum: Callable[..., Tensor]) -> None:
        super().__init__()
        self.spectral = torch.nn.Parameter(torch.randn(width, width, 2 * modes, modes, dtype=torch.complex64) / width)
        self.pointwise = torch.nn.Parameter(torch.randn(width, width) / math.sqrt(width))
        self.modes, self.einsum = modes, einsum

    def forward(self, x: Tensor) -> Tensor:
        modes, spectrum = self.modes, torch.fft.rfft2(x)[..., : self.modes]
        low = torch.cat([spectrum[:, :, :modes], spectrum[:, :, -modes:]], 2)
        positive, negative = self.einsum("bixy,ioxy->boxy", low, self.spectral).chunk(2, 2)
        high = torch.zeros_like(spectrum[:, :, modes:-modes])
        smooth = torch.fft.irfft2(torch.cat([positive, high, negative], 2), x.shape[2:])
        return torch.nn.functional.gelu(smooth + self.einsum("bixy,io->boxy", x, self.pointwise))


def problems(size: int) -> tuple[Tensor, Tensor]:
    """Smooth random sources f, and their exact solutions u."""
    rows, columns = (
        frequencies(size, 1 / size, device=DEVICE) for frequencies in (torch.fft.fftfreq, torch.fft.rfftfreq)
    )
    operator = 1 + (2 * math.pi) ** 2 * (rows[:, None] ** 2 + columns**2) / 100
    spectrum = torch.fft.rfft2(torch.randn(BATCH, 1, size, size, device=DEVICE)) * size / operator**2
    return torch.fft.irfft2(spectrum, (size, size)), torch.fft.irfft2(spectrum / operator, (size, size))


def trainer(size: int, einsum: Callable[..., Tensor]) -> Callable[[], Tensor]:
    torch.manual_seed(0)
    layers = (FourierLayer(size, size // 4, einsum) for _ in range(3))
    model = torch.nn.Sequential(torch.nn.Conv2d(1, size, 1), *layers, torch.nn.Conv2d(size, 1, 1)).to(DEVICE)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1 / size)

    def step() -> Tensor:
        source, solution = problems(size)
        error = (model(source) - solution).norm() / solution.norm()
        optimizer.zero_grad()
        error.backward()
        optimizer.step()
        return error.detach()

    return step


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, help="grid points a side, and channels (default: 32, or 128 with --time)")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--time", action="store_true", help="also time a step against plain torch")
    args = parser.parse_args(argv)
    size = args.size or (128 if args.time else 32)

    ours = trainer(size, torch_mma.einsum)
    for step in range(args.steps):
        error = ours()
        if step % 10 == 0 or step == args.steps - 1:
            print(f"step {step}: relative error {error:.4f}")
    if args.time:
        compare("training step", trainer(size, torch.einsum), ours)


if __name__ == "__main__":
    main()
