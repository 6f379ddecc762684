"""Random operands that try to hide a harmed element from the kernels' guard.

Damage that is everywhere is easy to notice, so most patterns touch only some of the lines.
"""

import math
import random

import torch

SPANS = (6, 12, 16, 20, 23, 26, 30, 36, 42, 60, 110)  # of exponents; float16's two halves give out from 18 to 40
LARGEST = torch.finfo(torch.float32).max


class Hunter:
    """Draws A as [..., M, K] and B as [..., N, K], so that one pattern serves both."""

    def __init__(self, seed, device):
        self.random, self.device = random.Random(seed), device
        torch.manual_seed(seed)

    def operands(self, a_shape, b_shape, are_complex):
        """In float32 or complex64, for shapes as `matmul` takes them."""
        shapes = a_shape, (*b_shape[:-2], b_shape[-1], b_shape[-2])
        a, b = self.shifted(*self.random.choice([self.rough, self.even_but_for_needles])(shapes, are_complex))
        return narrowed(a), narrowed(b).mT.contiguous()

    def lopsided(self, a_shape, b_shape, are_complex):
        """The same, with numbers whose one part is far below the other. Where both factors are such, a part of their
        product has only small terms."""
        shapes, k = (a_shape, (*b_shape[:-2], b_shape[-1], b_shape[-2])), a_shape[-1]
        depth = 2.0 ** -self.random.choice(SPANS[1:])
        turns = self.random.choice([self.some(k), torch.arange(k, device=self.device) % 2 == 1, self.uniform(k) < 0])
        pair = []
        for shape, is_complex, turn in zip(shapes, are_complex, (1j, -1j)):
            x = self.digits(shape, False)
            if is_complex:
                small = self.random.choice([depth, depth, depth, 0, 2.0 ** -self.random.choice(SPANS)])
                other = self.digits(shape, False)
                x = torch.complex(x, torch.where(self.some(shape[-2])[:, None], small * other, other))
                x = x * torch.where(turns, turn, 1) * self.random.choice([1, 1j])
            pair.append(x * self.support(shape) * 2 ** (self.exponents(shape) * self.chance(0.3)))
        a, b = self.shifted(*pair)
        return narrowed(a), narrowed(b).mT.contiguous()

    def rough(self, shapes, are_complex):
        powers = [self.exponents(shape) for shape in shapes]
        if self.chance(0.3):
            grades = self.integers(shapes[0][-1:]) * self.some(shapes[0][-1])
            powers = [powers[0] + grades, powers[1] - grades]
        pair = [self.digits(shape, is_complex) * 2**e for shape, is_complex, e in zip(shapes, are_complex, powers)]
        pair = [x * self.support(x.shape) for x in pair]
        step = self.random.choice([1, -1])
        x, y = pair[::step]
        self.random.choice([self.hide_peaks, self.hide_peaks, self.select, self.cancel, lambda x, y: None])(x, y)
        return pair

    def even_but_for_needles(self, shapes, are_complex):
        """A few elements of the result rest on small numbers alone, and no whole line or tile gives them away."""
        pair = [self.digits(shape, is_complex) for shape, is_complex in zip(shapes, are_complex)]
        for _ in range(self.random.choice([1, 1, 2, 5])):
            x, y = self.random.sample(pair, 2)
            k, depth = x.shape[-1], 2.0 ** -self.random.choice(SPANS[2:])
            places, rows, columns = self.few(k, k // 5), self.few(x.shape[-2], 4), self.few(y.shape[-2], 4)
            elsewhere = self.random.choice([0, 0, depth, depth * 2.0 ** self.random.randrange(-8, 12)])
            x *= torch.where(rows[:, None] & places, depth, 1)
            y *= torch.where(columns[:, None] & ~places, elsewhere, 1)
        return pair

    def chance(self, probability):
        return self.random.random() < probability

    def uniform(self, shape):
        return torch.rand(shape, dtype=torch.float64, device=self.device)

    def integers(self, shape):
        span = self.random.choice(SPANS)
        if self.chance(0.5):
            return (self.uniform(shape) * (span + 1)).floor() - span // 2
        return self.random.choice([span, -span]) * (self.uniform(shape) < self.random.choice([0.03, 0.2, 0.9])).double()

    def some(self, count):
        """A mask: of all, one, a few, or a run."""
        places, start = torch.arange(count, device=self.device), self.random.randrange(count)
        run = (places >= start) & (places <= self.random.randrange(start, count))
        return self.random.choice([places >= 0, places == start, places == count - 1, self.uniform(count) < 0.1, run])

    def few(self, count, most):
        """A mask of one place, or of up to `most`."""
        chosen = self.random.choice([1, self.random.randint(1, most)])
        return torch.randperm(count, device=self.device) < chosen

    def exponents(self, shape):
        *batch, rows, k = shape

        def blocks():
            height, width = self.random.choices([2, 8, 16, 32, 50, 128], k=2)
            coarse = self.integers((math.ceil(rows / height), math.ceil(k / width)))
            return coarse.repeat_interleave(height, 0).repeat_interleave(width, 1)[:rows, :k]

        def slope():
            distances = (torch.arange(k, device=self.device) / k - self.uniform((rows, 1))).abs()
            return (-distances * self.random.choice(SPANS)).floor()

        patterns = [
            lambda: self.integers((*batch, 1, 1)),
            lambda: self.integers((*batch, rows, 1)),
            lambda: self.integers((k,)),
            lambda: self.random.choice(SPANS) * self.random.choice([1, -1]) * self.some(k),
            lambda: self.integers(shape),
            blocks,
            slope,
        ]
        total = torch.zeros(shape, dtype=torch.float64, device=self.device)
        for pattern in self.random.sample(patterns, self.random.choice([0, 1, 1, 2, 3])):
            total += pattern() * self.some(rows)[:, None]
        return total

    def digits(self, shape, is_complex):
        """Errors of one sign add up where the numbers have one sign, and most where they are all alike."""
        draw = self.random.choice(
            [
                lambda: torch.randn(shape, dtype=torch.float64, device=self.device),
                lambda: (1 + self.uniform(shape)) * (self.uniform(shape) - 0.5).sign(),
                lambda: 1 + self.uniform(shape),
                lambda: (1 + self.uniform((*shape[:-1], 1))).expand(shape).clone(),
            ]
        )
        if not is_complex:
            return draw()
        weights = [1, self.random.choice([1, 1, 1, 0, 2.0 ** -self.random.choice(SPANS)])]
        return torch.complex(*(draw() * weight for weight in self.random.sample(weights, 2)))

    def support(self, shape):
        rows, k = shape[-2:]
        offsets = torch.arange(k, device=self.device) / k - torch.arange(rows, device=self.device)[:, None] / rows
        masks = [self.uniform(shape) < 0.05, self.some(k), offsets <= 0, offsets >= 0, offsets.abs() < 0.1]
        return self.random.choice(masks) | ~self.some(rows)[:, None] if self.chance(0.4) else 1

    def hide_peaks(self, x, y):
        """Rows of x tower at places that rows of y ignore."""
        places = self.some(x.shape[-1])
        places = ~places if self.chance(0.3) else places
        x *= torch.where(self.some(x.shape[-2])[:, None] & places, 2.0 ** self.random.choice(SPANS), 1)
        y *= ~(self.some(y.shape[-2])[:, None] & places)

    def select(self, x, y):
        """Rows of y each pick one element, such as the least of a row of x."""
        rows, k = y.shape[-2:]
        line = x.flatten(0, -2)[self.random.randrange(x.shape[-2])].abs()
        picks = line.masked_fill(line == 0, math.inf).argmin() if self.chance(0.5) else self.uniform((rows, 1)) * k // 1
        y *= (picks == torch.arange(k, device=self.device)) | ~self.some(rows)[:, None]

    def cancel(self, x, y):
        """Pairs of terms sum to zero exactly, so a result says little about its terms."""
        count = self.random.choice([1, x.shape[-1] // 4, x.shape[-1] // 2])
        x[..., :count] *= 2.0 ** self.random.choice([0, *SPANS[:6]])
        x[..., -count:], y[..., -count:] = x[..., :count], -y[..., :count]

    def shifted(self, a, b):
        """Toward the ends of float32's range, with few sums that overflow."""
        tops = [math.frexp(x.abs().max())[1] for x in (a, b)]
        goals = [self.random.choice([128, 120, 64, -60, -95, -120, -140]) if self.chance(0.2) else top for top in tops]
        goals = [min(goal, 128) for goal in goals]
        goals[self.random.randrange(2)] -= max(sum(goals) - 122, 0)
        return a * 2.0 ** (goals[0] - tops[0]), b * 2.0 ** (goals[1] - tops[1])


def narrowed(x):
    return torch.complex(narrowed(x.real), narrowed(x.imag)) if x.is_complex() else x.clamp(-LARGEST, LARGEST).float()
