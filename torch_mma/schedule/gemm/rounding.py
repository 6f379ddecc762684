"""The error budget of a tiling: what its arithmetic may lose, and how it keeps the bound of docs/accuracy.md.

Losses are counted in units of 2^-24 of an element's |A| |B|. A split product sums a short *piece* of K in the tensor
cores and then *folds* it: adds it to a float32 accumulator. A *run* is the steps that share one such accumulator.
"""

import functools
import math
from typing import NamedTuple

import torch

from ..chips import Truncation
from ..launch import ceil_div
from .recipe import Recipe, Route

UNIT = 2**-24
MOST_FOLDS = 384  # into one float32 accumulator, before their rounding errors near 4e-7
PIECE_ROUNDINGS = 64  # in a piece of a sum on CUDA cores: an element is allowed so many, whatever its K
MOST_PLAIN_PIECES = 128  # that one float32 total takes without compensation, and stays well within 4e-7
# The units that are kept for what float16's range loses.
_WANTED_RANGE = 12  # in a split product
_LEAST_RANGE, _MOST_RANGE = 2**10, 2**13  # in any other

# What high + low loses of a term. In float16 each factor loses 4 and its nudge 4, and the omitted low * low is 4 more.
# In TF32 each factor loses 2, and the result's nudge, once rounded, up to 5.
_HALVES = {Route.PACKED: 2 * (4 + 4) + 4, Route.DIRECT: 2 * 2 + 4 + 5}

# By how much a nudge of one unit moves a product on average, on the emulator; see csrc/gemm/halves.cuh. A sum of two or
# three pieces is often a tie that rounds to even, so fewer of those are nudged.
_PACKED_GAIN = 0.72
_RESULT_GAIN = 0.73
_TIED_RESULT_GAIN = 0.63
_SPREAD = 0, 4, 2, 6, 1, 5, 3, 7  # an order of eight places in which the first few are evenly spaced

_remembered = functools.lru_cache(maxsize=1024)  # a model's products share a few values of K


class Rounding(NamedTuple):
    recipe: Recipe
    truncation: Truncation
    step: int  # of K, in one step of the main loop
    piece: int  # of K, in one piece

    def fewest_slices(self, k: int) -> int:
        """Returns into how many slices K must at least be cut.

        A packed sum that is not split stays in the tensor cores, which may cut a little off it with each term.
        """
        if self.recipe.route is not Route.PACKED or self.recipe.split:
            return 1
        allowed = self._beside_inputs(k) - self.recipe.scaled * _LEAST_RANGE
        return 1 + int(k * self._term_loss / allowed)

    @_remembered
    def run_steps(self, k: int, slices: int) -> int:
        """Returns the steps in a run (algebra.cuh). If one run serves, it is at least all of a slice's steps."""
        steps = self._steps(k, slices)
        if not self.recipe.has_runs:
            return steps
        if not self.recipe.split:
            return int(self._beside_inputs(0) / self._term_loss) // self.step
        spare = self._for_additions(k, slices) - self.recipe.scaled * _WANTED_RANGE * self._complex_factor
        folds = steps * self._folds_per_step
        if folds <= min(spare, MOST_FOLDS):
            return steps
        # Adding up the runs rounds as well, and runs of the folds' square root make the fewest additions in all.
        longest = max(min(spare - math.sqrt(folds), MOST_FOLDS / 2), math.sqrt(folds))
        runs = ceil_div(steps, max(int(longest) // self._folds_per_step, 1))
        return ceil_div(steps, runs)

    @_remembered
    def range_share(self, k: int, slices: int) -> float:
        """Returns the share of each part's terms that float16's range may lose: whatever the other losses leave."""
        if self.recipe.split:
            run = self.run_steps(k, slices)
            additions = run * self._folds_per_step + ceil_div(self._steps(k, slices), run) - 1
            left = self._for_additions(k, slices) - additions
        else:
            left = min(self._beside_inputs(k) - k * self._term_loss / slices, _MOST_RANGE)
        return max(left / self._complex_factor, 1) * UNIT

    @_remembered
    def input_nudges(self, k: int) -> tuple[float, ...]:
        """Returns by how much to enlarge each of eight neighbouring packed numbers, to make up for truncation.

        A nudge of 1 unit moves a number by its last bit, and one of 4 by three times that. Any between would move some
        mantissas further than others.
        """
        bits = round(8 * self._shortfall(k) / _PACKED_GAIN)
        strong = max(bits - 8, 0) // 2
        weak = min(bits, 8) - strong
        nudges = [4 * UNIT] * strong + [UNIT] * weak + [0] * (8 - strong - weak)
        return tuple([nudges[place] for place in _SPREAD])

    def result_nudge(self, k: int) -> float:
        """Returns by how much the direct route enlarges its results, to make up for truncation."""
        is_often_tied = self._terms * ceil_div(k, self.piece) in (2, 3)
        return UNIT * self._shortfall(k) / (_TIED_RESULT_GAIN if is_often_tied else _RESULT_GAIN)

    def _shortfall(self, k: int) -> float:
        """Returns what truncation takes from a piece on average. The last may have one group where others have two."""
        rest = k % self.piece
        of_one_group, of_two = self.truncation.shortfalls
        whole = of_two if self.piece > self._group else of_one_group
        last = of_two if rest > self._group else of_one_group
        return whole + (last - whole) * rest / k

    def _for_additions(self, k: int, slices: int) -> float:
        """Returns what a split product has left for adding up its pieces, and for float16's range."""
        shortest = (ceil_div(k, self.step) - 1) * self.step + 1  # so that padding K to a step changes nothing
        truncation = ceil_div(self.piece, self._group) * self._group_loss * self._complex_factor
        joining = min(slices - 1, 7 + (slices // 8 + 1) + 31)  # join.cuh adds within rounds of 8, the rounds, its lanes
        allowed = 64 + 2 * math.sqrt(shortest)
        return allowed - _HALVES[self.recipe.route] - truncation - joining

    def _beside_inputs(self, k: int) -> float:
        """Returns what a product that is not split has left once its inputs are rounded."""
        return (2e-8 * k + (2**-7 if self.recipe.element is torch.bfloat16 else 2**-10)) / UNIT

    def _steps(self, k: int, slices: int) -> int:
        return ceil_div(k, self.step * slices)

    @property
    def _terms(self) -> int:
        """The real products in each part of the result."""
        return min(*self.recipe.planes, 2)

    @property
    def _complex_factor(self) -> float:
        """If both parts lose a share of their own terms, the modulus may lose so many times that of |A| |B|."""
        return math.sqrt(self._terms)

    @property
    def _folds_per_step(self) -> int:
        return self._terms * ceil_div(self.step, self.piece)

    @property
    def _group(self) -> int:
        return self.truncation.group // (2 if self.recipe.route is Route.DIRECT else 1)

    @property
    def _group_loss(self) -> float:
        """The most that the tensor cores cut off one group of products (see Truncation).

        Of those and the accumulator, all but the largest lose a step. Their sum loses the rest of 2 units.
        """
        step = 2.0 ** (24 - self.truncation.fraction_bits)
        return self._group * step + 2 - step

    @property
    def _term_loss(self) -> float:
        return self._terms * self._group_loss / self._group
