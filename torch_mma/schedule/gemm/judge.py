"""csrc/gemm/judge.cuh, which checks each result of a scaled product."""

import functools
from typing import Annotated, NamedTuple

import torch

from ..gpu import Gpu
from ..launch import Config, Kernel, Launch, Pointer, ceil_div, declared, float_pair
from . import params
from .packing import Packing
from .params import JUDGED_SIDE, Repair
from .problem import Problem
from .recipe import Recipe

_THREADS = 2 * JUDGED_SIDE
_WARPS, _RESIDENT_BLOCKS = _THREADS // 32, 4
_SHARED_BYTES = 32 * _THREADS + 4 * _WARPS * (JUDGED_SIDE + 1) + 8


@declared
class JudgeParams(NamedTuple):
    a_records: Annotated[Pointer, "const RowRecord*"]
    b_records: Annotated[Pointer, "const RowRecord*"]
    a_scales: Annotated[Pointer, "const u32*"]  # the bits of powers of two
    b_scales: Annotated[Pointer, "const u32*"]
    k: int
    share: Annotated[int, "alignas(8) float"]  # of (|A||B|)_ij, that an element's harm may be
    line_share: Annotated[int, "alignas(8) float"]
    rounding: Annotated[int, "alignas(8) float"]  # float32's relative error, over `share`
    order: Annotated[params.TileOrder, "TileOrder"]
    epilogue: Annotated[params.Epilogue, "Epilogue<typename Config::Out>"]
    a: Annotated[params.Strided, "Strided<typename Config::A>"]
    b: Annotated[params.Strided, "Strided<typename Config::B>"]
    work: Annotated[params.Work, "TileWork<Config>"]


def launch(problem: Problem, packed: Problem, packing: Packing, recipe: Recipe, repair: Repair, gpu: Gpu) -> Launch:
    """`problem` has the operands as the caller gave them, and `packed` is the same after packing."""
    a, b, k = problem.a, problem.b, problem.a.columns
    assert packed.a.scales and packed.b.scales
    share, line_share = recipe.range_share(k), 2e-7 if recipe.split else 5e-5
    axes = params.batch_axes(problem, params.TILE_TRACKS, packed)
    (tiles, order), rank = params.judged_tiles(problem), params.capacity(axes, 1)
    arguments = JudgeParams(
        a_records=packing.records[0],
        b_records=packing.records[-1],
        a_scales=packed.a.scales.pointer,
        b_scales=packed.b.scales.pointer,
        k=k,
        share=float_pair(share, 0),
        line_share=float_pair(line_share, 0),
        rounding=float_pair(2**-24 / share, 0),
        order=order,
        epilogue=params.Epilogue.of(problem),
        a=params.Strided.of(a, False),
        b=params.Strided.of(b, False),
        work=params.work_of(problem, tiles, ceil_div(k, repair.step_length), 0, axes, rank, params.TILE_TRACKS, repair),
    )
    kernel = _kernel((a.parts, a.width), (b.parts, b.width), params.epilogue_config(problem), rank)
    blocks = max(min(tiles, gpu.sms * _RESIDENT_BLOCKS), ceil_div(tiles, _WARPS))
    return Launch(kernel, blocks, arguments, _SHARED_BYTES)


@functools.cache
def _kernel(a: tuple[int, int], b: tuple[int, int], out: Config, rank: int) -> Kernel:
    sources = [params.source_config(torch.float32, *x, (1, 1)) for x in (a, b)]
    config = Config.of(
        A=sources[0], B=sources[1], Out=out, kRank=rank, kJudgedSide=JUDGED_SIDE, kSharedBytes=_SHARED_BYTES
    )
    return Kernel("gemm/judge.cuh", "Judge", config, _THREADS, _RESIDENT_BLOCKS)
