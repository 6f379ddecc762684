"""Schedules of csrc/gemm/hopper.cuh: which tiles to try, what each costs, and its launch."""

import math
from collections.abc import Iterator

from . import cost, work
from . import recipe as resources
from .gpu import Gpu
from .launch import VECTOR_BYTES, Axis, Config, Kernel, Launch, TensorMap, ceil_div
from .options import GemmTile, MacroType, MatMulTileOptions, MmaOptions, Operand, is_k_major
from .problem import Matrix, Plane, Problem
from .recipe import STORE_BUFFERS, SWIZZLE_SPAN, Recipe

MULTIPLY_ADDS_PER_CYCLE = 1600.0  # the peak is 2048, but at that rate the chip lowers its clock
SHARED_BYTES_PER_CYCLE = 135.0
STEP_CYCLES = 20.0
FOLD_CYCLES_PER_COLUMN = 1.2
FOLD_LATENCY_CYCLES = 150.0
TILE_CYCLES = 900.0
STORE_BYTES_PER_CYCLE = 40.0
COPY_OUT_CYCLES_PER_NUMBER = 0.15
START_SECONDS = 1.5e-6
CLUSTER_SECONDS = 0.6e-6
BAND_ROWS = 2048


def tilings(recipe: Recipe) -> Iterator[MmaOptions]:
    for macro in MacroType:
        n = macro.instruction_tile.n
        shapes = [(128, n, 64, n)] if macro.is_hopper else []
        if shapes and n & (n - 1) == 0:
            shapes += [(64, n, 64, n)] + [(256, n, 128, n), (64, 2 * n, 64, n)] * (n in (64, 128))
        for cta_m, cta_n, warp_m, warp_n in shapes:
            # Each stage costs a wait, and a fold if the product is split, so stages with little work are better deep.
            is_light = cta_m * cta_n * (recipe.products // 3 if recipe.gauss else recipe.products) <= 128 * 128 * (
                3 if recipe.split else 1
            )
            for k in (64, 128) if is_light else (64,):
                tiles = MatMulTileOptions(
                    GemmTile(cta_m, cta_n, k), GemmTile(warp_m, warp_n, k), macro.instruction_tile
                )
                yield MmaOptions(macro, tiles)


