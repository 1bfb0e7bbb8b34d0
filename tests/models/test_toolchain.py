"""A patched model under PyTorch's compilers, tracers and quantizer."""

import functools

import pytest
import torch
from support.models import (
    GatedMLP,
    assert_identical,
    assert_matches,
    batch,
    kernel_inputs,
    language_model,
    mlp,
    patched_copy,
    step,
    tokens,
)
from support.tools import need_program
from torch import nn
from torch.nn import functional as F

import nonlin
from nonlin.frontends.torch import devices

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


class Breaks(GatedMLP):
    def forward(self, x):
        y = self.down(self.act(self.gate(x)) * self.up(x))
        torch._dynamo.graph_break()
        return self.down(self.act(self.gate(y)))


@pytest.fixture
def stock():
    acts = [nn.Hardswish(inplace=True), nn.ReLU6(), nn.PReLU(), nn.Tanhshrink()]
    return nn.Sequential(GatedMLP(), GatedMLP(F.gelu), *map(mlp, acts))


@pytest.fixture
def model(stock):
    return patched_copy(stock, recompute=True)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def test_inductor_trains_it_in_one_graph_with_dynamic_shapes():
    need_program("g++")
    stock = nn.Sequential(GatedMLP(), mlp(nn.ReLU6()))
    compiled = torch.compile(patched_copy(stock, recompute=True), fullgraph=True, dynamic=True)
    for x in (batch(5), batch(9)):
        assert_matches(step(compiled, x), step(stock, x))


def test_every_kind_of_swap_compiles_whole(stock, model):
    compiled, x = torch.compile(model, backend="aot_eager", fullgraph=True), batch()
    assert_matches(step(compiled, x), step(stock, x))


@pytest.mark.parametrize("kind", ["gemma", "gpt2"])
def test_a_compiler_gets_the_stock_models_graphs(kind):
    def operators(model):
        def backend(graph, _):
            found.extend(node.target for node in graph.graph.nodes if node.op.startswith("call"))
            return graph

        found = []
        torch.compiler.reset()
        step(torch.compile(model, backend=backend), inputs)
        return found

    stock, inputs = language_model(kind), tokens()
    assert operators(patched_copy(stock, recompute=True)) == operators(stock) != []


def test_many_classes_of_model_compile_whole():
    for number in range(10):
        model = patched_copy(type(f"Model{number}", (GatedMLP,), {})(), recompute=True)
        torch.compile(model, backend="eager", fullgraph=True)(batch())


def test_graph_breaks_and_compiled_parts():
    stock, x = nn.Sequential(Breaks(), mlp(nn.GELU()), GatedMLP()), batch()
    model, expected = patched_copy(stock, recompute=True), step(stock, x)
    assert_matches(step(torch.compile(model, backend="aot_eager"), x), expected)
    model[1].compile(backend="aot_eager")
    assert_matches(step(model, x), expected)


def test_a_compiled_model_can_be_patched_and_unpatched():
    model, x = GatedMLP(), batch()
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    expected = step(compiled, x)
    nonlin.patch(compiled, recompute=True)
    assert_identical(step(compiled, x), expected)
    assert kernel_inputs(model(x)) == [1]
    nonlin.unpatch(compiled)
    assert_identical(step(compiled, x), expected)


@pytest.mark.parametrize("strict", [False, True])
def test_export_gives_the_stock_models_operators(stock, model, strict):
    x = batch()
    ours, theirs = (torch.export.export(each, (x,), strict=strict) for each in (model, stock))
    assert [node.target for node in ours.graph.nodes] == [n.target for n in theirs.graph.nodes]
    assert torch.equal(ours.module()(x), stock(x))


def test_fx_keeps_torch_nn_modules_as_patched_leaves(stock, model):
    traced, x = torch.fx.symbolic_trace(model), batch()
    assert kernel_inputs(traced(x))
    assert_matches(step(traced, x), step(stock, x))


def test_an_fx_graph_can_be_patched(stock):
    traced, x = torch.fx.symbolic_trace(stock), batch()
    expected = step(traced, x)
    assert "0.act" in nonlin.patch(traced, recompute=True).swapped
    assert_matches(step(traced, x), expected)


def test_jit_trace_records_the_computation(stock, model):
    traced, x = torch.jit.trace(model, batch()), batch(7)
    assert torch.equal(traced(x), stock(x))


def test_jit_script_says_to_unpatch_first():
    model, x = patched_copy(mlp(nn.GELU())), batch()
    with pytest.raises(RuntimeError, match=r"nonlin\.unpatch first"):
        torch.jit.script(model)
    nonlin.unpatch(model)
    scripted = torch.jit.script(model)
    assert not nonlin.patch(scripted, recompute=True).swapped
    assert_identical(step(scripted, x), step(model, x))


def test_fuse_modules_works():
    stock = nn.Sequential(nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2), nn.ReLU(), nn.Hardswish()).eval()
    fused = torch.ao.quantization.fuse_modules(patched_copy(stock, recompute=True), ["0", "1", "2"])
    x = torch.randn(3, 2, 5)
    assert type(fused[0]).__name__ == "ConvReLU1d" and kernel_inputs(fused(x)) == [1]
    torch.testing.assert_close(fused(x), stock(x))


def test_a_model_on_the_meta_device(model):
    assert model.to("meta")(batch().to("meta")).shape == batch().shape


def test_the_first_call_on_a_device_may_be_compiled_whole(model, monkeypatch):
    monkeypatch.delitem(devices.decisions, torch.device("meta"), raising=False)
    compiled = torch.compile(model.to("meta"), backend="eager", fullgraph=True)
    assert compiled(batch().to("meta")).shape == batch().shape


def test_a_swapped_partial_compiles_whole():
    stock, x = GatedMLP(functools.partial(F.gelu, approximate="tanh")), batch()
    compiled = torch.compile(patched_copy(stock), backend="eager", fullgraph=True)
    assert_identical(step(compiled, x), step(stock, x))
