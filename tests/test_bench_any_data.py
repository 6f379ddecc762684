"""The benchmarks of any data under accelerate(), at tiny sizes on the CPU."""

import math
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import torch_mma
from bench import any_data, checks, matrices, wall_clock
from bench.problem import Product
from bench.report import line

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def tiny(monkeypatch):
    """Products keep their names and floors, but no operand has a side above 48."""
    operands = Product.operands

    def cut(product, device):
        sides = {name: min(getattr(product, name), 48) for name in "mnk"}
        return operands(replace(product, **sides, batch=min(product.batch, 2)), device)

    monkeypatch.setattr(Product, "operands", cut)
    monkeypatch.setattr(wall_clock, "MOST_CALLS", 2)
    torch.manual_seed(0)


@pytest.fixture
def take(monkeypatch):
    """A function after which accelerate() takes every product, and changes its result by the function given."""

    def take(change):
        class Changing(torch.overrides.TorchFunctionMode):
            def __enter__(self):
                super().__enter__()
                return SimpleNamespace(taken=1)

            def __torch_function__(self, function, types, arguments, keywords=None):
                return change(function(*arguments))

        monkeypatch.setattr(torch_mma, "accelerate", lambda dtypes: Changing())

    return take


def test_every_row_is_checked_timed_and_has_a_bar(take):
    take(lambda result: result)
    rows = [case.run(CPU) for case in any_data.cases()]
    assert [row.bars[0].value for row in rows] == [
        *[2, 2, 2, 2],
        *[0.8, 1, 0.8, 1, 1, 0.8, 1],
        *[0.7, 0.7, 0.7, 0.7],
        *[1.5, 1.3, 0.8, 1.5, 1.3, 0.85, 1.5, 1.3, 0.85],
    ]
    for row in rows:
        assert row.figures["ratio"] > 0 and row.figures["allowance"] < 1 and row.goals and not row.notes


def test_a_product_that_is_left_to_torch_meets_a_floor_but_no_higher_bar():
    graded, ladder = (next(x for x in any_data.cases() if word in x.name).run(CPU) for word in ("graded", "ladder"))
    assert graded.bars == () and "left to torch" in line(graded)
    assert ladder.bars[0].value == 1.5


@pytest.mark.parametrize("kind", ["float32", "complex64", "float64", "complex128"])
def test_one_wrong_element_is_seen_beside_rows_of_nan(take, kind):
    product = Product(kind, 40, 40, 40)
    spoiled = torch.zeros(40, 40)
    spoiled[1, 2] = 1e4 * torch.finfo(product.dtype).eps
    take(lambda result: result + spoiled)
    row = any_data.run(product, any_data.shaped(matrices.nan_padded, matrices.gaussian, is_finite=False), CPU)
    assert row.verdict == "WRONG" and "times its bound" in line(row)


@pytest.mark.parametrize("stand_in", [math.nan, -math.inf, 1e38])
def test_an_infinity_must_be_torchs(take, stand_in):
    take(lambda result: result.masked_fill(result.isposinf(), stand_in))
    data = any_data.shaped(matrices.one_inf, matrices.gaussian, is_finite=False)
    row = any_data.run(Product("float32", 40, 40, 40), data, CPU)
    assert row.verdict == "WRONG" and "are not torch's" in line(row)


def test_a_complex_result_need_only_be_non_finite_where_torchs_is():
    expected = torch.tensor([1, complex(math.inf, 0)])
    assert checks.has_pattern_of(torch.tensor([1, complex(math.nan, math.inf)]), expected)
    assert not checks.has_pattern_of(torch.tensor([1, 1j]), expected)
