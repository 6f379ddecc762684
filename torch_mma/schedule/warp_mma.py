"""Schedules of csrc/gemm/warp_gemm.cuh, the mma.sync loop: which tiles to try, what each costs, and its launch."""

import functools
from collections.abc import Iterator

from . import cost, work
from . import recipe as resources
from .gpu import Gpu
from .launch import MAX_BLOCKS, Config, Kernel, Launch, ceil_div, round_up
from .options import GemmTile, LoadStoreOpType, MacroType, MatMulTileOptions, MmaOptions, Operand, is_k_major, ld_matrix
from .problem import Matrix, Problem
from .recipe import Recipe, Route

SHARED_BYTES_PER_CYCLE = 110.0
CYCLES_PER_INSTRUCTION = 0.36  # of a warp, with four schedulers at work
LONE_WARP_SLOWDOWN = 1.5
STEP_LATENCY_CYCLES = 150.0
TILE_INSTRUCTIONS = 400.0
TILE_LATENCY_CYCLES = 2500.0
CYCLES_PER_COPIED_LINE = 1.0
STORE_CYCLES = 6.0
BAND_ROWS = 1024

# The cta tile's M, N and K, then the warp tile's M and N.
_HALF_TILES = (
    (128, 256, 32, 64, 64),
    (128, 128, 32, 64, 64),
    (128, 128, 32, 64, 32),
    (128, 128, 64, 64, 32),
    (128, 64, 32, 32, 32),
    (64, 64, 32, 32, 32),
    (64, 32, 64, 16, 32),
    (32, 64, 64, 32, 16),
    (32, 32, 32, 16, 16),
    (32, 32, 128, 16, 16),
    (16, 64, 64, 16, 16),
    (64, 16, 64, 16, 16),
    (16, 16, 32, 16, 16),
    (64, 8, 64, 16, 8),
)
_TF32_TILES = (
    (128, 128, 16, 64, 32),
    (128, 64, 16, 32, 32),
    (64, 64, 16, 32, 32),
    (64, 32, 16, 32, 16),
    (32, 64, 16, 16, 32),
    (32, 32, 16, 16, 16),
    (32, 16, 64, 16, 8),
    (16, 64, 32, 16, 16),
    (64, 16, 32, 16, 16),
    (16, 16, 16, 16, 16),
    (64, 8, 32, 16, 8),
    (128, 8, 16, 32, 8),
)
_NARROW_MACROS = {
    MacroType.TURING_16_16_16: MacroType.TURING_16_8_16,
    MacroType.AMPERE_16_16_16: MacroType.AMPERE_16_8_16,
}


def tilings(macro: MacroType, recipe: Recipe) -> Iterator[MmaOptions]:
    for m, n, k, warp_m, warp_n in _TF32_TILES if macro._is_tf32 else _HALF_TILES:
        chosen = _NARROW_MACROS.get(macro, macro) if warp_n == 8 else macro
        options = MmaOptions(
            chosen, MatMulTileOptions(GemmTile(m, n, k), GemmTile(warp_m, warp_n, k), chosen.instruction_tile)
        )
        if warp_n % chosen.instruction_tile.n == 0 and _registers(options, recipe) <= 256:
            yield options


def _registers(options: MmaOptions, recipe: Recipe) -> int:
    """What a thread needs so as not to spill."""
    cta, warp, instruction = options.tiles
    macro, repeats = options.macro, warp.n // instruction.n
    fragments = 2 * macro.a_registers * recipe.planes_a + repeats * macro.b_registers * recipe.planes_b
    registers = resources.accumulator_registers(options, recipe) + 48
    registers += fragments * recipe.element.itemsize // 4 * (2 if recipe.split else 1)
    if not macro.is_ampere:
        registers += (cta.m * recipe.planes_a + cta.n * recipe.planes_b) * cta.k // (
            2 * resources.threads(options)
        ) - 16
    return round_up(registers, 8)


@functools.lru_cache(maxsize=4096)
def _occupancy(options: MmaOptions, recipe: Recipe, widths: tuple[int, int], gpu: Gpu) -> tuple[int, int]:
    """A block's shared bytes, and how many blocks an SM holds."""
    assert options.stages
    shared = resources.shared_bytes(options, recipe, options.stages, resources.stage_bytes(options, recipe, widths))
    return shared, max(1, gpu.resident_blocks(resources.threads(options), _registers(options, recipe), shared))


def copy_costs(matrix: Matrix, k_major: bool, vector: int, recipe: Recipe) -> tuple[float, float]:
    """Copy instructions and cache lines that a warp spends on 32 numbers of an operand's planes."""
    if recipe.route is not Route.DIRECT:
        return 1 / vector, 1.0
    plane = matrix.planes[0]
    stride = (plane.column_stride if k_major else plane.row_stride) * matrix.dtype.itemsize
    return 1 / (vector * matrix.width), min(max(stride / 2, 2), 32) / matrix.width


