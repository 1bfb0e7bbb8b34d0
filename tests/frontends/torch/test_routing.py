"""Which route a call takes."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

import nonlin
from nonlin.frontends.torch.routing import Route, choose_route

CHEAP, COSTLY = (each._definition.bind(()).formula for each in (nonlin.relu, nonlin.tanh))


def route_inside(transform, x):
    found = []
    transform(lambda x: found.append(choose_route([x], COSTLY)) or x.sum())(x)
    return found[0]


def test_plain_memory_gets_a_kernel():
    x = torch.ones(4, 4)
    assert choose_route([x, x.T, torch.nn.Parameter(x)]) is Route.KERNEL


@pytest.mark.parametrize("mode", [lambda: FlopCounterMode(display=False), forward_ad.dual_level])
def test_a_mode_sees_the_operator(mode):
    x = torch.ones(4)
    with mode():
        assert choose_route([x], CHEAP) is Route.OPERATOR


def test_a_compiler_gets_the_operator_only_where_arithmetic_is_the_cost():
    with FakeTensorMode():
        x = torch.ones(4)
        assert choose_route([x], COSTLY) is Route.OPERATOR
        assert choose_route([x], CHEAP) is Route.FALLBACK


def test_a_tensor_with_no_memory_gets_the_fallback():
    assert choose_route([torch.ones(4, device="meta")], COSTLY) is Route.FALLBACK


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_recording_that_cannot_hold_our_node_gets_standard_operators():
    x = torch.ones(4)
    assert route_inside(torch.func.functionalize, x) is Route.EXPORT
    assert route_inside(lambda f: torch.jit.trace(f, x), x) is Route.EXPORT
