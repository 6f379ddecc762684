"""What a schedule must satisfy: on any GPU, and then for one dtype on one GPU. Each error names the broken rule."""

from dataclasses import replace

import torch

from . import recipe as resources
from .gpu import TYPICAL_GPUS, Gpu
from .options import GemmTile, MacroType, MatMulTileOptions, MmaOptions
from .recipe import SPLIT_RUN, SWIZZLE_SPAN, Recipe, Route, recipe_for

MAX_SLICES = 4096
MOST_DIRECT_DEPTH = 32  # of a Hopper stage: deeper ones outgrow the registers, and the tensor cores' accuracy
_MOST_SHARED_BYTES = max(gpu.shared_bytes for gpu in TYPICAL_GPUS.values())


def default_tiles(macro: MacroType, shallow: bool = False, direct: bool = False) -> MatMulTileOptions:
    """Tiles whose accumulators fit in every dtype. `shallow` ones also fit the smallest shared memory."""
    instruction = macro.instruction_tile
    if macro.is_hopper:
        m, k = (64, 16) if direct else (128, 64)
        return MatMulTileOptions(GemmTile(m, instruction.n, k), GemmTile(64, instruction.n, k), instruction)
    if macro._is_tf32:
        return MatMulTileOptions(GemmTile(64, 64, 16), GemmTile(32, 32, 16), instruction)
    k = 64 if macro.is_ampere and not shallow else 32  # with 64, cp.async moves whole cache lines
    return MatMulTileOptions(GemmTile(128, 128, k), GemmTile(64, 32, k), instruction)


def check_options(options: MmaOptions) -> None:
    macro, (cta, warp, instruction) = options.macro, options.tiles
    if instruction != macro.instruction_tile:
        raise ValueError(f"the instruction tile {instruction} is not {macro.name}'s, {macro.instruction_tile}")
    _check_divides("instruction tile", instruction, "warp tile", warp)
    _check_divides("warp tile", warp, "cta tile", cta)
    if not 1 <= options.split_k <= MAX_SLICES:
        raise ValueError(f"split_k must be from 1 to {MAX_SLICES}, not {options.split_k}")
    if options.cluster not in ((1, 1), (2, 1), (1, 2))[: 3 if options._uses_tma else 1]:
        raise ValueError(f"cluster must be 1x1, or with a Hopper macro fed by TMA 2x1 or 1x2, not {options.cluster}")
    if options.direct and not macro.is_hopper:
        raise ValueError(f"route=direct needs a Hopper macro, not {macro.name}; before Hopper, use AMPERE_16_8_8")
    if options.matrices not in (1, 2, 4, 8, 16):
        raise ValueError(f"matrices must be 1, 2, 4, 8 or 16, not {options.matrices}")
    if options.matrices > 1 and not (macro._is_tf32 and cta[:2] == warp[:2] and options.split_k == 1):
        raise ValueError(
            "several matrices in a block need AMPERE_16_8_8, one warp tile in the cta tile, and no split_k"
        )
    if macro is MacroType.NO_MMA:
        is_block = cta[:2] == warp[:2] and {cta.m, cta.n} <= {1, 2, 4, 8} and warp.k == 1 and 32 % cta.k == 0
        if not is_block or options.stages is not None:
            raise ValueError("NO_MMA takes no stages, and tiles MxNxL and MxNx1 that divide 8x8x32")
        return

    if options.direct and (warp.m != instruction.m or cta.n != instruction.n or cta.k > MOST_DIRECT_DEPTH):
        raise ValueError(
            f"route=direct needs warp tiles of {instruction.m}x{instruction.n}, one above another, "
            f"and a k of at most {MOST_DIRECT_DEPTH}, not {warp} in {cta}"
        )
    if options._uses_tma:
        if resources.workers(options) > 2:
            raise ValueError(
                f"too many threads: a Hopper cta tile holds at most 2 warp tiles, not {resources.workers(options)}"
            )
        if cta.k % SWIZZLE_SPAN or max(cta) > 256:
            raise ValueError(
                f"TMA needs a cta tile of at most 256 each way whose k divides by {SWIZZLE_SPAN}, not {cta}"
            )
        if cta.n != instruction.n and instruction.n % SWIZZLE_SPAN:
            raise ValueError(f"{macro.name} cannot repeat along N, so the cta tile's n must be {instruction.n}")
    elif resources.threads(options) > 1024:
        raise ValueError(f"too many threads: {resources.threads(options)} in a block, and the limit is 1024")
    elif cta.k % 8:
        raise ValueError(f"the cta tile's k must divide by 8, for 16-byte copies, but is {cta.k}")
    if options.stages is not None and options.stages < 2:
        raise ValueError(f"stages must be at least 2, not {options.stages}")
    if (macro.is_volta or macro.is_turing) and options.stages not in (None, 2):
        raise ValueError(f"{macro.name} has no cp.async, so stages must be 2, not {options.stages}")
    real = Recipe(Route.DIRECT, torch.float32) if options._is_tf32 else Recipe(Route.PLANES, torch.float16)
    _check_fits(options, real, (1, 1), _MOST_SHARED_BYTES, "any GPU")


