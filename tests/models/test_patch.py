"""What `patch` swaps among PyTorch's own activations, and what it keeps as it was."""

import copy
import functools
import subprocess
import sys

import pytest
import torch
from support.models import (
    WIDTH,
    GatedMLP,
    assert_identical,
    assert_matches,
    batch,
    held,
    kernel_inputs,
    loss_of,
    mlp,
    patched_copy,
    step,
)
from torch import nn
from torch.nn import functional as F

import nonlin
from nonlin.frontends.torch import devices
from nonlin.utils.errors import MissingExtraError

SWAPPED = [
    *(nn.CELU(0.7), nn.ELU(1.3), nn.SELU(), nn.GELU(), nn.GELU("tanh"), nn.LogSigmoid()),
    *(nn.Hardshrink(0.3), nn.Softshrink(0.3), nn.LeakyReLU(0.2), nn.PReLU(64), nn.Softsign()),
    *(nn.Softplus(2, 5), nn.Tanhshrink()),
    *(
        make(inplace=inplace)
        for make in (nn.Hardsigmoid, nn.Hardswish, nn.Mish, nn.ReLU6, nn.SiLU)
        for inplace in (False, True)
    ),
    *(nn.Hardtanh(-2, 1), nn.Hardtanh(inplace=True), nn.Threshold(1, -2), nn.Threshold(1, 2, True)),
]
KEEP_THEIR_OUTPUT = [
    *(nn.ReLU(), nn.ReLU(True), nn.Sigmoid(), nn.Tanh()),
    *(nn.ELU(inplace=True), nn.CELU(inplace=True), nn.SELU(True), nn.LeakyReLU(0.1, True)),
]


class Overwrites(nn.Module):
    def __init__(self, act, target):
        super().__init__()
        self.linear, self.act, self.target = nn.Linear(WIDTH, WIDTH), act, target

    def forward(self, x):
        h = self.linear(x)
        y = self.act(h)
        if self.target == "input":
            h += y
            return h
        return y.mul_(2)


@pytest.mark.parametrize("act", SWAPPED, ids=repr)
def test_a_swapped_module_matches_and_holds_no_more(act):
    stock, x = mlp(copy.deepcopy(act)), batch()
    model = copy.deepcopy(stock)
    assert list(nonlin.patch(model).swapped) == ["1"]
    assert type(model[1]) is type(act)
    assert len(kernel_inputs(model(x))) == 1
    assert_matches(step(model, x), step(stock, x))
    assert held(model, x) <= held(stock, x)
    assert (model[1](h := torch.randn(2, 64)) is h) == getattr(act, "inplace", False)


@pytest.mark.parametrize("act", KEEP_THEIR_OUTPUT, ids=repr)
def test_what_keeps_only_its_output_is_left(act):
    model = mlp(act)
    report = nonlin.patch(model)
    assert not report.swapped
    assert "keeps only its output" in report.skipped["1"]
    assert type(act).__module__.startswith("torch") and kernel_inputs(model(batch())) == []


@pytest.mark.parametrize(
    ("act", "target"),
    [(make(), "input") for make in (nn.Sigmoid, nn.Tanh, nn.ReLU, nn.Tanhshrink)]
    + [(make(), "output") for make in (nn.GELU, nn.Hardsigmoid, nn.SiLU, nn.Tanhshrink)],
    ids=repr,
)
def test_a_model_that_overwrites_a_tensor_still_trains(act, target):
    stock, x = Overwrites(act, target), batch()
    assert_matches(step(patched_copy(stock, recompute=True), x), step(stock, x))


def test_glu_follows_its_dim():
    stock, x = nn.Sequential(nn.Linear(WIDTH, 8), nn.GLU(0)), batch()
    model = patched_copy(stock)
    assert len(kernel_inputs(model(x))) == 1
    assert_matches(step(model, x), step(stock, x))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("act", "make"),
    [
        (nn.Hardtanh(-2, 2), lambda: torch.arange(-4, 4)),
        (nn.SiLU(), lambda: torch.randn(4, dtype=torch.complex64)),
        (nn.GELU(), lambda: torch.randn(4, 4).to_mkldnn()),
        (nn.GELU(), lambda: torch.nested.nested_tensor([torch.randn(2), torch.randn(3)])),
        (nn.SiLU(), lambda: torch.nested.nested_tensor([torch.ones(2, 3)], layout=torch.jagged)),
        (nn.Hardtanh(), lambda: torch.quantize_per_tensor(torch.randn(9), 0.1, 9, torch.quint8)),
    ],
    ids=["integer", "complex", "mkldnn", "nested", "jagged", "quantized"],
)
def test_unsupported_tensors_go_to_pytorch(act, make):
    def dense(y):
        return y.values() if y.is_nested else y.dequantize() if y.is_quantized else y.to_dense()

    x = make()
    found, expected = patched_copy(act)(x), act(x)
    assert (found.dtype, found.layout) == (expected.dtype, expected.layout)
    assert torch.equal(dense(found), dense(expected))


