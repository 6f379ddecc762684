"""The fixed set of kernels that `accelerate` chooses from. They are found by planning a few sample products."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch

from ..gpu import Gpu
from ..launch import Kernel, View, Workspace
from ..plan import Output
from ..scattered import choice
from . import hand_off, mirror, search
from .family import Tiling
from .matrix import Problem
from .problem import ProductCall, output_of, problem_of
from .recipe import Form
from .residues import pipeline
from .sequence import launches_of

_SIDE = 257  # no tile is too large for it, and no kernel can read it without packing
_SIZES = 9, _SIDE, _SIDE  # of a sample's operands and result
_SLIVERS = (1, _SIDE), (2, _SIDE), (_SIDE, 1), (_SIDE, 2)  # a last panel's M and N, to which a repair may fit its tile

# The orders of an operand's axes in memory, and the pairs of them that are sampled.
_ROWS = 0, 1, 2
_COLUMNS = 0, 2, 1
_BATCH_LAST = 1, 2, 0
_ORDERS = [*itertools.product((_ROWS, _COLUMNS), repeat=2), (_BATCH_LAST, _BATCH_LAST), (_BATCH_LAST, _ROWS)]


class _Rank(NamedTuple):
    """The kernels that rank lower are likelier to be needed, and are built first."""

    is_rare: bool  # only an unusual repair or a Hermitian product launches it
    place: int  # from 1 on
    slices: int = 0


_RANK_OF_SMALL_REPAIRS = _Rank(is_rare=False, place=4)  # every packed product with few tiles launches one
_RANK_OF_RESIDUES = _Rank(is_rare=False, place=4)
_RANK_OF_MIRROR = _Rank(is_rare=False, place=4)
_RANK_OF_CONTRACTIONS = _Rank(is_rare=False, place=5)


def kernels_of(dtype: torch.dtype, precision: str, gauss: bool, gpu: Gpu) -> list[Kernel]:
    """Returns every kernel that a catalogue call can launch, the likeliest first.

    Such a kernel depends only on its tiling, on whether K is cut, and on the order of the operands' axes.
    """
    ranks = dict.fromkeys(choice.catalogue_kernels(dtype, gpu), _RANK_OF_CONTRACTIONS)
    for a_order, b_order in _ORDERS:
        a = View(0, *Output.dense(dtype, _SIZES, a_order))
        b = View(1, *Output.dense(dtype, _SIZES, b_order))
        call = ProductCall((a,), (b,), _SIZES, dtype, precision, gauss, from_catalogue=True)
        if hand_off.left_to_torch(call, gpu):
            return []
        sample = problem_of(call, output_of(call))
        form = sample.form(precision, gauss)
        for kernel in pipeline.catalogue_kernels(sample, form, gpu):
            ranks[kernel] = _RANK_OF_RESIDUES

        if form.dtype is torch.float64:  # only short sums run on CUDA cores
            sample = _with_depth(sample, hand_off.THIN_SIDE)
        elif hand_off.beats_floats(sample, form, gpu) and not pipeline.serves(form, gpu):
            break
        ranks[mirror.launch(sample).kernel] = _RANK_OF_MIRROR
        may_be_hermitian = dtype.is_complex and (a_order, b_order) == (_ROWS, _COLUMNS)
        for kernel, rank in _kernels_of_menu(sample, may_be_hermitian, form, gpu):
            ranks[kernel] = min(ranks.get(kernel, rank), rank)
    return sorted(ranks, key=lambda kernel: ranks[kernel])


def _kernels_of_menu(sample: Problem, may_be_hermitian: bool, form: Form, gpu: Gpu) -> Iterator[tuple[Kernel, _Rank]]:
    """Yields what each tiling on the menu launches for the sample and its rare variants, with K whole and cut."""
    for place, tiling in _placed_tilings(form, gpu):
        ranks = {sample: _Rank(is_rare=False, place=place)}
        rare = _Rank(is_rare=True, place=place)
        if place == 1 and tiling.recipe.scaled:
            ranks[_one_matrix(sample, _SIDE, _SIDE)] = _RANK_OF_SMALL_REPAIRS
            ranks |= dict.fromkeys(_to_repair(sample, gpu), rare)
        if may_be_hermitian:
            ranks[_hermitian(sample)] = rare
        slice_counts = (1, 2) if tiling.least_slice_steps else (1,)
        for (problem, rank), count in itertools.product(ranks.items(), slice_counts):
            for launch in launches_of(problem, tiling, count, (1, 1), form, gpu, Workspace()):
                yield launch.kernel, rank._replace(slices=count)


def _placed_tilings(form: Form, gpu: Gpu) -> Iterator[tuple[int, Tiling]]:
    """Yields the menu's tilings, each after its place.

    A group lists its likelier tilings first, and the later groups serve ever smaller products.
    """
    for index, group in enumerate(search.menu(form, gpu)):
        spacing = 1 + index**2
        for position, tiling in enumerate(group.tilings, start=1):
            yield position * spacing, tiling


def _to_repair(sample: Problem, gpu: Gpu) -> list[Problem]:
    """Returns a problem for each tile that a repair may take: the thinnest panels, and more tiles than SMs."""
    slivers = [_one_matrix(sample, m, n) for m, n in _SLIVERS]
    return [*slivers, sample._replace(batch=(gpu.sms,))]


def _hermitian(sample: Problem) -> Problem:
    """Returns A times its own conjugate. A is then packed once, and the conjugate is a sign in the main loop."""
    return sample._replace(b=sample.a._replace(signs=(1, -1)), symmetry=-1)


def _one_matrix(sample: Problem, m: int, n: int) -> Problem:
    a = sample.a._replace(rows=m)
    b = sample.b._replace(rows=n)
    out = sample.out._replace(rows=m, columns=n)
    return sample._replace(batch=(1,), a=a, b=b, out=out)


def _with_depth(sample: Problem, k: int) -> Problem:
    return sample._replace(a=sample.a._replace(columns=k), b=sample.b._replace(columns=k))
