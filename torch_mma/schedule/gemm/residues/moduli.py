"""Which moduli a product takes, and the constants that follow from them."""

from __future__ import annotations

import functools
import math
from typing import Annotated, NamedTuple

import torch

from ...launch import declared, double_word, float_pair

# Pairwise coprime, and between 64 and 257 but not 255, so that the kernels' inexact quotients still leave a byte.
_REAL = 256, 253, 251, 249, 247, 245, 241, 239, 233, 229, 227, 223, 211, 199, 197, 193, 191, 181
_COMPLEX = 241, 233, 229, 221, 205, 197, 193, 181, 173, 157, 149, 137, 113, 109, 101, 97, 89, 73  # -1 is a square
MOST_MODULI = len(_REAL)
MAGNITUDE_PLANES = 2  # at most
MOST_DEPTH = 2**16  # of one slice of K: its sums stay within 2^30

_EXTRA_MODULI = 2  # for uneven 64-bit data
_MARGIN = 1.03  # for the second-order harm, the survey's rounding and the rebuilding
# By a number's parts: the evenness of Gaussian lines, and by how much `magnitude` (survey.cuh) may exceed the truth.
_GAUSSIAN_EVENNESS, _EXCESS = {1: math.sqrt(2 / math.pi), 2: math.sqrt(math.pi) / 2}, {1: 1, 2: 1.083}
_NORMWISE_ERROR = 4e-7
_LEAST_SHARE_OF_GAUSSIAN = 0.7  # less even 32-bit data has smaller results, and might miss the norm-wise promise


@declared
class Reduction(NamedTuple):
    modulus: int
    bias: int  # the bits of a float just above 1.5 * 2^23 that the modulus divides
    reciprocal: Annotated[int, "alignas(8) float"]
    weights: Annotated[tuple, "alignas(8) Array<Array<u32, 2>, 2>"]  # for each part and byte of an integer


@declared
class Weights(NamedTuple):
    of: Annotated[tuple, "Array<Array<Array<double, kLevels>, kTwins>, kMostCount>"]
    product: Annotated[tuple, "Array<double, kLevels>"]
    over_product: Annotated[int, "double"]
    to_grid: Annotated[int, "double"]  # adding it rounds


class Scheme(NamedTuple):
    twins: int
    even_count: int  # of moduli, for even data
    limit: float  # of a line's 2-norm, in steps
    least_cosine: float  # in even data, of cos(s + t) / (cos s + cos t): see decide.cuh
    part_margin: float  # its h, over the limit
    extra_count: int  # uneven data has so many more,
    extra_bits: int  # and steps finer by so many bits
    harm_weight: float  # for verdict.cuh

    @property
    def moduli(self) -> tuple[int, ...]:
        return (_COMPLEX if self.twins == 2 else _REAL)[: self.even_count + self.extra_count]

    @property
    def over_limit(self) -> int:
        """1 / limit, as a kernel's parameter."""
        return double_word(1 / self.limit)

    @property
    def words(self) -> int:
        """In an operand's integer, which is also how many doubles a weight takes."""
        return 1 if self.limit < 0.99 * 2**31 else 2

    def __str__(self) -> str:
        even, extra = (str(x)[1:-1] for x in (self.moduli[: self.even_count], self.moduli[self.even_count :]))
        uneven = f"{extra} as well, or else float64" if extra else "another route"
        return f"residues: {self.twins * self.even_count} int8 products modulo {even}; uneven data takes {uneven}"


def roundings(k: int) -> float:
    """That an element's sum may lose. The rest of what docs/accuracy.md allows is for the epilogue."""
    return 56 + 2 * math.sqrt(k)


