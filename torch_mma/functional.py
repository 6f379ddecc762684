"""The public functions. They check types and call an op, which checks values: a warm call runs no other Python."""

import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import ops  # noqa: F401  (defines torch.ops.torch_mma)
from ._compat import untraced
from ._torch import explanation
from ._torch.arguments import Planar, Summed, from_sublists, int64, planes, scalar, tensordot_equation, wrapped_dims
from ._torch.destination import resize
from ._torch.product import Product, check_controls, product_shape
from .runtime import compiler
from .schedule.checks import require
from .schedule.options import MmaOptions
from .schedule.plan import Plan

_matmul = torch.ops.torch_mma.matmul.default
_addmm = torch.ops.torch_mma.addmm.default
_product_out = torch.ops.torch_mma._product_out.default
_planar_matmul = torch.ops.torch_mma.planar_matmul.default
_einsum = torch.ops.torch_mma.einsum.default
_einsum_pair = torch.ops.torch_mma._einsum_pair.default
_tensordot = torch.ops.torch_mma._tensordot.default
_attention = torch.ops.torch_mma.scaled_dot_product_attention.default

_CONTROL_TYPES = {"out_dtype": torch.dtype, "precision": str, "gauss": bool, "options": MmaOptions}
_REAL = float, int, torch.SymFloat, torch.SymInt, numbers.Real
_FLAG = bool, torch.SymBool
_NONE = type(None)
# The op would convert more, such as a `scale` that wants a gradient, which torch refuses.
_ATTENTION_TYPES: Any = Tensor, Tensor, Tensor, (Tensor, _NONE), _REAL, _FLAG, (_NONE, *_REAL), _FLAG


def matmul(
    a: Tensor,
    b: Tensor,
    *,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    precision: str | None = None,
    gauss: bool = False,
    options: MmaOptions | None = None,
) -> Tensor:
    """`torch.matmul` on tensor cores, for real and complex operands with any strides. The result is contiguous.

    With `out`, which may have any strides, it is written there under torch's rules. The other keywords are the
    controls, which every product function takes:

    - `out_dtype`: the result's dtype. It may be wider or narrower than the operands'.
    - `precision`: for 32-bit operands, the accuracy of float32 ("highest"), TF32 ("high") or bfloat16 ("medium").
      None means "high" where torch would use TF32 on this GPU, and otherwise "highest".
    - `gauss`: allows three real products for a complex one, at some cost in accuracy.
    - `options`: a schedule to use in place of the scheduler's.
    """
    if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
        _require_tensors(a=a, b=b)
    if out_dtype is None and precision is None and gauss is False and options is None:
        return _matmul(a, b) if out is None else _write(a, b, None, out, 1, 1, {})
    keywords = op_controls(dict(out_dtype=out_dtype, precision=precision, gauss=gauss, options=options))
    return _matmul(a, b, **keywords) if out is None else _write(a, b, None, out, 1, 1, keywords)


def planar_matmul(a: Planar, b: Planar, *, conj_a: bool = False, conj_b: bool = False, **controls: Any) -> Tensor:
    """A complex product of operands held as real planes: each a pair `(re, im)`, or one tensor `[2, ...]`.

    The result is `[2, ..., M, N]`. `out_dtype` is the dtype of its planes.
    """
    keywords = op_controls(controls)
    if conj_a is not False or conj_b is not False:
        keywords.update(conj_a=require("conj_a", conj_a, bool), conj_b=require("conj_b", conj_b, bool))
    return _planar_matmul(*planes("a", a), *planes("b", b), **keywords)


