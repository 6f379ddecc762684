"""Fits the cost model's prices to the timings that bench.training wrote, and prints them. It needs no GPU."""

import argparse
import functools
import math
import multiprocessing
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple
from unittest import mock

import torch

from torch_mma import MacroType, MmaOptions
from torch_mma.schedule import cores, cost, hopper, hopper_direct, pack, search, slices, warp_mma

from .training import read_records, subject_of

# A price is a float constant of one of these modules.
PRICES: list[tuple[ModuleType, str]] = [
    (module, name)
    for module in (cost, hopper, hopper_direct, warp_mma, cores, pack, slices)
    for name, value in vars(module).items()
    if name.isupper() and isinstance(value, float)
]
SHARED_ERROR_WEIGHT = 0.3  # an error that all of a problem's schedules share changes no choice
OUTLIER_ERROR = 0.06  # larger errors count less than their squares
STEP, DAMPING, INERTIA = 1e-3, 1.0, 0.02  # of the logarithms of prices


class Sample(NamedTuple):
    problem: int
    seconds: float
    estimate: Callable[[], float]


def samples_of(index: int, record: dict[str, Any]) -> Iterator[Sample]:
    gpu, call, problem = subject_of(record)
    shaper, kinds = cores.Shaper(problem), list(search.kinds(problem, call.precision, call.gauss, gpu))

    def estimate(options: MmaOptions) -> float:
        traffic, count = cost.Traffic.of(problem, gpu), options.split_k
        joining = slices.seconds(traffic, count, gpu) if count > 1 else 0
        if options.macro is MacroType.NO_MMA:
            m, n, lanes = options.tiles.cta_tile
            return joining + next(cores.estimates(shaper, shaper.shape(m, n), lanes, [count], traffic, gpu)).seconds
        traits = options.macro.is_hopper, options._uses_tma, options.matrices > 1
        kind = next(x for x in kinds if (x.macro.is_hopper, x.uses_tma, x.along_batch) == traits)
        profile = kind.profile(options, search.read_widths(problem, kind.recipe), gpu)
        return joining + search.Family(problem, traffic, kind, gpu).candidate(profile, options.cluster, count).seconds

    for text, seconds in record["seconds"].items():
        yield Sample(index, seconds, functools.partial(estimate, MmaOptions.parse(text)))


_samples: list[Sample] = []  # workers inherit them


def _estimates(rows: Sequence[int]) -> torch.Tensor:
    return torch.tensor([math.log(_samples[row].estimate()) for row in rows], dtype=torch.float64)


def _with_price_raised(price: int, rows: list[int]) -> list[float]:
    module, name = PRICES[price]
    with mock.patch.object(module, name, getattr(module, name) * math.exp(STEP)):
        return _estimates(rows).tolist()


def fit(samples: list[Sample], rounds: int) -> None:
    """Changes the prices in place, by damped Gauss-Newton steps on the logarithms of prices and times."""
    _samples[:] = samples
    every, problems = list(range(len(samples))), torch.tensor([sample.problem for sample in samples])
    measured = torch.tensor([math.log(sample.seconds) for sample in samples], dtype=torch.float64)
    affected, moved = [every] * len(PRICES), measured.new_zeros(len(PRICES))

    def by_problem(x: torch.Tensor, how: str) -> torch.Tensor:
        index = problems.view(-1, *[1] * (x.dim() - 1)).expand_as(x)
        return torch.empty_like(x).scatter_reduce(0, index, x, how, include_self=False)[problems]

    for round_ in range(rounds + 1):
        estimated = _estimates(every)
        behind, seems_behind = (x - by_problem(x, "amin") for x in (measured, estimated))
        regrets = behind[seems_behind == 0].exp()
        print(f"round {round_}: {(regrets <= 1.1).double().mean():.1%} within 10%, mean regret {regrets.mean():.3f}")
        if round_ == rounds:
            return

        table = measured.new_zeros(len(samples), len(PRICES) + 1)
        table[:, -1] = measured - estimated
        with multiprocessing.get_context("fork").Pool() as pool:
            for price, values in enumerate(pool.starmap(_with_price_raised, enumerate(affected), 1)):
                rows = affected[price]
                table[rows, price] = (measured.new_tensor(values) - estimated[rows]) / STEP
                affected[price] = table[:, price].nonzero().flatten().tolist()

        # Schedules matter as far as they are, or seem, near the best.
        weights = (-3 * behind.minimum(seems_behind)).exp()[:, None]
        table -= (1 - SHARED_ERROR_WEIGHT) * by_problem(weights * table, "sum") / by_problem(weights, "sum")
        table *= (weights / (table[:, -1:].abs() / OUTLIER_ERROR).clamp(min=1)).sqrt()
        slopes, errors = table[:, :-1], table[:, -1]
        normal = slopes.T @ slopes + (DAMPING / (1 + round_) + INERTIA) * torch.eye(len(PRICES))
        change = torch.linalg.solve(normal, slopes.T @ errors - INERTIA * moved).clamp(-0.5, 0.5)
        moved += change
        for (module, name), factor in zip(PRICES, change.exp().tolist()):
            setattr(module, name, max(getattr(module, name) * factor, float(name.endswith("OVERLAP"))))


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.fit", description=__doc__)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--rounds", type=int, default=8, help="default: 8")
    arguments = parser.parse_args()
    records = read_records(arguments.files)
    fit([sample for index, record in enumerate(records) for sample in samples_of(index, record)], arguments.rounds)
    for module, name in PRICES:
        print(f"{Path(module.__file__).name}: {name} = {float(f'{getattr(module, name):.3g}')}")


if __name__ == "__main__":
    main()
