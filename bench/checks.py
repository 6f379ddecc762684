"""Holds every element of a product to docs/accuracy.md. `expected` is plain torch's result."""

import torch
from torch import Tensor

from . import matrices


def has_pattern_of(result: Tensor, expected: Tensor) -> bool:
    """Whether it is non-finite where torch's is. A real result must also have the same NaNs and the same signs."""
    if result.is_complex():
        return torch.equal(result.isfinite(), expected.isfinite())
    return all(torch.equal(test(result), test(expected)) for test in (torch.isnan, torch.isposinf, torch.isneginf))


def allowance_used(result: Tensor, expected: Tensor, a: Tensor, b: Tensor, precision: str = "highest") -> float:
    """By the worst of the elements that are finite in torch's result."""
    if a.dtype.to_real() is torch.float64:  # against torch's own, whose error is a small part of the allowance
        shares = (result - expected).abs() / matrices.wide_allowance(a, b)
    else:
        a, b = (x.to(torch.promote_types(x.dtype, torch.float64)) for x in (a, b))
        shares = (result - a @ b).abs() / matrices.allowance(a, b, precision)
    return float(shares.where(expected.isfinite(), 0).max())
