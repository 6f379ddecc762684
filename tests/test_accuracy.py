"""The promises of docs/accuracy.md, on each route that 32-bit inputs can take."""

import pytest
import torch
from against_torch import seeded  # noqa: F401
from products import (
    HIGHEST_ERROR,
    HOPPER_DIRECT,
    TF32_ERROR,
    check,
    error,
    exact_product,
    forced,
    multiply,
    operands,
    rounded,
    wide,
)
from ways import AMPERE, CORES, HOPPER

from torch_mma import MacroType
from torch_mma.schedule.chips import CHIPS
from torch_mma.schedule.gemm.rounding import MOST_FOLDS

ROUTES = [
    pytest.param(forced(MacroType.HOPPER_64_128_16), id="hopper", marks=pytest.mark.arch(90)),
    pytest.param(forced("TURING_16_16_16 cta=64x64x32 warp=32x32x32"), id="turing", marks=pytest.mark.arch(75)),
    pytest.param(forced(MacroType.AMPERE_16_8_8), id="direct", marks=pytest.mark.arch(80)),
    pytest.param(forced(HOPPER_DIRECT), id="hopper-direct", marks=pytest.mark.arch(90)),
    pytest.param(forced("NO_MMA cta=4x2x1 warp=4x2x1"), id="cores"),
]
on_routes = pytest.mark.parametrize("options", ROUTES)


def plain(target, kind="complex64", **keywords):
    m, n, k = (40, 48, 272) if target.emulated else (520, 392, 1040)
    return operands(kind, m, n, k, target.device, "TT", place=lambda x: x, **keywords)


def powers(count, span, device):
    return 2.0 ** torch.randint(-span, span + 1, (count,), device=device)


def check_lines(a, b, precision, options):
    """Each row and each column is within twice the promise."""
    result, exact = multiply(a, b, precision=precision, options=options), exact_product(a, b)
    for dim in (-1, -2):
        # The other axis may be scaled so that one element outweighs the rest of a line: take that scale out.
        weights = 1 / torch.linalg.vector_norm(exact, dim=-3 - dim, keepdim=True)
        if precision == "highest":
            bound = error(wide(a @ b) * weights, exact * weights, dim).clamp(min=HIGHEST_ERROR)
        elif precision == "high":
            bound = 1.2 * TF32_ERROR
        else:
            coarse = rounded(wide(a), torch.bfloat16) @ rounded(wide(b), torch.bfloat16)
            bound = 1.2 * error(coarse * weights, exact * weights, dim)
        assert (error(wide(result) * weights, exact * weights, dim) <= 2 * bound).all()


def scaled_rows(a, b):
    return a * powers(len(a), 40, a.device)[:, None], b


def scaled_columns(a, b):
    return a, b * powers(b.shape[1], 40, a.device)


def graded(a, b):
    d = powers(len(b), 30, a.device)
    return a * d, b / d[:, None]


def one_k(exponent):
    def scale(a, b):
        a[:, 5] *= 2.0**exponent
        b[5] /= 2.0**exponent
        return a, b

    return scale


def selected_tiny_column(a, b):
    a[:, -3] *= 2.0**-24
    selector = torch.zeros_like(b)
    selector[-3] = b[-3]
    return a, selector


SCALINGS = [scaled_rows, scaled_columns, graded, selected_tiny_column, *map(one_k, (30, -30, 12, 15, 18, -16, -19))]


@on_routes
@pytest.mark.parametrize("precision", ["highest", "high", "medium"])
def test_wide_ranges(target, options, precision):
    for scale in SCALINGS:
        check_lines(*scale(*plain(target)), precision, options)


@pytest.mark.arch(80)
def test_wide_ranges_on_ampere(target):
    check_lines(*graded(*plain(target)), "highest", forced("AMPERE_16_16_16 cta=64x64x32 warp=32x32x32"))


@pytest.mark.parametrize("layout, k", [("TN", 200), ("TT", 1100), ("NT", 3100)])
def test_packing_sees_every_part_of_a_long_row(target, layout, k):
    """A thread packs its share of a row in rounds, and a block takes many turns."""
    options = forced("HOPPER_64_64_16 cta=64x64x64 warp=64x64x64")
    for where in 0, k // 2, k - 1:
        a, b = operands("complex64", 24, 16, k, target.device, layout)
        a[3, where] *= 2.0**10
        check_lines(a, b, "highest", options)
        a[:, where] *= 2.0**-30
        b[where] *= 2.0**30
        check_lines(a, b, "highest", options)


@on_routes
def test_scaled_batches(target, options):
    a, b = plain(target, batch=(3,))
    scales = 2.0 ** torch.tensor([-40, 0, 40], device=target.device)[:, None, None]
    check_lines(a * scales, b, "highest", options)
    a[1], b[1] = selected_tiny_column(a[1], b[1])
    check_lines(a, b, "highest", options)


