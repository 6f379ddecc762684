"""How a dtype is fed to a macro, and the threads, registers and shared memory that a schedule then takes."""

from __future__ import annotations

import enum
from typing import NamedTuple

import torch

from .gpu import REGISTERS_PER_SM
from .launch import round_up
from .options import MacroType, MmaOptions, Operand, is_k_major

SPLIT_RUN = 16  # split float16 planes alternate along K: so many high halves, then their low halves
SWIZZLE_SPAN = 64  # 16-bit elements in a line of TMA's 128-byte swizzle
MOST_FOLDS = 384  # into one float32 accumulator, before their rounding errors near 4e-7
STORE_BUFFERS = 2  # of 16 such lines, for each of Hopper's consumer warps


class Route(enum.Enum):
    PLANES = "16-bit planes"
    PACKED = "packed: 32-bit inputs become 16-bit planes in the workspace"
    DIRECT = "direct: 32-bit inputs become TF32 on chip"
    CORES = "CUDA cores"


class Recipe(NamedTuple):
    route: Route
    element: torch.dtype  # what the kernel reads
    planes_a: int = 1  # 3 for Gauss's product
    planes_b: int = 1
    split: bool = False  # numbers are high + low

    @property
    def gauss(self) -> bool:
        return self.planes_a == 3

    @property
    def scaled(self) -> bool:
        return self.route is Route.PACKED and self.element is torch.float16

    @property
    def products(self) -> int:
        """Real products of planes that make one product."""
        return (3 if self.gauss else self.planes_a * self.planes_b) * (3 if self.split else 1)

    @property
    def accumulators(self) -> int:
        return min(max(self.planes_a, self.planes_b), 2 if self.split else 3)

    @property
    def depth_factor(self) -> int:
        """Elements of a plane for each k."""
        return 2 if self.split and self.route is Route.PACKED else 1

    def depth(self, k: int) -> int:
        """K as the kernel sees it."""
        return k if self.depth_factor == 1 else 2 * round_up(k, SPLIT_RUN)


def recipe_for(
    macro: MacroType, dtype: torch.dtype, parts: tuple[int, int], precision: str, gauss: bool, direct: bool = False
) -> Recipe | None:
    """None if the macro cannot take this real dtype. `parts` is 1 or 2 for each operand."""
    if macro is MacroType.NO_MMA:
        return Recipe(Route.CORES, dtype, *parts)
    split = dtype is torch.float32 and precision == "highest"
    if direct or macro._is_tf32:
        return Recipe(Route.DIRECT, dtype, *parts, split) if dtype is torch.float32 else None
    has_bfloat16 = macro.is_ampere or macro.is_hopper
    planes = (3, 3) if gauss and parts == (2, 2) else parts
    if dtype is torch.float32:
        return Recipe(
            Route.PACKED, torch.bfloat16 if precision == "medium" and has_bfloat16 else torch.float16, *planes, split
        )
    return Recipe(Route.PLANES, dtype, *planes) if has_bfloat16 or dtype is torch.float16 else None


def workers(options: MmaOptions) -> int:
    """Warps, or on Hopper consumer warpgroups."""
    cta, warp, _ = options.tiles
    return cta.m // warp.m * (cta.n // warp.n) * options.matrices


def threads(options: MmaOptions) -> int:
    return (workers(options) + options._uses_tma) * options.macro._threads


def warps(options: MmaOptions) -> int:
    """Those that multiply."""
    return workers(options) * options.macro._threads // 32


def accumulator_registers(options: MmaOptions, recipe: Recipe) -> int:
    warp = options.tiles.warp_tile
    piece = options.macro.output_registers if recipe.split else 0
    each = warp.m * warp.n // options.macro._threads
    if options.macro.is_hopper and recipe.accumulators == 3:  # Gauss's sums take turns, and need a few to be combined
        return 2 * each + 8
    return each * recipe.accumulators + piece


def accumulator_limit(options: MmaOptions) -> int:
    """What a thread's registers leave, beside addresses and operands. Hopper's consumers take the producer's."""
    return 208 if options._uses_tma else min(256, REGISTERS_PER_SM // threads(options)) - 32 * (1 + options.direct)


def pitch(options: MmaOptions, operand: Operand, number_bytes: int) -> int:
    """Numbers from one line of a copied tile to the next. 32-bit lines are padded, against bank conflicts."""
    cta = options.tiles.cta_tile
    k_major = options.operand_layout is None or is_k_major(options.operand_layout, operand)
    length = cta.k if k_major else cta.m if operand is Operand.A else cta.n
    if not options._is_tf32:
        return length
    if options.direct and operand is Operand.B:  # neighbouring threads read different rows, 16 bytes of K each
        return length + k_major * 16 // number_bytes
    return length + 4 if k_major or number_bytes == 8 else length | 8


def stage_bytes(options: MmaOptions, recipe: Recipe, widths: tuple[int, int] = (1, 1)) -> int:
    """`widths` is 2 for an operand that the kernel reads interleaved."""
    cta, total = options.tiles.cta_tile, 0
    for operand, rows, planes, width in zip((Operand.A, Operand.B), cta, (recipe.planes_a, recipe.planes_b), widths):
        k_major = options.operand_layout is None or is_k_major(options.operand_layout, operand)
        if options._uses_tma:
            total += (rows if k_major else round_up(rows, SWIZZLE_SPAN)) * cta.k * (1 if recipe.gauss else planes)
        else:
            total += (rows if k_major else cta.k) * pitch(options, operand, width * recipe.element.itemsize) * planes
    return options.matrices * _staggered(total * recipe.element.itemsize, options.matrices)


def strip_bytes(options: MmaOptions, recipe: Recipe) -> int:
    """Of the results that a warp stages (warp_store.cuh), in 16-byte stores."""
    floats = 16 * (options.tiles.warp_tile.n | 8) * min(recipe.accumulators, 2)
    return _staggered(4 * floats, min(options.matrices, 8))


def _staggered(bytes_: int, count: int) -> int:
    """Padded so that `count` of them in a row spread evenly over the banks."""
    return bytes_ if count == 1 else round_up(bytes_, 128) + 128 // count


def run_steps(options: MmaOptions, recipe: Recipe, steps: int) -> int:
    """How often a split product of so many steps must empty its accumulators (algebra.cuh); 0 for never."""
    folds = (
        1
        if options.macro.is_hopper
        else options.tiles.cta_tile.k // (options.tiles.instruction_tile.k * recipe.depth_factor)
    )
    return max(MOST_FOLDS // (2 * folds), 1) if recipe.split and steps * folds > MOST_FOLDS else 0


def shared_bytes(options: MmaOptions, recipe: Recipe, stages: int, stage: int) -> int:
    if not options._uses_tma:
        _, n, k = options.tiles.cta_tile
        split_b = options.direct * n * round_up(4 * k * recipe.planes_b * (1 + recipe.split), 2 * SWIZZLE_SPAN)
        return max(split_b + stages * stage, warps(options) * strip_bytes(options, recipe))
    barriers, store_buffers = 16 * stages, workers(options) * 4 * STORE_BUFFERS * 16 * 128
    return stages * stage + barriers + store_buffers
