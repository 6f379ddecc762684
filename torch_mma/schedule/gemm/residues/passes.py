"""The launches of csrc/gemm/residues/. An operand's `scales` are its LineRecords, which its LineProfiles follow."""

import math
from typing import Annotated, Any, NamedTuple

from ...gpu import Gpu
from ...launch import Address, Axis, Config, Kernel, Launch, Pointer, ceil_div, declared, double_word, float_pair
from .. import params
from ..params import Repair, Track
from ..problem import Gate, Matrix, Problem
from . import moduli
from .moduli import Scheme

CHUNK = 128  # modulus.cuh's; it divides triangle.GRAIN
RECORD_BYTES, PROFILE_BYTES = 16, 32
VERDICT_SIDE = 64  # of the tiles that pass or fail as one, which are those of the float64 kernel
_THREADS, _SURVEYED_LINES = 256, 8
_TURNS = 8  # a kernel that may find its gate shut has at most so many blocks for each that fits, to be soon over
_WORK = "Work<Config, kGuard + 1>"
_RECORDS, _PROFILES = "const LineRecord*", "const LineProfile*"


@declared
class SurveyParams(NamedTuple):
    source: Annotated[params.Strided, "Strided<Source>"]
    rows: int
    k: int
    is_k_major: int
    records: Annotated[Pointer, "LineRecord*"]
    profiles: Annotated[Pointer, "LineProfile*"]
    over_limit: Annotated[int, "double"]
    part_margin: Annotated[int, "alignas(8) float"]
    work: Annotated[params.Work, _WORK]


@declared
class DecideParams(NamedTuple):
    records: Annotated[list, f"Array<{_RECORDS}, 2>"]
    counts: Annotated[tuple, "Array<i64, 2>"]
    least_cosine: Annotated[int, "alignas(8) float"]
    state: Annotated[Pointer, "u32*"]
    table: Annotated[Pointer, "Modulus*"]  # where the main loop finds these:
    moduli: Annotated[tuple, "Array<Modulus, Config::kPlanes>"]


@declared
class CheckPartsParams(NamedTuple):
    a_profiles: Annotated[Pointer, _PROFILES]
    b_profiles: Annotated[Pointer, _PROFILES]
    rows: int
    columns: int
    state: Annotated[Pointer, "u32*"]
    work: Annotated[params.Work, _WORK]


@declared
class ResiduePackParams(NamedTuple):
    source: Annotated[params.Strided, "Strided<Source>"]
    rows: int
    k: int
    row_bits: int  # two to this power of neighbouring threads take different rows
    signs: Annotated[int, "Complex<float>"]
    records: Annotated[Pointer, "LineRecord*"]
    profiles: Annotated[Address, _PROFILES]  # for magnitudes
    lesser_plane: int
    over_limit: Annotated[int, "double"]
    over_limit_squared: Annotated[int, "alignas(8) float"]
    target: Annotated[Pointer, "i8*"]
    pitch: int
    plane_stride: int
    even_count: int  # 0 for magnitudes
    uneven: Annotated[Gate, "Gate"]
    extra_count: int
    extra_bits: int
    reductions: Annotated[list, "Array<Reduction, Config::kMostModuli>"]
    work: Annotated[params.Work, _WORK]


@declared
class RebuildParams(NamedTuple):
    planes: Annotated[Pointer, "const i8*"]
    pitch: int
    plane_stride: int
    slices: int
    slice_stride: int
    is_triangle: int  # only the lower one is wanted
    a_records: Annotated[Pointer, _RECORDS]
    b_records: Annotated[Pointer, _RECORDS]
    uneven: Annotated[Gate, "Gate"]
    extra_bits: int
    verdicts: Annotated[Pointer, "const u8*"]
    verdict_pitch: int
    epilogue: Annotated[params.Epilogue, "Epilogue<typename Config::Out>"]
    weights: Annotated[list, "Array<Weights, 1 + (Config::kExtraCount > 0)>"]
    work: Annotated[params.Work, _WORK]


