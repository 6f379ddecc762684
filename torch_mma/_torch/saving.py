"""Saves tensors for backward without their lazy conj and neg bits, which saved-tensor hooks may lose.

torch's own `save_on_cpu(pin_memory=True)` does: its copy to the host applies a bit twice unless the tensor is
contiguous. So a hook gets a view of the tensor as it lies in memory, and the bits stay in the context.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .._compat import set_forward_mode, with_neg_bit, without_neg_bit
from .memory import check_storage


def save_for_backward(ctx: Any, tensors: Iterable[Tensor | None]) -> None:
    parts = [_split(x) for x in tensors]
    ctx.save_for_backward(*[x for x, _, _ in parts])
    ctx.lazy_bits = [(conj, neg) for _, conj, neg in parts]


def saved_tensors(ctx: Any) -> list[Any]:
    return [_joined(x, conj, neg) for x, (conj, neg) in zip(ctx.saved_tensors, ctx.lazy_bits)]


def _split(x: Tensor | None) -> tuple[Tensor | None, bool, bool]:
    if x is None or not (x.is_conj() or x.is_neg()):
        return x, False, False
    with torch.enable_grad(), set_forward_mode(True):  # second derivatives pass through the view
        plain, neg = without_neg_bit(x.conj() if x.is_conj() else x)
    return plain, x.is_conj(), neg


def _joined(x: Tensor | None, conj: bool, neg: bool) -> Tensor | None:
    if x is None:
        return None
    check_storage("a tensor saved for backward", x)
    x = with_neg_bit(x) if neg else x
    return x.conj() if conj else x
