"""What may happen between forward and backward: hooks on saved tensors, freed storage, and sparse gradients."""

from functools import partial

import pytest
import torch
from against_torch import C64, C128, assert_matches, assert_near, exact, fresh_compiler, randn, seeded  # noqa: F401
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks

import torch_mma
from torch_mma import accelerate

F32 = torch.float32


@pytest.fixture(params=["torch", "kernels"])
def place(request):
    return request.getfixturevalue("target").device if request.param == "kernels" else torch.device("cpu")


def reduce(library, x, op):
    return getattr(x, op)(0) if library is torch else library.reduce(x, op, 0)


def private_product(library, a, b):
    """As an exported graph calls it, with whatever bits its inputs have."""
    rest = None, None, None, 1, 1, False, False, None, None, False, None, None
    return a @ b if library is torch else torch.ops.torch_mma._product(a, b, *rest)


LAZY_BITS = {
    "conj a": lambda f, a, b: f.einsum("ij,kj->ki", a.mH, b),
    "conj b": lambda f, a, b: f.matmul(a, b.mH),
    "conj both": lambda f, a, b: f.tensordot(a.mH, b.conj(), 1),
    "neg": lambda f, a, b: f.matmul(a.mH.imag, b.real),
    "conj and neg": lambda f, a, b: f.matmul(a, torch._neg_view(b.mH)),
    "alpha": lambda f, a, b: f.addmm(a, a.mH, torch._neg_view(b), alpha=2j),
    "private op": lambda f, a, b: private_product(f, a.mH, torch._neg_view(b)),
    "prod": lambda f, a, b: reduce(f, a.mH, "prod") + reduce(f, b.conj().imag, "prod"),
}


def raw_copy(x):
    """Of the memory, in another order, and without the lazy bits."""
    raw = x.new_empty(0).set_(x.untyped_storage(), x.storage_offset(), x.shape, x.stride())
    return raw.mT.contiguous().mT if raw.is_contiguous() else raw.contiguous()


HOOKS = {
    "pinned": lambda: save_on_cpu(pin_memory=True),
    "bits lost": lambda: saved_tensors_hooks(raw_copy, lambda x: x),
    "bits gained": lambda: saved_tensors_hooks(lambda x: -x.conj().resolve_conj(), lambda x: torch._neg_view(x.conj())),
}


@pytest.mark.parametrize("hooks", HOOKS)
@pytest.mark.parametrize("case", LAZY_BITS)
def test_hooks_may_change_strides_and_lazy_bits(place, case, hooks):
    def ours(a, b):
        with HOOKS[hooks]():
            return LAZY_BITS[case](torch_mma, a, b)

    operands = [randn(4, 4, device=place, grad=True) for _ in range(2)]
    assert_matches(ours, partial(LAZY_BITS[case], torch), *operands)


@pytest.mark.parametrize("hooks", ["pinned", "bits lost"])
@pytest.mark.parametrize("case", ["conj a", "conj b", "conj both"])
def test_hooks_around_compiled_code(place, case, hooks):
    def ours(a, b):
        with HOOKS[hooks]():
            return compiled(a, b)

    compiled = torch.compile(partial(LAZY_BITS[case], torch_mma), backend="aot_eager", fullgraph=True)
    operands = [randn(4, 4, device=place, grad=True) for _ in range(2)]
    assert_matches(ours, partial(LAZY_BITS[case], torch), *operands)


@pytest.mark.parametrize("case", LAZY_BITS)
def test_second_derivatives_reach_operands_with_lazy_bits(place, case):
    operands = [randn(2, 2, dtype=C128, device=place, grad=True) for _ in range(2)]
    ours = partial(LAZY_BITS[case], torch_mma)
    assert torch.autograd.gradgradcheck(ours, operands, fast_mode=True, check_fwd_over_rev=True)


@pytest.mark.parametrize(
    "function",
    [
        lambda f, a, b: f.matmul(a, b),
        lambda f, a, b: f.matmul(a.mT, b.mT),
        lambda f, a, b: f.addmm(a[0], a, b),
        lambda f, a, b: f.addmm(a, a, b, alpha=2, beta=3),
        lambda f, a, b: a @ b if f is torch else f.einsum("ij,jk->ik", a, b),
        lambda f, a, b: (a @ b).T if f is torch else f.einsum("ij,jk->ki", a, b),
        lambda f, a, b: a @ b[0] if f is torch else f.matmul(a, b[0]),
        lambda f, a, b: a @ b @ b if f is torch else f.einsum("ij,jk,kl", a, b, b),
        lambda f, a, b: reduce(f, a * b, "sum"),
    ],
)
def test_an_incoming_gradient_may_be_sparse(place, function):
    def gathered(library, a, b):
        result = function(library, a, b)
        index = torch.tensor([2, 0, 2], device=place).expand(*result.shape[:-1], 3)
        return result.gather(-1, index, sparse_grad=library is torch_mma)

    operands = [randn(4, 4, dtype=F32, device=place, grad=True) for _ in range(2)]
    assert_matches(partial(gathered, torch_mma), partial(gathered, torch), *operands)