def check_gpu(options: MmaOptions, gpu: Gpu) -> None:
    macro = options.macro
    if gpu.arch < macro._first_arch or (macro.is_hopper and gpu.arch != 90):
        needs = "sm_90" if macro.is_hopper else f"sm_{macro._first_arch} or newer"
        raise ValueError(f"options: {macro.name} needs {needs}, but the GPU is sm_{gpu.arch}")


def check_dtype(options: MmaOptions, dtype: torch.dtype) -> None:
    """Double precision passes here, because it never reaches a macro."""
    real = dtype.to_real()
    if real is not torch.float64 and recipe_for(options.macro, real, (1, 1), "high", False, options.direct) is None:
        raise ValueError(
            f"options: {options.macro.name}{' with route=direct' * options.direct} cannot multiply {dtype}"
        )


def fit(options: MmaOptions, recipe: Recipe, widths: tuple[int, int], gpu: Gpu) -> MmaOptions:
    """Checks tensor-core options, whose layout is resolved, against a dtype and a GPU, and settles their stages."""
    if recipe.depth_factor == 2 and options.tiles.cta_tile.k % (2 * SPLIT_RUN):
        raise ValueError(f"options: precision 'highest' needs a cta tile whose k divides by {2 * SPLIT_RUN}")
    if options.tiles == default_tiles(options.macro) and _shared_bytes(options, recipe, widths) > gpu.shared_bytes:
        options = replace(options, tiles=default_tiles(options.macro, shallow=True))
    _check_fits(options, recipe, widths, gpu.shared_bytes, f"sm_{gpu.arch}")
    if options.stages is not None:
        return options
    stage = resources.stage_bytes(options, recipe, widths)
    if options._uses_tma:
        wanted = 16  # a block has its SM to itself
    else:
        wanted = 2 if not options.macro.is_ampere else 4 if 4 * stage <= gpu.shared_bytes // 3 else 3
    room = (
        count
        for count in range(wanted, 1, -1)
        if resources.shared_bytes(options, recipe, count, stage) <= gpu.shared_bytes
    )
    return replace(options, stages=next(room))


def _shared_bytes(options: MmaOptions, recipe: Recipe, widths: tuple[int, int]) -> int:
    """With the fewest stages, unless the options name a number."""
    return resources.shared_bytes(options, recipe, options.stages or 2, resources.stage_bytes(options, recipe, widths))


def _check_divides(part_name: str, part: GemmTile, whole_name: str, whole: GemmTile) -> None:
    if min(whole) < 1 or any(big % small for small, big in zip(part, whole)):
        raise ValueError(f"the {part_name} {part} must divide the {whole_name} {whole}")


def _check_fits(options: MmaOptions, recipe: Recipe, widths: tuple[int, int], shared_limit: int, gpu: str) -> None:
    registers, limit = resources.accumulator_registers(options, recipe), resources.accumulator_limit(options)
    if registers > limit:
        raise ValueError(
            f"options: the accumulators of warp tile {options.tiles.warp_tile} take {registers} registers a thread, "
            f"and {limit} are free"
        )
    stages, shared = options.stages or 2, _shared_bytes(options, recipe, widths)
    if shared > shared_limit:
        raise ValueError(
            f"options: {stages} stages of cta tile {options.tiles.cta_tile} take {shared} bytes of shared memory, "
            f"and {gpu} has at most {shared_limit}"
        )
