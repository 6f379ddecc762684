"""Operands that trap float16's range, or hold infinities and NaNs. A trap changes Gaussian ones in place."""

import math

import torch
from exponents import LARGEST
from ways import assert_within

SEVERAL_TILES = {True: (140, 132, 280), False: (652, 524, 2072)}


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


def hunt(way, target, seeds, sizes=None):
    assert_within({seed: way.used(*way.hunted(target, seed, sizes)) for seed in seeds})
