"""The operation "solve_triangular": aten's functions that solve with one triangle, or with the two of a factorization.

`solve` and `inv` factor by torch's LU, and then call the `out` overload of `linalg_lu_solve`.
Each `run` calls its own function again, with arguments for which there is a plan.
"""

from typing import Any

import torch
from torch import Tensor

from ..._torch.memory import is_same_view, may_overlap
from ...schedule.gpu import Gpu
from ...schedule.launch import View
from ...schedule.solves import calls
from ..record import Estimate, Left, Operation, Outcome, StandIn
from . import planned


def _estimate_triangular(gpu: Gpu, t: Tensor, b: Tensor, upper: bool, left: bool, unit: bool) -> Estimate:
    def algorithm(triangle: View, right_sides: View) -> calls.Algorithm:
        return calls.solve_triangular(gpu, triangle, right_sides, upper, left, unit, _gives_rows(t, b))

    return planned.estimate(gpu, (t, b), algorithm, "solve_triangular")


def _run_triangular(t: Tensor, b: Tensor, upper: bool, left: bool, unit: bool) -> Tensor:
    x = torch.linalg.solve_triangular(*planned.merged(t, b), upper=upper, left=left, unitriangular=unit)
    return x.contiguous() if _gives_rows(t, b) else x.mT.contiguous().mT


def _gives_rows(t: Tensor, b: Tensor) -> bool:
    """Whether aten's result is row-major. That spares it a copy of a conjugated triangle that lies in columns."""
    return t.is_conj() and t.expand(*calls.broadcast_batch(t.shape, b.shape), -1, -1).mT.is_contiguous()


def _estimate_cholesky_solve(gpu: Gpu, b: Tensor, factor: Tensor, upper: bool) -> Estimate:
    def algorithm(b: View, factor: View) -> calls.Algorithm:
        return calls.cholesky_solve(gpu, factor, b, upper)

    return planned.estimate(gpu, (b, factor), algorithm, "cholesky_solve")


def _run_cholesky_solve(b: Tensor, factor: Tensor, upper: bool) -> Tensor:
    b, factor = planned.merged(b, factor)
    return torch.cholesky_solve(b, factor, upper)


def _estimate_cholesky_inverse(gpu: Gpu, factor: Tensor, upper: bool) -> Estimate:
    return planned.estimate(gpu, (factor,), lambda x: calls.cholesky_inverse(gpu, x, upper), "cholesky_inverse")


def _run_cholesky_inverse(factor: Tensor, upper: bool) -> Tensor:
    return torch.cholesky_inverse(planned.merged(factor)[0], upper)


def _estimate_lu_solve(gpu: Gpu, lu: Tensor, pivots: Tensor, b: Tensor, left: bool, adjoint: bool) -> Estimate:
    def algorithm(lu: View, pivots: View, b: View) -> calls.Algorithm:
        return calls.lu_solve(gpu, lu, pivots, b, left, adjoint)

    if pivots.dim() == 0 or pivots.shape != lu.shape[:-1]:
        raise Left()
    estimate = planned.estimate(gpu, (lu, pivots.unsqueeze(-2), b), algorithm, "lu_solve")
    return estimate._replace(plan=None) if _is_conjugated(lu, left) else estimate


def _run_lu_solve(lu: Tensor, pivots: Tensor, b: Tensor, left: bool, adjoint: bool) -> Tensor:
    if _is_conjugated(lu, left):  # X A = B is Aᴴ Xᴴ = Bᴴ
        return torch.linalg.lu_solve(lu, pivots, b.mH, adjoint=not adjoint).mH
    lu, pivots, b = planned.merged(lu, pivots.unsqueeze(-2), b)
    return torch.linalg.lu_solve(lu, pivots.squeeze(-2), b, left=left, adjoint=adjoint)


def _is_conjugated(lu: Tensor, left: bool) -> bool:
    """Whether aten's result is, lazily. A compiled graph counts on that, and no plan can give it."""
    return lu.is_complex() and not left


def _estimate_lu_solve_out(gpu: Gpu, *arguments: Any) -> Estimate:
    lu, _pivots, _b, left, _adjoint, _out = arguments
    estimate = _LU_SOLVE_OUT.estimate(gpu, *arguments)
    if _is_conjugated(lu, left):  # aten sets the lazy bit of `out` itself
        raise Left(Outcome.UNUSUAL, estimate.torch_seconds)
    return estimate


def _with_out_or_in_place(functional: StandIn, position: int) -> StandIn:
    """Its `out` may also be the right sides at that position, as it is in `inv`."""
    general = planned.with_copy_out(functional, 1)

    def run(*arguments: Any) -> Any:
        assert general.run is not None and functional.run is not None
        *inputs, out = arguments
        is_in_place = is_same_view(out, inputs[position]) and (out.is_contiguous() or out.mT.is_contiguous())
        if not is_in_place or any(may_overlap(out, x) for x in inputs[:position]):
            return general.run(*arguments)
        result = functional.run(*inputs)
        if (result.shape, result.dtype) != (out.shape, out.dtype):
            raise Left()
        return out.copy_(result)

    return general._replace(run=run)


_TRIANGULAR = StandIn(_estimate_triangular, _run_triangular)
_CHOLESKY_INVERSE = StandIn(_estimate_cholesky_inverse, _run_cholesky_inverse)
_LU_SOLVE = StandIn(_estimate_lu_solve, _run_lu_solve)
_LU_SOLVE_OUT = _with_out_or_in_place(_LU_SOLVE, 2)
OPERATION = Operation(
    name="solve_triangular",
    overloads={
        "linalg_solve_triangular": _TRIANGULAR,
        "linalg_solve_triangular.out": _with_out_or_in_place(_TRIANGULAR, 1),
        "cholesky_solve": StandIn(_estimate_cholesky_solve, _run_cholesky_solve),  # its `out` overload calls it
        "cholesky_inverse": _CHOLESKY_INVERSE,
        "cholesky_inverse.out": planned.with_copy_out(_CHOLESKY_INVERSE, 1),
        "linalg_lu_solve": _LU_SOLVE,
        "linalg_lu_solve.out": _LU_SOLVE_OUT._replace(estimate=_estimate_lu_solve_out),
    },
    floor=planned.floor,
    catalogue=calls.solve_kernels,
)