@functools.lru_cache(maxsize=1024)
def scheme_for(dtype: torch.dtype, parts: tuple[int, int], k: int, torch_sums_in_order: bool) -> Scheme:
    """The fewest moduli with which Gaussian data counts as even.

    A 32-bit product must also be as near as torch's. That holds with one modulus less if torch does not cut K, since
    both errors then grow as its square root.
    """
    twins, root, is_wide = max(parts), math.sqrt(k), dtype is torch.float64
    moduli, excess = _COMPLEX if twins == 2 else _REAL, _EXCESS[parts[0]] * _EXCESS[parts[1]]
    x, y = (max(_GAUSSIAN_EVENNESS[count] - 0.9 / root, 0.1) for count in parts)  # of the least even lines
    gaussian = max(math.cos(math.acos(x) + math.acos(y)) / (x + y), 0.06)

    def limit(count: int) -> float:
        return min(0.995 * math.sqrt(math.prod(moduli[:count]) / 2) - root, 0.99 * 2**63)

    for count in range(6, MOST_MODULI + 1 - _EXTRA_MODULI):
        # Undoing the slopes of two lines moves a 32-bit result by up to this share of itself.
        slopes = 0 if is_wide else 2 * math.sqrt(twins * k) * max(_EXCESS[x] for x in parts) / limit(count)
        share = roundings(k) * torch.finfo(dtype).eps / 2 - slopes
        if share <= 0:
            continue
        harm = math.sqrt(twins) / 2 * _MARGIN / share
        least_cosine = 2 * root * harm * excess / limit(count)  # a line's norm may be as little as half the limit
        error = 0.9 * math.sqrt(twins * k) / limit(count)
        if least_cosine <= gaussian and (is_wide or torch_sums_in_order or error <= _NORMWISE_ERROR):
            break
    part_margin = root * _MARGIN / (4 * share * limit(count))
    if not is_wide:
        least_cosine = max(least_cosine, _LEAST_SHARE_OF_GAUSSIAN * gaussian)
        return Scheme(twins, count, limit(count), least_cosine, part_margin, 0, 0, 0)
    bits = int(math.log2(limit(count + _EXTRA_MODULI) / limit(count)))
    harm_weight = harm * 127**2 / 2**bits / limit(count)
    return Scheme(twins, count, limit(count), least_cosine, part_margin, _EXTRA_MODULI, bits, harm_weight)


@functools.cache
def table(twins: int) -> tuple[int, ...]:
    """A Modulus (modulus.cuh) for each plane of magnitudes, and then for each plane of residues."""
    words = [p | round(2**37 / p) << 32 for p in (_COMPLEX if twins == 2 else _REAL) for _ in range(twins)]
    return *[0] * MAGNITUDE_PLANES, *words, *[0] * (2 * MOST_MODULI - len(words))


@functools.cache
def reductions(twins: int) -> list[Reduction]:
    def word(p: int, factor: int) -> int:
        return int.from_bytes(bytes(_centred(factor * 256**i, p) % 256 for i in range(8)), "little", signed=True)

    return [
        Reduction(p, 0x4B400000 + -(3 << 22) % p, float_pair(1 / p, 0), (word(p, 1), word(p, _root(p) * (twins - 1))))
        for p in (_COMPLEX if twins == 2 else _REAL)
    ]


@functools.lru_cache(maxsize=64)
def weights(moduli: tuple[int, ...], room: int, twins: int, levels: int, slices: int) -> Weights:
    """Twins u and v give the real part as (u + v) / 2, and the imaginary part as (u - v) / 2s."""
    product = math.prod(moduli)
    growth = (len(moduli) * 128 * twins * slices).bit_length()  # of a sum over its weights
    cut = product.bit_length() + growth - 52  # a first level leaves out so many bits

    def split(x: int) -> list[int]:
        high = (x + (1 << cut - 1)) >> cut << cut
        return [double_word(part) for part in ((high, x - high) if levels == 2 else (x,))]

    words: list[int] = []
    for p in moduli:
        for divisor in (2, 2 * _root(p)) if twins == 2 else (1,):
            words += split(_centred(product // p * pow(divisor * product // p, -1, p), product))
    words += [0] * ((room - len(moduli)) * twins * levels)
    last_bits = (cut if levels == 2 else product.bit_length()) + growth
    return Weights(tuple(words), tuple(split(product)), double_word(1 / product), double_word(6 << last_bits))


def _centred(x: int, modulus: int) -> int:
    return (x + modulus // 2) % modulus - modulus // 2


def _root(p: int) -> int:
    """Of -1, if there is one."""
    return next((s for s in range(p) if (s * s + 1) % p == 0), 0)
