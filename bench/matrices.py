"""Matrices as programs make them, and the error that docs/accuracy.md allows each element of a product."""

import math
from collections.abc import Callable

import numpy
import torch
from torch import Tensor

# It takes a Gaussian matrix, real or complex, and gives one of the same shape, dtype and device.
Shaper = Callable[[Tensor], Tensor]
LEAST_MAGNITUDE, UNDERFLOW = 2.0**-100, 2.0**-126
GAUSS_FACTOR = 6


def share(k: int, precision: str = "highest", gauss: bool = False) -> float:
    """Of |A| |B|."""
    shares = {"highest": (64 + 2 * math.sqrt(k)) * 2**-24, "high": 2**-9 + 2e-8 * k, "medium": 2**-6 + 2e-8 * k}
    return shares[precision] * (GAUSS_FACTOR if gauss else 1)


def allowance(a: Tensor, b: Tensor, precision: str = "highest", gauss: bool = False) -> Tensor:
    """For each element of `a @ b`. The operands are 64-bit copies, so that nothing here overflows."""
    x, y = (torch.where(z == 0, 0, z.abs().clamp(min=LEAST_MAGNITUDE)) for z in (a, b))
    k = a.shape[-1]
    return share(k, precision, gauss) * (x @ y) + k * UNDERFLOW


def part_allowances(a: Tensor, b: Tensor, precision: str = "highest", is_wide: bool = False) -> Tensor:
    """For the real and the imaginary part of each element of a complex `a @ b`, along a last axis. The operands are
    64-bit, and copies of 32-bit ones unless `is_wide`."""

    def bound(x: Tensor, y: Tensor) -> Tensor:
        return wide_allowance(x, y) if is_wide else allowance(x, y, precision)

    (a_real, a_imag), (b_real, b_imag) = ((x.real, x.imag if x.is_complex() else torch.zeros_like(x)) for x in (a, b))
    real = bound(a_real, b_real) + bound(a_imag, b_imag)
    imag = bound(a_real, b_imag) + bound(a_imag, b_real)
    return 2 * torch.stack([real, imag], -1)


def long_product(a: Tensor, b: Tensor) -> numpy.ndarray:
    """Of 64-bit operands, in the CPU's long double, which has at least 11 bits more."""
    x, y = (z.resolve_conj().resolve_neg().cpu().numpy() for z in (a, b))
    kind = numpy.clongdouble if a.is_complex() or b.is_complex() else numpy.longdouble
    with numpy.errstate(all="ignore"):
        return x.astype(kind) @ y.swapaxes(-1, -2).astype(kind, order="C").swapaxes(-1, -2)


def wide_allowance(a: Tensor, b: Tensor) -> Tensor:
    """For each element of a 64-bit product."""
    return share(a.shape[-1]) * 2**-29 * (a.abs() @ b.abs()) + a.shape[-1] * 2.0**-1074


def gaussian(x: Tensor) -> Tensor:
    return x


def relu(x: Tensor) -> Tensor:
    return x * (x.real > 0)


def gelu(x: Tensor) -> Tensor:
    return x * torch.special.ndtr(3 * x.real)


def softmax(x: Tensor) -> Tensor:
    return (3 * x.real).softmax(-1).to(x.dtype)


def peaked_softmax(x: Tensor) -> Tensor:
    """Its probabilities reach down through the subnormal numbers to zero."""
    return (30 * x.real).softmax(-1).to(x.dtype)


def causal_softmax(x: Tensor) -> Tensor:
    future = torch.ones_like(x, dtype=torch.bool).triu(1)
    return (3 * x.real).masked_fill(future, -math.inf).softmax(-1).to(x.dtype)


def loss_gradient(x: Tensor) -> Tensor:
    """Of the mean cross-entropy, by the logits."""
    labels = torch.randint(x.shape[-1], (*x.shape[:-1], 1), device=x.device)
    return (softmax(x) - (labels == torch.arange(x.shape[-1], device=x.device)).float()) / x.shape[-2]


