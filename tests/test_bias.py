"""The slopes of docs/accuracy.md, which say how an iteration drifts, and the products that are exact."""

import random

import pytest
import torch
from against_torch import seeded  # noqa: F401
from products import exact_product, forced, multiply, wide
from ways import AMPERE, AMPERE_DIRECT, C64, COMPLEX, F32, HOPPER, WAYS, Way, on_ways

import torch_mma
from bench.slopes import slope, slopes

SPLIT_WAYS = [name for name, way in WAYS.items() if way.precision == "highest" and not way.gauss]


def assert_unbiased(way, target, size, columns):
    found = slopes(way.multiply, *way.gaussians(target, (size, columns, size)))
    assert {pair.name: x for pair, x in found if abs(x) > pair.most} == {}


def skip_if_rounding_is_borrowed(target):
    if not target.emulated and target.arch != 10 * torch.cuda.get_device_capability()[0]:
        pytest.skip("this GPU does not round as the architecture that is planned for")


@on_ways(*[name for name in SPLIT_WAYS if not WAYS[name].batches[0]])
def test_slopes(target, way):
    skip_if_rounding_is_borrowed(target)
    assert_unbiased(way, target, *((160, 96) if target.emulated else (1024, 1024)))


@pytest.mark.gpu
@pytest.mark.parametrize("dtypes", [(F32, F32), COMPLEX], ids=["real", "complex"])
@pytest.mark.parametrize("size, columns", [(128, 8192), (512, 512), (1024, 1024), (2048, 2048), (4096, 4096)])
def test_slopes_as_scheduled(target, dtypes, size, columns):
    assert_unbiased(Way(None, None, dtypes), target, size, columns)


@pytest.mark.parametrize("size", [8, 16, 32, 48])
@on_ways("hopper", "hopper-complex", "hopper-direct", "hopper-direct-complex", "ampere-direct-mixed")
def test_the_slope_of_small_unitary_matrices(target, way, size):
    skip_if_rounding_is_borrowed(target)
    a, b = (torch.randn(2**14 // size**2, size, size, dtype=x, device=target.device) for x in way.dtypes)
    a = torch.linalg.qr(wide(a)).Q.to(a.dtype)
    assert abs(slope(way.multiply(a, b), exact_product(a, b))) <= 0.25


@pytest.mark.parametrize("size, scale", [(16, 1), (32, 1), (32, 1e-38), (32, 1e30)])
@pytest.mark.arch(90)
def test_the_slope_of_a_fused_gate(target, size, scale):
    state = scale * torch.randn(8, 4, 16, size // 4, 8, dtype=C64, device=target.device)
    gate = torch.linalg.qr(torch.randn(size, size, dtype=torch.complex128, device=target.device)).Q
    gate, equation = gate.to(C64).reshape(4, size // 4, 4, size // 4), "aibjc,klij->akblc"
    assert abs(slope(torch_mma.einsum(equation, state, gate), torch.einsum(equation, wide(state), wide(gate)))) <= 0.25


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [F32, C64], ids=str)
def test_a_thousand_steps_keep_the_norm(target, dtype):
    state, step = torch.randn(2, 1024, 1024, dtype=dtype, device=target.device)
    step, before = torch.linalg.qr(wide(step)).Q.to(dtype), wide(state).norm()
    for _ in range(1000):
        state = multiply(step, state)
    assert abs(wide(state).norm() / before - 1) < 1.5e-5


@pytest.mark.gpu
def test_a_circuit_keeps_the_norm(target):
    state, choices = torch.randn((2,) * 25, dtype=C64, device=target.device), random.Random(0)
    gates = torch.linalg.qr(torch.randn(400, 32, 32, dtype=torch.complex128)).Q.to(target.device, C64)
    before, axes, new = wide(state).norm(), range(25), range(25, 30)
    layouts = [choices.sample(axes, 5) for _ in range(8)]
    with torch_mma.accelerate() as report:
        for gate in gates.view(400, *(2,) * 10):
            qubits = choices.choice(layouts)
            after = [new[qubits.index(x)] if x in qubits else x for x in axes]
            state = torch.einsum(state, list(axes), gate, [*new, *qubits], after).contiguous()
    assert report.taken == 400
    assert abs(wide(state).norm() / before - 1) < 6e-6


@pytest.mark.gpu
def test_a_high_power_of_a_stochastic_matrix(target):
    weights = torch.rand(1024, 1024, device=target.device)
    with torch_mma.accelerate(always=True):
        power = torch.matrix_power(weights / weights.sum(1, keepdim=True), 2**20)
    assert (power.sum(1) - 1).abs().max() < 0.03


@pytest.mark.parametrize("terms, measured", [(32, -0.92), (64, -1.5)])
@pytest.mark.arch(90)
def test_hopper_truncates_as_measured(target, terms, measured):
    """The emulator must give the slopes of an H200, without nudges. A piece is low * high, high * low and then
    high * high: 32 terms of a real product, or 64 if it holds both terms of a complex one."""
    a, b = (torch.randn(size, device=target.device) * 2**10 for size in ((256, terms), (terms, 256)))
    a_high, b_high = a.half(), b.half()
    a_low, b_low = (a - a_high).half(), (b - b_high).half()
    halves = torch.cat([a_low, a_high, a_high], 1), torch.cat([b_high, b_low, b_high])
    result = multiply(*halves, out_dtype=F32, options=forced(HOPPER))
    assert slope(result, exact_product(a, b)) == pytest.approx(measured, abs=0.06)


def integers(shape, dtype, most, device):
    x = torch.randint(-most, most + 1, (*shape, 2), device=device).float()
    return torch.view_as_complex(x) if dtype.is_complex else x[..., 0]


@on_ways(*SPLIT_WAYS)
def test_products_of_integers_are_exact(target, way):
    """If |A| |B| < 2^23, and one operand's are below 2^11. Powers of two change nothing."""
    shapes = way.shapes(target)
    k, device = shapes[0][-1], target.device
    for small in 1, 40, 2047:
        a, b = (integers(*x, device) for x in zip(shapes, way.dtypes, (small, max(2**22 // (k * small), 1))))
        assert torch.equal(wide(way.multiply(a, b)), exact_product(a, b)), small
        assert torch.equal(wide(way.multiply(a / 1024, b * 2.0**70)), exact_product(a, b) * 2.0**60), small
    a, b = (integers(shape, dtype, 2**22 + 2**20, device) for shape, dtype in zip(shapes, way.dtypes))
    picks = torch.arange(k, device=device)[:, None] == torch.randint(k, shapes[1][-1:], device=device)
    b = torch.zeros_like(b).copy_(picks)
    assert torch.equal(wide(way.multiply(a, b)), exact_product(a, b))


@pytest.mark.parametrize("target, options", [(90, HOPPER), (80, AMPERE), (80, AMPERE_DIRECT)], indirect=["target"])
def test_the_identity_keeps_numbers_of_22_bits(target, options):
    x = torch.randn(64, 64, device=target.device)
    x = (x.sign() * (x.abs() + 0.01)).view(torch.int32).bitwise_and(-4).view(F32)
    assert torch.equal(multiply(x, torch.eye(64, device=target.device), options=forced(options)), x)
