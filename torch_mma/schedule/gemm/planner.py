"""Plans one matrix product: chooses between the best schedule, residues and torch, unless options say which."""

import math

import torch

from .. import rules
from ..gpu import Gpu
from ..launch import Launch, Workspace
from ..options import MmaOptions
from ..plan import Output, Plan
from . import forced, hand_off, mirror, sequence
from .cost import COMMON, memory_seconds
from .kernels import family_of
from .matrix import Problem
from .problem import ProductCall, output_of, problem_of
from .recipe import Recipe
from .residues import pipeline
from .residues.pipeline import Offer, Residues
from .search import Candidate, search
from .sequence import launches_of

__all__ = ["candidates", "family_of", "launches_of", "plan_product", "reason_of_choice"]

_FORCED = "the caller's options"
_LEAST_SCALED_GAIN = 1.1
_RIVALLED_SHARE = 0.45  # of the packed route's time. If packing takes less, no other route comes near
_SYMMETRIES = {0: "", 1: ", symmetric", -1: ", Hermitian"}


def plan_product(call: ProductCall, gpu: Gpu) -> Plan:
    """Returns a call's plan, which may be that torch computes it. Raises a ValueError if its options cannot run it."""
    if call.options is not None:
        rules.check_gpu(call.options, gpu)
        rules.check_dtype(call.options, call.a[0].dtype)
    reason = hand_off.left_to_torch(call, gpu)
    if reason:
        return Plan(reason)
    output = output_of(call)
    if 0 in output.sizes:
        return Plan("the result is empty", call.options, _outputs=(output,))

    planner = _Planner(call, output, gpu)
    if call.options is not None and planner.problem.k > 0:
        return planner.with_options(call.options)
    return planner.fastest()


def candidates(call: ProductCall, gpu: Gpu) -> list[Candidate]:
    """Returns every schedule that the cost model knows for a call with a non-empty result, the best first."""
    problem = problem_of(call, output_of(call))
    return search(problem, problem.form(call.precision, call.gauss), gpu, margin=math.inf)


def reason_of_choice(seconds: float) -> str:
    """Returns the reason that a plan gives when it won by its estimate."""
    return f"the cost model's choice, estimated at {seconds * 1e6:,.1f} µs"


