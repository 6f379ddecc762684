"""Tensor contractions, symmetric products, and the host's time for a gradient."""

import contextlib
import functools
import random
import string
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

import torch_mma
from torch_mma._cli import timing
from torch_mma._cli.timing import Call
from torch_mma.schedule.gemm import catalogue
from torch_mma.schedule.gpu import Gpu
from torch_mma.schedule.launch import Kernel

from . import host, peers
from .case import OURS, Case, Row, Target, relative_error, row_of
from .contest import Contest, product_case
from .problem import FLOAT32_ERROR, Contraction, Operands, Product, explained_kernels
from .products import NEAR_COPY_SPEED, TORCH
from .programs import NO_LOSS
from .report import duration

OUR_KERNELS = "torch_mma_"
HOST_CALLS = 40  # each launches several kernels


def shuffled(m: int, n: int, k: int, size: int) -> Contraction:
    """With m and n free axes and k summed ones. Each operand's axes, and the result's, lie in a seeded random order."""
    labels, generator = string.ascii_letters[: m + n + k], random.Random(0)
    rows, columns, sums = labels[:m], labels[m : m + n], labels[m + n :]
    a, b, out = ("".join(generator.sample(x, len(x))) for x in (rows + sums, columns + sums, rows + columns))
    return Contraction(f"{a},{b}->{out}", dict.fromkeys(labels, size), title=f"shuffled ({m}, {n}, {k}) of {size}")


def in_operands_order(problem: Contraction) -> Contraction:
    """The result has the free axes of A and then those of B, as tensordot's does."""
    a, b, out = problem.terms
    free = "".join(x for x in a + b if x in out)
    return replace(problem, equation=f"{a},{b}->{free}", title=f"{problem.title}, result in order")


class Accelerated(Contraction):
    def __str__(self) -> str:
        return f"{super().__str__()}, under accelerate"

    def ours(self, a: Tensor, b: Tensor) -> Call:
        return functools.partial(torch_mma.accelerate()(torch.einsum), self.equation, a, b)

    def kernels(self, gpu: Gpu) -> list[Kernel]:
        """All of them, or the first call would start building the rest beside the timings."""
        return catalogue.kernels_of(self.dtype, "highest", False, gpu)


@dataclass(frozen=True)
class Gram(Product):
    """Its FLOPs count both triangles, as torch computes them."""

    layout: str = "TN"

    def __str__(self) -> str:
        return f"{super().__str__().removesuffix(' TN')} x @ x.mH"

    @property
    def input_bytes(self) -> int:
        return super().input_bytes // 2

    def operands(self, device: torch.device | str) -> Operands:
        x, _ = super().operands(device)
        return x, x.mH

    def kernels(self, gpu: Gpu) -> list[Kernel]:
        return explained_kernels(gpu, *self.operands("meta"))


# Each with its bar and its goal.
EINSUMS: list[tuple[Contraction, float, float | Target]] = [
    (shuffled(22, 2, 2, 2), 4.3, NEAR_COPY_SPEED),
    (shuffled(19, 5, 5, 2), 1.8, NEAR_COPY_SPEED),
    (shuffled(6, 6, 18, 2), 2.7, NEAR_COPY_SPEED),
    (shuffled(12, 12, 10, 2), 3.6, 5.5),
    (in_operands_order(shuffled(12, 12, 10, 2)), 4, 5.5),
    (shuffled(3, 3, 3, 16), 4, 5.5),
    (shuffled(5, 3, 3, 6), 1.5, 2.5),
    (Contraction("aibjc,klij->akblc", dict(a=32, i=2, b=4096, j=2, c=128, k=2, l=2)), 4.3, NEAR_COPY_SPEED),
    (Contraction("awstd,wvus->avutd", dict(a=1024, w=5, s=2, t=2, d=1024, v=5, u=2)), 3, NEAR_COPY_SPEED),
    (Contraction("bkm,mlk->blm", dict(b=292, k=361, m=361, l=361)), 1.9, 3),
]
GRAMS = [
    (Gram("complex64", 4096, 4096, 4096), 7.5, 10),
    (Gram("float32", 4096, 4096, 4096), 6.5, 8),
    (Gram("complex64", 512, 512, 4096, batch=64), 4, 6),
]