def outlier(x: Tensor) -> Tensor:
    x = x.clone()
    x[..., x.shape[-2] // 3, x.shape[-1] // 5] = 1e6
    return x


def heavy_tailed(x: Tensor) -> Tensor:
    return x * (2 * torch.randn_like(x.real)).exp()


def kernel(x: Tensor, spread: float = 1) -> Tensor:
    """exp(-distance²) between Gaussian points in space. A complex one also has a wave's phase."""
    points = spread * torch.randn(*x.shape[:-2], max(x.shape[-2:]), 3, device=x.device)
    squares = (points[..., : x.shape[-2], None, :] - points[..., None, : x.shape[-1], :]).square().sum(-1)
    squares = squares.to(x.real.dtype)
    return torch.polar((-squares).exp(), squares.sqrt()) if x.is_complex() else (-squares).exp()


def wide_kernel(x: Tensor) -> Tensor:
    return kernel(x, spread=4)


def fourier(x: Tensor) -> Tensor:
    """The DFT, or its real part. Where a sine or cosine should vanish, its rounding error remains."""
    rows, columns = (torch.arange(size, dtype=torch.float64, device=x.device) for size in x.shape[-2:])
    angles = torch.outer(rows, columns) * (-2 * math.pi / x.shape[-1])
    waves = torch.complex(angles.cos(), angles.sin()) if x.is_complex() else angles.cos()
    return torch.empty_like(x).copy_(waves)


def triangular(x: Tensor) -> Tensor:
    return x.tril()


def sparse(x: Tensor) -> Tensor:
    return x * (torch.rand_like(x.real) < 0.02)


def decaying(x: Tensor) -> Tensor:
    """Away from the diagonal, as the inverse of a banded matrix does."""
    rows, columns = (torch.arange(size, device=x.device) for size in x.shape[-2:])
    return x * 0.5 ** (rows[:, None] - columns).abs()


def mixed_units(x: Tensor) -> Tensor:
    """Each column is a quantity of its own, from nanometres to gigahertz."""
    return x * 10.0 ** torch.randint(-9, 10, x.shape[-1:], device=x.device)


def graded(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The same product, in a basis whose scales no float16 spans."""
    scales = 2.0 ** torch.randint(-30, 31, a.shape[-1:], device=a.device)
    return a * scales, b / scales[:, None]


def very_heavy_tailed(x: Tensor) -> Tensor:
    return x * (3 * torch.randn_like(x.real)).exp()


def near_identity(x: Tensor) -> Tensor:
    return torch.eye(*x.shape[-2:], device=x.device) + 1e-11 * x


def ladder(x: Tensor) -> Tensor:
    """An oscillator's lowering operator: the roots of 1, 2, 3... just above the diagonal."""
    result = torch.zeros_like(x)
    steps = result.diagonal(1, -2, -1)
    steps.copy_(torch.arange(1, steps.shape[-1] + 1, dtype=x.real.dtype, device=x.device).sqrt())
    return result


def logit_gradient(x: Tensor, deviation: float) -> Tensor:
    """Of the summed cross-entropy. The larger the logits' deviation, the more confident the model."""
    return (deviation * x.real).softmax(-1) - one_hot(x)


def one_hot(x: Tensor) -> Tensor:
    labels = torch.randint(x.shape[-1], (*x.shape[:-1], 1), device=x.device)
    return torch.zeros_like(x).scatter_(-1, labels, 1)


def one_inf(x: Tensor) -> Tensor:
    x = x.clone()
    x[..., x.shape[-2] // 3, x.shape[-1] // 5] = math.inf
    return x


def inf_column(x: Tensor) -> Tensor:
    x = x.clone()
    x[..., x.shape[-1] // 5] = math.inf
    return x


def scattered_nan(x: Tensor) -> Tensor:
    return x.masked_fill(torch.rand_like(x.real) < 1e-5, math.nan)


def nan_padded(x: Tensor) -> Tensor:
    """Each matrix has a length of its own, of at least half its rows. A masked softmax leaves NaN in the rest."""
    rows = x.shape[-2]
    lengths = torch.randint(rows // 2, rows, (*x.shape[:-2], 1, 1), device=x.device)
    return x.masked_fill(torch.arange(rows, device=x.device)[:, None] >= lengths, math.nan)


def cauchy(x: Tensor) -> Tensor:
    return x * torch.empty_like(x.real).cauchy_()


def graded_rows(x: Tensor) -> Tensor:
    return x * 2.0 ** torch.randint(-20, 21, (x.shape[-2], 1), device=x.device)


def spectrum(x: Tensor) -> Tensor:
    """Its columns fall steadily from 1 to 1e-12, as singular vectors times their values do."""
    return x * torch.logspace(0, -12, x.shape[-1], device=x.device)


def very_sparse(x: Tensor) -> Tensor:
    """About four numbers to a row, as in a graph's adjacency matrix."""
    return x * (torch.rand_like(x.real) < 4 / x.shape[-1])


def banded(x: Tensor) -> Tensor:
    return x.tril(8).triu(-8)


def block_diagonal(x: Tensor) -> Tensor:
    """In eight blocks, as a symmetry makes them."""
    rows, columns = (8 * torch.arange(size, device=x.device) // size for size in x.shape[-2:])
    return x * (rows[:, None] == columns)


def confident_gradient(x: Tensor) -> Tensor:
    return logit_gradient(x, deviation=10)


def nearly_real(x: Tensor) -> Tensor:
    """Of complex numbers, as a weakly absorbing medium makes them."""
    return torch.complex(x.real, 1e-7 * x.imag)


def nearly_imaginary(x: Tensor) -> Tensor:
    return 1j * nearly_real(x)


def complex_step(x: Tensor) -> Tensor:
    """Its imaginary part carries a derivative."""
    return torch.complex(x.real, 1e-20 * x.imag)


def lopsided_by_turns(x: Tensor) -> Tensor:
    """Nearly real and nearly imaginary columns alternate, so that a row's two parts have equal norms."""
    is_odd = torch.arange(x.shape[-1], device=x.device) % 2 == 1
    return torch.where(is_odd, nearly_imaginary(x), nearly_real(x))


def scattered_inf(x: Tensor) -> Tensor:
    return x.masked_fill(torch.rand_like(x.real) < 1e-5, math.inf)


def nan_column(x: Tensor) -> Tensor:
    x = x.clone()
    x[..., x.shape[-1] // 5] = math.nan
    return x


def masked_logits(x: Tensor) -> Tensor:
    """Minus infinity above the diagonal."""
    return x.masked_fill(torch.ones_like(x, dtype=torch.bool).triu(1), -math.inf)