class _Planner:
    """Makes the plan of one call whose result is not empty."""

    def __init__(self, call: ProductCall, output: Output, gpu: Gpu) -> None:
        self.call = call
        self.output = output
        self.gpu = gpu
        self.problem = problem_of(call, output)
        self.form = self.problem.form(call.precision, call.gauss)

    def with_options(self, options: MmaOptions) -> Plan:
        if options.macro._is_int8:
            return self._by_residues(_FORCED, pipeline.forced(options, self.problem, self.gpu))
        return self._by_floats(_FORCED, forced.candidate(options, self.problem, self.form, self.gpu))

    def fastest(self) -> Plan:
        problem = self.problem
        gpu = self.gpu
        why_torch = hand_off.beats_floats(problem, self.form, gpu)
        if why_torch:
            return self._by_residues_or_torch(why_torch)

        best = self._best_schedule(problem)
        offer = pipeline.offer(problem, self.form, gpu, best.seconds)
        if offer:
            return self._by_offer(offer)
        why_torch = hand_off.faster_in_tf32(self.call, problem, self._whole_seconds(best), gpu)
        if why_torch:
            return Plan(why_torch)
        reason = reason_of_choice(best.seconds)
        if self.form.dtype is torch.bfloat16 and not gpu.chip.has_bfloat16:
            reason = f"sm_{gpu.arch}'s tensor cores lack bfloat16, so CUDA cores compute it in float32"
        return self._by_floats(reason, best, estimate=best)

    def _best_schedule(self, problem: Problem) -> Candidate:
        """Uneven data wastes a product of float16 halves, which another route then repeats. So it must win clearly."""
        best = search(problem, self.form, self.gpu)[0]
        recipe = best.tiling.recipe
        if not (recipe.scaled and recipe.split) or best.traffic.packing_seconds < _RIVALLED_SHARE * best.seconds:
            return best
        others = search(problem, self.form, self.gpu, margin=_LEAST_SCALED_GAIN**2)
        close = (x for x in others if x.seconds < _LEAST_SCALED_GAIN * best.seconds)
        return next((x for x in close if not x.tiling.recipe.scaled), best)

    def _by_floats(self, reason: str, chosen: Candidate, estimate: Candidate | None = None) -> Plan:
        workspace = Workspace()
        launches = sequence.in_panels(self.problem, chosen, self.form, self.gpu, workspace, self.call.is_in_place)
        return self._plan(reason, chosen.options, chosen.tiling.recipe, launches, workspace.bytes, estimate)

    def _by_residues_or_torch(self, why_torch: str) -> Plan:
        problem = self.problem
        gpu = self.gpu
        offer = pipeline.offer(problem, self.form, gpu, hand_off.seconds_to_beat(problem, gpu))
        if offer is None:
            return Plan(why_torch)
        is_64_bit = self.form.dtype is torch.float64
        if is_64_bit and not hand_off.repays_risk(problem, offer.seconds, pipeline.worst_seconds(problem, gpu), gpu):
            return Plan("at this size, residues would gain too little on even data for what they lose on uneven data")
        return self._by_offer(offer)

    def _by_offer(self, offer: Offer) -> Plan:
        return self._by_residues(reason_of_choice(offer.seconds), offer.residues, estimate=offer)

    def _by_residues(self, reason: str, route: Residues, estimate: Offer | None = None) -> Plan:
        launches, workspace_bytes = pipeline.launches_of(self.problem, route, self.gpu, self._fallback)
        return self._plan(reason, route.options, route.scheme, launches, workspace_bytes, estimate)

    def _fallback(self, part: Problem, workspace: Workspace) -> list[Launch]:
        """Returns the launches that multiply a part as floats, for data that is too uneven for residues."""
        best = self._best_schedule(part)
        return sequence.in_panels(part, best, self.form, self.gpu, workspace, self.call.is_in_place)

    def _plan(
        self,
        reason: str,
        options: MmaOptions,
        route: object,
        launches: list[Launch],
        workspace_bytes: int,
        estimate: Candidate | Offer | None,
    ) -> Plan:
        """Returns a route's launches as a Plan, with the mirror that they may need and the rows that it prints."""
        problem = self.problem
        gpu = self.gpu
        commutes = isinstance(route, Recipe) and route.commutes
        if problem.symmetry and not commutes:
            launches = [*launches, mirror.launch(problem)]

        batches, m, n, k = problem.shape
        details: list[tuple[str, object]] = [
            ("gpu", f"{gpu.name}, sm_{gpu.arch}"),
            ("problem", f"{batches} x (M, N, K) = ({m}, {n}, {k}){_SYMMETRIES[problem.symmetry]}"),
            ("options", options),
            ("route", route),
        ]
        if estimate:
            details.append(("estimate", estimate))
        return Plan(
            reason,
            options,
            workspace_bytes,
            _outputs=(self.output,),
            _launches=tuple(launches),
            _details=tuple(details),
            _seconds=self._whole_seconds(estimate) if estimate else 0.0,
        )

    def _whole_seconds(self, estimate: Candidate | Offer) -> float:
        """Returns the time to set against torch's. It adds two costs that grow with the result, and that the timings
        behind the search lack: reading an addend, and the scales and the range check of a scaled route."""
        problem = self.problem
        bytes_ = 0.0
        if problem.addend:
            bytes_ += COMMON.addend_weight * problem.addend.bytes(problem.batch)
        if isinstance(estimate, Candidate) and estimate.tiling.recipe.scaled:
            bytes_ += COMMON.checked_result_bytes * math.prod(problem.shape[:3])
        return estimate.seconds + memory_seconds(bytes_, self.gpu)
