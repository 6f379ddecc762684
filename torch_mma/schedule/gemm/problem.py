"""Turns a product's call into a Problem: no 1-D operands, no broadcasting, and as few batch axes as can be."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import torch

from ..launch import OUTPUT_SLOT, VECTOR_BYTES, Axis, Pointer, Scalar, View, merge_axes
from ..options import MmaOptions
from ..plan import Output
from .matrix import MAX_BATCH_AXES, Matrix, Plane, Problem

MAX_ELEMENTS = 2**38

_REAL_DTYPES = {torch.complex32: torch.float16, torch.complex64: torch.float32, torch.complex128: torch.float64}


class ProductCall(NamedTuple):
    """alpha * a @ b + beta * addend, already checked. Shapes follow torch.matmul: 1-D operands and broadcasting.

    A tensor of `b` that starts where that of `a` does has its slot, by which a symmetric product is known.
    """

    a: tuple[View, ...]  # one tensor, or the planes (re, im) of equal shape; a conjugate is `neg` on the second
    b: tuple[View, ...]  # planar if `a` is; the result then has a leading axis of 2
    sizes: tuple[int, ...]  # the result's
    out_dtype: torch.dtype  # of the result tensor: real for planes
    precision: str  # "highest", "high" or "medium"
    gauss: bool = False
    options: MmaOptions | None = None
    addend: View | None = None  # broadcasts to the result; any supported dtype, complex only if the result is
    alpha: Scalar | None = None  # None: 1
    beta: Scalar | None = None  # None: 1. For 0, leave the addend out
    out_order: tuple[int, ...] | None = None  # the result's dimensions in memory, outermost first; None: contiguous
    out: View | None = None  # a tensor of the result's shape and dtype, to write into; its slot is OUTPUT_SLOT
    is_in_place: bool = False  # the addend is `out`
    has_real_alpha: bool = False
    has_tf32: bool = False  # torch's own products may use TF32
    from_catalogue: bool = False  # only the kernels of the catalogue may run
    is_tuned: bool = False  # the options are a candidate's, so they name A and B as the search does


def output_of(call: ProductCall) -> Output:
    """Returns the result's dtype and layout. Raises a ValueError if a tensor is too large."""
    shapes = {"a matrix of a": call.a[0].sizes[-2:], "a matrix of b": call.b[0].sizes[-2:], "the result": call.sizes}
    for name, shape in shapes.items():
        if math.prod(shape) > MAX_ELEMENTS:
            raise ValueError(f"{name} has shape {list(shape)}, which is over the limit of 2**38 elements")
    if call.out:
        return Output(call.out_dtype, call.sizes, call.out.strides)
    return Output.dense(call.out_dtype, call.sizes, call.out_order)


@functools.lru_cache(maxsize=1)  # the planner asks, and then the model of cuBLAS
def problem_of(call: ProductCall, output: Output) -> Problem:
    """The result must not be empty."""
    is_planar = len(call.a) == 2
    first_dim = 1 if is_planar else 0  # a planar result has a leading axis for its planes
    out = call.out or View(OUTPUT_SLOT, output.dtype, output.sizes[first_dim:], output.strides[first_dim:])
    batch, along_m, along_k, along_n = _axes(call, out, output.sizes[first_dim:])

    def matrix(views: tuple[View, ...], place: int, rows: Axis, columns: Axis) -> Matrix:
        """`place` is that of the first view among each axis's strides."""
        planes = []
        for i, view in enumerate(views, place):
            batch_strides = tuple([axis.strides[i] for axis in batch]) if batch else ()
            planes.append(
                Plane(Pointer(view.slot), view.misalignment, rows.strides[i], columns.strides[i], batch_strides)
            )
        first, last = views[0], views[-1]
        signs = (-1 if first.neg else 1, -1 if last.neg != last.conj else 1)
        dtype = _REAL_DTYPES.get(first.dtype, first.dtype)
        width = 2 if first.dtype.is_complex else 1
        return Matrix(dtype, width, tuple(planes), rows.size, columns.size, signs)

    in_b, in_out = _places(call)
    a = matrix(call.a, 0, along_m, along_k)
    b = matrix(call.b, in_b, along_n, along_k)
    result = matrix((out,), in_out, along_m, along_n)
    if is_planar:
        result = _with_imaginary_plane(result, output.strides[0] * output.dtype.itemsize)
    addend = call.addend and matrix((call.addend,), in_out + 1, along_m, along_n)
    problem = Problem(
        batch=tuple([axis.size for axis in batch]),
        a=a,
        b=b,
        out=result,
        addend=addend,
        alpha=call.alpha,
        beta=call.beta,
        from_catalogue=call.from_catalogue,
        symmetry=_symmetry(call, a, b),
    )
    # The kernels write along rows. Forced options name A and B, so there the two keep their places.
    is_column_major = 0 < result.planes[0].row_stride < result.planes[0].column_stride
    may_transpose = call.options is None or call.is_tuned
    return problem.transposed() if is_column_major and may_transpose else problem


