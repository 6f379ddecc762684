"""The reductions and the exchange as torch ops: derivatives, transforms, compilation and errors."""

import math

import pytest
import torch
from torch import func

import torch_mma
from torch_mma import barrier_exchange, reduce, warp_reduce

TORCH = {
    "sum": (torch.sum, 0),
    "prod": (torch.prod, 1),
    "min": (torch.amin, math.inf),
    "max": (torch.amax, -math.inf),
}


def operand(device, dtype=torch.float64):
    """Its rows have no zero, one and two, and tied extremes."""
    x = torch.randn(2, 3, 4, dtype=dtype, generator=torch.Generator().manual_seed(0))
    x[0, 0, 0] = x[0, 1, 0] = x[0, 1, 2] = 0
    x[1, 0] = torch.tensor([3, -3, 3, -3])
    return x.to(device)


def twins(name, device):
    """Our function and torch's."""
    if name == "exchange":
        return lambda x: barrier_exchange(x, "named", 4), lambda x: x.roll(4, 1)
    form, op = name.split()
    torch_op, identity = TORCH[op]
    where = torch.tensor([True, False, True, True], device=device)
    return {
        "rows": (lambda x: reduce(x, op, -1), lambda x: torch_op(x, -1)),
        "outer": (
            lambda x: reduce(x, op, (2, 0), True),
            lambda x: torch_op(x.movedim(1, 0).flatten(1), 1)[None, :, None],
        ),
        "where": (lambda x: reduce(x, op, where=where), lambda x: torch_op(x.where(where, identity))),
        "warp": (lambda x: warp_reduce(x, op, 0b1101), lambda x: torch_op(x[..., [0, 2, 3]], -1)),
    }[form]


NAMES = ["exchange", *(f"{form} {op}" for form in ("rows", "outer", "where", "warp") for op in TORCH)]


def gradient(function, x):
    x = x.clone().requires_grad_()
    result = function(x)
    weights = torch.arange(1, result.numel() + 1, device=x.device).view(result.shape).to(x.dtype)
    return torch.autograd.grad(result, x, weights * (1 + 1j) if x.is_complex() else weights)[0]


@pytest.mark.parametrize("name", NAMES)
def test_derivatives_equal_torchs(device, name):
    x, (ours, theirs) = operand(device), twins(name, device)
    torch.testing.assert_close(gradient(ours, x), gradient(theirs, x))
    jacobian = torch.autograd.functional.jacobian(theirs, x)
    torch.testing.assert_close(func.jacrev(ours)(x), jacobian)
    torch.testing.assert_close(func.jacfwd(ours)(x), jacobian)
    stack = torch.stack([x, x + 1], 1)
    torch.testing.assert_close(func.vmap(ours, 1)(stack), func.vmap(theirs, 1)(stack))


@pytest.mark.parametrize("name", ["exchange", "rows sum", "where prod", "rows max", "warp min"])
def test_gradients_through_the_kernels(target, name):
    x, (ours, theirs) = operand(target.device, torch.float32), twins(name, target.device)
    torch.testing.assert_close(gradient(ours, x), gradient(theirs, x))


@pytest.mark.parametrize("name", ["rows prod", "outer sum", "warp max"])
def test_second_derivatives(device, name):
    x = operand(device) + 0.1 * torch.arange(1, 25, device=device).view(2, 3, 4)
    ours, theirs = twins(name, device)
    expected = torch.autograd.functional.hessian(lambda x: theirs(x).square().sum(), x)
    for outer in func.jacrev, func.jacfwd:
        for inner in func.jacrev, func.jacfwd:
            torch.testing.assert_close(outer(inner(lambda x: ours(x).square().sum()))(x), expected)
    assert torch.autograd.gradgradcheck(ours, x.requires_grad_(), check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize("op", ["sum", "prod"])
def test_complex_derivatives(device, op):
    ours, _ = twins(f"where {op}", device)
    x = (operand(device, torch.complex128) + 0.5).requires_grad_()
    assert torch.autograd.gradcheck(ours, x, check_forward_ad=True, fast_mode=True)


@pytest.mark.parametrize("op", TORCH)
def test_what_is_not_selected_gets_no_gradient(device, op):
    x = torch.tensor([[2, math.nan], [math.inf, 1]], dtype=torch.bfloat16, device=device)
    where = torch.tensor([[True, False], [False, False]], device=device)
    assert gradient(lambda x: reduce(x, op, 1, where=where), x).tolist() == [[1, 0], [0, 0]]
    assert gradient(lambda x: reduce(x, op, 1), x[:, :0]).shape == (2, 0)
    assert gradient(lambda x: reduce(x, op), x[0, 0]) == 1


def test_vmap_over_masks_and_scalars(device):
    x, masks = operand(device), torch.eye(4, dtype=torch.bool, device=device)
    torch.testing.assert_close(func.vmap(lambda mask: reduce(x, "sum", 2, where=mask))(masks), x.movedim(2, 0))
    scalars = func.vmap(lambda x, mask: reduce(x, "sum", where=mask))(x[1, 0], masks[0])
    assert scalars.tolist() == [3, 0, 0, 0]
    with pytest.raises(ValueError, match="out of range"):
        func.vmap(lambda x: reduce(x, "sum", 2))(x)


def test_opcheck(device):
    ops, x = torch.ops.torch_mma, operand(device, torch.float32).requires_grad_()
    for op, arguments in [
        (ops.reduce, (x, "sum", [1])),
        (ops.reduce, (x, "prod", [0, -1], True, x.detach()[0] > 0)),
        (ops.reduce, (x.detach().int().mT, "xor", [0])),
        (ops.warp_reduce, (x, "max", 0b110)),
        (ops.barrier_exchange, (x, "named")),
    ]:
        assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}


