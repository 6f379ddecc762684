"""Under CUDA's autocast, each function gives the dtype of its namesake in torch."""

import contextlib

import pytest
import torch
from against_torch import assert_matches, fresh_compiler, randn, seeded  # noqa: F401
from torch._subclasses import FakeTensorMode

import torch_mma

F32, F64 = torch.float32, torch.float64
CALLS = {
    "matmul": lambda f, a, b: f.matmul(a, b),
    "vectors": lambda f, a, b: f.matmul(a.flatten(), b.flatten()),
    "addmm": lambda f, a, b: f.addmm(a, a, b),
    "linear": lambda f, a, b: (torch.nn.functional if f is torch else f).linear(a, b, a),
    "einsum": lambda f, a, b: f.einsum("ij,jk", a, b),
    "einsum of one": lambda f, a, b: f.einsum("ij->i", a),
    "einsum of three": lambda f, a, b: f.einsum("ij,jk,kl", a, b, b),
    "tensordot": lambda f, a, b: f.tensordot(a, b, 1),
    "outer tensordot": lambda f, a, b: f.tensordot(a, b, 0),
    "full tensordot": lambda f, a, b: f.tensordot(a, b, 2),
}


@contextlib.contextmanager
def cuda_autocast(dtype):
    """Without a GPU, torch.autocast would turn itself off, and tensors are fake."""
    before = torch.get_autocast_dtype("cuda")
    torch.set_autocast_dtype("cuda", dtype)
    torch.set_autocast_enabled("cuda", True)
    try:
        with contextlib.nullcontext() if torch.cuda.is_available() else FakeTensorMode():
            yield
    finally:
        torch.set_autocast_enabled("cuda", False)
        torch.set_autocast_dtype("cuda", before)


@pytest.mark.parametrize("low", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("call", CALLS)
def test_the_dtype_is_torchs(call, low):
    with cuda_autocast(low):
        for dtypes in (F32, F32), (F32, low), (low, F32), (low, low), (F64, F64):
            a, b = (torch.ones(4, 4, dtype=dtype, device="cuda") for dtype in dtypes)
            assert CALLS[call](torch_mma, a, b).dtype == CALLS[call](torch, a, b).dtype


def test_tensordot_is_lowered_on_the_cpu_as_torchs_is():
    a = randn(4, 4, dtype=F32)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch_mma.tensordot(a, a, 1).dtype == torch.tensordot(a, a, 1).dtype


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True])
def test_tensordot_keeps_float32s_accuracy(compiled):
    def ours(a, b):
        with torch.autocast("cuda", torch.bfloat16):
            return torch_mma.tensordot(a, b, 1)

    a, b = (randn(64, 64, dtype=F32, device="cuda", grad=True) for _ in range(2))
    function = torch.compile(ours, fullgraph=True, backend="aot_eager") if compiled else ours
    assert assert_matches(function, torch.mm, a, b).dtype == F32
