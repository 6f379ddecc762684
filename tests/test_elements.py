"""The bound of docs/accuracy.md on every element, and infinities and NaNs."""

import itertools
import math
from dataclasses import replace

import pytest
import torch
from against_torch import seeded  # noqa: F401
from exponents import LARGEST
from products import HIGHEST_ERROR, among_nans, error, exact_product, multiply, promised_error, wide
from ways import COMPLEX, F32, WAYS, Way, allowance_used, assert_within, on_ways

import torch_mma
from bench import matrices
from bench.matrices import gaussian
from torch_mma.schedule.gemm import judge, panels

TILE = 128  # the side of the tiles that are judged, and recomputed, as one
SEVERAL_TILES = {True: (140, 132, 280), False: (652, 524, 2072)}


def test_the_check_sees_one_bad_element():
    a, b = torch.randn(9, 20), torch.randn(20, 7)
    a[0] *= 2.0**-40
    a[1, 0] = math.inf
    assert allowance_used(a @ b, a, b) < 1
    for place, factor in ((0, 3), 1.01), ((0, 3), math.nan), ((2, 3), math.inf), ((1, 3), -1), ((1, 3), math.nan):
        result = a @ b
        result[place] *= factor
        assert allowance_used(result, a, b) > 1


def transposed(shaper):
    def transpose(x):
        return shaper(x.mT).mT.contiguous()

    transpose.__name__ = f"{shaper.__name__}.T"
    return transpose


PROGRAMS = [
    (matrices.relu, gaussian),
    (matrices.gelu, matrices.sparse),
    (matrices.softmax, gaussian),
    (matrices.peaked_softmax, matrices.sparse),
    (transposed(matrices.causal_softmax), matrices.relu),
    (matrices.gelu, matrices.loss_gradient),
    (matrices.outlier, matrices.triangular),
    (matrices.heavy_tailed, matrices.heavy_tailed),
    (matrices.kernel, gaussian),
    (matrices.wide_kernel, matrices.wide_kernel),
    (matrices.fourier, matrices.fourier),
    (matrices.triangular, matrices.triangular),
    (matrices.decaying, matrices.decaying),
    (matrices.mixed_units, matrices.sparse),
    (transposed(matrices.mixed_units), transposed(matrices.mixed_units)),
]


@on_ways()
def test_data_as_programs_make_it(target, way):
    a, b = way.gaussians(target)
    assert_within({f"{left.__name__} @ {right.__name__}": way.used(left(a), right(b)) for left, right in PROGRAMS})


def small_column(a, b, scale=2.0**-30):
    """One row is as small throughout, so that the column is not small in every row."""
    a[..., 0] *= scale
    a[..., 0, 1:] *= scale
    b.zero_()[..., 0, :] = 1


def vanishing_column(a, b):
    small_column(a, b, 2.0**-40)


def fill_values(a, b):
    """As a file of measurements marks the missing ones."""
    known = a.shape[-1] // 5
    a[..., 1:, known:] = 9.97e36
    b[..., known:, :] = 0


def masked_scores(a, b):
    a.masked_fill_(torch.rand_like(a.real) < 0.1, -LARGEST)
    b *= 1e-20


def one_harmed_element(a, b):
    a[..., -1, 3] = 2.0**45
    b[..., 3, -1] = 0


def spans_that_share_one_k(a, b):
    middle = a.shape[-1] // 2
    a[..., -1, :middle] *= 2.0**40
    a[..., -1, middle + 1 :] = b[..., :middle, -1] = 0


def large_numbers_that_never_meet(a, b):
    """Half of every line is large, which is the most that proves nothing. Only one row has tiny numbers."""
    a.copy_(a.sgn() + a / 8), b.copy_(b.sgn() + b / 8)
    a[..., 1::2] *= 2.0**-8
    a[..., -1, 1::2] *= 2.0**-20
    b[..., ::2, :] = 0


def subnormal_numbers(a, b):
    a[..., ::2, :] *= 2.0**-135
    a[..., 1::4, :] *= 2.0**-115
    b[..., ::2] *= 2.0**100


def underflowing_products(a, b):
    a *= 2.0**-70
    b *= 2.0**-65


TRAPS = [
    small_column,
    vanishing_column,
    fill_values,
    masked_scores,
    one_harmed_element,
    spans_that_share_one_k,
    large_numbers_that_never_meet,
    subnormal_numbers,
    underflowing_products,
]


