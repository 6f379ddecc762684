"""The route by residues as the planner sees it: which products it serves, its estimate, and its launches."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch

from ...gpu import Gpu
from ...kernel_options import MmaInputLayout, in_byte_pairs
from ...launch import Kernel, Launch, Pointer, Workspace, ceil_div, round_up
from ...options import MmaOptions
from .. import cost, mirror, search, triangle
from ..family import Tiling
from ..kernels import family_of
from ..matrix import Problem
from ..recipe import Form
from . import layout, moduli, uneven
from .moduli import MOST_DEPTH, Scheme
from .passes import CHUNK
from .stages import Fallback, Residues, Stages

MOST_SLICES = 256
MOST_BATCH_AXES = 20
LEAST_SIDE = 256  # of M, N and K, for the route to be worth an estimate
_MOST_SHARE_OF_FLOAT64 = 0.9  # residues that are slower still were forced, and so should run
_LEAST_RESULTS_IN_ORDER = 2**22  # from so many on, torch has tiles enough not to cut K
_TYPICAL_DEPTHS = LEAST_SIDE, 1024, 4096, 16384, MOST_DEPTH  # between them, they meet every count of moduli
_PRICES = cost.PRICES["residues"]


class Offer(NamedTuple):
    seconds: float
    residues: Residues
    products: float  # seconds, of the main loop

    def __str__(self) -> str:
        others = self.seconds - self.products
        return f"in µs: the products {self.products * 1e6:,.1f}, the other passes {others * 1e6:,.1f}"


def forced(options: MmaOptions, problem: Problem, gpu: Gpu) -> Residues:
    """Fits options with an int8 macro to a problem, and picks its moduli."""
    tiling = _tiling(options, gpu)
    _, m, n, k = problem.shape
    if len(problem.batch) > MOST_BATCH_AXES or k > MOST_SLICES * MOST_DEPTH:
        raise ValueError(
            f"options: residues take up to {MOST_BATCH_AXES} batch axes, and K up to {MOST_SLICES * MOST_DEPTH}"
        )
    step = options.tiles.cta_tile.k
    steps = ceil_div(round_up(k, CHUNK), step)
    fewest_slices = ceil_div(steps, MOST_DEPTH // step)
    slice_count = max(min(options.split_k, steps), fewest_slices)
    settled = replace(options, operand_layout=MmaInputLayout.TN, stages=tiling.options.stages, split_k=slice_count)
    torch_sums_in_order = problem.results >= _LEAST_RESULTS_IN_ORDER and k <= 4 * min(m, n)
    scheme = moduli.scheme_for(problem.a.dtype, (problem.a.parts, problem.b.parts), k, torch_sums_in_order)
    return Residues(settled, tiling, scheme)


def serves(form: Form, gpu: Gpu) -> bool:
    """Whether the route is on offer for such products, at any size."""
    is_precise = form.dtype is torch.float64 or (form.dtype is torch.float32 and form.precision == "highest")
    # A real product takes seven of int8 against three of float16, and more passes over memory.
    half_rate = gpu.chip.wgmma_rate or gpu.chip.half_rate
    may_win = form.dtype is torch.float64 or form.parts == (2, 2) or gpu.chip.int8_rate > 3 * half_rate
    return is_precise and may_win and gpu.chip.int8_rate > 0 and form.fits_tiles


def catalogue_kernels(problem: Problem, form: Form, gpu: Gpu) -> Iterator[Kernel]:
    """Yields all that a catalogue call of this form may launch, but for the kernels of the fallback."""
    if not serves(form, gpu):
        return
    route = forced(default_options(gpu), problem, gpu)
    schemes = [
        moduli.scheme_for(form.dtype, form.parts, k, in_order) for k in _TYPICAL_DEPTHS for in_order in (False, True)
    ]
    for scheme in {scheme.even_count: scheme for scheme in schemes}.values():
        launches, _ = launches_of(problem, route._replace(scheme=scheme), gpu, fallback=lambda *_: [])
        yield from (launch.kernel for launch in launches)


def offer(problem: Problem, form: Form, gpu: Gpu, to_beat: float) -> Offer | None:
    """Returns the route's estimate for even data, if it serves the problem in fewer seconds than `to_beat`."""
    _, m, n, k = problem.shape
    if min(m, n, k) < LEAST_SIDE or not serves(form, gpu):
        return None
    if len(problem.batch) > MOST_BATCH_AXES or k > MOST_DEPTH * (1 if form.from_catalogue else MOST_SLICES):
        return None
    route = forced(default_options(gpu), problem, gpu)
    planes = route.scheme.even_planes
    passes = _pass_seconds(problem, planes, reads=2, gpu=gpu)
    at_peak = planes * problem.results * k / (gpu.chip.int8_rate * gpu.sms * gpu.clock_hz)
    if problem.symmetry:
        passes = passes / 2 + mirror.seconds(problem.out.bytes(problem.batch), gpu)
        at_peak /= 2
    if passes + at_peak > to_beat:
        return None

    room = search.most_workspace(problem.input_bytes)
    cutting = route.scheme, route.options.split_k, room
    panels = [
        panel for sub_batch in layout.sub_batches(problem, *cutting) for panel in layout.panels_of(sub_batch, *cutting)
    ]
    typical = problem if problem.symmetry else panels[0].problem
    products = _PRICES.product_weight * _product_seconds(typical, route, gpu) * problem.results / typical.results
    seconds = products + passes + _PRICES.launch_seconds + len(panels) * _PRICES.panel_seconds
    return Offer(seconds, route, products) if seconds < to_beat else None