@on_routes
@pytest.mark.parametrize("draw", [torch.randn, torch.rand])
def test_long_sums(target, options, draw):
    m, n, k = (16, 16, 16500) if target.emulated else (1024, 1024, 16384)
    a, b = operands("complex64", m, n, k, target.device, "TT", place=lambda x: x, draw=draw)
    check(a, b, options=options)
    if not target.emulated:
        check(a[:256].repeat(1, 4), b[:, :256].repeat(4, 1), options=options)


@on_routes
def test_very_long_sums_keep_float32_accuracy(target, options):
    a, b = operands("float32", 16, 16, 2**18, target.device, "TN", place=lambda x: x, draw=torch.rand)
    assert error(multiply(a, b, options=options), exact_product(a, b)) < HIGHEST_ERROR


@pytest.mark.parametrize(
    "options",
    [forced(MacroType.AMPERE_16_8_8), forced(HOPPER_DIRECT), forced("HOPPER_64_64_16 cta=64x64x64 warp=64x64x64")],
    ids=str,
)
def test_every_count_of_folds_keeps_float32_accuracy(target, options):
    """The worst count is the last before the accumulators are emptied on the way."""
    k_per_fold = options.tiles.instruction_tile.k * (1 if options._is_tf32 else 2)
    for folds in MOST_FOLDS, 500:
        a, b = operands("float32", 64, 64, folds * k_per_fold, target.device)
        assert error(multiply(a, b, options=options), exact_product(a, b)) < HIGHEST_ERROR


@on_routes
def test_magnitudes(target, options):
    a, b = plain(target)
    for left, right in ((-26, -26), (40, 40), (100, -100), (-100, 0), (100, 15)):
        check(a * 2.0**left, b * 2.0**right, options=options)
    a[3] = 0
    assert not check(a, b, options=options)[3].any()


@on_routes
@pytest.mark.parametrize("poison", [torch.inf, torch.nan])
def test_non_finite_inputs_stay_in_their_lines(target, options, poison):
    a, b = plain(target)
    clean = exact_product(a, b)
    a[2, 7] = b[9, 4] = poison
    result = multiply(a, b, options=options)
    touched = torch.zeros_like(result, dtype=torch.bool)
    touched[2] = touched[:, 4] = True
    assert torch.equal(~result.isfinite(), touched)
    assert error(result[~touched], clean[~touched]) < 1e-6


def test_gaussian_and_sparse_inputs_stay_on_the_packed_route(target):
    """The routes round differently, so the bits tell which one ran."""
    a, b = plain(target)
    packed, direct = forced(MacroType.HOPPER_64_128_16), forced(CHIPS[90].repairs[1])
    for x in (a, a * (torch.rand(a.shape, device=a.device) < 0.2), a.tril()):
        assert not torch.equal(multiply(x, b, options=packed), multiply(x, b, options=direct))
    a, b = graded(a, b)
    assert torch.equal(multiply(a, b, options=packed), multiply(a, b, options=direct))


def test_a_small_imaginary_part_keeps_its_accuracy(target):
    a, b = (torch.complex(x.real, x.imag * 1e-6) for x in plain(target))
    result = multiply(a, b, options=forced(MacroType.HOPPER_64_128_16))
    assert error(result.imag, exact_product(a, b).imag) < 2 * HIGHEST_ERROR


@pytest.mark.parametrize("kind", ["float16", "planarb16"])
def test_16_bit_inputs_accumulate_in_float32(target, kind):
    check(*plain(target, kind, draw=torch.rand), out_dtype=torch.float32)


def test_gauss_sums_do_not_overflow(target):
    a = (torch.full((64, 64), 60000.0, dtype=torch.half, device=target.device),) * 2
    b = (torch.eye(64, dtype=torch.half, device=target.device) / 4,) * 2
    check(a, b, gauss=True, options=forced(MacroType.HOPPER_64_128_16))


def test_repeat_runs_are_bitwise_equal(target):
    a, b = operands("complex64", 24, 24, 3000 if target.emulated else 300_000, target.device)
    first = multiply(a, b)
    assert all(torch.equal(first, multiply(a, b)) for _ in range(3))


@pytest.mark.parametrize("kind", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    "target, options",
    [(90, None), (90, HOPPER), (90, HOPPER + " split_k=2"), (80, AMPERE), (75, None), (70, None), (90, CORES)],
    indirect=["target"],
)
def test_a_real_16_bit_product_has_ieee_infinities(target, options, kind):
    a, b = operands(kind, 70, 45, 139, target.device, "TT")
    a[3, 7], a[-1, -1], b[0, 0], b[7, 2] = torch.inf, -torch.inf, torch.inf, 0
    result, exact = multiply(a, b, options=options and forced(options)), exact_product(a, b)
    assert all(torch.equal(test(result), test(exact)) for test in (torch.isposinf, torch.isneginf, torch.isnan))
