"""Steers a line of antennas across the sky in many frequency channels at once, and plots the beam pattern."""

import argparse
import math
from collections.abc import Callable

import torch
from matplotlib.figure import Figure
from timing import DEVICE, compare
from torch import Tensor

import torch_mma

SOURCE_DEGREES = 20.0


def steering(sines: Tensor, antennas: int) -> Tensor:
    """[channels, antennas, directions]: a plane wave's phase at each antenna. They stand half a wavelength apart."""
    frequencies = torch.linspace(0.9, 1, antennas // 2, device=DEVICE)
    phases = math.pi * frequencies[:, None, None] * torch.arange(antennas, device=DEVICE)[:, None] * sines
    return torch.polar(torch.ones_like(phases), phases)


def beam_powers(matmul: Callable[..., Tensor], weights: Tensor, samples: Tensor) -> Tensor:
    beams = matmul(weights.mH, samples)  # [channels, beams, time]; the conjugate transpose costs no copy
    return torch.view_as_real(beams).norm(dim=(2, 3)).square().sum(0)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, help="antennas (default: 64, or 512 with --time)")
    parser.add_argument("--plot", default="beam_pattern.png", help="the file to write")
    parser.add_argument("--time", action="store_true", help="also time it against plain torch")
    args = parser.parse_args(argv)
    antennas = args.size or (512 if args.time else 64)

    torch.manual_seed(0)
    sines = torch.linspace(-0.9, 0.9, 2 * antennas, device=DEVICE)
    weights = steering(sines, antennas)
    source = steering(torch.tensor([math.sin(math.radians(SOURCE_DEGREES))], device=DEVICE), antennas)
    samples = source * torch.randn(len(source), 1, 2 * antennas, device=DEVICE, dtype=torch.complex64)
    samples += 0.3 * torch.randn_like(samples)

    powers = beam_powers(torch_mma.matmul, weights, samples).cpu()
    degrees = sines.asin().rad2deg().cpu()
    figure = Figure(figsize=(8, 4), layout="tight")
    axes = figure.add_subplot(xlabel="direction (degrees)", ylabel="power (dB)", title=f"{antennas} antennas")
    axes.plot(degrees, 10 * (powers / powers.max()).log10())
    figure.savefig(args.plot)
    print(f"strongest beam at {degrees[powers.argmax()]:.2f} degrees, source at {SOURCE_DEGREES}; wrote {args.plot}")
    if args.time:
        compare(
            "beamforming",
            lambda: beam_powers(torch.matmul, weights, samples),
            lambda: beam_powers(torch_mma.matmul, weights, samples),
        )


if __name__ == "__main__":
    main()