def addmm(
    input: Tensor,
    a: Tensor,
    b: Tensor,
    *,
    beta: complex = 1,
    alpha: complex = 1,
    out: Tensor | None = None,
    **controls: Any,
) -> Tensor:
    """`beta * input + alpha * (a @ b)`, rounded once, batched or not. With `beta=0`, `input` is not read."""
    if not (isinstance(input, Tensor) and isinstance(a, Tensor) and isinstance(b, Tensor)):
        _require_tensors(input=input, a=a, b=b)
    beta, alpha, keywords = scalar("beta", beta), scalar("alpha", alpha), op_controls(controls)
    if out is None:
        return _addmm(input, a, b, beta=beta, alpha=alpha, **keywords)
    return _write(a, b, input, out, alpha, beta, keywords)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, **controls: Any) -> Tensor:
    """`x @ weight.T + bias`, as `torch.nn.functional.linear`. The weight is not conjugated."""
    if not (isinstance(x, Tensor) and isinstance(weight, Tensor)):
        _require_tensors(x=x, weight=weight)
    if weight.dim() > 2:
        raise ValueError(f"weight must be [out_features, in_features], not {tuple(weight.shape)}")
    try:
        if bias is None:
            return _matmul(x, weight.t(), **op_controls(controls))
        return _addmm(require("bias", bias, Tensor), x, weight.t(), **op_controls(controls))
    except ValueError as error:
        raise ValueError(f"in linear, where a is x, b is weight.T and input is bias: {error}") from None


def einsum(equation: str | Tensor, *operands: Any, **controls: Any) -> Tensor:
    """`torch.einsum`, as a chain of products in the order that opt_einsum finds cheapest.

    An index may be any Unicode letter. The forms `einsum(equation, [a, b])` and `einsum(a, [0, 1], b, [1, 2], [0, 2])`
    work too.
    """
    if isinstance(equation, Tensor):
        equation, operands = from_sublists((equation, *operands))
    elif not isinstance(equation, str):
        require("equation", equation, str)
    elif len(operands) == 1 and isinstance(operands[0], (list, tuple)):
        operands = tuple(operands[0])
    if len(operands) == 2 and isinstance(operands[0], Tensor) and isinstance(operands[1], Tensor):
        return _einsum_pair(*operands, equation, **op_controls(controls))
    _require_operands(equation, operands)
    return _einsum(equation, list(operands), **op_controls(controls))


def tensordot(a: Tensor, b: Tensor, dims: Summed = 2, *, axes: Summed | None = None, **controls: Any) -> Tensor:
    """`torch.tensordot`: sums over the last `dims` dimensions of `a` and the first of `b`, or over listed ones.

    `axes` is NumPy's name for `dims`, which opt_einsum uses.
    """
    _require_tensors(a=a, b=b)
    if axes is not None and not (isinstance(dims, int) and dims == 2):
        raise TypeError("tensordot takes dims or axes, which mean the same, but not both")
    return _tensordot(a, b, tensordot_equation(a, b, dims if axes is None else axes), **op_controls(controls))


