"""The switch that reroutes torch's own matrix products. csrc/launcher/ takes or leaves each of them."""

import atexit
import contextlib
import ctypes
import functools
from collections.abc import Iterable
from typing import Any

import torch

from ._compat import untraced
from ._torch import rerouting
from .functional import checked_controls
from .runtime import launcher
from .runtime.report import DTYPES, Report

_NARROW_DTYPES = torch.float32, torch.complex64, torch.complex32
_WIDE_DTYPES = torch.float64, torch.complex128
_entered: list[Report] = []  # the innermost first; it owns the memory that the launcher counts in
_lasting_text = functools.cache(str.encode)  # a product on another thread may outlive its context


class accelerate(contextlib.ContextDecorator):
    """Inside this context, torch's `mm`, `bmm`, `addmm` and `baddbmm` are ours where we expect to be faster.

    Those are what `@`, `torch.einsum` and `torch.nn.Linear` call. An `einsum` or a `tensordot` that records no gradient
    may be taken before torch copies its operands. The context holds for all threads, backward's too.
    Contexts nest, and the innermost one's arguments apply. Entering gives a report, with `taken` and `left`.

    - `dtypes`: those that may be taken. The default is float32, float64 and the three complex dtypes; with `options`,
      which few macros can follow in 64 bits, only those of 32 bits or less.
    - `always`: takes every product of those dtypes, on the CPU too. Passing `options` implies it.
    - `controls`: those of `matmul`, but for `out_dtype`.
    """

    @untraced
    def __init__(self, dtypes: Iterable[torch.dtype] | None = None, always: bool = False, **controls: Any) -> None:
        keywords = checked_controls(controls)
        if "out_dtype" in keywords:
            raise ValueError(f"accelerate cannot take out_dtype={keywords['out_dtype']}: torch's ops keep their dtypes")
        if not isinstance(always, bool):
            raise TypeError(f"always must be a bool, not {type(always).__name__}")
        if isinstance(dtypes, str) or not isinstance(dtypes, Iterable | None):
            raise TypeError(f"dtypes must be a collection of torch.dtype, such as [torch.float32], not {dtypes!r}")
        rows = 0
        if dtypes is None:
            dtypes = _NARROW_DTYPES if "options" in keywords else _NARROW_DTYPES + _WIDE_DTYPES
        for dtype in dtypes:
            if dtype not in DTYPES:
                error = ValueError if isinstance(dtype, torch.dtype) else TypeError
                raise error(f"dtypes may hold {', '.join(map(str, DTYPES))}, not {dtype!r}")
            rows |= 1 << DTYPES.index(dtype)
        texts = (_lasting_text(keywords[name]) if name in keywords else None for name in ("precision", "options"))
        self._report = Report(rows, always or "options" in keywords, "gauss" in keywords, *texts)

    @untraced
    def __enter__(self) -> Report:
        library = _override_aten()
        _entered.insert(0, self._report)
        if library:
            library.torch_mma_enter(ctypes.byref(self._report))
        return self._report

    @untraced
    def __exit__(self, *error: object) -> None:
        _exit(self._report)


def _exit(report: Report) -> None:
    if library := _override_aten():
        library.torch_mma_exit(ctypes.byref(report))
    with contextlib.suppress(ValueError):
        _entered.remove(report)


@atexit.register
def _exit_all() -> None:
    """The interpreter is about to free the reports, while daemon threads may still multiply."""
    for report in _entered.copy():
        _exit(report)


@functools.cache
def _override_aten() -> ctypes.CDLL | None:
    """The launcher, or None where Python kernels stand in for it."""
    try:
        launcher.library().torch_mma_override_aten()
        return launcher.library()
    except RuntimeError:  # it cannot be built here
        if torch.cuda.is_available():
            raise
    rerouting.stand_in(_entered)
    return None
