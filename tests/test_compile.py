"""The product ops under opcheck, torch.compile, torch.export and CUDA graphs."""

import contextlib
import io
import subprocess
import sys
from functools import partial

import pytest
import torch
from against_torch import C64, assert_matches, assert_near, exact, fresh_compiler, randn, seeded, torch_planar  # noqa: F401
from emulator import emulated
from torch._dynamo.testing import CompileCounterWithBackend

import torch_mma
from torch_mma import MacroType, MmaBuilder, MmaInputLayout

F32 = torch.float32
ops = torch.ops.torch_mma


def everything(library, x, w, bias):
    """x is [batch, rows, n] and w is [n, n]."""
    planar = torch_planar if library is torch else lambda *x, **flags: library.planar_matmul(x[:2], x[2:], **flags)
    linear = torch.nn.functional.linear if library is torch else library.linear
    return (
        library.matmul(x.mH, x).sum(1, keepdim=True)
        + linear(x.conj(), w, bias)
        + library.addmm(bias, x[0], w.mH, beta=2, alpha=0.5j)
        + library.einsum("bri,ij,kj->brk", x, w.conj(), w)
        + library.tensordot(x, x[0], ([1], [0])).sum(1, keepdim=True)
        + torch.complex(*planar(x.real, x.conj().imag, w.real, w.imag, conj_b=True).unbind())
    )


def ours(*operands):
    return everything(torch_mma, *operands)


def theirs(*operands):
    return everything(torch, *operands)


def operands(device, batch=2, rows=3, n=4, grad=True):
    return [randn(*shape, device=device, grad=grad) for shape in ((batch, rows, n), (n, n), (n,))]


def test_opcheck(device):
    x, w, bias = operands(device)
    planes = [randn(*y.shape, dtype=torch.float16, device=device, grad=True) for y in (x, x, w, w)]
    private = (x, w, None, None, bias, 2j, 0.5, True, False, None, "highest", False, None, [2, 0, 1])
    for op, arguments, keywords in [
        (ops.matmul, (x, bias), {}),
        (ops.addmm, (bias, x, w), dict(beta=2, alpha=1j)),
        (ops.planar_matmul, planes, dict(conj_a=True, out_dtype=F32)),
        (ops.einsum, ("bri,ij->jbr", [x, w]), {}),
        (ops._product, private, {}),
    ]:
        assert set(torch.library.opcheck(op.default, tuple(arguments), keywords).values()) == {"SUCCESS"}


def test_fullgraph_with_conjugates_on_the_first_call_and_the_second(device):
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    for _ in range(2):
        assert_matches(compiled, theirs, *operands(device))


def test_inductor_with_conjugates_on_the_first_call_and_the_second(device):
    def f(matmul, linear, einsum, x, w, bias):
        return einsum("bij,jk->kbi", linear(x.conj(), matmul(w.mH, w), bias), w)

    compiled = torch.compile(partial(f, torch_mma.matmul, torch_mma.linear, torch_mma.einsum), fullgraph=True)
    for _ in range(2):
        assert_matches(compiled, partial(f, torch.matmul, torch.nn.functional.linear, torch.einsum), *operands(device))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_conjugate_may_enter_the_graph(device, backend):
    compiled = torch.compile(torch_mma.matmul, fullgraph=True, backend=backend)
    for view in torch.conj, torch.conj, torch.clone:
        a, b = randn(3, 4, device=device, grad=True), randn(4, 4, device=device, grad=True)
        assert_matches(lambda a, b: compiled(view(a), b).conj(), lambda a, b: (view(a) @ b).conj(), a, b)  # noqa: B023


def test_dynamic_shapes_compile_once(device):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend=counter)
    for sizes in (2, 3, 4), (7, 5, 3), (3, 40, 33):
        assert_matches(compiled, theirs, *operands(device, *sizes))
    assert counter.frame_count == 1


MASKED = {
    "einsum": lambda f, x, w: f.einsum("bri,ij->bjr", x, w),
    "einsum over it": lambda f, x, w: f.einsum("bri,brj->ij", x, x.conj()),
    "einsum batch": lambda f, x, w: f.einsum("bri,bsi->srb", x, x),
    "einsum chain": lambda f, x, w: f.einsum("bri,ij,jk->kb", x, w, w),
    "einsum alone": lambda f, x, w: f.einsum("bri->ib", x) + w[0, 0],
    "tensordot": lambda f, x, w: f.tensordot(x, x, ([0, 2], [0, 2])),
    "matmul": lambda f, x, w: f.matmul(x, w),
    "matmul batch": lambda f, x, w: f.matmul(x, x.mH),
    "matmul broadcast": lambda f, x, w: f.matmul(w.expand(2, 1, 4, 4), x.mT),
    "matmul over it": lambda f, x, w: f.matmul(x[:, 0].T, x.transpose(0, 1)),
    "addmm": lambda f, x, w: f.addmm(x[:, 0], x[:, 1], w),
}