def trapped(way, target, trap, is_mirrored=False, sizes=None):
    a, b = way.gaussians(target, sizes)
    trap(*((b.mT, a.mT) if is_mirrored else (a, b)))
    return a, b


@on_ways()
def test_traps_for_float16(target, way):
    cases = itertools.product(TRAPS, (False, True))
    assert_within({(trap.__name__, side): way.used(*trapped(way, target, trap, side)) for trap, side in cases})


@on_ways("hopper", "hopper-complex", "hopper-split", "ampere-planar", "volta", "hopper-direct")
def test_a_selected_column_keeps_the_promise_of_each_row(target, way):
    """Its error is within each element's bound long after it has left the norm's."""
    for exponent in range(-24, -18):
        a, b = way.gaussians(target)
        a[:, 7] = a[:, 7].sgn() * (1 + torch.rand_like(a[:, 7].real)) * 2.0**exponent
        b[:7] = b[8:] = 0
        assert error(way.multiply(a, b), exact_product(a, b), -1).max() < HIGHEST_ERROR, exponent


def one_infinity(a, b):
    a.copy_(a.abs())[..., 2, 7] = math.inf
    b.copy_(b.abs())


def infinities_of_both_signs(a, b):
    a[..., -1, 0], a[..., -1, -1], a[..., 5, 9], b[..., 9, 4] = math.inf, -math.inf, -math.inf, math.inf


def infinity_times_zero_and_tiny_numbers(a, b):
    a[..., 3, 11] = math.inf
    b[..., 11, :6] = torch.tensor([0, 2.0**-30, -(2.0**-60), 2.0**-126, -(2.0**-140), 2.0**-149], device=b.device)
    b[..., 6] = 0


def nans(a, b):
    a[..., 0, -1] = b[..., 0, -1] = math.nan
    a[..., 1, :] = b[..., 1] = 0


def nans_with_every_bit_set(a, b):
    """Rounding by integer addition would carry out of these."""
    a.real.view(torch.int32)[..., :3, 5] = torch.tensor([2**31 - 1, -1, 0x7F800001], device=a.device)


def infinity_beside_a_harmed_row(a, b):
    one_harmed_element(a, b)
    a[..., -2, 3], a[..., 0, 0] = math.inf, math.nan


def infinity_far_from_the_largest_numbers(a, b):
    """A slice of K that misses the infinity must not overflow with the other sign."""
    a[..., 4, :], a[..., 4, 0] = -(2.0**-20), math.inf
    b.copy_(b.abs() * 2.0**100)


def column_of_infinities(a, b):
    a[..., 5] = math.inf
    b[..., 5, ::3] = 0


POISONS = [
    one_infinity,
    infinities_of_both_signs,
    infinity_times_zero_and_tiny_numbers,
    nans,
    nans_with_every_bit_set,
    infinity_beside_a_harmed_row,
    infinity_far_from_the_largest_numbers,
    column_of_infinities,
]


@on_ways()
def test_infinities_and_nans(target, way):
    cases = itertools.product(POISONS, (False, True))
    assert_within({(trap.__name__, side): way.used(*trapped(way, target, trap, side)) for trap, side in cases})


@pytest.mark.gpu
@pytest.mark.parametrize("dtypes", [(F32, F32), COMPLEX])
def test_traps_in_large_products_as_scheduled(target, dtypes):
    way, sizes = Way(None, None, dtypes), (2048,) * 3
    assert_within({x.__name__: way.used(*trapped(way, target, x, sizes=sizes)) for x in (*TRAPS, one_infinity)})


@on_ways("hopper", "hopper-high", "hopper-medium", "volta", "hopper-direct", "ampere-direct-split", "cores")
def test_the_bottom_of_the_range(target, way):
    """At "highest" every bit counts, whatever the other operand's size. Else only those that TF32 or bfloat16 has."""
    step = {"highest": 0, "high": 2.0**-135, "medium": 2.0**-133}[way.precision]
    for exponent, other in itertools.product((-110, -118, -126, -130, -136, -142, -148), (40, 100, 123)):
        a, b = way.gaussians(target)
        a, b = a * 2.0**-42 * 2.0 ** (exponent + 42), b * 2.0**other
        for x, y in (a, b), (b.mT, a.mT):
            result, exact = way.multiply(x, y), exact_product(x, y)
            allowed = matrices.share(len(b), way.precision) * wide(x).abs() @ wide(y).abs()
            assert ((result - exact).abs() <= allowed + step * len(b) * b.abs().max().item()).all(), (exponent, other)
            if exponent >= -110 or not step:
                assert error(result, exact) <= promised_error(x, y, exact, F32, way.precision), (exponent, other)


