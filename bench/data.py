"""Large products of data as programs make it, where the cost of guarding each element shows."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import torch

from torch_mma._cli import timing

from . import checks, matrices, peers
from .case import OURS, Case, Row, Target
from .contest import Contest, product_case
from .matrices import Shaper, gaussian
from .peers import Peer
from .problem import Contraction, Operands, Product
from .products import NEAR_COPY_SPEED, TORCH

SIZE = 4096


@dataclass(frozen=True)
class Shaped(Product):
    left: Shaper = gaussian
    right: Shaper = gaussian
    is_graded: bool = False

    def __str__(self) -> str:
        data = f"{self.left.__name__} @ {self.right.__name__}".replace("_", " ")
        return f"{super().__str__()}, {'graded K' if self.is_graded else data}"

    def operands(self, device: torch.device | str) -> Operands:
        a, b = super().operands(device)
        if a.is_meta:
            return a, b
        return matrices.graded(a, b) if self.is_graded else (self.left(a), self.right(b))


def cases() -> Iterator[Case]:
    """Real data: probabilities, outliers, kernels, transforms, and sparse and graded matrices."""
    real = Shaped("float32", SIZE, SIZE, SIZE)
    yield _case(real, 3.6, 4.5)
    for shaper in (matrices.softmax, matrices.outlier, matrices.kernel, matrices.wide_kernel):
        yield _case(replace(real, left=shaper), 3, 4)
        yield _case(replace(real, right=shaper), 3, 4)
    for shaper in (matrices.heavy_tailed, matrices.triangular, matrices.sparse):
        yield _case(replace(real, left=shaper, right=shaper), 3, 4)
    for shaper in (matrices.relu, matrices.causal_softmax, matrices.loss_gradient):
        yield _case(replace(real, left=shaper), 3, 4)
    yield _case(replace(real, is_graded=True), 1.0, 1.8)

    waves = replace(real, kind="complex64")
    yield _case(waves, 3.9, 4.5)
    yield _case(replace(waves, left=matrices.fourier), 3.5, 4.5)
    yield _case(replace(waves, right=matrices.fourier), 3.5, 4.5)

    high = replace(real, precision="high")
    for product in (high, replace(high, left=matrices.softmax), replace(high, right=matrices.softmax)):
        yield _case(product, 0.9, 1.1, {"torch TF32": peers.matmul_tf32})


def residues() -> Iterator[Case]:
    """Residues on the int8 tensor cores, and 64-bit products that only move memory."""
    for kind, n, bar, goal in (
        ("complex64", 4096, 5.2, 6),
        ("complex64", 8192, 5.9, 7),
        ("complex128", 2048, 1.7, 2.2),
        ("complex128", 4096, 2.25, 2.8),
        ("complex128", 8192, 2.6, 3.3),
        ("float64", 8192, 1.1, 1.4),
    ):
        yield product_case(Product(kind, n, n, n), TORCH, bar, goal)
    yield product_case(Product("complex128", 3000, 5000, 3500), TORCH, 2, 2.7)
    yield _case(Shaped("complex128", SIZE, SIZE, SIZE, left=matrices.kernel), 1.8, 2.5)
    yield product_case(Product("complex128", 8, 8, 8, 65536), TORCH, 1.5, NEAR_COPY_SPEED)
    gate = Contraction("aibjc,klij->akblc", dict(a=16, i=2, b=4096, j=2, c=128, k=2, l=2), torch.complex128)
    yield product_case(gate, {"torch": peers.einsum(gate.equation)}, 3, NEAR_COPY_SPEED)


def _case(product: Shaped, bar: float, goal: float, rivals: Mapping[str, Peer] = TORCH) -> Case:
    return Case(str(product), functools.partial(_run, product, rivals, bar, goal), product.kernels)


def _run(product: Shaped, rivals: Mapping[str, Peer], bar: float, goal: float, device: torch.device) -> Row:
    contest = Contest(product, device)
    a, b = contest.inputs[0]
    used = checks.allowance_used(product.ours(a, b)(), a @ b, a, b, product.precision)
    contest.enter(OURS, product.ours)
    for name, peer in rivals.items():
        contest.enter_peer(name, peer)
    row = contest.row(timing.race(contest.contenders), [Target("ratio", bar)], [Target("ratio", goal)])
    row.figures["allowance"] = used
    row.wrong |= not used <= 1
    return row