def _places(call: ProductCall) -> tuple[int, int]:
    """An axis has strides for A's views, B's, the result and the addend. Returns the places of B and the result."""
    return len(call.a), len(call.a) + len(call.b)


def _axes(call: ProductCall, out: View, sizes: tuple[int, ...]) -> tuple[list[Axis], Axis, Axis, Axis]:
    """Returns the batch axes, merged as far as they can be, and the axes along M, K and N. `sizes` are the result's."""
    has_m = len(call.a[0].sizes) > 1
    has_n = len(call.b[0].sizes) > 1
    rank = len(sizes) - has_m - has_n
    m = sizes[rank] if has_m else 1
    n = sizes[-1] if has_n else 1
    k = call.a[0].sizes[-1]

    table = [_strides(view, rank, has_m, True, False) for view in call.a]
    table += [_strides(view, rank, False, True, has_n) for view in call.b]
    table += [_strides(view, rank, has_m, False, has_n) for view in (out, call.addend) if view]
    *batch, along_m, along_k, along_n = map(Axis, (*sizes[:rank], m, k, n), zip(*table))
    if not batch:
        return batch, along_m, along_k, along_n

    in_b, in_out = _places(call)
    batch = merge_axes(sorted(batch, key=lambda axis: axis.strides[in_out]))
    may_be_symmetric = call.a[0].slot == call.b[0].slot and m == n and table[0][:rank] == table[in_b][:rank]
    if not may_be_symmetric:  # which must stay square
        along_m = _fold(along_m, batch, other=slice(in_b, in_out))
        along_n = _fold(along_n, batch, other=slice(in_b))
    if len(batch) > MAX_BATCH_AXES:
        raise ValueError(
            f"the operands have {len(batch)} batch dimensions that do not merge; the limit is {MAX_BATCH_AXES}"
        )
    return batch, along_m, along_k, along_n


def _strides(view: View, rank: int, has_m: bool, has_k: bool, has_n: bool) -> list[int]:
    """Returns a view's strides in real elements along `rank` batch axes, M, K and N. An axis that it lacks gets 0."""
    width = 2 if view.dtype.is_complex else 1
    own = [0 if size == 1 else stride * width for size, stride in zip(view.sizes, view.strides)]
    if not has_n:
        own.append(0)
    if not has_k:
        own.insert(-1, 0)
    if not has_m:
        own.insert(-2, 0)
    return [0] * (rank + 3 - len(own)) + own


def _fold(rows: Axis, batch: list[Axis], other: slice) -> Axis:
    """Returns `rows`, lengthened by the batch axes that continue it, and takes those out of `batch`.

    The other operand must stay the same along such an axis. `other` picks its strides.
    """
    for axis in list(batch):
        if any(axis.strides[other]):
            continue
        merged = merge_axes([rows, axis])
        if len(merged) == 1:
            rows = merged[0]
            batch.remove(axis)
    return rows


def _with_imaginary_plane(result: Matrix, distance_bytes: int) -> Matrix:
    (real,) = result.planes
    imaginary = real._replace(pointer=real.pointer.moved(distance_bytes), misalignment=distance_bytes % VECTOR_BYTES)
    return result._replace(planes=(real, imaginary))


def _symmetry(call: ProductCall, a: Matrix, b: Matrix) -> int:
    """Returns 1 if the result is symmetric, -1 if it is Hermitian, and otherwise 0."""
    is_one_operand = a.planes == b.planes and a._replace(signs=b.signs) == b
    if not is_one_operand or a.columns == 0 or call.addend:
        return 0
    is_conjugate = a.parts == 2 and math.prod(a.signs) != math.prod(b.signs)
    if not is_conjugate:
        return 1 if a.rows > 1 else 0
    return -1 if not call.alpha or call.has_real_alpha else 0
