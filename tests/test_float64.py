"""The float64 kernel, and how the device chooses between it and residues."""

import math

import pytest
import torch
from against_torch import seeded  # noqa: F401
from products import among_nans, forced
from test_residues import AMPERE, C128, F64, HOPPER, gaussians, state_after, used

import torch_mma
from bench import matrices
from torch_mma.schedule.gemm.residues import passes, pipeline, uneven

on_hopper = pytest.mark.arch(90)
wide_dtypes = pytest.mark.parametrize("dtype", [C128, F64], ids=str)


def tiles_of(target, a, b):
    """The float64 kernel's tile, and how many the result has."""
    plan = torch_mma.explain(a, b, arch=f"sm_{target.arch}", options=forced(HOPPER))
    (config,) = (dict(x.kernel.config) for x in plan._launches if x.kernel.name == "Float64Gemm")
    height, width = config["kHeight"], config["kWidth"]
    return height, width, math.ceil(a.shape[-2] / height) * math.ceil(b.shape[-1] / width)


@pytest.mark.parametrize(
    "target, options, dtypes, layout, sizes",
    [
        (90, HOPPER, F64, "TT", (130, 140, 230)),
        (90, HOPPER, F64, "TT", (131, 37, 229)),
        (90, HOPPER, F64, "NN", (130, 38, 230)),
        (90, HOPPER, F64, "NN", (37, 131, 229)),
        (90, HOPPER, C128, "TT", (67, 69, 229)),
        (90, HOPPER, C128, "NN", (67, 69, 229)),
        (90, HOPPER, (F64, C128), "TT", (67, 69, 230)),
        (90, HOPPER, (C128, F64), "TT", (67, 69, 229)),
        (86, AMPERE, F64, "TN", (67, 69, 230)),
        (86, AMPERE, C128, "TN", (67, 69, 229)),
    ],
    indirect=["target"],
    ids=str,
)
def test_layouts_edges_and_alignments(target, options, dtypes, layout, sizes):
    a, b = (
        x if letter == "T" else x.mT.contiguous().mT
        for x, letter in zip(matrices.graded(*gaussians(target, dtypes, sizes)), layout)
    )
    surrounded = among_nans(a, 1) if layout[0] == "T" else among_nans(a.mT, 1).mT
    for x in a, surrounded:
        result, state = state_after(target, x, b, options)
        assert state > 1 and used(result, x, b) <= 1


@on_hopper
@wide_dtypes
def test_stretches_of_zeros_are_skipped(target, dtype):
    a, b = gaussians(target, dtype, (400, 264, 400))
    *_, tiles = tiles_of(target, a, b)
    pairs = [(matrices.ladder(a), b), (a, matrices.banded(b)), (a.tril(), b.tril()), (a.triu(), b.triu())]
    for x, y in *pairs, (matrices.block_diagonal(a), b), (a.tril(-200), b.tril(-200)):
        result, state = state_after(target, x, y, HOPPER)
        assert state - 1 > 0.4 * tiles and used(result, x, y) <= 1


@on_hopper
@wide_dtypes
def test_no_zero_is_skipped_beside_an_infinity_or_a_nan(target, dtype):
    a, b = gaussians(target, dtype, (264, 264, 300))
    b[290, 3], b[0, 200] = math.inf, math.nan
    for x, y in (matrices.ladder(a), b), (b.mT.contiguous(), matrices.ladder(a).mT.contiguous()):
        result, _ = state_after(target, x, y, HOPPER)
        assert used(result, x, y) <= 1 and (~result.isfinite()).sum() == 2 * 264


@on_hopper
@wide_dtypes
def test_skipped_tiles_still_take_their_addend(target, dtype):
    a, b = gaussians(target, dtype, (264, 140, 264), ((2,), ()))
    a, b = torch.stack([a[0].tril(-140), a[1].triu(140)]), matrices.banded(b)
    addend = torch.randn_like(a @ b)
    with torch_mma.accelerate([dtype], options=forced(HOPPER)) as report:
        result = addend.clone().baddbmm_(a, b.expand(2, -1, -1), alpha=0.5, beta=2)
    assert report.taken == 1 and used(result, a, b, 0.5, 2 * addend) <= 1


@on_hopper
@wide_dtypes
def test_the_records_alone_may_rule_out_residues(target, monkeypatch, dtype):
    """Every element of this product would fail its verdict. None is asked for, so only the zeros count."""
    monkeypatch.setattr(pipeline, "_share_of_float64", lambda *_: 0.6)
    a, b = gaussians(target, dtype, (40, 40, 512))
    a[:, 256:] = 0
    result, state = state_after(target, *(pair := matrices.graded(a, b)), HOPPER)
    assert state == 1.5 and used(result, *pair) <= 1


@on_hopper
@wide_dtypes
def test_a_sample_may_rule_out_residues(target, monkeypatch, dtype):
    """It raises the state just far enough. A verdict would have counted the whole tile."""
    monkeypatch.setattr(pipeline, "_share_of_float64", lambda *_: 0.25)
    a, b = matrices.graded(*gaussians(target, dtype, (40, 40, 512)))
    result, state = state_after(target, a, b, HOPPER)
    assert state == 1.75 and used(result, a, b) <= 1


@on_hopper
@wide_dtypes
def test_residues_and_spans_share_a_product(target, monkeypatch, dtype):
    monkeypatch.setattr(pipeline, "_share_of_float64", lambda *_: 0.1)
    a, b = gaussians(target, dtype, (264, 140, 256))
    height, width, _ = tiles_of(target, a, b)
    a[:height, 128:], a[-1, :64] = 0, 0
    a[0, 0], b[0], b[0, 0] = 2.0**70, 3 + 3j if dtype.is_complex else 3, 0
    result, state = state_after(target, a, b, HOPPER)
    skipped, failed = 0.5 * math.ceil(140 / width), 0.5
    assert state == 1 + skipped + failed and used(result, a, b) <= 1


@on_hopper
@wide_dtypes
def test_infinities_and_overflow_cross_the_runs(target, dtype):
    a, b = (x.abs().to(dtype) for x in gaussians(target, dtype, (8, 8, 1000)))
    a[0, 0], a[1, 500], a[2, -1], a[3, 0], a[3, 700] = math.inf, -math.inf, math.inf, math.inf, -math.inf
    a[4] *= 2.0**1020
    result, _ = state_after(target, a, b, HOPPER)
    others = torch.arange(8, device=a.device) != 4
    assert used(result[others], a[others], b) <= 1 and (result[4].real == math.inf).all()


@pytest.mark.parametrize("terms", [1, 2])
@pytest.mark.parametrize("k", [1, 100, 2048, 8192, 2**16, 2**24])
def test_a_term_passes_through_few_enough_additions(k, terms):
    for tiling in passes.FLOAT64_TILINGS[terms]:
        steps, is_compensated = uneven._longest_run(k, terms, tiling)
        run = steps * tiling.depth
        between = 2 if is_compensated else math.ceil(k / run)
        assert terms * min(run, k) + between <= 56 + 2 * math.sqrt(k)
