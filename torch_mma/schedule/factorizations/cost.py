"""What QR and SVD take, by our methods and by torch's.

Both sides are long chains of library calls, so a time is a sum of a few terms, each with a price for its method and
dtype. bench/fit_factorizations.py fits those prices on one GPU. They carry over to others by the terms' rates.
"""

import json
from pathlib import Path
from typing import NamedTuple

import torch

from ..gpu import Gpu
from ..launch import ceil_div

PRICES_FILE = Path(__file__).with_name("prices.json")
PRICES = json.loads(PRICES_FILE.read_text())
LEAST_NUMBERS = 1024  # under which no call repays our fixed cost

_CAUTION = 1.1  # much of our time is the host's, which varies
_NEARLY_SQUARE, _NEARLY_SQUARE_SHARE = 1.5, 1.5  # rows over columns under which QR needs more passes, and their cost
_PANEL_COLUMNS, _FULL_PANEL_COLUMNS = 32, 8  # the most in a panel, and the fewest that cost as much
_SMALL_JACOBI_SIDE = 32  # up to which torch's SVD takes a whole batch in one kernel
_SMALL_HOUSEHOLDER_ROWS = 256  # and its QR, if it need not form Q
_R_SHARE = 0.7  # of torch's time with Q. Ours needs Q anyway
_VALUES_SHARE = 0.85  # of our time with vectors. Torch's is the same without them
_TALL_PRODUCTS, _EIGH_PRODUCTS = 3, 5  # of an SVD of 32-bit data: two Gram matrices and A V, and square ones
_SPLIT_PRODUCTS = 4  # tensor cores take three float16 products for one of float32, below their peak


class Matrices(NamedTuple):
    batch: int
    rows: int
    columns: int
    dtype: torch.dtype

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.batch, self.rows, self.columns

    @property
    def flops(self) -> int:
        """Of the Gram matrices, as general products."""
        return 2 * self.batch * self.rows * self.columns**2 * (4 if self.dtype.is_complex else 1)

    def tall(self) -> "Matrices":
        return self._replace(rows=max(self.rows, self.columns), columns=min(self.rows, self.columns))


class Terms(NamedTuple):
    """The first six count steps whose latency is all their cost. The others are seconds at the GPU's peak rates."""

    calls: float
    matrices: float
    columns: float  # that the matrices of a batch take together
    columns_in_turn: float  # that they take one after another
    pairs: float  # of columns, which Jacobi's method rotates
    panel_rows: float  # the rows of each panel of columns
    tall_pass: float  # over all the input
    square_passes: float  # one over a square of the short side, for each column
    tall_product: float


def terms_of(method: str, x: Matrices, gpu: Gpu) -> Terms:
    chip = gpu.chip
    if x.dtype.to_real() is torch.float64 or method == "svd":
        rate: float = chip.float64_rate
    elif method == "qr":
        rate = max(chip.float32_rate, (chip.wgmma_rate or chip.half_rate) / _SPLIT_PRODUCTS)
    else:
        rate = chip.float32_rate
    panels: float = ceil_div(x.columns, _PANEL_COLUMNS)
    if method.startswith("torch"):  # our products pad a thin matrix to their tiles, and torch's reflections do not
        panels = min(panels, x.columns / _FULL_PANEL_COLUMNS)
    column_seconds = x.batch * x.columns * x.dtype.itemsize / gpu.memory_bytes_per_second
    return Terms(
        calls=1,
        matrices=x.batch,
        columns=x.columns,
        columns_in_turn=x.batch * x.columns,
        pairs=x.batch * x.columns**2,
        panel_rows=x.batch * x.rows * panels,
        tall_pass=column_seconds * x.rows,
        square_passes=column_seconds * x.columns**2,
        tall_product=x.flops / (2 * rate * gpu.sms * gpu.clock_hz),
    )


def seconds(method: str, x: Matrices, gpu: Gpu) -> float:
    """`method` is a key of prices.json."""
    prices = Terms(*PRICES[method][str(x.dtype).removeprefix("torch.")])
    return sum(price * term for price, term in zip(prices, terms_of(method, x, gpu)))


def qr_seconds(x: Matrices, gpu: Gpu) -> float:
    """On the data that needs the most passes. Gaussian data takes about half."""
    return _CAUTION * seconds("qr", x, gpu) * (_NEARLY_SQUARE_SHARE if x.rows < _NEARLY_SQUARE * x.columns else 1)


def torch_qr_seconds(x: Matrices, forms_q: bool, gpu: Gpu) -> float:
    if forms_q:
        return seconds("torch qr", x, gpu)
    is_one_kernel = x.batch > 1 and x.rows <= _SMALL_HOUSEHOLDER_ROWS
    return _R_SHARE * seconds("torch qr", x._replace(batch=1) if is_one_kernel else x, gpu)


def svd_seconds(x: Matrices, has_vectors: bool, gpu: Gpu) -> float:
    total = seconds("svd", x, gpu)
    if x.dtype.to_real() is torch.float32 and gpu.chip.has_slow_float64:
        # Torch stays in 32 bits. Our arithmetic hides behind latency on the fitted GPU, so the prices miss it.
        total += terms_of("svd", x, gpu).tall_product * (_TALL_PRODUCTS + _EIGH_PRODUCTS * x.columns / x.rows)
    return _CAUTION * total * (1 if has_vectors else _VALUES_SHARE)


def torch_svd_seconds(x: Matrices, gpu: Gpu) -> float:
    is_one_kernel = x.rows <= _SMALL_JACOBI_SIDE
    return seconds("torch svd", x._replace(batch=1) if is_one_kernel else x, gpu)


def completion_seconds(x: Matrices, gpu: Gpu) -> float:
    """For the square U of `full_matrices`, which both sides get from Householder's reflections."""
    if x.rows == x.columns:
        return 0
    return seconds("torch qr", x, gpu) + 2 * terms_of("torch qr", x, gpu).tall_product * x.rows / x.columns