def _product_seconds(problem: Problem, route: Residues, gpu: Gpu) -> float:
    """Estimates the main loop, on the planes that even data takes."""
    count = route.scheme.even_planes
    launches = 2 if problem.symmetry < 0 else 1  # a Hermitian product has one for each twin
    planes = layout.planes_of(problem, count, route.options.split_k, Workspace())
    main = layout.for_main_loop(planes, range(0, count, launches), Pointer(0), 1)
    one = search.estimate(route.tiling, cost.Traffic.of(main, gpu), 1, route.options.cluster, gpu)
    return launches * (one.seconds - one.mirroring)


@functools.cache
def default_options(gpu: Gpu) -> MmaOptions:
    return MmaOptions.parse(gpu.chip.residues)


def launches_of(
    problem: Problem, route: Residues, gpu: Gpu, fallback: Fallback, most_bytes: int = 2**63
) -> tuple[list[Launch], int]:
    """Returns the launches, and the bytes of their workspace. `fallback` multiplies uneven 32-bit data."""
    room = min(search.most_workspace(problem.input_bytes), most_bytes)
    launches = []
    workspace_bytes = 0
    for sub_batch in layout.sub_batches(problem, route.scheme, route.options.split_k, room):
        fatal_share = 1 - _share_of_float64(sub_batch, route.scheme, gpu) if route.scheme.extra_count else 0
        for stage in Stages(sub_batch, route, fatal_share, gpu).in_order(fallback, room):
            launches += stage.launches
            workspace_bytes = max(workspace_bytes, stage.workspace.bytes)
    return launches, workspace_bytes


def worst_seconds(problem: Problem, gpu: Gpu) -> float:
    """Estimates a 64-bit product whose data is so uneven that, after the checks, the float64 kernel computes it all.

    That kernel never cuts K, so a result with few tiles leaves SMs idle.
    """
    batches, m, n, k = problem.shape
    height, width = uneven.tiling_for(problem, gpu).tile
    tiles = triangle.tiles(m, height, width) if problem.symmetry else ceil_div(m, height) * ceil_div(n, width)
    waves = ceil_div(batches * tiles, gpu.sms)
    checks = _pass_seconds(problem, planes=1, reads=2, gpu=gpu)
    return checks + waves * gpu.sms * height * width * k * _float64_term_seconds(problem, gpu)


def _float64_term_seconds(problem: Problem, gpu: Gpu) -> float:
    rate = _PRICES.float64_share * gpu.chip.float64_rate * gpu.sms * gpu.clock_hz
    return problem.a.parts * problem.b.parts / rate


def _share_of_float64(problem: Problem, scheme: Scheme, gpu: Gpu) -> float:
    """Returns the time that residues take on uneven data, over that of the float64 kernel on all of K."""
    terms = math.prod(problem.shape)
    products = scheme.planes * terms / (_PRICES.int8_share * gpu.chip.int8_rate * gpu.sms * gpu.clock_hz)
    passes = _pass_seconds(problem, scheme.planes, reads=1, gpu=gpu)
    float64 = terms * _float64_term_seconds(problem, gpu)
    return min((products + passes) / float64, _MOST_SHARE_OF_FLOAT64)


def _pass_seconds(problem: Problem, planes: int, reads: int, gpu: Gpu) -> float:
    """Estimates the passes over memory around the products. They read the operands so many times."""
    lines = sum(x.batches(problem.batch) * x.rows for x in (problem.a, problem.b))
    plane_bytes = lines * round_up(problem.k, CHUNK) + 2 * problem.results  # its results are written and read
    moved = reads * problem.input_bytes + planes * plane_bytes + problem.out.bytes(problem.batch)
    return cost.memory_seconds(_PRICES.traffic_weight * moved, gpu)


@functools.lru_cache(maxsize=64)
def _tiling(options: MmaOptions, gpu: Gpu) -> Tiling:
    with in_byte_pairs(options) as pairs:
        return family_of(pairs).fit(pairs, Form(torch.int16, MmaInputLayout.TN, "highest"), gpu)
