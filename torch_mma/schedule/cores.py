"""Schedules of csrc/gemm/core_gemm.cuh, for NO_MMA. Its warp tile is a thread's block of the result, and its cta tile's
k is the number of lanes that share such a block's sum."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from . import cost, work
from .gpu import Gpu
from .launch import MAX_BLOCKS, Axis, Kernel, Launch, ceil_div, next_power_of_two, round_up
from .options import GemmTile, MacroType, MatMulTileOptions, MmaOptions
from .problem import Problem
from .work import Track

THREADS = 128
LOADED_REGISTERS = 48  # a thread's operands in flight
PIECE_LENGTH = 64  # of K, in a long sum
CYCLES_PER_INSTRUCTION = 0.3
CYCLES_PER_LINE = 1.0
ITEM_INSTRUCTIONS = 120.0
ITEM_LATENCY_CYCLES = 1000.0
LOAD_LATENCY_CYCLES = 900.0

_BLOCKS = ((1, 1), (1, 2), (2, 1), (2, 2), (1, 4), (4, 1), (4, 2), (4, 4), (1, 8), (8, 1), (8, 2), (8, 4), (4, 8))


def options_of(m: int, n: int, lanes: int, slices: int = 1) -> MmaOptions:
    tiles = MatMulTileOptions(GemmTile(m, n, lanes), GemmTile(m, n, 1), MacroType.NO_MMA.instruction_tile)
    return MmaOptions(MacroType.NO_MMA, tiles, split_k=slices)


class _Shape(NamedTuple):
    """What each thread does, and the order of the threads."""

    m: int
    n: int
    vectors: list[tuple[int, int]]  # of A and B: along rows, along K
    step: int
    unroll: int
    axes: list[Axis]
    guard_end: int
    registers: int


def _shape(problem: Problem, batch_axes: list[Axis], m: int, n: int, lanes: int) -> _Shape:
    a, b, out = problem.a, problem.b, problem.out
    m, n = (min(size, 1 << limit.bit_length() - 1) for size, limit in ((m, out.rows), (n, out.columns)))
    per_k = m * a.parts + n * b.parts
    deepest = 1 << max(LOADED_REGISTERS // per_k, 1).bit_length() - 1
    vectors = [
        (work.dividing_vector(x, False, rows), work.dividing_vector(x, True, deepest)) for x, rows in ((a, m), (b, n))
    ]
    step = max(vectors[0][1], vectors[1][1])
    unroll = min(deepest // step, 8, next_power_of_two(ceil_div(a.columns, step * lanes)))

    # Neighbouring threads go along the axis on which they touch the fewest cache lines.
    down = work.axis(ceil_div(out.rows, m), {Track.ROW: m})
    across = work.axis(ceil_div(out.columns, n), {Track.COLUMN: n})
    batch = batch_axes[: len(batch_axes) - (problem.slices > 1)]
    loads = [a.columns * x.parts // x.width * rows / (v[0] * v[1]) for x, rows, v in zip((a, b), (m, n), vectors)]

    def spread(axis: Axis) -> float:
        jumps = _byte_strides(problem, axis)
        return sum(count * min(jump, 128) for count, jump in zip((*loads, m * n), jumps))

    matrix_axes = sorted((axis for axis in (across, down) if axis.size > 1), key=spread)
    first = min((*matrix_axes, *batch), key=spread, default=across)
    inner = [axis for axis in matrix_axes if axis is not first]
    outer = [axis for axis in batch_axes if axis is not first]
    run, guard_end = 32 // lanes, 1
    if inner and first.size > 2 * run and (first in batch or inner[0].size <= 16):
        # A warp's run of this axis, then the axes along which the warps of a block read the same operands.
        guarded, guard_end = (*first.strides[: Track.GUARD], 1), first.size
        outer.insert(0, Axis(ceil_div(first.size, run), tuple(run * stride for stride in guarded)))
        first = Axis(run, guarded)
    registers = round_up(
        m * n * out.parts * (2 if a.columns > 2 * PIECE_LENGTH * lanes else 1) + per_k * step * unroll + 40, 8
    )
    return _Shape(m, n, vectors, step, unroll, [first, *inner, *outer], guard_end, min(registers, 256))


def _byte_strides(problem: Problem, axis: Axis) -> tuple[int, int, int]:
    """Of A, B and the result, along an axis."""
    a, b, out, strides = problem.a, problem.b, problem.out, axis.strides
    rows, columns = strides[Track.ROW], strides[Track.COLUMN]
    in_out = strides[Track.OUT] + rows * out.planes[0].row_stride + columns * out.planes[0].column_stride
    return (
        (strides[Track.A] + rows * a.planes[0].row_stride) * a.dtype.itemsize,
        (strides[Track.B] + columns * b.planes[0].row_stride) * b.dtype.itemsize,
        in_out * out.dtype.itemsize,
    )


def _lines(spread: list[tuple[int, int]], bytes_: int) -> float:
    """The cache lines that a warp's access touches, when its threads lie at (byte stride, count) along some axes."""
    pieces = 1
    for stride, count in sorted(spread):
        if stride <= max(bytes_, 128):
            bytes_ += (count - 1) * stride
        else:
            pieces *= count
    return pieces * max(bytes_ / 128, 1)


