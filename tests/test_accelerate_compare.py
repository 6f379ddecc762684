"""compare=True: what it measures, and that the program cannot tell."""

import math

import pytest
import torch
from accelerating import python_calls
from against_torch import C32, C64, randn, seeded  # noqa: F401

from torch_mma import accelerate
from torch_mma.operations import comparison

F32 = torch.float32

# Each takes a batch of addends and two of operands, which it may overwrite.
CALLS = {
    "mm": lambda c, a, b: a[0].mH @ b[0],
    "mm.out": lambda c, a, b: torch.mm(a[0], b[0], out=c[0].T),
    "mm.out, empty": lambda c, a, b: torch.mm(a[0], b[0], out=c.new_empty(0)),
    "bmm": lambda c, a, b: a @ b.conj(),
    "bmm.out": lambda c, a, b: torch.bmm(a, b, out=c),
    "addmm": lambda c, a, b: torch.addmm(c[0, 0], a[0], b[0], beta=2, alpha=-1),
    "addmm_": lambda c, a, b: c[1].addmm_(a[0], b[0], beta=0.5),
    "addmm.out over its addend": lambda c, a, b: torch.addmm(c[0], a[0], b[0], out=c[0]),
    "baddbmm_": lambda c, a, b: c.baddbmm_(a, b, alpha=2),
    "baddbmm.out": lambda c, a, b: torch.baddbmm(a, a, b, out=c),
    "einsum": lambda c, a, b: torch.einsum("bij,bkj->bki", a, b),
    "tensordot": lambda c, a, b: torch.tensordot(a, b, ([0, 2], [0, 1])),
}


@pytest.fixture
def measured(monkeypatch):
    """The overloads that are measured."""
    names, measure = [], comparison._measure
    monkeypatch.setattr(comparison, "_measure", lambda *x: names.append(x[1].overload) or measure(*x))
    return names


def check_that_nothing_changes(call, device):
    def run(compare):
        torch.manual_seed(0)
        operands = [torch.randn(2, 4, 4, dtype=C64, device=device) for _ in "cab"]
        with accelerate(always=True, compare=compare) as report:
            results = [CALLS[call](*operands) for _ in range(2)]
        versions = [x._version for x in operands]
        return report, versions, [*results, *operands, torch.rand(4), torch.rand(4, device=device)]

    (plain, plain_versions, expected), (report, versions, found) = run(False), run(True)
    assert all(map(torch.equal, found, expected)) and versions == plain_versions
    assert report.operations == plain.operations and report.taken == 2
    assert [x.calls for x in report._compared()] == [2]
    assert report.seconds > 0 and report.torch_seconds > 0 and report.largest_difference < 1e-6
    assert plain.seconds is plain.torch_seconds is plain.largest_difference is None


@pytest.mark.parametrize("call", CALLS)
def test_each_form_is_measured_once_and_changes_nothing(target, measured, call):
    check_that_nothing_changes(call, target.device)
    assert measured == [call.replace(",", "").split()[0]]


@pytest.mark.parametrize("call", CALLS)
def test_it_works_without_kernels(call):
    check_that_nothing_changes(call, "cpu")


def test_a_training_step_keeps_its_gradients_and_its_dropout(target):
    def step(compare):
        torch.manual_seed(0)
        layers = torch.nn.Linear(8, 8), torch.nn.Dropout(), torch.nn.Linear(8, 4)
        model = torch.nn.Sequential(*layers).to(target.device)
        with accelerate(always=True, compare=compare) as report:
            model(torch.randn(4, 8, device=target.device)).square().sum().backward()
        return report, [x.grad for x in model.parameters()]

    (_, expected), (report, found) = step(False), step(True)
    assert all(map(torch.equal, found, expected))
    assert sum(x.calls for x in report._compared()) == report.taken == 5


def test_the_pairs_of_a_longer_einsum_are_compared(target, measured):
    a = randn(4, 4, device=target.device)
    with accelerate(always=True, compare=True) as report, torch.inference_mode():
        torch.einsum("ij,jk,kl->il", a, a, a)
    assert set(measured) == {"einsum"} and sum(x.calls for x in report._compared()) == report.taken == 2


