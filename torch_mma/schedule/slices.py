"""Split-K: each slice of K writes a float32 result to the workspace, and JoinSlices (core_gemm.cuh) adds them."""

import math

import torch

from . import cost, work
from .gpu import Gpu
from .launch import Axis, Config, Kernel, Launch, Workspace, axes_rank, axes_words, ceil_div, round_up
from .problem import Matrix, Plane, Problem
from .work import Track

THREADS = 256
JOIN_SECONDS = 2.2e-6


def workspace_bytes(out: Matrix, batches: int, slices: int) -> int:
    return 0 if slices == 1 else slices * batches * out.rows * round_up(out.columns * out.parts, 4) * 4


def seconds(bytes_: int, output_bytes: int, gpu: Gpu) -> float:
    passes = 1 if 2 * bytes_ < gpu.l2_bytes else 2
    return JOIN_SECONDS + (passes * bytes_ + output_bytes) / (cost.MEMORY_EFFICIENCY * gpu.memory_bytes_per_second)


def buffer_for(problem: Problem, slices: int, workspace: Workspace) -> Matrix:
    """The slices' results, with the slices as the last batch axis."""
    out = problem.out
    pitch = round_up(out.columns * out.parts, 4)
    strides = tuple(out.rows * pitch * math.prod(problem.batch[:i]) for i in range(len(problem.batch) + 1))
    pointer = workspace.take(workspace_bytes(out, math.prod(problem.batch), slices))
    return Matrix(torch.float32, out.parts, (Plane(pointer, 0, pitch, out.parts, strides),), out.rows, out.columns)


def sliced(problem: Problem, slices: int, buffer: Matrix) -> Problem:
    def repeated(plane: Plane) -> Plane:
        return plane._replace(batch_strides=(*plane.batch_strides, 0))

    a, b = (
        x._replace(planes=tuple(map(repeated, x.planes)), scales=x.scales and repeated(x.scales))
        for x in (problem.a, problem.b)
    )
    return Problem((*problem.batch, slices), a, b, buffer, slices=slices)


def join(problem: Problem, slices: int, buffer: Matrix) -> Launch:
    """`problem` is the one that was sliced. Its signs and scales are already in the buffer."""
    (plane,), out = buffer.planes, problem.out
    finished = problem._replace(a=problem.a._replace(signs=(1, 1)), b=problem.b._replace(signs=(1, 1)))
    columns = 4 // out.parts
    axes = [
        work.axis(ceil_div(out.columns, columns), {Track.A: 4, Track.COLUMN: columns}),
        work.axis(out.rows, {Track.A: plane.row_stride, Track.ROW: 1}),
        *(
            Axis(size, (stride, *strides[1:]))
            for (size, strides), stride in zip(work.batch_axes(problem), plane.batch_strides)
        ),
    ]
    items = math.prod(axis.size for axis in axes)
    lanes = 32 if slices >= 128 else 4 if slices >= 12 else 1
    config = Config.of(
        Out=work.epilogue_config(finished, columns),
        Index=work.index_type(items),
        kLanes=lanes,
        kRank=axes_rank(axes),
        kThreads=THREADS,
    )
    arguments = (
        plane.pointer,
        slices,
        plane.batch_strides[-1],
        items,
        *axes_words(axes, work.TRACKS),
        *work.epilogue_words(finished),
    )
    return Launch(
        Kernel("gemm/core_gemm.cuh", "JoinSlices", config, THREADS), ceil_div(items * lanes, THREADS), arguments
    )