def least_seconds(problem: Problem, traffic: cost.Traffic, gpu: Gpu) -> float:
    """No schedule on CUDA cores is faster."""
    multiply_adds = math.prod(traffic[:4]) * problem.a.parts * problem.b.parts
    return cost.LAUNCH_SECONDS + multiply_adds / 32 * CYCLES_PER_INSTRUCTION / (gpu.sms * gpu.clock_hz)


def estimates(problem: Problem, traffic: cost.Traffic, gpu: Gpu) -> Iterator[tuple[float, GemmTile, int]]:
    """(seconds, cta tile, slices) for the sensible schedules."""
    a, b, out, batch_axes = problem.a, problem.b, problem.out, work.batch_axes(problem)
    lane_counts = [1] + [4] * (8 <= traffic.k < 1024) + [32] * (traffic.k >= 64)
    for m, n in _BLOCKS:
        if m > out.rows or n > out.columns:
            continue
        for lanes in lane_counts:
            shape = _shape(problem, batch_axes, m, n, lanes)
            spreads: list[list[tuple[int, int]]] = [
                [(shape.step * x.planes[0].column_stride * x.dtype.itemsize, lanes)] for x in (a, b)
            ] + [[]]
            left = 32 // lanes
            for axis in shape.axes:
                if left > 1:
                    for spread, stride in zip(spreads, _byte_strides(problem, axis)):
                        spread.append((stride, min(left, axis.size)))
                    left = ceil_div(left, axis.size)

            # For one warp and one step.
            loads = lines = converted = 0.0
            for x, rows, vector, spread in zip((a, b), (m, n), shape.vectors, spreads):
                count = len(x.planes) * rows * shape.step / (vector[0] * vector[1])
                loads += count
                lines += count * _lines(spread, vector[0] * vector[1] * x.number_bytes)
                converted += rows * shape.step * x.parts * (x.dtype.itemsize == 2)
            instructions = m * n * shape.step * a.parts * b.parts + 3 * loads + converted + 6 / shape.unroll
            step = max(instructions * CYCLES_PER_INSTRUCTION, lines * CYCLES_PER_LINE)
            vector = work.dividing_vector(out, True, n)
            stores = len(out.planes) * m * n / vector
            end_instructions = ITEM_INSTRUCTIONS + m * n * out.parts * (1 + 3 * math.log2(lanes)) + 4 * stores
            end = max(
                end_instructions * CYCLES_PER_INSTRUCTION, 2 * stores * _lines(spreads[2], vector * out.number_bytes)
            )

            blocks = ceil_div(math.prod(axis.size for axis in shape.axes) * lanes, THREADS)
            steps, resident = ceil_div(traffic.k, shape.step * lanes), gpu.resident_blocks(THREADS, shape.registers, 0)
            for slices in cost.slice_counts(blocks, steps, gpu.sms * resident, 2 * shape.unroll):
                own_steps = ceil_div(steps, slices)
                rounds = ceil_div(own_steps, shape.unroll)
                latency = (
                    ITEM_LATENCY_CYCLES + 2 * end_instructions + rounds * LOAD_LATENCY_CYCLES + own_steps * instructions
                )
                busy = THREADS / 32 * (own_steps * step + end)
                memory = traffic.input_bytes + traffic.output_bytes
                yield (
                    cost.kernel_seconds(gpu, blocks * slices, resident, busy, latency, 0, memory),
                    GemmTile(m, n, lanes),
                    slices,
                )


def launch(problem: Problem, options: MmaOptions, gpu: Gpu, gate: work.Gate) -> Launch:
    m, n, lanes = options.tiles.cta_tile
    shape = _shape(problem, work.batch_axes(problem), m, n, lanes)
    k, items = problem.a.columns, math.prod(axis.size for axis in shape.axes)
    is_long = k > 2 * PIECE_LENGTH * lanes * problem.slices
    config = work.product_config(
        problem,
        shape.axes,
        gate,
        A=work.source_config(problem.a, *shape.vectors[0]),
        B=work.source_config(problem.b, *shape.vectors[1]),
        Out=work.epilogue_config(problem, shape.n),
        kTileM=shape.m,
        kTileN=shape.n,
        Index=work.index_type(items),
        kLanes=lanes,
        kStepK=shape.step,
        kUnroll=shape.unroll,
        kPieceSteps=PIECE_LENGTH // shape.step if is_long else 0,
        kSliced=problem.slices > 1,
        kThreads=THREADS,
    )
    arguments = (
        *work.source_words(problem.a),
        *work.source_words(problem.b),
        shape.guard_end,
        *work.work_words(items, k // shape.step, problem.slices, shape.axes, gate),
        *work.epilogue_words(problem),
    )
    resident = gpu.resident_blocks(THREADS, shape.registers, 0)
    blocks = min(ceil_div(items * lanes, THREADS), gpu.sms * resident if gate.mode else MAX_BLOCKS)
    return Launch(Kernel("gemm/core_gemm.cuh", "CoreGemm", config, THREADS, resident), blocks, arguments)