@pytest.mark.parametrize(
    ("case", "backend"),
    [*((case, "aot_eager") for case in MASKED), ("einsum", "inductor"), ("matmul batch", "inductor")],
)
@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_a_size_that_comes_from_data(device, case, backend):
    def f(library, mask, x, w):
        return MASKED[case](library, x[mask], w)

    compiled = torch.compile(f, fullgraph=True, backend=backend)
    for count in 3, 5, 1, 0:
        mask, (x, w, _) = torch.arange(6, device=device) < count, operands(device, 6)
        assert_matches(partial(compiled, torch_mma, mask), partial(f, torch, mask), x, w)


@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_sizes_from_data_are_compared_when_the_graph_runs(device):
    def f(x, first, second):
        return torch_mma.einsum("bi,bj->ij", x[first], x[second])

    compiled, x = torch.compile(f, fullgraph=True, backend="aot_eager"), randn(6, 4, device=device)
    order = torch.arange(6, device=device)
    assert_near(compiled(x, order < 3, order >= 3), x[:3].T @ x[3:])
    with pytest.raises(RuntimeError, match="assertion failed"):
        compiled(x, order < 2, order >= 3)


def test_inductor_with_a_neg_bit_at_a_second_size(device):
    def f(matmul, a, b):
        return matmul(a.conj().imag, b.real)

    compiled = torch.compile(partial(f, torch_mma.matmul), fullgraph=True, dynamic=True)
    for m, k, n in (3, 4, 5), (6, 7, 9):
        a, b = randn(m, k, device=device, grad=True), randn(k, n, device=device, grad=True)
        assert_matches(compiled, partial(f, torch.matmul), a, b)


def test_controls_are_constants_of_the_graph(device):
    builder = MmaBuilder(MacroType.VOLTA_16_16_4)
    graphs = []
    compiled = torch.compile(
        lambda a, options: torch_mma.matmul(a, a, out_dtype=F32, precision="high", gauss=True, options=options),
        fullgraph=True,
        backend=lambda graph, _: graphs.append(graph) or graph,
    )
    a = randn(16, 16, dtype=torch.float16, device=device)
    for options in builder.build(), builder.layout(MmaInputLayout.NT).stages(2).build():
        assert_near(compiled(a, options), exact(a) @ exact(a))
        [node] = graphs[-1].graph.find_nodes(op="call_function", target=ops.matmul.default)
        assert node.kwargs == dict(out_dtype=F32, precision="high", gauss=True, options=str(options))


def test_compiled_autocast_and_transforms(device):
    def f(matmul, x):
        with torch.autocast(device, dtype=torch.bfloat16):
            cast = matmul(x, x)
        tangent = torch.func.jvp(lambda y: matmul(y, y), (x,), (x.cos(),))[1]
        return cast, tangent, torch.vmap(torch.func.grad(lambda row: matmul(row, x).square().sum()))(x)

    x = randn(8, 8, dtype=F32, device=device)
    results = torch.compile(f, fullgraph=True, backend="aot_eager")(torch_mma.matmul, x)
    assert results[0].dtype == torch.bfloat16
    assert_near(results, f(torch.matmul, x))


class Model(torch.nn.Module):
    def __init__(self, device):
        super().__init__()
        self.layer = torch_mma.nn.Linear(4, 4, device=device, dtype=C64, gauss=True)

    def forward(self, x):
        y = torch_mma.einsum("bri,ij->brj", self.layer(x.conj()), self.layer.weight)
        return torch_mma.addmm(x, y, self.layer.weight.mH, alpha=2j)


@pytest.mark.parametrize("decompose", [False, True])
def test_export_save_and_load(device, decompose):
    model = Model(device)
    shapes = ({0: torch.export.Dim("batch"), 1: torch.export.Dim("rows")},)
    program = torch.export.export(model, (randn(2, 3, 4, device=device),), dynamic_shapes=shapes)
    file = io.BytesIO()
    torch.export.save(program.run_decompositions() if decompose else program, file)
    loaded = torch.export.load(file)
    assert "torch_mma" in str(loaded.graph)
    for x in randn(5, 7, 4, device=device), randn(1, 1, 4, device=device):
        assert_near(loaded.module()(x), model(x))


