"""The solves and Cholesky against aten itself: torch's own samples and error inputs, and its derivatives."""

import subprocess
import sys
import warnings
from pkgutil import resolve_name

import pytest
import torch
from against_torch import seeded  # noqa: F401
from solving import C128, F64, gaussian, well_conditioned
from torch.utils._pytree import tree_leaves, tree_map

from torch_mma import accelerate

OPERATIONS = {
    "linalg.solve_triangular": "solve_triangular",
    "cholesky_solve": "solve_triangular",
    "cholesky_inverse": "solve_triangular",
    "linalg.lu_solve": "solve_triangular",
    "linalg.solve": "solve_triangular",
    "linalg.inv": "solve_triangular",
    "linalg.cholesky": "cholesky",
    "linalg.cholesky_ex": "cholesky",
    **({"cholesky": "cholesky"} if hasattr(torch.ops.aten, "cholesky") else {}),
}
# Importing torch's test suite freezes its global flags, so another process does. It needs only a name of expecttest's.
SAVE_SAMPLES = f"""
import sys, types, unittest, torch
sys.modules["expecttest"] = types.SimpleNamespace(TestCase=unittest.TestCase)
from torch.testing._internal.common_methods_invocations import op_db
saved = dict.fromkeys({list(OPERATIONS)}, ())
for op in op_db:
    if op.name in saved and not op.variant_test_name:
        samples = [x for dtype in (torch.float64, torch.complex64) for x in op.sample_inputs("cpu", dtype)]
        samples += [x.sample_input for x in op.error_inputs("cpu")] if op.error_inputs_func else []
        saved[op.name] = [((x.input, *x.args), x.kwargs) for x in samples]
torch.save(saved, sys.argv[1])
"""


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    path = tmp_path_factory.mktemp("opinfo") / "samples.pt"
    subprocess.run([sys.executable, "-c", SAVE_SAMPLES, path], check=True)
    return path


def observe(call):
    """The results or the error, and all else that a program could notice."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.filterwarnings("ignore", "torch.cholesky is deprecated")  # it is given once in a process
        try:
            results = tree_leaves(tuple(x) if isinstance(x := call(), tuple) else x)
        except (RuntimeError, IndexError) as error:
            return [], (type(error), str(error))
    traits = [(x.dtype, x.shape, x.is_conj(), [s for s, size in zip(x.stride(), x.shape) if size > 1]) for x in results]
    return results, (traits, [str(warning.message) for warning in caught])


def assert_as_aten(call):
    """Returns the results, and the report."""
    expected, expected_traits = observe(call)
    with accelerate(always=True) as report:
        results, traits = observe(call)
    assert traits == expected_traits
    for x, y in zip(results, expected):
        assert (x - y).abs().sum() <= 1e-3 * y.abs().sum()
    return results, report


@pytest.mark.parametrize("name", OPERATIONS)
def test_torchs_own_samples_and_error_inputs(target, samples, name):
    function, loaded = resolve_name(f"torch.{name}"), torch.load(samples, map_location=target.device)[name]
    assert loaded
    for tensors, keywords in loaded[:: 1 + len(loaded) // 150]:
        results, report = assert_as_aten(lambda: function(*tensors, **keywords))  # noqa: B023
        is_served = bool(results) and results[0].numel() > 0
        assert report.operations[OPERATIONS[name]].taken == is_served

        def with_out():
            outs = tree_map(lambda x: x.new_empty(0), results)  # noqa: B023
            return function(*tensors, **keywords, out=tuple(outs) if len(outs) > 1 else outs[0])  # noqa: B023

        if is_served:
            assert assert_as_aten(with_out)[1].operations[OPERATIONS[name]].taken == 1


@pytest.mark.parametrize("dtype", [F64, C128])
@pytest.mark.parametrize("left", [True, False])
def test_a_solve_from_either_side_has_atens_lazy_bit(target, dtype, left):
    a, b = well_conditioned(4, dtype, target.device), gaussian(4, 4, dtype=dtype, device=target.device)
    lu, pivots = torch.linalg.lu_factor(a)
    assert_as_aten(lambda: torch.linalg.solve(a, b, left=left))
    assert_as_aten(lambda: torch.linalg.lu_solve(lu, pivots, b, left=left))
    assert_as_aten(lambda: torch.linalg.lu_solve(lu, pivots, b, left=left, out=torch.empty_like(b).mT))


BAD_CALLS = {
    "not square": lambda a, b: torch.linalg.cholesky(b),
    "a vector": lambda a, b: torch.linalg.cholesky(a[0, 0]),
    "half": lambda a, b: torch.linalg.cholesky(a.half()),
    "sizes": lambda a, b: torch.linalg.solve_triangular(a, b.mT, upper=True),
    "batches": lambda a, b: torch.linalg.solve_triangular(a, b[:2], upper=True),
    "dtypes": lambda a, b: torch.cholesky_solve(b.float(), a),
    "pivots": lambda a, b: torch.linalg.lu_solve(a, torch.ones(3, 4, dtype=torch.int64, device=a.device), b),
    "too few pivots": lambda a, b: torch.linalg.lu_solve(a, torch.ones(3, 3, dtype=torch.int32, device=a.device), b),
    "out's dtype": lambda a, b: torch.linalg.cholesky(a, out=a.long()),
    "out's shape": lambda a, b: torch.linalg.solve_triangular(a, b, upper=True, out=a.clone()),
    "singular": lambda a, b: torch.linalg.inv(0 * a),
}


@pytest.mark.parametrize("name", BAD_CALLS)
def test_aten_refuses_or_warns_in_its_own_words(target, name):
    a, b = well_conditioned(4, F64, target.device, (3,)), gaussian(3, 4, 2, dtype=F64, device=target.device)
    results, traits = observe(lambda: BAD_CALLS[name](a, b))
    assert not results or traits[1]
    assert_as_aten(lambda: BAD_CALLS[name](a, b))


FUNCTIONS = {
    "solve_triangular": lambda a, b: torch.linalg.solve_triangular(a, b, upper=True),
    "cholesky": lambda a, b: torch.linalg.cholesky(a + a.mH) @ b,
    "cholesky_solve": lambda a, b: torch.cholesky_solve(b, a.tril()),
    "cholesky_inverse": lambda a, b: torch.cholesky_inverse(a.tril()) @ b,
    "solve": torch.linalg.solve,
}


@pytest.mark.parametrize("dtype", [F64, C128])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_gradients(target, name, dtype):
    a = well_conditioned(3, dtype, target.device, (2,)) + torch.eye(3, device=target.device)
    inputs = a.requires_grad_(), gaussian(3, 2, dtype=dtype, device=target.device).requires_grad_()
    has_tangents = name != "cholesky_inverse"  # torch 2.11's own formula for them is wrong
    with accelerate(always=True, operations=["solve_triangular", "cholesky"]) as report:
        assert torch.autograd.gradcheck(FUNCTIONS[name], inputs, check_forward_ad=has_tangents, fast_mode=True)
        assert torch.autograd.gradgradcheck(FUNCTIONS[name], inputs, fast_mode=True)
    assert report.operations["solve_triangular"].taken > 0 == report.operations["solve_triangular"].left
