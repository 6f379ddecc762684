"""Lists the schedules that a GPU could run for a problem, with the time that each should take."""

import contextlib
import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from . import cores, cost, hopper, pack, rules, slices, warp_mma
from .gpu import MIB, Gpu
from .options import MacroType, MmaInputLayout, MmaOptions
from .problem import Problem
from .recipe import Recipe, Route, recipe_for

MAX_TENSOR_CORE_SIZE = 2**29  # their kernels count rows, columns and tiles in 32 bits


class Candidate(NamedTuple):
    seconds: float
    tiling: MmaOptions
    recipe: Recipe
    cluster: tuple[int, int]
    slices: int

    @property
    def options(self) -> MmaOptions:
        return replace(self.tiling, cluster=self.cluster, split_k=self.slices)


def fits_tensor_cores(problem: Problem) -> bool:
    batches, m, n, k = problem.shape
    return k > 0 and max(m, n, k, batches * math.ceil(m / 16) * math.ceil(n / 8) // 4) <= MAX_TENSOR_CORE_SIZE


def read_widths(problem: Problem, recipe: Recipe) -> tuple[int, int]:
    return (problem.a.width, problem.b.width) if recipe.route is Route.DIRECT else (1, 1)


def search(problem: Problem, precision: str, gauss: bool, gpu: Gpu, exhaustive: bool = False) -> list[Candidate]:
    """Unless `exhaustive`, it leaves out families of schedules that cannot beat one already found."""
    a, b, out, batch = problem.a, problem.b, problem.out, problem.batch
    traffic = cost.Traffic(
        *problem.shape, a.bytes(batch) + b.bytes(batch), out.bytes(batch), out.parts * out.dtype.itemsize
    )
    workspace_limit = 1.6 * traffic.input_bytes + 64 * MIB
    found: list[Candidate] = []
    best = math.inf

    def offer(
        seconds: float, tiling: MmaOptions, recipe: Recipe, cluster: tuple[int, int], count: int, packed: int
    ) -> None:
        nonlocal best
        partial = slices.workspace_bytes(out, traffic.batches, count)
        if partial:
            seconds += slices.seconds(partial, traffic.output_bytes, gpu)
        if packed + partial <= workspace_limit and (exhaustive or seconds < best):
            best = min(best, seconds)
            found.append(Candidate(seconds, tiling, recipe, cluster, count))

    for macro, recipe in _families(problem, precision, gauss, gpu):
        layout = pack.layout_for(problem, recipe)
        moves = pack.plan_moves(problem, macro, layout, recipe)
        packed = [(x, pack.packed_bytes(x, batch, major, recipe)) for x, major, is_packed in moves if is_packed]
        packing = pack.seconds(packed, batch, recipe, gpu) if packed else 0
        packed_bytes = sum(bytes_ for _, bytes_ in packed)
        rate = (
            hopper.MULTIPLY_ADDS_PER_CYCLE if macro.is_hopper else cost.mma_sync_rate(gpu) * 2 / recipe.element.itemsize
        )
        least = packing + math.prod(traffic[:4]) * recipe.products / (rate * gpu.sms * gpu.clock_hz)
        if packed_bytes > workspace_limit or (least > best and not exhaustive):
            continue
        read = traffic._replace(input_bytes=traffic.input_bytes + packed_bytes - sum(x.bytes(batch) for x, _ in packed))
        copies = [
            warp_mma.copy_costs(x, major, 8 if is_packed else x.vector(major), recipe) for x, major, is_packed in moves
        ]
        for tiling in _tilings(macro, recipe, layout, read_widths(problem, recipe), gpu):
            cta, _, instruction = tiling.tiles
            if cta.m >= 2 * max(traffic.m, instruction.m) or cta.n >= 2 * max(traffic.n, 16):
                continue
            if macro.is_hopper:
                ways = hopper.estimates(tiling, recipe, problem, read, gpu)
            else:
                ways = warp_mma.estimates(tiling, recipe, problem, read, gpu, copies)
            for seconds, cluster, count in ways:
                offer(packing + seconds, tiling, recipe, cluster, count, packed_bytes)

    if exhaustive or cores.least_seconds(problem, traffic, gpu) < best:
        recipe = Recipe(Route.CORES, a.dtype, a.parts, b.parts)
        for seconds, tile, count in cores.estimates(problem, traffic, gpu):
            offer(seconds, cores.options_of(*tile), recipe, (1, 1), count, 0)
    return sorted(found, key=lambda candidate: candidate.seconds)


def _families(problem: Problem, precision: str, gauss: bool, gpu: Gpu) -> Iterator[tuple[MacroType, Recipe]]:
    """A macro that stands for each of the GPU's kinds, with each recipe that it has for the problem."""
    if not fits_tensor_cores(problem):
        return
    macros = [MacroType.AMPERE_16_16_16, MacroType.AMPERE_16_8_8]
    if gpu.arch == 90:
        macros.insert(0, MacroType.HOPPER_64_128_16)
    elif gpu.arch < 80:
        macros = [MacroType.TURING_16_16_16 if gpu.arch >= 75 else MacroType.VOLTA_16_16_4]
    for macro in macros:
        parts = (problem.a.parts, problem.b.parts)
        recipes = (recipe_for(macro, problem.a.dtype, parts, precision, three) for three in (gauss, False))
        yield from ((macro, recipe) for recipe in dict.fromkeys(recipes) if recipe)


@functools.lru_cache(maxsize=1024)
def _tilings(
    macro: MacroType, recipe: Recipe, layout: MmaInputLayout, widths: tuple[int, int], gpu: Gpu
) -> list[MmaOptions]:
    fitting = []
    for options in hopper.tilings(recipe) if macro.is_hopper else warp_mma.tilings(macro, recipe):
        with contextlib.suppress(ValueError):
            fitting.append(rules.fit(replace(options, operand_layout=layout), recipe, widths, gpu))
    return [options for options in fitting if not macro.is_hopper or options.stages != 2]