@on_ways()
def test_the_top_of_the_range(target, way):
    a, b = (torch.ones_like(x) for x in way.gaussians(target))
    a[..., 0, :], a[..., 1, :], a[..., 2, 0], b[..., 1] = 2.0**126, -(2.0**126), 0.99 * LARGEST, -1
    result, expected = way.multiply(a, b), exact_product(a, b).to(torch.result_type(a, b))
    assert torch.equal(result.isfinite(), expected.isfinite())
    assert result.is_complex() or torch.equal(result[..., :2, :], expected[..., :2, :])


@on_ways("hopper", "hopper-direct", "ampere-direct-split", "cores")
def test_the_largest_number_passes_through_the_identity(target, way):
    """Programs use it as a mask."""
    masks = torch.full((64, 64), -LARGEST, device=target.device)
    assert torch.equal(way.multiply(torch.eye(64, device=target.device), masks), masks)


@pytest.mark.parametrize("k", [81, 84, 87])
@on_ways("hopper", "hopper-split", "ampere-planar")
def test_a_dot_product_ends_where_k_does(target, way, k):
    a, b = trapped(way, target, one_harmed_element, sizes=(40, 36, k))
    assert way.used(among_nans(a), among_nans(b)) <= 1


@pytest.mark.parametrize("out_dtype", [F32, torch.float16])
@on_ways("hopper")
def test_a_harmed_result_does_not_overflow(target, way, out_dtype):
    """Packing nearly doubles the one number that counts."""
    a, b = (torch.zeros_like(x) for x in way.gaussians(target))
    a[0, 0], a[0, 1], b[1, 0] = 2.0**120, 0.51 * 2.0**82, torch.finfo(out_dtype).max * 1.2 * 2.0**-82
    result = multiply(a, b, out_dtype=out_dtype, **way.controls)
    assert result[0, 0].item() == pytest.approx(a[0, 1].item() * b[1, 0].item(), rel=1e-3)


def hunt(way, target, seeds, sizes=None):
    assert_within({seed: way.used(*way.hunted(target, seed, sizes)) for seed in seeds})


def seeds_of(way, count):
    first = 1000 * list(WAYS.values()).index(way)
    return range(first, first + count)


@on_ways()
def test_random_exponents(target, way):
    hunt(way, target, seeds_of(way, 24 if target.emulated else 40))


@on_ways("hopper", "hopper-split", "turing-high-split")
def test_random_exponents_in_several_tiles(target, way):
    hunt(way, target, seeds_of(way, 108)[100:], SEVERAL_TILES[target.emulated])


@pytest.mark.gpu
@pytest.mark.parametrize("dtypes, precision", [((F32, F32), "highest"), (COMPLEX, "highest"), ((F32, F32), "high")])
def test_random_exponents_in_large_products_as_scheduled(target, dtypes, precision):
    way = Way(None, None, dtypes, precision)
    hunt(way, target, range(24), (2200, 2312, 4104))
    hunt(way, target, range(60, 70), (264, 200, 65544))


@on_ways("hopper-complex")
def test_conjugate_and_transposed_views(target, way):
    pairs = {seed: way.hunted(target, seed) for seed in range(12)}
    pairs |= {trap.__name__: trapped(way, target, trap) for trap in (one_harmed_element, fill_values)}
    assert_within({name: way.used(a.mT.contiguous().mH, b.conj()) for name, (a, b) in pairs.items()})


@pytest.mark.parametrize("batches, sizes", [(((7,), (7,)), (44, 36, 88)), (((), ()), (780, 12, 88))])
@on_ways("hopper")
def test_panels(target, way, monkeypatch, batches, sizes):
    monkeypatch.setattr(panels, "PANEL_BYTES", 150_000)
    monkeypatch.setattr(panels, "LEAST_RESULTS", 1)
    way = replace(way, batches=batches)
    plan = torch_mma.explain(*way.gaussians(target, sizes), arch="sm_90", **way.controls)
    assert sum(launch.kernel.name == "HopperGemm" for launch in plan._launches) > 1
    hunt(way, target, range(10), sizes)


