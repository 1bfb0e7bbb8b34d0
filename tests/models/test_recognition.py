"""A class from outside torch.nn is swapped only if it is shown to be one of ours."""

import copy
import random
from types import SimpleNamespace

import pytest
import torch
from support.models import assert_matches, batch, held, kernel_inputs, mlp, patched_copy, step
from support.tools import need_module
from torch import nn
from torch.nn import functional as F

import nonlin


class Formula(nn.Module):
    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        vars(self).update(attributes)

    def forward(self, x):
        return self.function(x)


class Swish(nn.Module):
    beta = 1.0

    def forward(self, x):
        return x * torch.sigmoid(self.beta * x)


class Inherits(nn.SiLU):
    pass


class CallsSuper(nn.LeakyReLU):
    def forward(self, x):
        return super().forward(x)


class Doubles(nn.GELU):
    def forward(self, x):
        return 2 * super().forward(x)


class ByMode(nn.Module):
    def forward(self, x):
        return F.gelu(x) if self.training else F.silu(x)


class Counts(nn.GELU):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x)


class CountsElsewhere(Counts):
    def count(self, x):
        self.calls += 1
        return x

    def forward(self, x):
        return F.gelu(self.count(x))


class Configured(nn.Module):
    config = SimpleNamespace(slope=0.1)

    def forward(self, x):
        return F.leaky_relu(x, self.config.slope)


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return F.hardtanh(x)

    @staticmethod
    def backward(ctx, dy):
        return dy


def with_own_forward():
    act = nn.GELU()
    act.forward = F.silu
    return act


class Optional(nn.Module):
    def forward(self, x):
        return x * torch.sigmoid(getattr(self, "beta", 1.0) * x)


class Masked(nn.GELU):
    def __init__(self):
        super().__init__()
        self.register_parameter("mask", None)

    def forward(self, x):
        return F.gelu(x) if self.mask is None else F.gelu(x) * self.mask


class Static(nn.Module):
    @staticmethod
    def forward(x):
        return F.silu(x)


def rarely_skips(x):
    return x if random.random() < 1e-12 else F.gelu(x)


ONE = torch.ones(())
SETTINGS = {"slope": 0.1}


@pytest.mark.parametrize(
    ("act", "name"),
    [
        (Swish(), "silu"),
        (Inherits(), "silu"),
        (CallsSuper(0.3), "leaky_relu(negative_slope=0.3)"),
        (Formula(lambda x: x * F.relu6(x + 3) / 6), "hardswish"),
        (Formula(lambda x: F.relu6(x + 3) / 6), "hardsigmoid"),
        (Formula(lambda x: x * F.softplus(x).tanh()), "mish"),
        (Formula(lambda x: F.silu(x, inplace=True)), "silu(inplace=True)"),
    ],
)
def test_an_equal_formula_is_swapped(act, name):
    stock, x = mlp(act), batch()
    model = copy.deepcopy(stock)
    assert nonlin.patch(model).swapped["1"].endswith(f"nonlin.{name}")
    assert len(kernel_inputs(model(x))) == 1
    assert_matches(step(model, x), step(stock, x))


@pytest.mark.parametrize(
    ("act", "reason"),
    [
        (Doubles(), "none of"),
        (Formula(lambda x: F.gelu(x).clamp(max=1e20)), "none of"),
        (Formula(lambda x: x * torch.sigmoid(1.7 * x)), "none of"),
        (Formula(lambda x: torch.where((x - 0.3).abs() < 1e-5, 0, F.silu(x))), "none of"),
        (Formula(lambda x: x.clamp(0, 6)), "another gradient"),
        (Formula(lambda x: F.gelu(x.float())), "uses float"),
        (Formula(lambda x: F.gelu(x) if x.dim() == 1 else x), "uses dim"),
        (Formula(lambda x: F.dropout(F.gelu(x), 0.0)), "uses dropout"),
        (Formula(lambda x: F.gelu(x) * ONE), "other than its input"),
        (Formula(lambda x: StraightThrough.apply(x)), "backward pass of its own"),
        (Formula(lambda x: F.silu(x.mul_(1))), "one new function"),
        (Formula(lambda x: x.no_such_method()), "raised AttributeError"),
        (ByMode(), "in training"),
        (Counts(), "does more than"),
        (CountsElsewhere(), "changes its attributes"),
        (Configured(), "config could change"),
        (Optional(), "uses getattr"),
        (Masked(), "mask could change"),
        (Static(), "not an ordinary method"),
        (Formula(lambda x: rarely_skips(x)), "uses random"),
        (Formula(lambda x: F.leaky_relu(x, SETTINGS["slope"])), "uses SETTINGS"),
        (with_own_forward(), "replaced on the instance"),
    ],
)
def test_a_near_miss_is_left_untouched(act, reason):
    kind, attributes = type(act), dict(vars(act))
    report = nonlin.patch(act)
    assert not report.swapped and reason in report.skipped[""]
    assert (type(act), vars(act)) == (kind, attributes)


def test_a_later_change_to_the_formula_is_obeyed():
    swish, formula, x = patched_copy(Swish()), patched_copy(Formula(F.gelu)), batch()
    swish.beta, formula.function = 2.0, torch.cos
    assert torch.equal(swish(x), x * torch.sigmoid(2 * x)) and torch.equal(formula(x), x.cos())


@pytest.mark.parametrize(
    "name",
    [
        *("gelu", "gelu_fast", "gelu_new", "gelu_python", "gelu_pytorch_tanh", "gelu_accurate"),
        *("gelu_python_tanh", "mish", "quick_gelu", "relu2", "silu"),
    ],
)
def test_the_activations_of_transformers(name):
    stock, x = mlp(need_module("transformers.activations").ACT2FN[name]), batch()
    model = patched_copy(stock)
    assert kernel_inputs(model(x)) == [1]
    assert_matches(step(model, x), step(stock, x))
    assert held(model, x) <= held(stock, x)


@pytest.mark.parametrize("name", ["gelu_10", "laplace", "linear", "sqrtsoftplus"])
def test_the_other_activations_of_transformers_are_left(name):
    report = nonlin.patch(need_module("transformers.activations").ACT2FN[name])
    assert not report.swapped and list(report.skipped) == [""]


@pytest.mark.parametrize("name", ["gelu_python", "relu2"])
def test_an_input_that_the_original_does_not_keep_may_be_overwritten(name):
    def gradient(act):
        leaf = torch.linspace(-3, 3, 50, requires_grad=True)
        h = leaf * 1
        h += act(h)
        return torch.autograd.grad(h.sum(), leaf)[0]

    act = need_module("transformers.activations").ACT2FN[name]
    torch.testing.assert_close(gradient(patched_copy(act)), gradient(act))
