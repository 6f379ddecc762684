"""Which products the planner hands to torch, and by how much an estimate must beat torch's."""

import math

import torch

from ..gpu import Gpu
from ..launch import Axis, View, merge_axes
from . import cublas
from .cost import Traffic
from .problem import Problem, ProductCall
from .recipe import Form

_WIDE = {torch.float64, torch.complex128}
_DOUBT = 1.15  # by so much our estimate must beat torch's, since either may err
_UNMEASURED_DOUBT = 1.3  # on a chip that the prices were not fitted on
_NEAR_TIE = 1.03  # which goes to torch
_LEAST_TF32_SIDE = 16  # thinner products only move memory, so TF32 gives torch nothing
# A 64-bit product with K and one other side so short only moves memory, and torch pads both to its tiles.
THIN_SIDE = 8
_LONG_SIDE = 1024  # beside which they may be twice that
_LEAST_THIN_RESULTS = 2**16


def is_clearly_faster(seconds: float, torch_seconds: float, gpu: Gpu) -> bool:
    return seconds * (_DOUBT if gpu.chip.is_measured else _UNMEASURED_DOUBT) < torch_seconds


def left_to_torch(call: ProductCall, gpu: Gpu) -> str | None:
    """Why torch computes this call, whatever its sizes."""
    is_wide, addend = call.out_dtype in _WIDE, call.addend or call.a[0]
    if (call.a[0].dtype in _WIDE) != is_wide or (addend.dtype in _WIDE) != is_wide:
        if call.options is not None:
            raise ValueError(f"options: {call.options.macro.name} cannot mix 64-bit numbers with narrower ones")
        return "64-bit numbers are mixed with narrower ones"
    if gpu.chip.tcgen05_rate and call.options is None and not call.from_catalogue and _is_one_tensor_core_product(call):
        return f"torch drives sm_{gpu.arch}'s newer tensor cores, and our kernels do not"
    return None if gpu.chip.half_rate else f"sm_{gpu.arch} has no tensor cores"


def _is_one_tensor_core_product(call: ProductCall) -> bool:
    """For torch, with nothing to convert."""
    dtype, in_tf32 = call.out_dtype, call.has_tf32 and call.precision != "highest"
    is_plain = len(call.a) == 1 and all(x.dtype is dtype for x in (*call.a, *call.b, call.addend) if x)
    return is_plain and (dtype in (torch.float16, torch.bfloat16) or (dtype is torch.float32 and in_tf32))


def beats_floats(problem: Problem, form: Form, gpu: Gpu) -> str | None:
    """Why torch is faster than all our routes but residues, if it is."""
    if form.dtype is torch.float64:
        batches, m, n, k = problem.shape
        side = THIN_SIDE * (2 if max(m, n) >= _LONG_SIDE else 1)
        is_thin = 0 < k <= side and min(m, n) <= side and batches * m * n >= _LEAST_THIN_RESULTS
        why = "residues would be no faster" if gpu.chip.int8_rate else "residues need sm_80"
        return None if is_thin else f"in float64 and complex128, CUDA cores serve only long, thin products, and {why}"
    if form.dtype is torch.float32 and form.precision == "highest" and _lacks_half_rate(gpu):
        return f"on this sm_{gpu.arch}, the three tensor-core products of 'highest' are no faster than one in float32"
    return None


def seconds_to_beat(problem: Problem, gpu: Gpu) -> float:
    """For residues to be chosen over torch."""
    return math.prod(problem.shape) * cublas.term_seconds(_torch_dtype(problem), False, gpu) / _DOUBT


def repays_risk(problem: Problem, even_seconds: float, worst_seconds: float, gpu: Gpu) -> bool:
    """Whether a route gains on even data by a larger factor than it loses by on the worst."""
    torch_seconds = cublas.kernel_seconds(Traffic.of(problem, gpu), _torch_dtype(problem), False, gpu)
    gain = torch_seconds / even_seconds
    loss = worst_seconds / torch_seconds
    return gain > _NEAR_TIE * loss


def _torch_dtype(problem: Problem) -> torch.dtype:
    is_complex = max(problem.a.parts, problem.b.parts) > 1
    return problem.a.dtype.to_complex() if is_complex else problem.a.dtype


def _lacks_half_rate(gpu: Gpu) -> bool:
    """With their packing, three products take the time of four."""
    half_rate = (gpu.chip.wgmma_rate or gpu.chip.half_rate) * gpu.chip.sustained.tensor_cores
    return half_rate <= 4 * gpu.chip.float32_rate * cublas.cuda_core_share(torch.float32, gpu)


def faster_in_tf32(call: ProductCall, problem: Problem, seconds: float, gpu: Gpu) -> str | None:
    """Why torch computes this direct call, which our kernels would in `seconds`."""
    if not call.has_tf32 or call.precision == "highest" or call.from_catalogue or not gpu.chip.tf32_rate:
        return None
    if min(problem.shape[1:]) < _LEAST_TF32_SIDE or len(call.a) > 1 or call.out or call.out_order:
        return None
    views = [x for x in (*call.a, *call.b, call.addend) if x]
    is_plain = call.out_dtype is torch.float32 and all(x.dtype is torch.float32 and not x.neg for x in views)
    if not (is_plain and all(map(cublas.has_lines, (*call.a, *call.b)))):
        return None
    theirs = cublas.call_seconds(call, gpu)
    batches = math.prod(call.sizes[:-2])
    if theirs > _DOUBT * seconds or not all(_has_one_batch_axis(x, batches) for x in views):
        return None
    return f"TF32 is switched on, and torch's is estimated at {theirs * 1e6:,.1f} µs against our {seconds * 1e6:,.1f}"


def _has_one_batch_axis(view: View, batches: int) -> bool:
    """Once it is expanded to all the batch."""
    axes = [Axis(size, (stride,)) for size, stride in zip(view.sizes[-3::-1], view.strides[-3::-1])]
    return math.prod(view.sizes[:-2]) in (1, batches) and len(merge_axes(axes)) <= 1