def test_the_difference_is_that_of_the_precision_that_was_asked(target):
    a = randn(128, 128, dtype=F32, device=target.device)
    expected = a @ a.flip(0)
    with accelerate(always=True, compare=True, precision="medium") as report:
        found = a @ a.flip(0)
    difference = ((found - expected).abs().max() / expected.abs().max()).item()
    assert report.largest_difference == pytest.approx(difference) and difference > 1e-5


@pytest.mark.parametrize(
    "ours, torchs, difference",
    [
        ([1, 4.5, math.nan, math.inf], [1, 4, math.nan, math.inf], 0.125),
        ([1, math.nan], [1, 2], math.inf),
        ([1, 2], [1, math.inf], math.inf),
        ([0, 0], [0, 0], 0),
        ([], [], 0),
    ],
)
def test_a_difference_passes_over_what_both_sides_lose(ours, torchs, difference):
    assert comparison._difference(torch.tensor(ours, dtype=F32), torch.tensor(torchs, dtype=F32)) == difference


def test_a_cholesky_that_fails_on_both_sides_makes_no_difference(target):
    a = torch.eye(6, device=target.device).repeat(2, 1, 1) + 0.5
    a[1, 2, 2] = -1
    with accelerate(always=True, compare=True) as report:
        assert torch.linalg.cholesky_ex(a).info.tolist() == [0, 3]
    assert report.operations["cholesky"].taken == 1 and report.largest_difference < 1e-6


def test_a_problem_is_its_metadata_and_the_times_add_up_over_its_calls(measured, monkeypatch):
    monkeypatch.setattr(comparison, "_elapsed", lambda *_: 1e-4 if comparison.scope.current().name == "TRIAL" else 3e-4)
    a = torch.ones(4, 4)
    with accelerate(always=True, compare=True) as report:
        for alpha in 2, 3.5, 4:
            torch.addmm(a, a, a.clone(), alpha=alpha)
        torch.addmm(a, a.T, a)
        with accelerate(always=True, precision="high") as inner:
            torch.addmm(a, a, a)
        a[:2] @ a
    assert len(measured) == 4 and inner.seconds is None
    assert (report.seconds, report.torch_seconds) == pytest.approx((6e-4, 18e-4))
    assert [" ".join(line.split()) for line in str(report).split("\n\n")[2].splitlines()] == [
        "measured calls ours torch ratio difference",
        "product 6 600 us 1.8 ms 3.00x 0.0e+00",
        "float32 1 x (4, 4, 4) 5 500 us 1.5 ms 3.00x 0.0e+00",
        "float32 1 x (2, 4, 4) 1 100 us 300 us 3.00x 0.0e+00",
    ]


def test_calls_that_are_left_or_that_torch_refuses_are_not_compared(target, measured):
    a, half = randn(4, 4, device=target.device), randn(4, 4, dtype=C32, device=target.device)
    with accelerate(compare=True) as report:
        a @ a, half @ half
        assert python_calls(lambda: a @ a) == []
    assert measured == [] and (report.seconds, report.largest_difference) == (0, 0)
    assert "Nothing was compared.\nNot compared: 1 of the calls taken" in str(report)


def test_the_program_goes_on_if_the_scratch_memory_does_not_fit(target, measured, monkeypatch):
    def refuse(x):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(comparison, "_copy_alike", refuse)
    a, c = torch.ones(4, 4, device=target.device), torch.zeros(4, 4, device=target.device)
    with accelerate(always=True, compare=True) as report:
        c.addmm_(a, a).addmm_(a, a)
    assert (c == 8).all() and (report.taken, report.seconds, len(measured)) == (2, 0, 1)


@pytest.mark.gpu
def test_nothing_is_compared_in_a_graph_capture(measured):
    a = torch.ones(64, 64, device="cuda")
    with accelerate(always=True):
        a @ a
    graph = torch.cuda.CUDAGraph()
    with accelerate(always=True, compare=True) as report, torch.cuda.graph(graph):
        result = a @ a
    a.fill_(2)
    graph.replay()
    assert (result == 256).all() and (report.taken, measured) == (1, [])