def test_pytorchs_own_errors_remain():
    with pytest.raises(NotImplementedError, match="Sparse"):
        patched_copy(nn.Softplus())(torch.eye(3).to_sparse())


@pytest.mark.parametrize("act", [nn.LeakyReLU(float("nan")), nn.Softplus(threshold=1e6)], ids=repr)
def test_parameters_that_the_built_ins_refuse(act):
    x = torch.randn(9).half().requires_grad_()  # the threshold is beyond float16
    torch.testing.assert_close(patched_copy(act)(x), act(x), equal_nan=True)


def test_an_attribute_changed_after_patching_is_obeyed():
    act, x = patched_copy(nn.LeakyReLU(0.1)), -torch.ones(2, requires_grad=True)
    act.negative_slope = 0.5
    assert act(x).tolist() == [-0.5, -0.5]
    act.negative_slope, act.inplace = 0.1, True
    assert act(x) is x


def test_a_keyword_call_works():
    x = batch()
    torch.testing.assert_close(patched_copy(nn.GELU())(input=x), F.gelu(x))


@pytest.mark.parametrize("act", [F.gelu, F.silu, functools.partial(F.gelu, approximate="tanh")])
def test_a_function_attribute_is_swapped_and_restored(act):
    stock = nn.TransformerEncoderLayer(WIDTH, 2, 32, activation=act, batch_first=True)
    model, x = copy.deepcopy(stock), batch()[None]
    before = model.activation
    assert list(nonlin.patch(model).swapped) == ["activation"]
    assert kernel_inputs(model(x)) == [1] and model.activation is before
    assert_matches(step(model, x), step(stock, x))
    nonlin.unpatch(model)
    assert model.activation is before


@pytest.mark.parametrize("act", ["gelu", nn.GELU()], ids=str)
def test_the_encoder_keeps_its_inference_fast_path(act, monkeypatch):
    calls, fast = [], torch._transformer_encoder_layer_fwd
    monkeypatch.setattr(
        torch, "_transformer_encoder_layer_fwd", lambda *a: calls.append(1) or fast(*a)
    )
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 32, activation=act, batch_first=True).eval()
    model, x = patched_copy(layer, recompute=True), batch()[None]
    with torch.no_grad():
        assert torch.equal(model(x), layer(x))
    assert len(calls) == 2


def test_state_hooks_modes_and_sharing_are_kept():
    shared, calls = nn.PReLU(), []
    model = nn.Sequential(shared, GatedMLP(), shared)
    model[1].eval()
    handle = shared.register_forward_hook(lambda module, *_: calls.append(module))
    modules, parameters = list(model.modules()), list(model.parameters())
    keys, modes = list(model.state_dict()), [each.training for each in modules]

    report = nonlin.patch(model, recompute=True)
    assert set(report.swapped) == {"0", "1", "1.act", "2"}
    assert list(model.modules()) == modules and list(model.state_dict()) == keys
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert [each.training for each in modules] == modes
    model(batch())
    handle.remove()
    model(batch())
    assert calls == [shared, shared]


def test_other_instances_and_class_registries_are_untouched():
    class Registered(GatedMLP):
        subclasses = []  # noqa: RUF012

        def __init_subclass__(cls):
            cls.subclasses.append(cls)

    other, model = Registered(), Registered()
    nonlin.patch(model, recompute=True)
    assert Registered.subclasses == [] and kernel_inputs(other(batch())) == []
    assert kernel_inputs(type(model)()(batch())) == []


def test_patching_twice_and_unpatching():
    model, x = nn.Sequential(GatedMLP(), mlp(nn.Hardswish()), GatedMLP(F.gelu)), batch()
    before = [(type(each), dict(vars(each))) for each in model.modules()]
    stock = step(model, x)
    report, once = nonlin.patch(model, recompute=True), step(model, x)
    again = nonlin.patch(model, recompute=True)
    assert_identical(step(model, x), once)
    assert again == report
    nonlin.patch(model, fuse=False)
    assert kernel_inputs(model(x)) == [1, 1, 1]
    for _ in range(2):
        nonlin.unpatch(model)
        assert [(type(each), vars(each)) for each in model.modules()] == before
    assert_identical(step(model, x), stock)


