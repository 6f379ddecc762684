"""The operation "cholesky". `torch.linalg.cholesky` calls `cholesky_ex`, and raises its own error from `info`."""

import torch
from torch import Tensor

from ...schedule.gpu import Gpu
from ...schedule.solves import calls
from ..record import Estimate, Left, Operation, StandIn
from . import planned


def _estimate(gpu: Gpu, a: Tensor, upper: bool, check_errors: bool) -> Estimate:
    estimate = planned.estimate(gpu, (a,), lambda view: calls.cholesky(gpu, view, upper), "cholesky")
    return estimate._replace(plan=None) if check_errors else estimate


def _run(a: Tensor, upper: bool, check_errors: bool) -> tuple[Tensor, Tensor]:
    factor, info = torch.linalg.cholesky_ex(planned.merged(a)[0], upper=upper)
    if check_errors and info.any():  # torch waits for this too, and will raise the error in its own words
        raise Left("it is not positive definite")
    return factor, info


def _without_failures(factor: Tensor, info: Tensor) -> list[Tensor]:
    """Past the pivot at which it failed, a factor holds no defined values."""
    return [factor.masked_fill(info[..., None, None] != 0, 0)]


_WITH_INFO = StandIn(_estimate, _run, comparable=_without_failures)
_CHECKED = StandIn(lambda gpu, a, upper: _estimate(gpu, a, upper, True), lambda a, upper: _run(a, upper, True)[0])
OPERATION = Operation(
    name="cholesky",
    overloads={
        "linalg_cholesky_ex": _WITH_INFO,
        "linalg_cholesky_ex.L": planned.with_copy_out(_WITH_INFO, 2),
        "cholesky": _CHECKED,  # its `out` overload calls it
    },
    floor=planned.floor,
    catalogue=calls.cholesky_kernels,
)
