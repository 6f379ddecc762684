"""What each architecture can do, and how fast each model of GPU does it."""

import re
from typing import NamedTuple


class Truncation(NamedTuple):
    """How tensor cores add. A group of products and the accumulator are aligned to their largest exponent, and each is
    cut toward zero. Their sum is then cut to float32. The figures are those of the microsoft/MMA-Sim models."""

    fraction_bits: int  # that an aligned term keeps
    group: int  # of 16-bit products; a group of TF32 has half as many
    # By how much a sum of one group, and of two, falls short on average, in units of 2^-24. Each lies between the
    # emulator's figures for data of random signs and of one sign.
    shortfalls: tuple[float, float]


_VOLTA_SUMS = Truncation(23, 4, (0.36, 0.72))
_TURING_SUMS = Truncation(24, 8, (0.6, 0.92))
_HOPPER_SUMS = Truncation(25, 16, (0.65, 1.08))


class Sustained(NamedTuple):
    """The shares of their peaks that large products reach, in the published runs of cuBLAS that docs/gpus.md lists.

    A card's power limit sets much of that, so ours can expect no more.
    """

    float32: float  # on CUDA cores
    complex64: float
    tensor_cores: float


def _sustained(float32: float, tensor_cores: float, complex64: float | None = None) -> Sustained:
    """Without a run of complex64, it leads float32 by as much as on any chip that has both: a fifth, on Hopper."""
    return Sustained(float32, complex64 or min(1.2 * float32, 1), tensor_cores)


class Chip(NamedTuple):
    """A rate counts one SM's multiply-adds in a cycle, and is 0 without such a unit."""

    generations: tuple[str, ...]  # of the macros that it runs, the oldest first
    float32_rate: int  # on CUDA cores
    half_rate: int  # by mma.sync, with float32 sums
    tf32_rate: int = 0
    wgmma_rate: int = 0  # on 16-bit planes; TF32 takes twice as long
    float64_rate: int = 2  # on its fastest units
    int8_rate: int = 0
    tcgen05_rate: int = 0  # as wgmma's, but only torch drives these tensor cores
    truncation: Truncation = _TURING_SUMS
    is_measured: bool = False  # the prices were fitted on it, and they say what it sustains
    sustained: Sustained = _sustained(0.92, 1)
    has_bfloat16: bool = True  # on its tensor cores
    starts_early: bool = False  # a kernel may start while the one ahead in its stream still runs
    reserved_shared_bytes: int = 1024  # of an SM's shared memory, for each resident block
    # The schedules that redo what packing harms, in a real product and in a complex one.
    repairs: tuple[str, str] = ("AMPERE_16_8_8 cta=64x64x16 warp=32x32x16",) * 2
    small_repairs: tuple[str, str] | None = None  # and others, for a product whose tiles would leave half the SMs idle
    residues: str = "AMPERE_16_16_32 cta=128x128x64 warp=64x64x64"  # the schedule of their products

    @property
    def has_slow_float64(self) -> bool:
        """As GeForce and workstation cards do, with a small fraction of their float32 rate."""
        return self.float64_rate < 32


_AMPERE = ("volta", "turing", "ampere")
_CORES = ("NO_MMA cta=4x4x1 warp=4x4x1",) * 2
_HOPPER_DIRECT = (
    "HOPPER_64_128_16 cta=128x128x32 warp=64x128x32 route=direct",
    "HOPPER_64_64_16 cta=128x64x32 warp=64x64x32 route=direct",
)
_HOPPER_SMALL_DIRECT = (_HOPPER_DIRECT[1],) * 2
_HOPPER_RESIDUES = "HOPPER_64_256_32 cta=128x256x128 warp=64x256x128 cluster=2x1"
_EARLY = Chip((), 64, 0, has_bfloat16=False, reserved_shared_bytes=0, repairs=_CORES)
_B200 = Chip(
    _AMPERE,
    float32_rate=128,
    half_rate=1024,
    tf32_rate=512,
    float64_rate=64,
    int8_rate=2048,
    tcgen05_rate=4096,
    truncation=_HOPPER_SUMS,
    sustained=_sustained(0.9, 1, complex64=0.96),
    starts_early=True,
)

