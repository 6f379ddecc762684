"""Derivatives of every order and mode, torch.func, and what backward costs."""

import weakref

import pytest
import torch
from against_torch import C64, C128, Recorder, assert_matches, assert_near, randn, seeded, torch_planar  # noqa: F401
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vmap
from torch.utils.flop_counter import FlopCounterMode

import torch_mma
from torch_mma import MacroType, MmaBuilder

F32, F64 = torch.float32, torch.float64

# Ours, torch's, and the operands' shapes. A shape in a list is of a real operand.
CASES = {
    "matmul": (lambda a, b: torch_mma.matmul(a.mH, b), lambda a, b: a.mH @ b, (2, 3, 2), (3, 2)),
    "raw op": (lambda a, b: torch.ops.torch_mma.matmul(a, b.conj()), lambda a, b: a @ b.conj(), (3,), (2, 3, 2)),
    "real by complex": (torch_mma.matmul, lambda a, b: a.to(b.dtype) @ b, [2, 3], (3, 2)),
    "addmm": (
        lambda c, a, b: torch_mma.addmm(c, a, b.conj(), beta=2 - 1j, alpha=0.5j),
        lambda c, a, b: (2 - 1j) * c + 0.5j * (a @ b.conj()),
        *((2,), (2, 2, 3), (3, 2)),
    ),
    "planar": (
        lambda *x: torch_mma.planar_matmul(x[:2], x[2:], conj_b=True),
        lambda *x: torch_planar(*x, conj_b=True),
        *([2, 3], [2, 3], [2, 3, 2], [2, 3, 2]),
    ),
    "einsum": (
        lambda a, b: torch_mma.einsum("bix,iox->box", a, b),
        lambda a, b: torch.einsum("bix,iox->box", a, b),
        *((2, 3, 2), (3, 2, 2)),
    ),
}
each_case = pytest.mark.parametrize("case", CASES)


def load(case, device, wide=False):
    ours, theirs, *shapes = CASES[case]
    dtypes = (C128, F64) if wide else (C64, F32)
    return ours, theirs, [randn(*x, dtype=dtypes[isinstance(x, list)], device=device, grad=wide) for x in shapes]


def as_real(x):
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x


def over_reals(function, operands):
    """The function with real arguments and result, as torch.func's Jacobians need them."""

    def wrapped(*reals):
        return as_real(function(*(torch.view_as_complex(x) if y.is_complex() else x for x, y in zip(reals, operands))))

    return wrapped


@each_case
def test_against_finite_differences(case):
    ours, _, operands = load(case, "cpu", wide=True)
    modes = dict(fast_mode=True, check_batched_grad=True)
    assert torch.autograd.gradcheck(ours, operands, check_forward_ad=True, **modes)
    assert torch.autograd.gradgradcheck(ours, operands, check_fwd_over_rev=True, **modes)


def squared(f):
    return lambda *x: f(*x).square().sum()


TRANSFORMS = {
    "grad": lambda f, every: grad(squared(f), every),
    "jvp": lambda f, every: lambda *x: jvp(f, x, tuple(y.cos() for y in x)),
    "jacrev": jacrev,
    "jacfwd of the last": lambda f, every: jacfwd(f, every[-1]),
    "jacfwd of the first": lambda f, every: jacfwd(f, 0),
    "hessian": lambda f, every: hessian(squared(f), every),
    "jacfwd twice": lambda f, every: jacfwd(jacfwd(squared(f), every), every),
    "jacrev of jacfwd": lambda f, every: jacrev(jacfwd(squared(f), every), every),
    "jacrev twice": lambda f, every: jacrev(jacrev(squared(f), every), every),
}


def assert_transform_matches(case, transform, device):
    ours, theirs, operands = load(case, device)
    every, reals = tuple(range(len(operands))), [as_real(x) for x in operands]
    results = (TRANSFORMS[transform](over_reals(f, operands), every)(*reals) for f in (ours, theirs))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@each_case
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_torch_func(device, case, transform):
    assert_transform_matches(case, transform, device)


def test_torch_func_and_forward_mode_pass_the_launcher(target):
    for transform in "grad", "jvp", "hessian":
        assert_transform_matches("matmul", transform, target.device)
    a, tangent = randn(2, 3, device=target.device), randn(2, 3, device=target.device)
    with torch.no_grad(), torch.autograd.forward_ad.dual_level():
        result = torch_mma.matmul(torch.autograd.forward_ad.make_dual(a, tangent), a.T)
        assert_near(torch.autograd.forward_ad.unpack_dual(result).tangent, tangent @ a.T)


def test_the_results_tangent_is_not_the_addends(device):
    addend, tangent, a = (randn(3, 3, dtype=F32, device=device) for _ in range(3))
    _, result = jvp(lambda x: torch_mma.addmm(x, a, a).mul_(2) + x, (addend,), (tangent.clone(),))
    assert_near(result, 3 * tangent)