@on_ways("hopper", "hopper-complex", "hopper-split", "turing-mixed")
def test_harmed_samples_call_the_packed_product_off(target, way, monkeypatch):
    monkeypatch.setattr(judge, "repays_samples", lambda *_: True)
    sizes = 260, 132, 70  # of this test alone, since plans are kept
    a, b = way.gaussians(target, sizes)
    plan = torch_mma.explain(a, b, arch=f"sm_{target.arch}", **way.controls)
    assert [launch.kernel.name for launch in plan._launches].count("Judge") == 2
    hunt(way, target, range(8), sizes)
    if way.arch >= 80 and "split_k" not in way.options:
        assert recomputed_tiles(way, target, a, b) == 0
        x, y = matrices.graded(a, b)
        x[128:256] = a[128:256]  # the judge would leave these tiles alone
        assert way.used(x, y) <= 1 and recomputed_tiles(way, target, x, y) == 1


@on_ways("hopper")
def test_more_tiles_than_the_judge_has_blocks(target, way):
    """Each warp of a block then screens a tile, and several may be in doubt."""
    count = 37 * target.gpu.sms
    a, b = replace(way, batches=((count,), (count,))).gaussians(target, (4, 4, 24))
    a, b = a.sgn() + a / 8, b.sgn() + b / 8
    one_harmed_element(a[::3], b[::3])
    small_column(a[1::7], b[1::7])
    one_infinity(a[-1], b[-1])
    assert way.used(a, b) <= 1


def hard_operands(way, target):
    traps = one_harmed_element, small_column, fill_values, one_infinity
    yield from ((trap.__name__, *trapped(way, target, trap)) for trap in traps)
    yield from ((seed, *way.hunted(target, seed)) for seed in range(500, 510))


def addend_for(a, b):
    """Each element is from far below its product to far above, where it would pass for proof of a large |A| |B|."""
    exact = exact_product(a, b)
    sizes = exact.abs().nan_to_num(1, 1) * 2.0 ** torch.randint(-4, 20, exact.shape, device=a.device)
    return (torch.randn_like(exact) * sizes.clamp(max=2.0**100)).to(torch.result_type(a, b))


@on_ways("hopper", "hopper-complex", "hopper-split", "volta", "hopper-direct")
def test_addmm(target, way):
    scalars = [(1, 1), (-(2.0**12), 0.75), (3 * 2.0**-14, -2)] + [(0.5 - 2j, 1j)] * (way.dtypes == COMPLEX)
    used = {}
    for (name, a, b), (alpha, beta) in zip(hard_operands(way, target), itertools.cycle(scalars)):
        addend = addend_for(a, b)
        result = torch_mma.addmm(addend, a, b, alpha=alpha, beta=beta, **way.controls)
        used[name] = allowance_used(result, a, b, alpha=alpha, addend=beta * wide(addend))
    assert_within(used)


@on_ways("hopper", "hopper-split", "hopper-direct")
def test_a_repair_in_place_adds_the_input_once(target, way):
    used = {}
    for name, a, b in hard_operands(way, target):
        addend = addend_for(a, b)
        in_place, same, other = addend.clone(), addend.clone(), torch.full_like(addend, math.nan)
        with torch_mma.accelerate(always=True, **way.controls) as report:
            in_place.addmm_(a, b, beta=2)
            torch.addmm(same, a, b, beta=2, out=same)
            torch.addmm(addend, a, b, beta=2, out=other)
        assert report.taken == 3
        for form, result in ("in place", in_place), ("out=input", same), ("out=", other):
            used[name, form] = allowance_used(result, a, b, addend=2 * wide(addend))
    assert_within(used)


@on_ways("hopper", "hopper-complex", "turing-high-split")
def test_a_large_update_in_place_takes_no_second_result(target, way):
    """The records then choose the route for all of it, before anything is written."""
    sizes = (260, 140, 24) if target.emulated else (2600, 1400, 264)
    cases = {x.__name__: trapped(way, target, x, sizes=sizes) for x in (one_harmed_element, small_column, one_infinity)}
    cases |= {seed: way.hunted(target, seed, sizes) for seed in range(4)} | {"gaussian": way.gaussians(target, sizes)}
    used = {}
    for name, (a, b) in cases.items():
        addend = addend_for(a, b)
        result = addend.clone()
        torch_mma.addmm(result, a, b, beta=2, out=result, **way.controls)
        used[name] = allowance_used(result, a, b, way.precision, addend=2 * wide(addend))
    assert_within(used)
    assert torch.equal(result, torch_mma.addmm(addend, a, b, beta=2, **way.controls))