# An unknown model gets its architecture's slowest tensor cores and its fastest float64, which both favour torch.
# An architecture that is not listed is like the one before it.
CHIPS = {
    0: _EARLY,
    70: _EARLY._replace(
        generations=_AMPERE[:1],
        half_rate=512,
        float64_rate=32,
        truncation=_VOLTA_SUMS,
        sustained=_sustained(0.83, 0.68),
    ),
    75: _EARLY._replace(generations=_AMPERE[:2], half_rate=64),  # a GTX 16 runs mma.sync without tensor cores
    80: Chip(_AMPERE, 64, 1024, 512, 0, 64, 2048, sustained=_sustained(0.98, 0.83, complex64=0.99)),
    86: Chip(_AMPERE, 128, 256, 128, 0, 2, 512, sustained=_sustained(0.7, 1)),
    90: Chip(
        (*_AMPERE, "hopper"),
        128,
        340,
        256,
        512,
        128,
        1024,
        truncation=_HOPPER_SUMS,
        sustained=_sustained(0.81, 1),
        starts_early=True,
        repairs=_HOPPER_DIRECT,
        small_repairs=_HOPPER_SMALL_DIRECT,
        residues=_HOPPER_RESIDUES,
    ),
    100: _B200,
    103: _B200._replace(float64_rate=2, int8_rate=256),
    120: Chip(
        _AMPERE, 128, 256, 128, 0, 2, 512, truncation=_HOPPER_SUMS, sustained=_sustained(0.7, 1), starts_early=True
    ),
}

_GEFORCE = r"RTX [2-5]0[5-9]0"  # these sum in float32 at half their tensor cores' rate
_PROFESSIONAL = r"\b(A2|A10|A16|A40|GB10)\b|RTX ?(A\d+|\d+\w*( SFF)? Ada|PRO)"
_H100 = CHIPS[90]._replace(half_rate=1350, tf32_rate=1100, wgmma_rate=2048, int8_rate=4096, is_measured=True)


def _professional(arch: int, sustained: Sustained) -> Chip:
    return CHIPS[arch]._replace(half_rate=512, tf32_rate=256, int8_rate=1024, sustained=sustained)


# The models that differ from that, each by a pattern in its name. A rate is the published dense peak, over the SMs and
# the boost clock. mma.sync's are fitted on Hopper, and assumed on a GTX 16, sm_100 and sm_103, for lack of one.
_MODELS = {
    75: {
        _GEFORCE: CHIPS[75]._replace(half_rate=256, sustained=_sustained(0.92, 0.97)),
        r"\bT4G?\b": CHIPS[75]._replace(half_rate=512, sustained=_sustained(0.54, 0.65)),
        "Quadro RTX|TITAN RTX": CHIPS[75]._replace(half_rate=512),
    },
    86: {
        _GEFORCE: CHIPS[86]._replace(int8_rate=1024),
        r"\bL4\b": _professional(86, _sustained(0.51, 0.57)),
        "L40S": _professional(86, _sustained(0.51, 0.72)),
        _PROFESSIONAL: _professional(86, _sustained(0.62, 0.78)),
    },
    90: {
        "H100|H200|H20Z": _H100,
        "H800": _H100._replace(float64_rate=2),
        r"H20\b": CHIPS[90]._replace(float64_rate=2),
    },
    120: {
        _GEFORCE: CHIPS[120]._replace(int8_rate=1024, sustained=_sustained(0.66, 1, complex64=0.36)),
        _PROFESSIONAL: _professional(120, _sustained(0.61, 0.63)),
    },
}


def chip_of(arch: int, name: str) -> Chip:
    listed = max(x for x in CHIPS if x <= arch)
    return next((chip for pattern, chip in _MODELS.get(listed, {}).items() if re.search(pattern, name)), CHIPS[listed])