@declared
class VerdictParams(NamedTuple):
    magnitudes: Annotated[Pointer, "const u8*"]
    pitch: int
    plane_stride: int
    rows: int
    columns: int
    a_profiles: Annotated[Pointer, _PROFILES]
    b_profiles: Annotated[Pointer, _PROFILES]
    harm_weight: Annotated[int, "alignas(8) float"]
    verdicts: Annotated[Pointer, "u8*"]
    verdict_pitch: int
    state: Annotated[Pointer, "u32*"]  # it counts the failures
    work: Annotated[params.Work, _WORK]


@declared
class Float64Params(NamedTuple):
    a: Annotated[params.Strided, "Strided<typename Config::A>"]
    b: Annotated[params.Strided, "Strided<typename Config::B>"]
    k: int
    is_compensated: int
    verdicts: Annotated[Pointer, "const u8*"]
    verdict_pitch: int
    verdict_stride: int  # from one matrix to the next
    takes_all: Annotated[Gate, "Gate"]
    order: Annotated[params.TileOrder, "TileOrder"]
    epilogue: Annotated[params.Epilogue, "Epilogue<typename Config::Out>"]
    work: Annotated[params.Work, "TileWork<Config>"]


def survey(x: Matrix, batch: tuple[int, ...], scheme: Scheme) -> Launch:
    work = _work(Problem(_own(x, batch), x, x, x), [(x.rows, _SURVEYED_LINES, Track.ROW)])
    arguments = SurveyParams(
        source=_strided(x),
        rows=x.rows,
        k=x.columns,
        is_k_major=x.is_row_major,
        records=_records(x),
        profiles=_profiles(x, batch),
        over_limit=_over(scheme),
        part_margin=float_pair(scheme.part_margin, 0),
        work=work,
    )
    shared = 64 * _THREADS
    kernel = _kernel("survey", "Survey", work, 4, Source=_source(x), kLines=_SURVEYED_LINES, kSharedBytes=shared)
    return Launch(kernel, work.items, arguments, shared)


def decide(problem: Problem, scheme: Scheme, state: Pointer, table: Pointer) -> Launch:
    counts, words = tuple([x.batches(problem.batch) * x.rows for x in problem[1:3]]), moduli.table(scheme.twins)
    records = [_records(problem.a), _records(problem.b)]
    arguments = DecideParams(records, counts, float_pair(scheme.least_cosine, 0), state, table, words)
    kernel = Kernel("gemm/residues/decide.cuh", "Decide", Config.of(kPlanes=len(words), kThreads=1024), 1024)
    return Launch(kernel, 1, arguments, 256)


def check_parts(problem: Problem, state: Pointer) -> Launch:
    rows, columns, batch, out = 32, 4, problem.batch, problem.out
    work = _work(problem, [(out.columns, columns * _THREADS, Track.COLUMN), (out.rows, rows, Track.ROW)])
    a, b = _profiles(problem.a, batch), _profiles(problem.b, batch)
    kernel = _kernel("decide", "CheckParts", work, 4, kRows=rows, kColumns=columns, kThreads=_THREADS)
    return Launch(kernel, work.items, CheckPartsParams(a, b, out.rows, out.columns, state, work))