def test_symbolic_trace(device):
    layer = torch_mma.nn.Linear(4, 4, device=device, dtype=C64)
    model = torch.nn.Sequential(layer, torch.fx.symbolic_trace(lambda x: torch_mma.matmul(x, x, gauss=True)))
    x = randn(4, 4, device=device)
    assert_near(torch.fx.symbolic_trace(model)(x), layer(x) @ layer(x))


def test_tracing_with_the_launcher_in_place(target):
    def f(a):
        return torch_mma.matmul(a.mH, a)

    a = randn(2, 3, device=target.device, grad=True)
    assert_matches(f, lambda a: a.mH @ a, a)
    compiled = torch.compile(f, fullgraph=True, backend="aot_eager")
    assert_matches(compiled, lambda a: a.mH @ a, a)
    for mode in torch.no_grad, torch.inference_mode:
        with mode():
            assert_near((f(a), compiled(a)), [exact(a).mH @ exact(a)] * 2)


def test_compiled_autograd_traces_the_launchers_node(target):
    def f(linear, x, w, bias):
        return linear(linear(x.conj(), w, bias), w[:1])

    counter = CompileCounterWithBackend("aot_eager")
    for rows in 3, 3, 5:
        inputs = operands(target.device, rows=rows)
        result, expected = f(torch_mma.linear, *inputs), f(torch.nn.functional.linear, *inputs)
        seed = result.detach()
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend=counter, fullgraph=True)):
            result.backward(seed)
        assert_near([x.grad for x in inputs], torch.autograd.grad(expected, inputs, seed))
    assert 0 < counter.frame_count < 3


def test_compiled_autograd_takes_the_derivatives_in_python(device):
    for alpha in 2, 3j:
        inputs = [randn(3, 3, device=device, grad=True) for _ in range(3)]
        result, expected = (library.addmm(*inputs, alpha=alpha) for library in (torch_mma, torch))
        seed = result.detach()
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
            result.backward(seed)
        assert_near([x.grad for x in inputs], torch.autograd.grad(expected, inputs, seed))


def test_compiled_autograd_takes_a_reduction(device):
    x = torch.randn(3, 5, device=device, requires_grad=True)
    result = torch_mma.reduce(x, "max", dim=1).sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        result.backward()
    assert torch.equal(x.grad, torch.autograd.grad(x.amax(1).sum(), x)[0])


def test_tracing_once_the_launcher_is_detached():
    for attached in emulated(90), contextlib.nullcontext():
        torch.compiler.reset()
        with attached:
            compiled = torch.compile(torch_mma.matmul, fullgraph=True, backend="aot_eager")
            assert_matches(compiled, torch.matmul, randn(2, 3, grad=True), randn(3, 4, grad=True))


def test_importing_the_package_leaves_the_slow_parts_of_torch_alone():
    script = """
import sys, torch, torch_mma
a = torch.ones(2, 2, requires_grad=True)
torch_mma.einsum("ij,jk", a, torch_mma.matmul(a, a)).sum().backward()
assert not {"torch._dynamo", "torch.distributed.tensor", "torch.utils.flop_counter", "sympy"} & set(sys.modules)
assert torch_mma.runtime.binaries.is_launcher_loaded() is False and not torch.cuda.is_initialized()
from torch.utils.flop_counter import flop_registry
assert torch.ops.torch_mma._product in flop_registry
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=torch_mma.__path__[0] + "/..")


@pytest.mark.gpu
def test_reduce_overhead():
    compiled = torch.compile(ours, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):  # warm up, record, replay
        torch.compiler.cudagraph_mark_step_begin()
        assert_matches(compiled, theirs, *operands("cuda"))


@pytest.mark.gpu
@pytest.mark.parametrize("size", [32, 1024])
def test_cuda_graph_and_side_stream(size):
    a = randn(size, size, device="cuda")
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(10**8)  # a launch on any other stream would overtake the doubling
        result = torch_mma.matmul(a.mul_(2), a)
    side.synchronize()
    assert_near(result, exact(a) @ exact(a))

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = torch_mma.matmul(a, a)
    for _ in range(2):
        a.normal_()
        graph.replay()
        assert_near(result, exact(a) @ exact(a))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_gpu_that_is_not_the_current_one():
    for device in "cuda:0", "cuda:1":
        a = randn(1024, 1024, device=device)
        assert_near(torch_mma.matmul(a, a), exact(a) @ exact(a))
        assert torch.cuda.current_device() == 0


def test_explain_inside_a_compiled_function():
    a, reasons = torch.ones(64, 64), []

    def step(x):
        reasons.append(torch_mma.explain(x, x + 1, arch="sm_90").reason)
        return x + 1

    torch.compile(step, backend="eager", dynamic=True)(a)
    assert reasons == [torch_mma.explain(a, a + 1, arch="sm_90").reason]
