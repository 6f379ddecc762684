"""An `out` that lies among its operands, in one matrix."""

import random

import pytest
import torch
from accelerating import python_calls
from against_torch import C64, assert_near, exact, randn, seeded  # noqa: F401

import torch_mma
from torch_mma._torch.memory import may_overlap


def bytes_of(x):
    addresses = {x.data_ptr()}
    for size, stride in zip(x.shape, x.stride()):
        addresses = {address + i * stride * x.element_size() for address in addresses for i in range(size)}
    return {address + i for address in addresses for i in range(x.element_size())}


def random_block(whole, rng):
    for dim, size in enumerate(whole.shape):
        start = rng.randrange(size)
        whole = whole.narrow(dim, start, rng.randint(1, size - start))
    block = whole.permute(rng.sample(range(whole.dim()), whole.dim()))
    return block[0] if rng.random() < 0.2 else block


def random_view(memory, rng):
    rank = rng.randint(0, 3)
    sizes = [rng.choice([0, 1, 2, 3, 5, 70] if dim == 0 else [1, 2, 3, 5]) for dim in range(rank)]
    strides = [rng.randint(0, 12) for _ in range(rank)]
    typed = memory.view(rng.choice([torch.uint8, torch.float16, torch.float32, C64]))
    return typed.as_strided(sizes, strides, rng.randrange(24))


def test_blocks_of_one_tensor_are_judged_exactly():
    rng, answers = random.Random(0), set()
    for _ in range(1500):
        sizes = [rng.randint(1, 7) for _ in range(rng.randint(2, 4))]
        padded = torch.empty([size + rng.randint(0, 2) for size in sizes], dtype=torch.float16)
        whole = padded[tuple(slice(0, size, rng.choice([1, 1, 2])) for size in sizes)]
        x, y = random_block(whole, rng), random_block(whole, rng)
        answers.add(answer := may_overlap(x, y))
        assert answer == bool(bytes_of(x) & bytes_of(y))
    assert answers == {False, True}


def test_no_overlap_of_any_views_is_missed():
    rng, memory = random.Random(0), torch.empty(8192, dtype=torch.uint8)
    pairs = [(random_view(memory, rng), random_view(memory, rng)) for _ in range(3000)]
    overlapping = [(x, y) for x, y in pairs if bytes_of(x) & bytes_of(y)]
    assert len(overlapping) > 300 and all(may_overlap(x, y) for x, y in overlapping)


def test_large_blocks_are_judged_exactly_too():
    m = torch.empty(300, 1000, 1000, dtype=torch.uint8)
    assert not may_overlap(m[:, 500:, 500:], m[:, 500:, :500]) and may_overlap(m[:, 500:, 500:], m[299, 999:, :501])
    assert not may_overlap(m[:, ::2], m[:, 1::2]) and not may_overlap(m[..., ::2], m[..., 1::2].mT)


def update(addmm, m, h):
    """A step of a blocked LU factorization."""
    addmm(m[..., h:, h:], m[..., h:, :h], m[..., :h, h:], alpha=-1, out=m[..., h:, h:])


def torchs_addmm(*operands, **keywords):
    (torch.addmm if operands[0].dim() == 2 else torch.baddbmm)(*operands, **keywords)


def updated(m, h):
    expected = exact(m).clone()
    expected[..., h:, h:] -= expected[..., h:, :h] @ expected[..., :h, h:]
    return expected


def copies(function):
    with torch.autograd.profiler.profile() as profile:
        function()
    return sum(event.name == "aten::copy_" for event in profile.function_events)


LAYOUTS = {"rows": lambda x: x[0], "columns": lambda x: x[0].mT, "batch": lambda x: x}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_block_is_updated_in_place_from_its_neighbours(target, layout):
    m = LAYOUTS[layout](randn(2, 75, 75, device=target.device))
    expected = updated(m, 9)
    assert copies(lambda: update(torch_mma.addmm, m, 9)) == 0
    assert_near(m, expected)
    assert not any("_torch/memory" in file for file in python_calls(lambda: update(torch_mma.addmm, m, 9)))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_accelerate_takes_such_an_update(target, layout):
    m = LAYOUTS[layout](randn(2, 75, 75, device=target.device))
    expected = updated(m, 9)
    with torch_mma.accelerate(always=True) as report:
        assert copies(lambda: update(torchs_addmm, m, 9)) == 0
    assert (report.taken, report.left) == (1, 0)
    assert_near(m, expected)


def test_a_hand_off_makes_such_an_update_in_place(device):
    m = randn(200, 200, dtype=torch.float64, device=device)
    expected = updated(m, 100)
    assert copies(lambda: update(torch_mma.addmm, m, 100)) == 0
    assert_near(m, expected)


def test_the_same_blocks_at_another_distance_are_judged_anew(target):
    m, b = randn(40, 120, device=target.device), randn(40, 40, device=target.device)
    for start in 40, 39, 41, 1:
        expected = exact(m[:, :40]) @ exact(b)
        call = lambda: torch_mma.matmul(m[:, :40], b, out=m[:, start : start + 40])  # noqa: B023, E731
        assert (copies(call) > 0) == (start < 40)
        assert_near(m[:, start : start + 40], expected)