def test_no_grad_holds_inside_nested_transforms(device):
    def f(matmul, x):
        with torch.no_grad():
            constant = matmul(x, x)
        return (constant * matmul(x, x)).sum()

    x = randn(2, 2, dtype=F32, device=device)
    assert_near(*(jacrev(grad(f, 1), 1)(matmul, x) for matmul in (torch_mma.matmul, torch.matmul)))


@each_case
def test_vmap_is_one_product_whichever_operand_is_mapped(device, case):
    ours, theirs, operands = load(case, device)
    for mapped in [*({i} for i in range(len(operands))), set(range(len(operands)))]:
        in_dims = tuple(1 if i in mapped else None for i in range(len(operands)))
        batch = [x if dim is None else torch.stack([x, 2 * x, x * x], dim) for x, dim in zip(operands, in_dims)]
        with Recorder() as recorder:
            result = vmap(ours, in_dims)(*batch)
        assert len(recorder.products) == 1
        assert_near(result, vmap(theirs, in_dims)(*batch))


def test_vmap_over_a_neg_bit(device):
    a = randn(3, 2, 2, device=device).conj().imag
    assert_near(vmap(torch_mma.matmul)(a, a.abs()), a @ a.abs())


@pytest.mark.parametrize("trained", [0, 1])
def test_only_the_other_operand_is_saved(device, trained):
    operands = [randn(3, 3, device=device, grad=i == trained) * 1 for i in range(2)]
    addend = randn(3, device=device, grad=True) * 1
    references = [weakref.ref(x) for x in (*operands, addend)]
    result = torch_mma.addmm(addend, *operands)
    del operands, addend
    assert [reference() is not None for reference in references] == [trained == 1, trained == 0, False]
    result.abs().sum().backward()


def test_changing_a_saved_operand_is_an_error(device):
    a, b = randn(3, 3, device=device, grad=True), randn(3, 3, device=device)
    result = torch_mma.matmul(a, b.mH)
    b.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.abs().sum().backward()


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (torch_mma.linear, [(2, 3, 4), (5, 4)]),
        (lambda a, b: torch_mma.einsum("bixy,ioxy->boxy", a, b), [(2, 3, 4, 5), (3, 6, 4, 5)]),
    ],
)
def test_each_gradient_is_one_product_in_its_operands_layout(device, function, shapes):
    operands = [randn(*shape, device=device, grad=True) for shape in shapes]
    result = function(*operands)
    seed = torch.ones_like(result)
    with Recorder() as recorder:
        grads = torch.autograd.grad(result, operands, seed)
    assert recorder.names == ["_product", "_product"]
    assert [x.stride() for x in grads] == [x.stride() for x in operands]


@pytest.mark.parametrize("dtype", [C64, torch.bfloat16])
def test_a_small_gradient_is_summed_in_parts_where_folding_would_copy(device, dtype):
    weight, x = randn(2, 2, dtype=dtype, device=device, grad=True), randn(3, 2, 64, dtype=dtype, device=device)
    with Recorder() as recorder:
        assert_matches(torch_mma.matmul, torch.matmul, weight, x)
    assert recorder.products[1]["b"].data_ptr() == x.data_ptr()


def test_backward_keeps_precision_and_gauss_but_not_options():
    a = randn(4, 4, grad=True)
    options = MmaBuilder(MacroType.AMPERE_16_8_16).build()
    result = torch_mma.matmul(a, a, precision="medium", gauss=True, options=options)
    with Recorder() as recorder:
        result.backward(result.detach())
    assert [(x["precision"], x["gauss"], x["options"]) for x in recorder.products] == [("medium", True, None)] * 2


@pytest.mark.parametrize("case", ["matmul", "addmm", "planar", "einsum"])
def test_flops_are_counted_as_torch_counts_them(device, case):
    ours, theirs, operands = load(case, device)
    counts = []
    for function in ours, theirs:
        with FlopCounterMode(display=False) as counter:
            function(*(x.requires_grad_() for x in operands)).abs().sum().backward()
            with torch.inference_mode():
                function(*operands)
        counts.append(counter.get_total_flops())
    real_products = 4 if case == "planar" else 1  # ours counts as the one complex product that it is
    assert counts[0] * real_products == counts[1] > 0


@pytest.mark.filterwarnings("error:There is a performance drop")
@pytest.mark.parametrize("rows", [0, 3])
def test_a_jacobian_is_one_batched_product(rows):
    a, b = torch.randn(rows, 4), torch.randn(4, 2)
    ours, theirs = (torch.func.jacrev(lambda x, f=f: f(x, b))(a) for f in (torch_mma.matmul, torch.matmul))
    torch.testing.assert_close(ours, theirs)