def transpose(x: Tensor, axes: Sequence[int] | None = None) -> Tensor:
    """NumPy's transpose, which opt_einsum calls: the view `x.permute(axes)`. By default the order is reversed."""
    rank = require("x", x, Tensor).dim()
    dims = list(reversed(range(rank))) if axes is None else wrapped_dims("axes", axes, "x", x)
    if len(dims) != rank:
        raise ValueError(f"axes must list each of the {rank} dimensions of x, but it is {axes}")
    return x.permute(dims)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`, fused on Hopper's tensor cores for float32.

    Heads have 16 to 128 channels, in steps of 8. Torch computes all other calls, and those with dropout.
    """
    tensors = query, key, value, attn_mask
    has_types = all(map(isinstance, (*tensors, dropout_p, is_causal, scale, enable_gqa), _ATTENTION_TYPES))
    is_ours = has_types and not any(map(_has_own_attention, tensors))
    attend = _attention if is_ours else torch.nn.functional.scaled_dot_product_attention
    return attend(*tensors, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)


@untraced
def explain(a: Planar | str, b: Planar, *more: Tensor, arch: str | None = None, **controls: Any) -> Plan:
    """The Plan of `matmul(a, b)`, of `planar_matmul` if an operand is a pair, or of `einsum` if `a` is an equation.

    Nothing is compiled or launched. With `arch`, such as "sm_80", it is the plan for a typical GPU of that kind, and
    the tensors may be on any device.
    """
    keywords = op_controls(controls)
    if isinstance(a, str):
        operands: Sequence[Any] = b if isinstance(b, (tuple, list)) and not more else (b, *more)
        _require_operands(a, operands)
        return explanation.of_equation(a, operands, arch, keywords)
    if more:
        raise TypeError(f"explain takes two operands, or an equation and its operands, but {2 + len(more)} were given")
    if isinstance(a, (tuple, list)) or isinstance(b, (tuple, list)):
        (a_re, a_im), (b_re, b_im) = planes("a", a), planes("b", b)
        return explanation.of_product(Product(a_re, b_re, a_im, b_im, **keywords), arch)
    return explanation.of_product(Product(require("a", a, Tensor), require("b", b, Tensor), **keywords), arch)


def reduce(
    x: Tensor, op: str, dim: int | Sequence[int] | None = None, keepdim: bool = False, *, where: Tensor | None = None
) -> Tensor:
    """The "sum", "prod", "min", "max", "and", "or" or "xor" of `x` over `dim` (default: all), in the dtype of `x`.

    `where` is a bool mask that broadcasts to `x`. Where it selects nothing, the result is the op's identity.
    """
    dims = None
    if dim is not None:
        dims = [int64("dim", item) for item in (dim if isinstance(dim, (tuple, list)) else [dim])]
    if where is not None:
        require("where", where, Tensor)
    keepdim = require("keepdim", keepdim, bool)
    return torch.ops.torch_mma.reduce.default(require("x", x, Tensor), require("op", op, str), dims, keepdim, where)


def warp_reduce(x: Tensor, op: str, mask: int | None = None) -> Tensor:
    """Reduces the last dimension, of up to 32 lanes. Bit i of `mask` selects lane i (default: all)."""
    lanes = None if mask is None else require("mask", mask, int) % 2**32
    return torch.ops.torch_mma.warp_reduce.default(require("x", x, Tensor), require("op", op, str), lanes)


def barrier_exchange(x: Tensor, kind: str, rounds: int = 1) -> Tensor:
    """`torch.roll(x, rounds, 1)` of a [groups, ranks, n] tensor, done one step a round behind one kind of barrier.

    `kind` is "named", "mbarrier" or "cp_async", whose ranks are warps, or "cluster" or "transaction", whose are blocks.
    """
    x, kind = require("x", x, Tensor), require("kind", kind, str)
    return torch.ops.torch_mma.barrier_exchange.default(x, kind, int64("rounds", rounds))


def include_dir() -> str:
    """The folder to put on a compiler's include path, for <primitives/warp.cuh> and the other device headers."""
    return str(compiler.SOURCE_DIR)


def op_controls(controls: dict[str, Any]) -> dict[str, Any]:
    """The controls as an op's keywords, less those at their defaults."""
    keywords = {}
    for name, value in controls.items():
        if name not in _CONTROL_TYPES:
            raise TypeError(f"unexpected keyword argument {name!r}: the controls are {', '.join(_CONTROL_TYPES)}")
        if value is not (False if name == "gauss" else None):
            require(name, value, _CONTROL_TYPES[name])
            keywords[name] = str(value) if name == "options" else value
    return keywords


def checked_controls(controls: dict[str, Any]) -> dict[str, Any]:
    """`op_controls`, with the values checked too: for controls that are given long before an op sees them."""
    keywords = op_controls(controls)
    check_controls(keywords.get("precision"), keywords.get("options"))
    return keywords


def _has_own_attention(x: object) -> bool:
    """DTensors, nested tensors and torch's CausalBias, whose module is slow to import, know only torch's function."""
    is_nested = isinstance(x, Tensor) and x.is_nested
    return is_nested or hasattr(x, "__tensor_flatten__") or type(x).__name__ == "CausalBias"


def _write(a: Tensor, b: Tensor, input: Tensor | None, out: Tensor, alpha: Any, beta: Any, keywords: dict) -> Tensor:
    if not isinstance(out, Tensor):
        _require_tensors(out=out)
    if torch.compiler.is_compiling():  # it would miss a new shape that the op gave `out`
        resize(out, product_shape(tuple(a.shape), tuple(b.shape)))
    _product_out(a, b, input, out, alpha, beta, **keywords)
    return out


def _require_operands(equation: str, operands: Sequence[object]) -> None:
    if not operands:
        raise ValueError(f"equation {equation!r} was given no operands")
    _require_tensors(**{f"operand {i}": x for i, x in enumerate(operands)})


def _require_tensors(**arguments: object) -> None:
    for name, value in arguments.items():
        require(name, value, Tensor)
