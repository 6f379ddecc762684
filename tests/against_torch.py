"""Compares the PyTorch layer with torch's own functions in float64."""

import contextlib

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

C32, C64, C128 = torch.complex32, torch.complex64, torch.complex128
TOLERANCES = {torch.float16: 2e-3, C32: 2e-3, torch.bfloat16: 2e-2, torch.float64: 1e-12, C128: 1e-12}


def randn(*shape, dtype=C64, device="cpu", grad=False):
    return torch.randn(shape, dtype=C64 if dtype.is_complex else torch.float32).to(device, dtype).requires_grad_(grad)


def exact(x):
    return x.detach().to(C128 if x.is_complex() else torch.float64).requires_grad_(x.requires_grad)


def assert_near(actual, expected, tolerance=None):
    """By relative Frobenius distance, for each tensor of two like structures."""
    for x, y in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        assert (x.shape, x.is_complex()) == (y.shape, y.is_complex())
        assert (exact(x) - exact(y)).norm() <= (tolerance or TOLERANCES.get(x.dtype, 5e-6)) * exact(y).norm()


def assert_matches(ours, theirs, *operands, tolerance=None):
    """The value, and the gradient of each operand that requires one. Returns our value."""
    wide = [exact(x) for x in operands]
    result, expected = ours(*operands), theirs(*wide)
    assert_near(result, expected, tolerance)
    if inputs := [x for x in operands if x.requires_grad]:
        seed = randn(*result.shape, dtype=result.dtype, device=result.device)
        grads = torch.autograd.grad(result, inputs, seed, materialize_grads=True)
        inputs = [x for x in wide if x.requires_grad]
        assert_near(grads, torch.autograd.grad(expected, inputs, exact(seed), materialize_grads=True), tolerance)
    return result


def promoted(*operands):
    return [x.to(C128) for x in operands] if any(x.is_complex() for x in operands) else operands


def torch_planar(a_re, a_im, b_re, b_im, conj_a=False, conj_b=False):
    a_im, b_im = -a_im if conj_a else a_im, -b_im if conj_b else b_im
    return torch.stack([a_re @ b_re - a_im @ b_im, a_re @ b_im + a_im @ b_re])


@contextlib.contextmanager
def fp32_precision(value):
    settings = torch.backends.cuda.matmul
    before, settings.fp32_precision = settings.fp32_precision, value
    try:
        yield
    finally:
        settings.fp32_precision = before


@pytest.fixture(autouse=True)
def seeded():
    """For the modules that import it."""
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def fresh_compiler():
    """For the modules that import it. Inductor is spared its trial builds for the CPU's vector instructions."""
    from torch._inductor import config

    torch.compiler.reset()
    with config.patch({"cpp.vec_isa_ok": False}):
        yield


class Recorder(TorchDispatchMode):
    """Lists the ops that do work: all but views."""

    def __init__(self):
        super().__init__()
        self.names = []
        self.products = []  # the arguments of each call of the private op

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not func.is_view and func is not torch.ops.aten._unsafe_view.default:
            self.names.append(func.overloadpacket.__name__)
        if func is torch.ops.torch_mma._product.default:
            self.products.append(dict(zip((x.name for x in func._schema.arguments), args)))
        return func(*args, **(kwargs or {}))