def estimates(
    options: MmaOptions, recipe: Recipe, problem: Problem, traffic: cost.Traffic, gpu: Gpu
) -> Iterator[tuple[float, tuple[int, int], int]]:
    """(seconds, cluster, slices) for the sensible ways to run these tiles."""
    cta, warp, macro = options.tiles
    batches, m, n, k = traffic[:4]
    rows, columns, steps = ceil_div(m, cta.m), ceil_div(n, cta.n), ceil_div(recipe.depth(k), cta.k)
    line_a, line_b = (2 * cta.k * planes for planes in (recipe.planes_a, recipe.planes_b))
    stage = cta.m * line_a + cta.n * line_b

    instructions = cta.m // macro.m * (cta.n // macro.n) * cta.k // (macro.k * recipe.depth_factor) * recipe.products
    tensor = instructions * macro.m * macro.n * macro.k / MULTIPLY_ADDS_PER_CYCLE
    shared = (instructions * (macro.m + macro.n) * macro.k * 2 + stage) / SHARED_BYTES_PER_CYCLE
    step = max(tensor, shared) + STEP_CYCLES * (3 if recipe.gauss else 1)
    if recipe.split:
        folds = max(recipe.planes_a, recipe.planes_b) * (warp.m // macro.m) * (warp.n // macro.n)
        step = max(
            step, step / resources.workers(options) + folds * (FOLD_LATENCY_CYCLES + FOLD_CYCLES_PER_COLUMN * macro.n)
        )
    latency = cost.LOAD_LATENCY_CYCLES * (3 if recipe.gauss else 1) / ((options.stages or 2) - 1)

    clusters = [(1, 1)]
    if max(rows, columns) > 1:
        along_m = rows > 1 and (rows % 2 * columns, cta.m) <= (columns % 2 * rows, cta.n)
        clusters.append((2, 1) if along_m or columns == 1 else (1, 2))
    for cluster in clusters:
        tiles = batches * ceil_div(rows, cluster[0]) * ceil_div(columns, cluster[1]) * cluster[0] * cluster[1]
        feed = min(m, cta.m) * line_a / cluster[1] + min(n, cta.n) * line_b / cluster[0]
        for slices in cost.slice_counts(tiles, steps, gpu.sms, 4):
            number_bytes = traffic.out_number_bytes if slices == 1 else 4 * problem.out.parts
            epilogue = TILE_CYCLES + cta.m * cta.n * number_bytes / STORE_BYTES_PER_CYCLE
            if slices == 1 and not _stores_by_tma(problem, macro.n):
                epilogue += min(m, cta.m) * min(n, cta.n) * len(problem.out.planes) * COPY_OUT_CYCLES_PER_NUMBER
            own_steps = ceil_div(steps, slices)
            memory = traffic.input_bytes + (traffic.output_bytes if slices == 1 else 0)
            seconds = cost.kernel_seconds(
                gpu, tiles * slices, 1, own_steps * step + epilogue, own_steps * latency, own_steps * feed, memory
            )
            yield seconds + START_SECONDS + CLUSTER_SECONDS * (cluster != (1, 1)), cluster, slices


def launch(problem: Problem, options: MmaOptions, recipe: Recipe, gpu: Gpu, gate: work.Gate) -> Launch:
    """The operands are planes that TMA can read in the options' layout."""
    cta, warp, macro = options.tiles
    cluster_m, cluster_n = options.cluster
    batches, m, n, k = problem.shape
    assert options.stages

    maps, sources, loaded_bytes = [], [], 0
    units = [1] * work.TRACKS  # TMA counts batches in its own strides
    for operand, matrix, track, rows, sharers in (
        (Operand.A, problem.a, work.Track.A, cta.m, cluster_n),
        (Operand.B, problem.b, work.Track.B, cta.n, cluster_m),
    ):
        k_major = is_k_major(options.operand_layout, operand)
        sources.append(Config.of(kPlanes=matrix.parts, kKMajor=k_major))
        lines = matrix if k_major else matrix.transposed()
        # TMA is slow to fill lines past the edge with zeros, and results from rows past the edge are never stored.
        box = (SWIZZLE_SPAN, min(rows // sharers, matrix.rows) if k_major else cta.k // sharers)
        boxes = ceil_div(cta.k if k_major else rows, SWIZZLE_SPAN) * sharers * (1 if recipe.gauss else matrix.parts)
        loaded_bytes += boxes * 2 * math.prod(box)
        for index, plane in enumerate(lines.planes):
            units[track + index % 2], extent = batch_coordinate(plane.batch_strides, problem.batch)
            maps.append(_tensor_map(lines, plane, units[track + index % 2], extent, box))

    out, by_tma = problem.out, _stores_by_tma(problem, macro.n)
    if by_tma:
        strides = (*out.planes[0].batch_strides, work.plane_stride(out))
        units[work.Track.OUT], extent = batch_coordinate(strides, (*problem.batch, 2))
        out_map = _tensor_map(out, out.planes[0], units[work.Track.OUT], extent, (128 // out.number_bytes, 16))
    axes = [
        Axis(size, tuple(x // unit for x, unit in zip(strides, units))) for size, strides in work.batch_axes(problem)
    ]

    shared = resources.shared_bytes(options, recipe, options.stages, resources.stage_bytes(options, recipe))
    config = work.product_config(
        problem,
        axes,
        gate,
        A=sources[0],
        B=sources[1],
        Out=work.epilogue_config(problem, 1),
        kTileM=cta.m,
        kTileN=cta.n,
        kTileK=cta.k,
        kWarpM=warp.m,
        kWarpN=warp.n,
        kMacroN=macro.n,
        kStages=options.stages,
        kClusterM=cluster_m,
        kClusterN=cluster_n,
        kSplit=recipe.split,
        kRunSteps=resources.run_steps(options, recipe, ceil_div(k, cta.k * problem.slices)),
        kTmaStore=by_tma,
        kStoreBuffers=STORE_BUFFERS,
        kSharedBytes=shared,
    )
    rows, columns, cluster = ceil_div(m, cta.m * cluster_m), ceil_div(n, cta.n * cluster_n), cluster_m * cluster_n
    tiles = batches * rows * columns
    arguments = (
        *maps,
        *([out_map] if by_tma else [0] * 16),
        loaded_bytes,
        *work.work_words(tiles, ceil_div(k, cta.k), problem.slices, axes, gate),
        *work.tile_order_words(rows, columns, BAND_ROWS // (cta.m * cluster_m)),
        *work.epilogue_words(problem, units[work.Track.OUT]),
    )
    kernel = Kernel("gemm/hopper.cuh", "HopperGemm", config, resources.threads(options))
    return Launch(kernel, min(tiles, gpu.sms // cluster) * cluster, arguments, shared, cluster)


def batch_coordinate(strides: tuple[int, ...], sizes: tuple[int, ...]) -> tuple[int, int]:
    """One stride and an extent that reach every batch: any number of batch axes become one TMA coordinate."""
    unit = math.gcd(*strides) or VECTOR_BYTES
    return unit, sum((size - 1) * stride for size, stride in zip(sizes, strides)) // unit + 1


def _tensor_map(matrix: Matrix, plane: Plane, batch_stride: int, batches: int, box: tuple[int, int]) -> TensorMap:
    size = matrix.dtype.itemsize
    strides = (plane.row_stride * size or VECTOR_BYTES, batch_stride * size)
    return TensorMap(plane.pointer, matrix.number_bytes, (matrix.columns, matrix.rows, batches), strides, box)


def _stores_by_tma(problem: Problem, macro_n: int) -> bool:
    out = problem.out
    if macro_n * out.number_bytes % 128 or out.vector(True) * out.number_bytes < VECTOR_BYTES:
        return False
    return batch_coordinate((*out.planes[0].batch_strides, work.plane_stride(out)), (*problem.batch, 2))[1] < 2**31