@on_ways("hopper")
def test_a_subnormal_alpha(target, way):
    a, b = trapped(way, target, one_harmed_element)
    a, alpha, addend = a * 2.0**70, 2.0**-130, torch.zeros(len(a), b.shape[1], device=target.device)
    result = torch_mma.addmm(addend, a, b, alpha=alpha, **way.controls)
    assert allowance_used(result, a, b, alpha=alpha, addend=wide(addend)) <= 1


@on_ways("hopper", "hopper-direct", "cores")
def test_a_zero_scalar_hides_its_term(target, way):
    a, b = trapped(way, target, infinity_beside_a_harmed_row)
    addend = torch.randn(len(a), b.shape[1], device=target.device)
    assert torch.equal(torch_mma.addmm(addend, a, b, alpha=0, **way.controls), addend)
    assert allowance_used(torch_mma.addmm(addend * math.nan, a, b, beta=0, **way.controls), a, b) <= 1


@pytest.mark.parametrize("out_dtype", [torch.bfloat16, torch.float16])
@on_ways("hopper")
def test_narrow_results(target, way, out_dtype):
    cases = hard_operands(way, target)
    assert_within({x: allowance_used(multiply(a, b, out_dtype=out_dtype, **way.controls), a, b) for x, a, b in cases})


@on_ways("hopper", "hopper-split", "turing-mixed")
def test_repairs_repeat_bit_for_bit(target, way):
    for name, a, b in itertools.islice(hard_operands(way, target), 7):
        first, second = (way.multiply(a, b).view(torch.int32) for _ in range(2))
        assert torch.equal(first, second), name


def recomputed_tiles(way, target, a, b):
    """Their share. The routes round differently, so a tile with the direct route's bits came from it."""
    repair = (target.gpu.chip.small_repairs or target.gpu.chip.repairs)[any(x.is_complex for x in way.dtypes)]
    ours, direct = way.multiply(a, b), replace(way, options=repair).multiply(a, b)
    tiles = [[tile for band in x.split(TILE) for tile in band.split(TILE, 1)] for x in (ours, direct)]
    verdicts = [torch.equal(x, y) for x, y in zip(*tiles) if y.count_nonzero() > 40]
    return sum(verdicts) / len(verdicts)


EVERYDAY = [
    (gaussian, gaussian),
    (matrices.relu, gaussian),
    (matrices.softmax, gaussian),
    (gaussian, matrices.softmax),
    (matrices.causal_softmax, gaussian),
    (matrices.outlier, gaussian),
    (matrices.kernel, gaussian),
    (matrices.heavy_tailed, matrices.heavy_tailed),
    (matrices.fourier, gaussian),
    (matrices.triangular, matrices.triangular),
    (matrices.sparse, matrices.sparse),
]


@on_ways("hopper", "hopper-complex")
def test_everyday_data_stays_on_the_packed_route(target, way):
    a, b = way.gaussians(target, SEVERAL_TILES[target.emulated])
    assert recomputed_tiles(way, target, *matrices.graded(a, b)) == 1
    shares = {(x.__name__, y.__name__): recomputed_tiles(way, target, x(a), y(b)) for x, y in EVERYDAY}
    assert {names: share for names, share in shares.items() if share > 0.25} == {}


@pytest.mark.parametrize("is_mirrored", [False, True])
@on_ways("hopper", "hopper-complex", "turing-mixed")
def test_lines_that_share_no_term_or_one_tiny_one(target, way, is_mirrored):
    """Many elements of one line are in doubt. A few have a term, at the edges of the judge's rounds."""
    a, b = way.gaussians(target, (40, 40, 1400))
    left, right = (b.mT, a.mT) if is_mirrored else (a, b)
    left[0, 1::2] = right[::2, :8] = 0
    for column, k in enumerate((0, 1024, 1398)):
        left[0, k] *= 2.0**-45
        right[k, column] = 1j if right.is_complex() and column % 2 else 1
    assert way.used(a, b) <= 1
    assert way.arch < 80 or recomputed_tiles(way, target, a, b) == 0


@pytest.mark.gpu
@on_ways("hopper", "hopper-split")
def test_a_captured_graph_follows_its_inputs(target, way):
    if target.emulated:
        pytest.skip("needs sm_90")
    a, b = way.gaussians(target)
    way.multiply(a, b)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = way.multiply(a, b)
    for name, x, y in [*hard_operands(way, target), ("gaussian", *way.gaussians(target))]:
        a.copy_(x), b.copy_(y)
        graph.replay()
        assert allowance_used(result, x, y) <= 1, name
        assert torch.equal(result.view(torch.int32), way.multiply(x, y).view(torch.int32)), name