def pack(
    x: Matrix,
    target: Matrix,
    batch: tuple[int, ...],
    scheme: Scheme,
    gates: tuple[Gate, Gate],
    gpu: Gpu,
    lesser_plane: int = 0,
) -> Launch:
    """The last batch axis of `target` runs through its planes. `gates` are this kernel's and that of uneven data.

    A scheme with no moduli asks for magnitudes, and `lesser_plane` then takes each number's lesser part.
    """
    group, plane = 8 if scheme.words * scheme.twins == 4 else 16, target.planes[0]
    lines = _THREADS * group // CHUNK
    steps = [(x.columns, CHUNK, Track.COLUMN), (x.rows, lines, Track.ROW)]
    work = _work(Problem(_own(x, batch), x, x, target, gate=gates[0]), steps)
    arguments = ResiduePackParams(
        source=_strided(x),
        rows=x.rows,
        k=x.columns,
        row_bits=0 if x.is_row_major else min(64 // x.number_bytes, 8).bit_length() - 1,
        signs=params.sign_word(x.signs),
        records=_records(x),
        profiles=0 if scheme.even_count else _profiles(x, batch),
        lesser_plane=lesser_plane,
        over_limit=_over(scheme),
        over_limit_squared=float_pair(scheme.limit**-2, 0),
        target=plane.pointer,
        pitch=plane.row_stride,
        plane_stride=plane.batch_strides[-1],
        even_count=scheme.even_count,
        uneven=gates[1],
        extra_count=scheme.extra_count,
        extra_bits=scheme.extra_bits,
        reductions=moduli.reductions(scheme.twins),
        work=work,
    )
    constants = dict(kWords=scheme.words, kGroup=group, kTwins=scheme.twins, kMostModuli=moduli.MOST_MODULI)
    kernel = _kernel("residue_pack", "ResiduePack", work, 4, Source=_source(x), **constants)
    return Launch(kernel, _blocks(work.items, kernel, gpu, _TURNS if scheme.even_count else 1), arguments)


def rebuild(
    problem: Problem, products: Matrix, slices: int, sign: int, verdicts: Matrix, scheme: Scheme, uneven: Gate, gpu: Gpu
) -> Launch:
    """The last two batch axes of `products` run through its planes and its slices. `sign` is what packing left out."""
    a, b, out, plane = problem.a, problem.b, problem.out, products.planes[0]
    steps = [(out.columns, CHUNK, Track.COLUMN), (out.rows, 1, Track.ROW)]
    work = _work(problem._replace(a=products._replace(scales=a.scales), b=verdicts._replace(scales=b.scales)), steps)
    plain = problem._replace(a=a._replace(signs=(1, 1), scales=None), b=b._replace(signs=(sign, sign), scales=None))
    counts, room = dict.fromkeys([scheme.even_count, len(scheme.moduli)]), len(scheme.moduli)
    arguments = RebuildParams(
        planes=plane.pointer,
        pitch=plane.row_stride,
        plane_stride=plane.batch_strides[-2],
        slices=slices,
        slice_stride=plane.batch_strides[-1],
        is_triangle=problem.symmetry != 0,
        a_records=_records(a),
        b_records=_records(b),
        uneven=uneven,
        extra_bits=scheme.extra_bits,
        verdicts=verdicts.planes[0].pointer,
        verdict_pitch=verdicts.planes[0].row_stride,
        epilogue=params.Epilogue.of(plain),
        weights=[moduli.weights(scheme.moduli[:count], room, scheme.twins, scheme.words, slices) for count in counts],
        work=work,
    )
    constants = dict(
        kTwins=scheme.twins, kLevels=scheme.words, kCount=scheme.even_count, kExtraCount=scheme.extra_count
    )
    constants |= dict(kSide=VERDICT_SIDE, kThreads=_THREADS)
    kernel = _kernel("rebuild", "Rebuild", work, 5 - scheme.words, Out=params.epilogue_config(plain), **constants)
    return Launch(kernel, _blocks(ceil_div(work.items, _THREADS // 32), kernel, gpu, _TURNS), arguments)


def verdict(problem: Problem, magnitudes: Matrix, verdicts: Matrix, scheme: Scheme, state: Pointer) -> Launch:
    a, b, out, side = problem.a, problem.b, problem.out, VERDICT_SIDE
    steps = [(out.columns, side, Track.COLUMN), (out.rows, side, Track.ROW)]
    work = _work(problem._replace(a=magnitudes._replace(scales=a.scales), b=verdicts._replace(scales=b.scales)), steps)
    arguments = VerdictParams(
        magnitudes=magnitudes.planes[0].pointer,
        pitch=magnitudes.planes[0].row_stride,
        plane_stride=magnitudes.planes[0].batch_strides[-2],
        rows=out.rows,
        columns=out.columns,
        a_profiles=_profiles(a, problem.batch),
        b_profiles=_profiles(b, problem.batch),
        harm_weight=float_pair(scheme.harm_weight, 0),
        verdicts=verdicts.planes[0].pointer,
        verdict_pitch=verdicts.planes[0].row_stride,
        state=state,
        work=work,
    )
    kernel = _kernel("verdict", "Verdict", work, 4, kSide=side, kThreads=_THREADS, kTwins=scheme.twins)
    return Launch(kernel, work.items, arguments, 4)


def float64_gemm(problem: Problem, verdicts: Matrix, twins: int, takes_all: Gate, gpu: Gpu) -> Launch:
    side, (batches, _, _, k), depth = VERDICT_SIDE, problem.shape, 16
    axes = params.batch_axes(problem, params.TILE_TRACKS)
    order, rank = params.TileOrder.of(problem, side, side, 16), params.capacity(axes, 1)

    def source(x: Matrix) -> tuple[Config, int]:
        """Lines are padded, so that a fragment's numbers fall on different banks."""
        lines, length = (side, depth) if x.is_row_major else (depth, side)
        pitch = length + (2 if x.width == 2 and not x.is_row_major else 4)
        layout = dict(kKMajor=x.is_row_major, kPitch=pitch, kHot=False, kAnyAlignment=False)
        return _source(x, **layout), lines * pitch * x.parts * 8

    (a, a_bytes), (b, b_bytes) = source(problem.a), source(problem.b)
    stages = min(gpu.shared_bytes // (a_bytes + b_bytes), 3)
    shared = stages * (a_bytes + b_bytes)
    tiles, steps = batches * order.size, ceil_div(k, depth)
    run, is_compensated = _longest_run(steps, twins * depth, moduli.roundings(k))
    arguments = Float64Params(
        a=_strided(problem.a),
        b=_strided(problem.b),
        k=k,
        is_compensated=is_compensated,
        verdicts=verdicts.planes[0].pointer,
        verdict_pitch=verdicts.columns,
        verdict_stride=verdicts.rows * verdicts.columns,
        takes_all=takes_all,
        order=order,
        epilogue=params.Epilogue.of(problem),
        work=params.work_of(problem, tiles, steps, run, axes, rank, params.TILE_TRACKS, Repair()),
    )
    tiling = dict(kSide=side, kDepth=depth, kStages=stages, kWarpM=32, kWarpN=32 // twins, kSharedBytes=shared)
    config = Config.of(A=a, B=b, Out=params.epilogue_config(problem), kSign=1, kRank=rank, **tiling)
    kernel = Kernel("gemm/residues/float64_gemm.cuh", "Float64Gemm", config, 128 * twins, 2 // twins)
    return Launch(kernel, _blocks(tiles, kernel, gpu, 1), arguments, shared)


def _longest_run(steps: int, step_roundings: int, allowed: float) -> tuple[int, bool]:
    """In steps, and whether the runs must be added with compensation, because no length leaves a rounding for each."""
    longest = int(allowed) // step_roundings
    plain = [run for run in range(1, longest + 1) if run * step_roundings + ceil_div(steps, run) <= allowed]
    return max(plain, default=longest), not plain


def _work(problem: Problem, steps: list[tuple[int, int, Track]]) -> params.Work:
    """An item for each step of each (size, step, track), and for each matrix of the batch."""
    axes = [
        Axis(ceil_div(size, step), tuple([step * (x == track) for x in range(params.TRACKS)]))
        for size, step, track in steps
    ]
    axes += params.batch_axes(problem, params.TRACKS)
    items = math.prod([axis.size for axis in axes])
    return params.work_of(problem, items, 0, 0, axes, max(len(axes), 3), params.TRACKS, Repair())


def _kernel(header: str, name: str, work: params.Work, resident: int, **members: Any) -> Kernel:
    return Kernel(
        f"gemm/residues/{header}.cuh", name, Config.of(kRank=max(work.rank, 3), **members), _THREADS, resident
    )


def _blocks(wanted: int, kernel: Kernel, gpu: Gpu, turns: int) -> int:
    return min(wanted, turns * kernel.resident_blocks * gpu.sms)


def _own(x: Matrix, batch: tuple[int, ...]) -> tuple[int, ...]:
    """The batch without the axes along which `x` is broadcast."""
    assert x.scales
    return tuple([size if stride else 1 for size, stride in zip(batch, x.scales.batch_strides)])


def _records(x: Matrix) -> Pointer:
    assert x.scales
    return x.scales.pointer


def _profiles(x: Matrix, batch: tuple[int, ...]) -> Pointer:
    """Of an operand with all its lines."""
    return _records(x).moved(RECORD_BYTES * math.prod(_own(x, batch)) * x.rows)


def _over(scheme: Scheme) -> int:
    return double_word(1 / scheme.limit)


def _strided(x: Matrix) -> params.Strided:
    return params.Strided.of(x, True)


def _source(x: Matrix, **members: int) -> Config:
    return params.source_config(x.dtype, x.parts, x.width, (1, 1), **members)