def test_compiles_to_one_graph_for_all_sizes(device):
    def model(x):
        x = barrier_exchange(x, "named", 2)
        return reduce(x, "max", (0, 1), where=x > -1) * reduce(x, "sum") + warp_reduce(x, "prod", 0b1011).sum()

    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for sizes in (4, 3, 5), (6, 3, 7):
            x = torch.rand(sizes, device=device)
            torch.testing.assert_close(gradient(compiled, x), gradient(model, x))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: reduce(x, "mean"), ValueError, "op must be one of sum, .*'mean'"),
        (lambda x: reduce(x, "xor"), ValueError, "bitwise.*float32"),
        (lambda x: warp_reduce(x, "and"), ValueError, "bitwise.*float32"),
        (lambda x: reduce(x.cfloat(), "max"), ValueError, "order.*complex64"),
        (lambda x: reduce(x.to(torch.float8_e5m2), "sum"), ValueError, "float8_e5m2"),
        (lambda x: reduce(x.to_sparse(), "sum"), ValueError, "dense"),
        (lambda x: reduce(x, "sum", 3), ValueError, "dim 3 is out of range"),
        (lambda x: reduce(x, "sum", (0, -3)), ValueError, "twice"),
        (lambda x: reduce(x, "sum", where=x), ValueError, "where must be torch.bool"),
        (lambda x: reduce(x, "sum", where=x[..., :3] > 0), ValueError, r"\(2, 3, 3\).*\(2, 3, 4\)"),
        (lambda x: reduce(x, "sum", where=x.to("meta") > 0), ValueError, "where is on meta"),
        (lambda x: reduce([1.0], "sum"), TypeError, "x must be a Tensor"),
        (lambda x: reduce(x, torch.sum), TypeError, "op must be a str"),
        (lambda x: reduce(x, "sum", 1.0), TypeError, "dim must be an int"),
        (lambda x: reduce(x, "sum", where=[True]), TypeError, "where must be a Tensor"),
        (lambda x: warp_reduce(x.new_ones(33), "sum"), ValueError, "32 lanes.*33"),
        (lambda x: warp_reduce(x[0, 0, 0], "sum"), ValueError, "last dimension"),
        (lambda x: warp_reduce(x, "sum", x), TypeError, "mask must be an int"),
        (lambda x: barrier_exchange(x, "spin"), ValueError, "kind must be one of named, .*'spin'"),
        (lambda x: barrier_exchange(x[0], "named"), ValueError, r"\[groups, ranks, n\]"),
        (lambda x: barrier_exchange(x.new_ones(1, 9, 1), "named"), ValueError, "2 to 8 ranks"),
        (lambda x: barrier_exchange(x, "named", -1), ValueError, "rounds"),
        (lambda x: barrier_exchange(x, "named", 2**64), ValueError, "rounds"),
    ],
)
def test_bad_input(device, call, error, message):
    with pytest.raises(error, match=message):
        call(torch.ones(2, 3, 4, device=device))


def test_the_planner_checks_too(target):
    x = torch.ones(4, 8, device=target.device)
    with pytest.raises(ValueError, match="bitwise"):
        torch.ops.torch_mma.reduce(x, "or", [1])
    assert torch_mma.reduce(x, "sum", 1).tolist() == [8] * 4
