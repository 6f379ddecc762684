"""Checks each operation, dtype, route and macro on this GPU against float64, and prints its speed beside torch's."""

import functools
import itertools
import math
import platform
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import __version__
from .._torch.product import PRECISIONS, Product
from ..functional import matmul, planar_matmul
from ..runtime import binaries, compiler, device, scope
from ..schedule.builder import MmaBuilder
from ..schedule.gemm import planner
from ..schedule.gemm.problem import ProductCall
from ..schedule.gemm.recipe import Recipe
from ..schedule.gemm.residues import pipeline
from ..schedule.gpu import Gpu
from ..schedule.kernel_options import MacroType
from ..schedule.options import MmaOptions
from ..schedule.plan import Plan
from . import check_attention, check_factorizations, check_solves, timing, warm

SHAPE = 1, 2040, 2056, 2024  # no tile divides it
SMALL_SHAPE = 1, 1016, 1032, 1000  # for 64-bit numbers, where they are slow
# Of the relative error in the Frobenius norm: two or more times what Gaussian data has, and far below a wrong result's.
_LIMITS = {
    torch.float64: 2e-14,
    torch.float16: 6e-4,
    torch.bfloat16: 5e-3,
    "highest": 2e-6,
    "high": 6e-4,
    "medium": 5e-3,
}
_GAUSS_FACTOR = 2.5
_PEAK_FACTOR = 12  # by so much one element's error may pass the limit
_ROW = "{:<16}{:<14}{:<9}{:<18}{:>8}{:>10}{:>10}{:>9}  {}"


class Case(NamedTuple):
    kind: str
    precision: str = "highest"
    gauss: bool = False
    options: MmaOptions | None = None

    @property
    def real_dtype(self) -> torch.dtype:
        return warm.KINDS[self.kind].dtype.to_real()

    @property
    def limit(self) -> float:
        return _LIMITS.get(self.real_dtype, _LIMITS[self.precision]) * (_GAUSS_FACTOR if self.gauss else 1)

    def shape(self, gpu: Gpu) -> warm.Shape:
        is_slow = self.real_dtype is torch.float64 and gpu.chip.has_slow_float64
        return SMALL_SHAPE if is_slow else SHAPE

    def call(self, gpu: Gpu) -> ProductCall:
        a, b = warm.operands(self.kind, self.shape(gpu), "TT", "meta")
        tensors: Any = (a[0], b[0], a[1], b[1]) if a.dim() == 3 else (a, b)
        product = Product(*tensors)._replace(precision=self.precision, gauss=self.gauss)
        return product.for_scheduler()._replace(options=self.options)

    def multiply(self, a: Tensor, b: Tensor) -> Tensor:
        controls: Any = {"precision": self.precision, "gauss": self.gauss, "options": self.options}
        return planar_matmul((a[0], a[1]), (b[0], b[1]), **controls) if a.dim() == 3 else matmul(a, b, **controls)


def exit_status() -> int:
    if not torch.cuda.is_available():
        print("torch_mma: there is nothing to check, because torch finds no CUDA GPU.", file=sys.stderr)
        return 2
    warnings.filterwarnings("ignore", "ComplexHalf support is experimental")  # it would land inside the table
    try:
        index = torch.cuda.current_device()
        gpu = device.query_gpu(index)
        print(_versions(gpu), flush=True)
        plans = {case: planner.plan_product(case.call(gpu), gpu) for case in cases(gpu)}
        warm.build((launch.kernel for plan in plans.values() for launch in plan._launches), gpu.arch)
        binaries.launcher()  # a kernel that could not be built only fails its own row
    except RuntimeError as error:
        print(f"torch_mma: nothing could be checked: {error}", file=sys.stderr)
        return 2
    torch.manual_seed(0)
    place = torch.device("cuda", index)
    statuses = [
        report(plans, gpu, place),
        check_attention.report(gpu, place),
        check_solves.report(place),
        check_factorizations.report(place),
    ]
    return max(statuses)


def _versions(gpu: Gpu) -> str:
    return (
        f"torch_mma {__version__}, torch {torch.__version__}, "
        f"NVRTC {'.'.join(map(str, compiler.version()))}, "
        f"driver for CUDA {device.driver_version()}, Python {platform.python_version()}, {platform.machine()}\n"
        f"{gpu.name}, sm_{gpu.arch}, {gpu.sms} SMs"
    )


