"""Options pinned on, and recorded from, the matmul nodes of torch.fx graphs."""

import copy
import io
import pickle

import pytest
import torch
from products import error, exact_product, operands
from torch.fx import symbolic_trace
from torch.fx.experimental.proxy_tensor import make_fx

import torch_mma
from torch_mma import MacroType, MmaBuilder, MmaOptions

OURS = torch.ops.torch_mma.matmul.default
PRODUCTS = {
    "function": lambda a, b: torch.matmul(a, b),
    "keywords": lambda a, b: torch.matmul(other=b, input=a),
    "operator": lambda a, b: a @ b,
    "method": lambda a, b: a.matmul(b),
    "mm": lambda a, b: torch.mm(a, mat2=b),
    "bmm": lambda a, b: torch.bmm(a[None], b[None])[0],
    "aten": lambda a, b: torch.ops.aten.matmul(a, b),
}


class Doubled(torch.nn.Module):
    def __init__(self, product):
        super().__init__()
        self.product = product

    def forward(self, a, b):
        return 2 * self.product(a, b)


TRACERS = {
    "symbolic_trace": lambda module, inputs: symbolic_trace(module),
    "make_fx": lambda module, inputs: make_fx(module)(*inputs),
    "export": lambda module, inputs: torch.export.export(module, inputs).module(),
}


def builder():
    return MmaBuilder(MacroType.AMPERE_16_8_8)


def product_node(module):
    (node,) = (x for x in module.graph.nodes if x.name.startswith(("matmul", "mm", "bmm")))
    return node


@pytest.mark.parametrize("product", PRODUCTS)
@pytest.mark.parametrize("tracer", TRACERS)
def test_configure_mma(device, tracer, product):
    inputs = torch.randn(8, 16, device=device), torch.randn(16, 4, device=device)
    module = TRACERS[tracer](Doubled(PRODUCTS[product]), inputs)
    node = product_node(module)
    builder().configure_mma(node)
    module.graph.lint()
    assert (node.target, MmaOptions.parse(node.kwargs["options"])) == (OURS, builder().build())
    assert str(builder().build()) in module.code
    assert error(module(*inputs), 2 * exact_product(*inputs)) < 1e-6


@pytest.mark.arch(80)
def test_pinned_options_decide_the_launch(target):
    module, inputs = symbolic_trace(PRODUCTS["operator"]), operands("float32", 8, 8, 16, target.device)
    MmaBuilder(MacroType.HOPPER_64_128_16).configure_mma(product_node(module))
    with pytest.raises(ValueError, match="HOPPER_64_128_16 needs sm_90"):
        module(*inputs)
    builder().configure_mma(product_node(module))
    assert error(module(*inputs), exact_product(*inputs)) < 1e-6


def test_our_own_node_keeps_its_other_controls():
    module = symbolic_trace(lambda a, b: torch_mma.matmul(a, b, out_dtype=torch.float16))
    builder().configure_mma(product_node(module))
    assert product_node(module).kwargs == {"out_dtype": torch.float16, "options": str(builder().build())}


def test_pinned_options_are_saved_with_an_exported_program():
    inputs, file = (torch.randn(8, 16), torch.randn(16, 4)), io.BytesIO()
    program = torch.export.export(Doubled(PRODUCTS["operator"]), inputs)
    builder().configure_mma(product_node(program))
    torch.export.save(program, file)
    file.seek(0)
    loaded = torch.export.load(file)
    assert product_node(loaded).kwargs["options"] == str(builder().build())
    assert error(loaded.module()(*inputs), 2 * exact_product(*inputs)) < 1e-6


@pytest.mark.parametrize("tracer", TRACERS)
def test_a_recorded_node_is_no_part_of_the_value(tracer):
    module = TRACERS[tracer](Doubled(PRODUCTS["operator"]), (torch.ones(2, 2), torch.ones(2, 2)))
    node, code, plain = product_node(module), module.code, builder().build()
    options = builder().accumulator(node).stages(3).build()
    assert all(x.mma_op() is node for x in (options, copy.copy(options), copy.deepcopy(options)))
    assert module.code == code and node.target is not OURS
    options = builder().accumulator(node).build()
    assert {options, pickle.loads(pickle.dumps(options))} == {plain} and str(options) == str(plain)
    with pytest.raises(ValueError, match="accumulator"):
        plain.mma_op()


@pytest.mark.parametrize("method", [MmaBuilder.accumulator, MmaBuilder.configure_mma])
def test_other_nodes_are_refused_and_left_alone(method):
    def function(matmul, b):
        return torch.addmm(b, b, b), matmul * b, torch.mm(b, b, out=matmul), torch.mm(b, b, out_dtype=torch.float32)

    module = symbolic_trace(function)
    graph = str(module.graph)
    for node in module.graph.nodes:
        with pytest.raises(ValueError, match=f"node '{node.name}'"):
            method(builder(), node)
    assert str(module.graph) == graph


def test_broken_options_are_not_pinned():
    node = product_node(symbolic_trace(PRODUCTS["operator"]))
    with pytest.raises(ValueError, match="stages"):
        builder().stages(1).configure_mma(node)
    assert node.target is not OURS
