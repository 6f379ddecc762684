"""Hopper's macros on the direct route (csrc/gemm/group_multiplier.cuh): which tiles to try, and what a step of them
takes. They share the rest with mma.sync, in warp_mma.py."""

from collections.abc import Iterator

from . import recipe as resources
from . import warp_mma
from .gpu import REGISTERS_PER_SM, Gpu
from .options import MacroType, MatMulTileOptions, MmaOptions
from .recipe import Recipe

# Prices (see cost.py).
MULTIPLY_ADDS_PER_CYCLE = 858.0
SHARED_BYTES_PER_CYCLE = 411.0
SPLIT_CYCLES = 3.86  # for 32 numbers read and split into TF32
FOLD_CYCLES = 0.682
STEP_LATENCY_CYCLES = 199.0
LONE_TENSOR_WEIGHT = 0.733

_LEAST_RESIDENT = 3  # blocks on an SM, so that some multiply while others split


def tilings(recipe: Recipe) -> Iterator[MmaOptions]:
    for macro, k in (
        (MacroType.HOPPER_64_64_16, 32),
        (MacroType.HOPPER_64_64_16, 16),
        (MacroType.HOPPER_64_32_16, 32),
        (MacroType.HOPPER_64_32_16, 16),
    ):
        tile = macro.instruction_tile._replace(k=k)
        options = MmaOptions(macro, MatMulTileOptions(tile, tile, macro.instruction_tile), direct=True)
        if _LEAST_RESIDENT * resources.threads(options) * warp_mma.registers(options, recipe) <= REGISTERS_PER_SM:
            yield options


def profile(options: MmaOptions, recipe: Recipe, widths: tuple[int, int], gpu: Gpu) -> warp_mma.Profile:
    (m, n, k), groups = options.tiles.cta_tile, resources.workers(options)
    tensor = m * n * k * recipe.products / MULTIPLY_ADDS_PER_CYCLE
    numbers = k * (m * recipe.planes_a + n * recipe.planes_b)
    rewritten_and_read = n * k * (recipe.planes_b * (1 + recipe.split) + groups * recipe.products)
    shared = 4 * (2 * numbers + rewritten_and_read) / SHARED_BYTES_PER_CYCLE
    issue = (numbers * SPLIT_CYCLES + recipe.split * m * n * recipe.accumulators * FOLD_CYCLES) / 32
    latency = STEP_LATENCY_CYCLES + LONE_TENSOR_WEIGHT * tensor
    resident = warp_mma.occupancy(options, recipe, widths, gpu)[1]
    return warp_mma.Profile(options, recipe, tensor, resident, resources.warps(options), shared, issue, latency)
