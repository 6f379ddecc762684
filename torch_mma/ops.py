"""The product ops of torch.ops.torch_mma, and what is registered on them.

A public op is a composite that ends in the private `_product`, which alone has a fake, derivatives and the other
rules. All have planners: when there is nothing to differentiate or trace, the launcher serves a public op directly.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .product import Product
from .runtime import launcher
from .schedule.gpu import Gpu
from .schedule.plan import Plan
from .schedule.product import plan_product

_CONTROLS = "ScalarType? out_dtype=None, str? precision=None, bool gauss=False, str? options=None"
_PLANES = "Tensor a_re, Tensor a_im, Tensor b_re, Tensor b_im"

_library = torch.library.Library("torch_mma", "FRAGMENT")


@functools.cache
def _fields(name: str) -> tuple[str, ...]:
    """The field of Product that each of an op's arguments fills."""
    return tuple(x.name.removesuffix("_re") for x in getattr(torch.ops.torch_mma, name).default._schema.arguments)


def _plan(name: str, gpu_of: Callable[[torch.device], Gpu], *arguments: Any) -> Plan:
    product = Product(**dict(zip(_fields(name), arguments)))
    product.check()
    return plan_product(product.for_scheduler(_fields(name)), gpu_of(product.a.device))


def _decompose(name: str, *arguments: Any, **keywords: Any) -> Tensor:
    product = Product(**dict(zip(_fields(name), arguments)), **keywords)
    product.check()
    return product.run()


def _compute(*arguments: Any) -> Tensor:
    if launcher.take_over(arguments[0]):
        return torch.ops.torch_mma._product.default(*arguments)
    return Product(*arguments).compute_with_torch()


def _define_public(name: str, arguments: str) -> None:
    launcher.define(_library, f"{name}({arguments}, {_CONTROLS}) -> Tensor", functools.partial(_plan, name))
    _library.impl(name, functools.partial(_decompose, name), "CompositeImplicitAutograd")
    for key in "Conjugate", "Negative":
        _library.impl(name, torch.library.fallthrough_kernel, key)


_define_public("matmul", "Tensor a, Tensor b, *")
_define_public("addmm", "Tensor input, Tensor a, Tensor b, *, Scalar beta=1, Scalar alpha=1")
_define_public("planar_matmul", f"{_PLANES}, *, bool conj_a=False, bool conj_b=False")

launcher.define(
    _library,
    "_product(Tensor a, Tensor b, Tensor? a_im, Tensor? b_im, Tensor? input, Scalar alpha, Scalar beta, bool conj_a, "
    "bool conj_b, ScalarType? out_dtype, str? precision, bool gauss, str? options, int[]? out_order) -> Tensor",
    functools.partial(_plan, "_product"),
)
_library.impl("_product", _compute, "CompositeExplicitAutograd")
torch.library.register_fake("torch_mma::_product", lambda *x: Product(*x).empty_result(), lib=_library)