def cases(gpu: Gpu) -> list[Case]:
    """Returns each kind as the scheduler would run it, then by each other route, and each macro that is left."""
    found = [Case(kind) for kind in warm.KINDS]
    found += [Case(kind, precision) for kind in ("complex64", "float32") for precision in PRECISIONS[1:]]
    found.append(Case("complex64", "high", gauss=True))
    if gpu.chip.generations:
        found += [case for kind, (_, planar) in warm.KINDS.items() if not planar for case in _routes(kind, gpu)]
    plans = [planner.plan_product(case.call(gpu), gpu) for case in found]
    macros = {plan.options.macro for plan in plans if plan.options}
    for macro in MacroType:
        if macro not in macros and macro._generation in gpu.chip.generations:
            kind = "float64" if macro._is_int8 else "float32" if macro._is_tf32 else "float16"
            found.append(Case(kind, options=MmaBuilder(macro).build()))
    return sorted(found, key=lambda case: list(warm.KINDS).index(case.kind))


def _routes(kind: str, gpu: Gpu) -> Iterator[Case]:
    call = Case(kind).call(gpu)
    best = {(x.tiling.family, x.tiling.recipe.route): x.options for x in reversed(planner.candidates(call, gpu))}
    schedules = list(best.values())
    chosen = planner.plan_product(call, gpu).options
    if gpu.chip.int8_rate and Case(kind).real_dtype.itemsize >= 4 and not (chosen and chosen.macro._is_int8):
        schedules.append(pipeline.default_options(gpu))
    return (Case(kind, options=options) for options in schedules if options != chosen)


@scope.without_tf32()
def report(plans: dict[Case, Plan], gpu: Gpu, place: torch.device) -> int:
    """Prints each row as soon as it is known, so that a crash leaves the earlier ones."""
    shapes = dict.fromkeys(" x ".join(map(str, Case(kind).shape(gpu)[1:])) for kind in ("float32", "float64"))
    print(f"M x N x K = {', and for 64-bit dtypes '.join(shapes)}. * marks the scheduler's choice.")
    print("Errors are relative to float64. torch runs without TF32, and in complex64 for planes and complex32.\n")
    print(_ROW.format("dtype", "controls", "route", "macro", "error", "us", "torch us", "speed-up", "result"))
    wrong = 0
    for kind, group in itertools.groupby(plans, lambda case: case.kind):
        contest = functools.cache(functools.partial(_contest, kind, Case(kind).shape(gpu), place))
        for case in group:
            try:
                figures, verdict = _measure(case, *contest())
            except (RuntimeError, ValueError) as error:
                figures, verdict = ("-",) * 4, f"FAILED: {' '.join(str(error).splitlines()[:2])}"
            if verdict != "ok":
                wrong += 1
                verdict += f" ({plans[case].options})"
            print(_ROW.format(*_labels(case, plans[case]), *figures, verdict), flush=True)
    print(f"\n{wrong} of {len(plans)} results are wrong." if wrong else f"\nAll {len(plans)} results are right.")
    return int(wrong > 0)


def _labels(case: Case, plan: Plan) -> tuple[str, ...]:
    controls = case.precision if case.real_dtype is torch.float32 else ""
    if case.gauss:
        controls += ", gauss"
    mark = "*" if case.options is None else ""
    if plan.options is None:
        return case.kind, controls, "torch", mark
    recipe = dict(plan._details)["route"]
    route = recipe.route.name.lower() if isinstance(recipe, Recipe) else "residues"
    return case.kind, controls, route, plan.options.macro.name + mark


def _contest(kind: str, shape: warm.Shape, place: torch.device) -> tuple[Tensor, Tensor, Tensor, float]:
    """Returns the operands, their product in float64, and torch's seconds."""
    a, b = warm.operands(kind, shape, "TT", place)
    x, y = _widened(a), _widened(b)
    dtype = torch.complex64 if a.dim() == 3 or a.dtype is torch.complex32 else a.dtype
    return a, b, x @ y, _seconds(functools.partial(torch.matmul, x.to(dtype), y.to(dtype)))


def _measure(case: Case, a: Tensor, b: Tensor, exact: Tensor, theirs: float) -> tuple[tuple[str, ...], str]:
    errors = (_widened(case.multiply(a, b)) - exact).abs() / exact.norm()
    error = float(errors.norm())
    peak = float(errors.max()) * math.sqrt(exact.numel())
    ours = _seconds(functools.partial(case.multiply, a, b))
    figures = f"{error:.1e}", f"{ours * 1e6:.1f}", f"{theirs * 1e6:.1f}", f"{theirs / ours:.2f}"
    return figures, "ok" if error <= case.limit and peak <= _PEAK_FACTOR * case.limit else "WRONG"


def _widened(x: Tensor) -> Tensor:
    if x.dim() == 3:
        return torch.complex(*x.double())
    return x.to(torch.complex128 if x.is_complex() else torch.float64)


def _seconds(call: Callable[[], Tensor]) -> float:
    return timing.race({"": [call]}, repeats=3)[""]
