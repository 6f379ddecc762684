"""The GPUs that were never measured: their rates, and what is left to torch on them."""

import itertools
import math
import types
from dataclasses import replace

import pytest
import torch
from accelerating import estimates_favour_us, reasons
from against_torch import fp32_precision

import torch_mma
from bench import gpus
from bench.problem import Product
from torch_mma import MacroType, MmaBuilder
from torch_mma.operations.product import matrices
from torch_mma.runtime import device
from torch_mma.runtime.abi import Outcome
from torch_mma.schedule.gemm import cublas
from torch_mma.schedule.gemm.planner import plan_product
from torch_mma.schedule.gpu import KIB, TYPICAL_GPUS, Gpu

F16, F32, C64 = torch.float16, torch.float32, torch.complex64


def gpu_named(arch, name):
    return replace(Gpu.named(f"sm_{arch}"), name=name)


def is_taken(gpu, dtype, precision="highest", has_tf32=False, side=16384):
    """By accelerate."""
    call = Product(str(dtype).removeprefix("torch."), side, side, side, precision=precision).call()
    return estimates_favour_us(call._replace(has_tf32=has_tf32), gpu)


@pytest.mark.parametrize(
    "arch, name, sms, gigahertz, half_teraflops, int8_teraops",
    [
        (75, "Tesla T4", 40, 1.59, 65, 0),
        (75, "NVIDIA GeForce RTX 2080 Ti", 68, 1.545, 54, 0),
        (75, "Quadro RTX 5000", 48, 1.815, 89, 0),
        (80, "NVIDIA A100-SXM4-80GB", 108, 1.41, 312, 624),
        (86, "NVIDIA GeForce RTX 3090", 82, 1.695, 71, 284),
        (86, "NVIDIA A40", 84, 1.74, 150, 299),
        (86, "NVIDIA A10", 72, 1.695, 125, 250),
        (86, "NVIDIA A10G", 80, 1.71, 70, 140),
        (86, "NVIDIA RTX A6000", 84, 1.8, 155, 310),
        (89, "NVIDIA L4", 58, 2.04, 121, 242),
        (89, "NVIDIA L40", 142, 2.49, 181, 362),
        (89, "NVIDIA L40S", 142, 2.52, 362, 733),
        (89, "NVIDIA RTX 6000 Ada Generation", 142, 2.505, 364, 728),
        (89, "NVIDIA RTX 4000 SFF Ada Generation", 48, 1.56, 77, 153),
        (90, "NVIDIA H20", 78, 1.83, 148, 296),
        (90, "NVIDIA H100 80GB HBM3", 132, 1.83, 989, 1979),
        (90, "NVIDIA H200", 132, 1.83, 989, 1979),
        (90, "NVIDIA H20Z", 132, 1.83, 989, 1979),
        (90, "NVIDIA GH200 480GB", 132, 1.83, 989, 1979),
        (120, "NVIDIA GeForce RTX 5090", 170, 2.41, 210, 838),
    ],
)
def test_a_models_rates_give_its_published_peaks(arch, name, sms, gigahertz, half_teraflops, int8_teraops):
    chip, scale = gpu_named(arch, name).chip, 2 * sms * gigahertz / 1000
    assert (chip.wgmma_rate or chip.half_rate) * scale == pytest.approx(half_teraflops, rel=0.02)
    assert chip.int8_rate * scale == pytest.approx(int8_teraops, rel=0.02)
    assert chip.is_measured == (half_teraflops == 989)


@pytest.mark.parametrize(
    "name, kind, teraflops",
    [
        ("A100", "float32", 19.2),
        ("A100", "complex64", 19.2),
        ("B200", "float32", 66.2),
        ("B200", "complex64", 71.6),
        ("H20", "float32", 32.0),
        ("T4", "float32", 4.4),
        ("L4", "float32", 15.4),
        ("L40S", "float32", 46.9),
        ("RTX A6000", "float32", 23.9),
        ("RTX PRO 6000", "float32", 77.2),
        ("RTX 2080", "float32", 9.2),
        ("RTX 3090", "float32", 24.8),
        ("RTX 4090", "float32", 56.0),
        ("RTX 5080", "complex64", 20.0),
        ("RTX 5090", "float32", 69.2),
    ],
)
def test_torchs_estimate_gives_its_published_speed(name, kind, teraflops):
    """docs/gpus.md has the sources."""
    flops = (8 if kind == "complex64" else 2) * 8192**3
    seconds = cublas.call_seconds(Product(kind, 8192, 8192, 8192).call(), gpus.GPUS[name])
    assert flops / seconds / 1e12 == pytest.approx(teraflops, rel=0.05)


@pytest.mark.parametrize("name", ["RTX 3090", "RTX 4090", "RTX 5080", "RTX 5090"])
@pytest.mark.parametrize("side", [4096, 8192])
def test_geforce_cards_take_large_complex64_products_by_residues(name, side):
    call = Product("complex64", side, side, side).call()._replace(from_catalogue=True)
    assert is_taken(gpus.GPUS[name], C64, side=side) and plan_product(call, gpus.GPUS[name]).options.macro._is_int8


@pytest.mark.parametrize(
    "name, kind, sizes, expected",
    [
        ("H100", "float64", (2048, 2048, 49152), False),  # it would gain a quarter, or lose as much
        ("H100", "float64", (4096, 4096, 4096), True),
        ("RTX 4090", "float64", (256, 256, 49152), False),  # its 16 tiles would leave most SMs idle
        ("RTX 4090", "float64", (512, 512, 49152), True),
    ],
)
def test_64_bit_products_are_left_if_uneven_data_would_lose_more_than_even_data_gains(name, kind, sizes, expected):
    assert estimates_favour_us(Product(kind, *sizes).call(), gpus.GPUS[name]) == expected


