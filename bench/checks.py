"""Holds every element of a product to docs/accuracy.md. `expected` is plain torch's result."""

import functools

import torch
from torch import Tensor

from . import matrices

RUN = 256  # of K


def has_pattern_of(result: Tensor, expected: Tensor) -> bool:
    """Whether it is non-finite where torch's is. A real result must also have the same NaNs and the same signs."""
    if result.is_complex():
        return torch.equal(result.isfinite(), expected.isfinite())
    return all(torch.equal(test(result), test(expected)) for test in (torch.isnan, torch.isposinf, torch.isneginf))


def allowance_used(result: Tensor, expected: Tensor, a: Tensor, b: Tensor, precision: str = "highest") -> float:
    """By the worst of the elements that are finite in torch's result, or of their parts."""
    is_wide, is_finite = a.dtype.to_real() is torch.float64, expected.isfinite()
    if is_wide:
        errors, allowed = result - _product_in_runs(a, b), matrices.wide_allowance(a, b)
    else:
        a, b = (x.to(torch.promote_types(x.dtype, torch.float64)) for x in (a, b))
        errors, allowed = result - a @ b, matrices.allowance(a, b, precision)
    shares = errors.abs() / allowed
    if errors.is_complex():
        by_part = torch.view_as_real(errors).abs() / matrices.part_allowances(a, b, precision, is_wide)
        shares = shares.maximum(by_part.amax(-1))
    return float(shares.where(is_finite, 0).max())


def _product_in_runs(a: Tensor, b: Tensor) -> Tensor:
    """torch's own sum over all of K may lose more than our bound allows, where its first term swamps the rest."""
    runs = zip(a.split(RUN, -1), b.split(RUN, -2))
    return functools.reduce(torch.add, (x @ y for x, y in runs))
