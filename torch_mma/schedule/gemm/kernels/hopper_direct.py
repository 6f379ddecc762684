"""Hopper's macros on the direct route (csrc/gemm/group_multiplier.cuh), in the loop of warp_loop.py."""

from collections.abc import Iterator

import torch

from ...gpu import Gpu
from ...launch import ceil_div, round_up
from ...options import MacroType, MmaOptions, tiles_of
from ..cost import PRICES
from ..family import Menu, Tiling
from ..recipe import Form, Recipe
from .warp_loop import Step, WarpLoop, accumulator_registers

_MOST_DEPTH = 32  # of a stage: deeper ones outgrow the registers
# The cta tile's M, N and K, for real and for complex products, whose sums take twice the registers.
_MENUS = {
    1: Menu(((64, 64, 32), (128, 128, 32), (64, 32, 32), (64, 64, 16)), ((128, 64, 32),)),
    2: Menu(((64, 64, 16), (64, 32, 32))),
}


class HopperDirect(WarpLoop):
    prices = PRICES["hopper_direct"]

    def runs(self, options: MmaOptions) -> bool:
        return options.direct

    def offers(self, form: Form, gpu: Gpu) -> Iterator[MmaOptions]:
        is_offered = gpu.chip.wgmma_rate and form.dtype is torch.float32
        for m, n, k in _MENUS[max(form.parts)].of(form) if is_offered else ():
            macro = MacroType[f"HOPPER_64_{n}_16"]
            yield MmaOptions(macro, tiles_of(macro, m, n, k, 64, n), direct=True)

    def fit(self, options: MmaOptions, form: Form, gpu: Gpu) -> Tiling:
        cta, warp, instruction = options.tiles
        if warp.m != instruction.m or cta.n != instruction.n or cta.k > _MOST_DEPTH:
            raise ValueError(
                f"route=direct needs warp tiles of {instruction.m}x{instruction.n}, one above another, "
                f"and a k of at most {_MOST_DEPTH}, not {warp} in {cta}"
            )
        return super().fit(options, form, gpu)

    def scratch_bytes(self, options: MmaOptions, recipe: Recipe) -> int:
        """B once more, as split planes in swizzled lines."""
        _, n, k = options.tiles.cta_tile
        return n * round_up(4 * k * recipe.planes[1] * (1 + recipe.split), 128)

    def piece_buffers(self, options: MmaOptions, recipe: Recipe) -> int:
        """Wider pieces take so many registers that an SM would hold fewer blocks."""
        _, n, k = options.tiles.cta_tile
        return 1 + (recipe.split and _pieces(k, recipe) > 1 and n <= 32)

    def registers(self, options: MmaOptions, recipe: Recipe) -> int:
        k = options.tiles.cta_tile.k
        fragments = k // 2 * recipe.planes[0] * (1 + recipe.split)  # a warp holds its rows of the whole stage
        spare = (self.piece_buffers(options, recipe) - 1) * options.macro.output_registers
        return min(round_up(accumulator_registers(options, recipe) + spare + fragments + k + 16, 8), 256)

    def step(self, options: MmaOptions, recipe: Recipe, gpu: Gpu) -> Step:
        (m, n, k), (planes_a, planes_b), prices = options.tiles.cta_tile, recipe.planes, self.prices
        tensor = m * n * k * recipe.products / (gpu.chip.wgmma_rate / 2) * prices.tensor_weight
        numbers = k * (m * planes_a + n * planes_b)
        rewritten_and_read = n * k * (planes_b * (1 + recipe.split) + m // 64 * recipe.products)
        shared = 4 * (2 * numbers + rewritten_and_read) / prices.shared_bytes_per_cycle
        folds = recipe.split * m * n * recipe.accumulators
        issue = (numbers * prices.split_cycles + folds * prices.fold_cycles) / 32
        return Step(tensor, shared, issue, prices.step_latency_cycles + prices.lone_tensor_weight * tensor)


def _pieces(k: int, recipe: Recipe) -> int:
    return recipe.planes[0] * recipe.planes[1] * ceil_div(k, 16)