def cases() -> Iterator[Case]:
    """Contractions beside torch.einsum, with no kernel of torch's; x @ x.mH; and the host's time for gradients."""
    # A profiler leaves hooks in the driver that slow later launches, so the rows that use one come last.
    square = Contraction("ik,kj->ij", dict.fromkeys("ijk", 64), title="matmul 64^3")
    yield _host_case(square, torch_mma.matmul, torch.matmul)
    modes = Contraction("bixy,ioxy->boxy", dict.fromkeys("bioxy", 8))
    yield _host_case(modes, *(functools.partial(module.einsum, modes.equation) for module in (torch_mma, torch)))
    for gram, bar, goal in GRAMS:
        case = product_case(gram, TORCH, bar, goal)
        yield case._replace(run=functools.partial(_symmetric, case, gram))
    for problem, _, _ in EINSUMS:
        accelerated = Accelerated(**vars(problem))
        yield product_case(accelerated, {"torch": peers.einsum(problem.equation)}, NO_LOSS, None)
    for problem, bar, goal in EINSUMS:
        targets = [Target("ratio", bar)], [goal if isinstance(goal, Target) else Target("ratio", goal)]
        yield Case(str(problem), functools.partial(_without_copies, problem, *targets), problem.kernels)


def launches(call: Call) -> list[tuple[str, float]]:
    """The name and the seconds of each kernel, copy and fill that the call puts on the GPU."""
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        call()
        torch.cuda.synchronize()
    events = [event for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    return [(event.name, event.time_range.elapsed_us() * 1e-6) for event in events]


def _without_copies(problem: Contraction, bars: list[Target], goals: list[Target], device: torch.device) -> Row:
    contest = Contest(problem, device)
    contest.enter(OURS, problem.ours)
    contest.enter_peer("torch", peers.einsum(problem.equation))
    row = contest.row(timing.race(contest.contenders), bars, goals)
    seen = launches(contest.contenders[OURS][0])
    row.details = {"equation": problem.equation, "launches": seen}
    if not seen:
        row.notes.append("the profiler saw no kernel, so copies are not ruled out")
    row.notes += [f"not ours, {duration(time)}: {name[:100]}" for name, time in seen if OUR_KERNELS not in name]
    row.wrong |= not seen or any(OUR_KERNELS not in name for name, _ in seen)
    return row


def _symmetric(case: Case, gram: Gram, device: torch.device) -> Row:
    result = gram.ours(*gram.operands(device))()
    is_symmetric = torch.equal(result, result.mH)
    row = case.run(device)
    return row if is_symmetric else replace(row, wrong=True, notes=[*row.notes, "the result differs from its .mH"])


def _host_case(problem: Contraction, ours: Callable[..., Tensor], theirs: Callable[..., Tensor]) -> Case:
    def kernels(gpu: Gpu) -> Iterator[Kernel]:
        (a, b), (left, right, out) = problem.operands("meta"), problem.terms
        gradient = theirs(a, b).contiguous()
        yield from problem.kernels(gpu)
        yield from explained_kernels(gpu, f"{out},{right}->{left}", gradient, b.conj())
        yield from explained_kernels(gpu, f"{left},{out}->{right}", a.conj(), gradient)

    return Case(f"host time, forward and backward, {problem}", functools.partial(_host, problem, ours, theirs), kernels)


def _host(problem: Contraction, ours: Callable[..., Tensor], theirs: Callable[..., Tensor], place: torch.device) -> Row:
    a, b = (x.requires_grad_() for x in problem.operands(place))
    gradient = torch.randn(theirs(a, b).shape, dtype=a.dtype, device=place)

    def step(function: Callable[..., Tensor], a: Tensor, b: Tensor, gradient: Tensor = gradient) -> list[Tensor]:
        result = function(a, b)
        return [result, *torch.autograd.grad(result, (a, b), gradient)]

    exact = step(theirs, *(x.to(torch.complex128) for x in (a, b, gradient)))
    steps = {OURS: functools.partial(step, ours), "torch": functools.partial(step, theirs)}
    errors = {
        name: max(relative_error(x.detach(), y.detach()) for x, y in zip(run(a, b), exact))
        for name, run in steps.items()
    }
    seconds = host.call_seconds((a, b), *((run, contextlib.nullcontext) for run in steps.values()), calls=HOST_CALLS)
    wrong = not errors[OURS] <= max(errors["torch"], FLOAT32_ERROR)
    bars, goals = [Target("ratio", 0.9)], [Target("ratio", 1.3)]
    return row_of(dict(zip(steps, seconds)), bars=bars, goals=goals, errors=errors, wrong=wrong)