def estimates(
    options: MmaOptions,
    recipe: Recipe,
    problem: Problem,
    traffic: cost.Traffic,
    gpu: Gpu,
    copies: list[tuple[float, float]],
) -> Iterator[tuple[float, tuple[int, int], int]]:
    """(seconds, cluster, slices) for the sensible ways to run these tiles. `copies` has A's and B's `copy_costs`."""
    cta, warp, _ = options.tiles
    batches, m, n, k = traffic[:4]
    direct, size, warps = recipe.route is Route.DIRECT, recipe.element.itemsize, resources.workers(options)
    _, resident = _occupancy(options, recipe, (problem.a.width, problem.b.width) if direct else (1, 1), gpu)
    tiles, steps = batches * ceil_div(m, cta.m) * ceil_div(n, cta.n), ceil_div(recipe.depth(k), cta.k)

    multiply_adds = cta.m * cta.n * cta.k // recipe.depth_factor * recipe.products * size // 2
    tensor = multiply_adds / cost.mma_sync_rate(gpu)
    in_a, in_b = cta.m * cta.k * recipe.planes_a, cta.n * cta.k * recipe.planes_b
    fragments = warps * cta.k * (warp.m * recipe.planes_a + warp.n * recipe.planes_b)
    lines = (in_a * copies[0][1] + in_b * copies[1][1]) / 32
    shared = (fragments + in_a + in_b) * size / SHARED_BYTES_PER_CYCLE + lines * CYCLES_PER_COPIED_LINE
    instructions = multiply_adds / 2048 * (2 if recipe.split else 1) + fragments / (10 if direct else 256)
    instructions += 4 * (in_a * copies[0][0] + in_b * copies[1][0]) / 32 + 25 * warps
    step = max(tensor, shared, instructions * CYCLES_PER_INSTRUCTION)
    lone_step = STEP_LATENCY_CYCLES + step * max(1, 4 / warps * LONE_WARP_SLOWDOWN)
    lone_step = max(lone_step, cost.LOAD_LATENCY_CYCLES / ((options.stages or 2) - 1))
    stores = cta.m * cta.n * len(problem.out.planes) / 64
    epilogue = warps * TILE_INSTRUCTIONS * CYCLES_PER_INSTRUCTION + stores * STORE_CYCLES
    feed = (min(m, cta.m) * recipe.planes_a + min(n, cta.n) * recipe.planes_b) * min(recipe.depth(k), cta.k) * size

    for slices in cost.slice_counts(tiles, steps, gpu.sms * min(resident, 4), 3):
        own_steps = ceil_div(steps, slices)
        stored = min(m, cta.m) * min(n, cta.n) * (traffic.out_number_bytes if slices == 1 else 4 * problem.out.parts)
        memory = traffic.input_bytes + (traffic.output_bytes if slices == 1 else 0)
        latency = own_steps * lone_step + TILE_LATENCY_CYCLES + epilogue
        busy = own_steps * step + epilogue
        yield (
            cost.kernel_seconds(gpu, tiles * slices, resident, busy, latency, own_steps * feed + stored, memory),
            (1, 1),
            slices,
        )


def launch(problem: Problem, options: MmaOptions, recipe: Recipe, gpu: Gpu, gate: work.Gate) -> Launch:
    """16-bit operands are planes that lie in the options' layout, in vectors. 32-bit ones may lie in any way."""
    cta, warp, instruction = options.tiles
    macro, (batches, m, n, k), axes = options.macro, problem.shape, work.batch_axes(problem)
    assert options.stages

    def source(operand: Operand, matrix: Matrix) -> Config:
        k_major = is_k_major(options.operand_layout, operand)
        vector = matrix.vector(k_major)
        load = macro._has_ldmatrix and ld_matrix(macro, options.operand_layout, operand)
        return work.source_config(
            matrix,
            1 if k_major else vector,
            vector if k_major else 1,
            kKMajor=k_major,
            kPitch=resources.pitch(options, operand, matrix.number_bytes),
            kTranspose=load is LoadStoreOpType.LD_MATRIX_TRANSPOSE,
        )

    shared, resident = _occupancy(options, recipe, (problem.a.width, problem.b.width), gpu)
    config = work.product_config(
        problem,
        axes,
        gate,
        A=source(Operand.A, problem.a),
        B=source(Operand.B, problem.b),
        Out=work.epilogue_config(problem, 4),
        kTileM=cta.m,
        kTileN=cta.n,
        kTileK=cta.k,
        kWarpM=warp.m,
        kWarpN=warp.n,
        kMacroN=instruction.n,
        kStages=options.stages,
        kAsync=macro.is_ampere,
        kSplit=recipe.split,
        kRunSteps=resources.run_steps(options, recipe, ceil_div(k, cta.k * problem.slices)),
        kSharedBytes=shared,
    )
    rows, columns = ceil_div(m, cta.m), ceil_div(n, cta.n)
    tiles = batches * rows * columns
    arguments = (
        *work.source_words(problem.a),
        *work.source_words(problem.b),
        k,
        *work.work_words(tiles, ceil_div(k, cta.k), problem.slices, axes, gate),
        *work.tile_order_words(rows, columns, max(BAND_ROWS // cta.m, 1)),
        *work.epilogue_words(problem),
    )
    family = "Direct" if macro._is_tf32 else "Ampere" if macro.is_ampere else "Turing" if macro.is_turing else "Volta"
    kernel = Kernel("gemm/warp_gemm.cuh", f"{family}Gemm", config, resources.threads(options), resident)
    # A gated kernel may have nothing to do, and then few blocks are sooner over.
    return Launch(kernel, min(tiles, gpu.sms * resident if gate.mode else MAX_BLOCKS), arguments, shared)