@pytest.mark.parametrize(
    ("exclude", "left"),
    [
        (["0"], {"0.act"}),
        ("1.1", {"1.1"}),
        (["*.act"], {"0.act", "2.act"}),
        (["2.act", "[1]"], {"1.1", "2.act"}),
        (["*.absent"], set()),
    ],
)
def test_exclude(exclude, left):
    model = nn.Sequential(GatedMLP(), mlp(nn.Mish()), GatedMLP(F.gelu))
    report = nonlin.patch(model, exclude=exclude)
    assert report.skipped == dict.fromkeys(left, "excluded")
    assert len(kernel_inputs(model(batch()))) == 3 - len(left)


def test_a_shared_module_is_excluded_by_any_of_its_paths():
    act = nn.GELU()
    assert set(nonlin.patch(nn.Sequential(act, act), exclude=["1"]).skipped) == {"0", "1"}
    assert kernel_inputs(act(batch().requires_grad_())) == []


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"exclude": ["akt"]}, ValueError, "cannot exclude 'akt'"),
        ({"exclude": [nn.GELU]}, TypeError, "paths or glob patterns"),
        ({"exclude": 3}, TypeError, "paths or glob patterns"),
        ({"recompute": "no"}, TypeError, "recompute must be True or False"),
    ],
)
def test_bad_options_change_nothing(options, error, message):
    model = GatedMLP()
    with pytest.raises(error, match=message):
        nonlin.patch(model, **options)
    assert kernel_inputs(model(batch())) == []


@pytest.mark.parametrize("call", [nonlin.patch, nonlin.unpatch])
def test_only_modules_are_taken(call):
    with pytest.raises(TypeError, match=r"expected a torch\.nn\.Module, got dict"):
        call({})


@pytest.mark.parametrize(
    "context",
    [
        torch.no_grad,
        torch.inference_mode,
        lambda: torch.device("meta"),
        lambda: torch.autocast("cpu"),
    ],
)
def test_patching_works_in_any_context_and_draws_no_random_numbers(context):
    model, state = GatedMLP(), torch.get_rng_state()
    with context():
        nonlin.patch(model)
    assert torch.equal(torch.get_rng_state(), state)
    assert kernel_inputs(loss_of(model, batch())) == [1]


def test_the_report_is_a_table_with_reasons():
    model = nn.Sequential(GatedMLP(), nn.ReLU(), nonlin.nn.Tanh())
    text = " ".join(str(nonlin.patch(model, recompute=True)).split())
    assert "0.act 1 swapped SiLU -> one kernel" in text and "0 1 undecided GatedMLP -> " in text
    assert "1 1 left PyTorch keeps only its output" in text
    assert "2 1 left it already runs nonlin's kernels" in text
    assert "recomputed in backward" in text


def test_a_star_import_loads_no_framework():
    code = "import sys; from nonlin import *; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("act", SWAPPED, ids=repr)
def test_a_result_has_the_stock_layout(act):
    x = torch.randn(2, 64, 3, 5, requires_grad=True)
    for each in (x.transpose(2, 3), x.to(memory_format=torch.channels_last)):
        assert patched_copy(act)(each.clone()).stride() == act(each.clone()).stride()


@pytest.mark.parametrize("then", [nonlin.unpatch, nonlin.patch])
def test_methods_kept_from_a_patched_model_go_on_working(then):
    stock, x = GatedMLP(), batch()
    model = patched_copy(stock, recompute=True)
    for each in (model, model.act):
        each.forward = functools.partial(each.forward)
    then(model)
    assert_matches(step(model, x), step(stock, x))


def test_a_device_whose_packages_are_missing_warns_once_and_runs_the_original(monkeypatch):
    def examine(device):
        raise MissingExtraError("pip install it")

    monkeypatch.setattr(devices, "_candidate", examine)
    monkeypatch.delitem(devices.decisions, torch.device("meta"), raising=False)
    model, x = patched_copy(GatedMLP()).to("meta"), batch().to("meta")
    with pytest.warns(RuntimeWarning, match="on meta.*pip install it") as caught:
        assert kernel_inputs(model(model(x))) == []
    assert len(caught) == 1


def test_a_swapped_partial_keeps_and_obeys_its_keywords():
    model = patched_copy(GatedMLP(functools.partial(F.leaky_relu, negative_slope=0.25)))
    assert kernel_inputs(model(batch())) == [1] and model.act.func is F.leaky_relu
    model.act.keywords["negative_slope"] = 0.5
    assert model.act(-torch.ones(1)).item() == -0.5


def test_a_second_patch_restores_what_it_excludes():
    model = patched_copy(nn.Sequential(GatedMLP(), GatedMLP(F.gelu), GatedMLP()))
    assert set(nonlin.patch(model, exclude="[01]").skipped) == {"0.act", "1.act"}
    assert kernel_inputs(model(batch())) == [1]