def test_the_manuals_table_is_what_the_estimates_give():
    assert gpus.table() in gpus.PAGE.read_text(encoding="utf-8"), "run `python -m bench.gpus --write`"


@pytest.mark.skipif(torch.__version__ < "2.15", reason="this torch has no bfx9")
@pytest.mark.parametrize("target, is_left", [(100, True), (90, False)], indirect=["target"])
def test_float32_is_left_where_torch_emulates_it(target, is_left):
    x = torch.ones(4, 4, device=target.device)

    def outcomes(x):
        with torch_mma.accelerate() as report:
            x @ x
        return set(reasons(report))

    assert outcomes(x) == {Outcome.SMALL}
    with fp32_precision("bfx9"):
        assert outcomes(x) == {Outcome.SLOWER if is_left else Outcome.SMALL}
        assert outcomes(x.to(C64)) == {Outcome.SMALL}
    assert outcomes(x) == {Outcome.SMALL}


def test_a_gb10_has_a_workstation_cards_rates():
    assert Gpu.named("sm_121").chip == gpu_named(120, "NVIDIA RTX PRO 6000 Blackwell").chip != Gpu.named("sm_120").chip


@pytest.mark.parametrize("arch", TYPICAL_GPUS)
def test_an_unknown_model_is_never_offered_more_than_a_typical_one(arch):
    typical = TYPICAL_GPUS[arch]
    unknown = replace(typical, name="NVIDIA Graphics Device")
    assert not unknown.chip.is_measured
    for dtype, side in itertools.product((F32, C64, torch.float64, torch.complex128), (512, 2048, 16384)):
        for controls in ("highest", False), ("high", False), ("high", True):
            assert is_taken(unknown, dtype, *controls, side) <= is_taken(typical, dtype, *controls, side)


@pytest.mark.parametrize(
    "arch, name, is_float32_taken, is_complex64_taken",
    [
        (75, "NVIDIA GeForce GTX 1660 SUPER", False, False),
        (75, "NVIDIA T1000", False, False),
        (75, "NVIDIA GeForce RTX 2060", False, False),
        (75, "Tesla T4", True, True),
        (80, "NVIDIA A100 80GB PCIe", True, True),
        (86, "NVIDIA A40", True, True),
        (86, "NVIDIA RTX A6000", True, True),
        (89, "NVIDIA L40S", True, True),
        (90, "NVIDIA H20", True, True),
        (100, "NVIDIA B200", True, True),
    ],
)
def test_what_accelerate_takes_at_full_precision(arch, name, is_float32_taken, is_complex64_taken):
    gpu = gpu_named(arch, name)
    assert (is_taken(gpu, F32), is_taken(gpu, C64)) == (is_float32_taken, is_complex64_taken)
    for kind in ["float32"] * is_float32_taken + ["complex64"] * is_complex64_taken:
        assert (
            plan_product(Product(kind, 16384, 16384, 16384).call()._replace(from_catalogue=True), gpu).backend
            != "torch"
        )


def test_without_tensor_cores_accelerate_takes_nothing_at_any_precision():
    gpu = gpu_named(75, "NVIDIA GeForce GTX 1650")
    assert not any(is_taken(gpu, dtype, precision) for dtype in (F32, C64) for precision in ("high", "medium"))


@pytest.mark.parametrize("arch", ["sm_100", "sm_103"])
def test_torch_gets_what_the_newer_tensor_cores_multiply(arch):
    def is_torchs(dtype, **controls):
        x = torch.empty(4096, 4096, dtype=dtype, device="meta")
        plan = torch_mma.explain(x, x, arch=arch, **controls)
        assert plan.backend != "torch" or "newer tensor cores" in plan.reason
        return plan.backend == "torch"

    assert is_torchs(F16) and is_torchs(torch.bfloat16)
    assert not is_torchs(F16, out_dtype=F32) and not is_torchs(torch.complex32)
    assert not is_torchs(F16, options=MmaBuilder(MacroType.AMPERE_16_8_16).build())
    assert not is_torchs(F32) and not is_torchs(F32, precision="high")
    with fp32_precision("tf32"):
        assert is_torchs(F32) and not is_torchs(F32, precision="highest") and not is_torchs(C64)
    assert not any(is_taken(Gpu.named(arch), dtype, "high", True) for dtype in (F32, C64))


@pytest.mark.parametrize("arch, shared_bytes, blocks", [(70, 48 * KIB, 2), (75, 32 * KIB, 2), (86, 50 * KIB, 1)])
def test_shared_memory_is_reserved_only_from_sm_80(arch, shared_bytes, blocks):
    gpu = Gpu.named(f"sm_{arch}")
    assert gpu.resident_blocks(128, 64, shared_bytes) == blocks and gpu.resident_blocks(128, 64, 0) == 8


def test_a_gpu_that_reports_no_memory_clock_plans(monkeypatch):
    thor = types.SimpleNamespace(
        **dict(name="NVIDIA Thor", major=11, minor=0, multi_processor_count=20, clock_rate=1049000),
        **dict(shared_memory_per_block_optin=227 * KIB, max_threads_per_multi_processor=1536, L2_cache_size=2**25),
        **dict(memory_clock_rate=0, memory_bus_width=0),
    )
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: thor)
    gpu = device._whole_gpu(0)
    assert plan_product(Product("complex64", 1024, 1024, 1024).call(), gpu).options.macro.is_ampere
    assert math.isfinite(matrices.floor(F32, gpu).numbers)