def autocast_matmul(x, y):
    with torch.autocast(x.device.type, torch.bfloat16):
        return torch_mma.matmul(y, x)


# Each reads or writes x, a [4, 4] matrix like y. The name is the one that the error gives it.
USES = [
    ("a", lambda x, y: torch_mma.matmul(x, y)),
    ("b", lambda x, y: torch_mma.matmul(y, x)),
    ("input", lambda x, y: torch_mma.addmm(x, y, y)),
    ("out", lambda x, y: torch_mma.matmul(y, y, out=x)),
    ("b_im", lambda x, y: torch_mma.planar_matmul((y, y), (y, x))),
    ("operand 1", lambda x, y: torch_mma.einsum("ij,jk", y, x)),
    ("operand 2", lambda x, y: torch_mma.einsum("ij,jk,kl", y, y, x)),
    ("operand 0", lambda x, y: torch_mma.tensordot(x, y, 1)),
    ("x", lambda x, y: torch_mma.reduce(x, "sum")),
    ("x", lambda x, y: torch_mma.warp_reduce(x, "sum")),
    ("an operand", autocast_matmul),
    ("a", lambda x, y: torch.compile(torch_mma.matmul, backend="aot_eager")(x, y)),
]
ACCELERATED_USES = [
    ("b", lambda x, y: torch.mm(y, x)),
    ("out", lambda x, y: torch.mm(y, y, out=x)),
    ("operand 0", lambda x, y: torch.einsum("ij,jk", x, y)),
]


def assert_refused_once_shrunk(name, use, device, size):
    """A first call leaves a plan that the second must not find."""
    x, y = (randn(4, 4, dtype=F32, device=device) for _ in range(2))
    use(x, y)
    x.untyped_storage().resize_(size)
    with pytest.raises(RuntimeError, match=rf"{name} of shape \(4, 4\) needs 64 bytes of storage, but has {size}"):
        use(x, y)


@pytest.mark.parametrize("size", [0, 60])
@pytest.mark.parametrize(("name", "use"), USES)
def test_too_small_a_storage_is_named(place, name, use, size):
    assert_refused_once_shrunk(name, use, place, size)


@pytest.mark.parametrize(("name", "use"), ACCELERATED_USES)
def test_too_small_a_storage_is_named_under_accelerate(target, name, use):
    with accelerate(always=True):
        assert_refused_once_shrunk(name, use, target.device, 0)


def test_the_offset_counts_and_an_empty_tensor_needs_no_storage(place):
    whole = randn(5, 4, device=place)
    x, empty = whole[1:], whole[5:]
    torch_mma.reduce(x, "sum")
    whole.untyped_storage().resize_(16 * C64.itemsize)
    with pytest.raises(ValueError, match="needs 160 bytes of storage, but has 128"):
        torch_mma.reduce(x, "sum")
    assert torch_mma.reduce(empty, "sum") == 0


@pytest.mark.parametrize(
    "function",
    [
        torch_mma.matmul,
        torch_mma.linear,
        lambda x, weight: torch_mma.matmul(x, weight.mH),
        lambda x, weight: torch_mma.addmm(x, x, weight, alpha=2),
        lambda x, weight: x * torch_mma.reduce(weight, "prod"),
    ],
)
def test_backward_refuses_a_freed_weight_until_it_is_restored(place, function):
    x, weight = (randn(4, 4, device=place, grad=True) for _ in range(2))
    result = function(x, weight)
    gradients = partial(torch.autograd.grad, result, (x, weight), result.detach(), retain_graph=True)
    expected, storage = gradients(), weight.untyped_storage()
    copy = storage.clone()
    storage.resize_(0)
    with pytest.raises(RuntimeError, match="storage was freed"):
        gradients()
    storage.resize_(copy.nbytes()).copy_(copy)
    assert_near(gradients(), expected)
