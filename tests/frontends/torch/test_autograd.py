"""Gradients in eager mode, and what is kept for them."""

import gc
import weakref
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from support.arrays import assert_same_bits, every_unary, every_variant
from support.autograd import saved_tensors
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import nonlin
from nonlin.tools.catalog import UNARY

either_layout = pytest.mark.parametrize("arrange", [lambda x: x, torch.t], ids=["rows", "columns"])


def inputs_of(variant):
    count = 1 if variant.is_halved else variant.arity
    return [(2 * torch.randn(2, 4, dtype=torch.float64)).requires_grad_() for _ in range(count)]


@every_variant
def test_gradcheck_and_gradgradcheck(variant):
    inputs = inputs_of(variant)
    assert torch.autograd.gradcheck(variant, inputs, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(variant, inputs, check_fwd_over_rev=True)


@every_unary
@either_layout
@pytest.mark.parametrize("inplace", [False, True])
def test_what_is_saved(variant, inplace, arrange, device):
    x = arrange(torch.randn(40, 25, device=device, requires_grad=True)) * 2
    with saved_tensors() as saved:
        variant(x, inplace=inplace)
    one_bit = variant.record.gradient_bound == 1
    assert sum(each.untyped_storage().nbytes() for each in saved) == (125 if one_bit else 4000)


@either_layout
def test_a_mask_keeps_neither_input_nor_output_alive(arrange):
    x = arrange(torch.randn(8, 8, requires_grad=True)) * 2
    y = nonlin.hardshrink(x)
    loss, storages = y.sum(), [weakref.ref(each.untyped_storage()) for each in (x, y)]
    del x, y
    gc.collect()
    assert [each() for each in storages] == [None, None]
    loss.backward()


@every_unary
@pytest.mark.parametrize("part", [lambda h: h, lambda h: h[1:, ::2]], ids=["whole", "view"])
def test_in_place_gives_the_same_gradients(variant, part, device):
    x = (3 * torch.randn(5, 30, device=device)).requires_grad_()
    weights = torch.randn(5, 30, device=device)
    changed, expected = x * 1, x * 1
    target, version = part(changed), changed._version
    assert variant(target, inplace=True) is target
    assert changed._version > version
    part(expected).copy_(variant(part(x)))
    assert_same_bits(changed, expected)
    first = [
        torch.autograd.grad(each, x, weights, create_graph=True)[0] for each in (changed, expected)
    ]
    assert torch.equal(*first)
    assert torch.equal(*(torch.autograd.grad(each.sum(), x)[0] for each in first))


def test_in_place_with_a_negative_slope():
    x = torch.tensor([-1.0, 1.0], requires_grad=True)
    nonlin.leaky_relu(x.clone(), -2, True).sum().backward()
    assert x.grad.tolist() == [-2, 1]


def test_in_place_on_a_gate_that_shares_memory():
    def halves(x):
        h = x * 1
        nonlin.swiglu(h[:, :2], h[:, 2:], inplace=True)
        return h

    def twice(x):
        h = x * 1
        return nonlin.swiglu(h, h, inplace=True)

    x = torch.randn(3, 4, dtype=torch.float64, requires_grad=True)
    for function in (halves, twice):
        assert torch.autograd.gradcheck(function, x)
        assert torch.autograd.gradgradcheck(function, x)


@pytest.mark.parametrize("function", [nonlin.hardsigmoid, nonlin.sigmoid])
def test_autograds_rules_are_applied_before_writing(function):
    leaf = torch.randn(4, 4, requires_grad=True)
    hidden = leaf * 1
    before = leaf.detach().clone()
    for target, message in (
        (leaf, "leaf"),
        (leaf[0], "leaf"),
        (hidden.unbind()[0], "multiple views"),
    ):
        with pytest.raises(RuntimeError, match=message):
            function(target, inplace=True)
    with pytest.raises(RuntimeError, match="out= does not support"):
        function(leaf, out=hidden.detach())
    assert torch.equal(leaf, before) and torch.equal(hidden, before)
    with torch.no_grad():
        assert torch.equal(function(leaf, inplace=True), function(before))


@pytest.mark.parametrize("overwrite", [{"inplace": True}, {"out": None}])
def test_overwriting_a_saved_tensor_is_noticed(overwrite):
    kept = torch.randn(4)
    loss = (torch.randn(4, requires_grad=True) * kept).sum()
    nonlin.relu(kept, **({"out": kept} if "out" in overwrite else overwrite))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("name", ["hardsigmoid", "sigmoid"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_and_offloading(name, reentrant):
    x = torch.randn(100, requires_grad=True)
    checkpoint(UNARY[name], x, use_reentrant=reentrant).sum().backward()
    with torch.autograd.graph.save_on_cpu():
        UNARY[name](x).sum().backward()
    assert_same_bits(x.grad, 2 * UNARY[name].backward(1, x.detach()))


@either_layout
def test_hooks_that_change_what_was_saved(arrange):
    x = torch.randn(10, 10, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.bfloat16(), lambda t: t):
        smooth, masked = nonlin.tanh(arrange(x)), nonlin.relu(arrange(x))
    smooth.backward(torch.ones(10, 10))
    torch.testing.assert_close(x.grad, 1 - x.bfloat16().float().tanh() ** 2, atol=4e-3, rtol=0)
    with pytest.raises(RuntimeError, match="hook changed"):
        masked.backward(torch.ones(10, 10))


UNDER_A_MODE = {
    "mask": nonlin.relu6,
    "in_place": lambda x: nonlin.relu6(x * 1, True),
    "view_in_place": lambda x: nonlin.silu((x * 1)[1:], True),
    "smooth": nonlin.silu,
    "packed": nonlin.glu,
    "broadcast": lambda x: nonlin.leaky_relu(x, x[0].detach()),
}


@either_layout
@pytest.mark.parametrize("function", UNDER_A_MODE.values(), ids=list(UNDER_A_MODE))
@pytest.mark.parametrize("pass_in_mode", [0, 1])
@pytest.mark.parametrize(
    "mode",
    [
        lambda: FlopCounterMode(display=False),
        torch.autograd.forward_ad.dual_level,
        lambda: torch.device("cpu"),
    ],
    ids=["dispatch_mode", "dual_level", "function_mode"],
)
def test_what_is_saved_does_not_depend_on_a_mode(function, arrange, pass_in_mode, mode):
    x = (4 * torch.randn(6, 10)).requires_grad_()
    expected = torch.autograd.grad(function(arrange(x)).square().sum(), x)[0]
    with nullcontext() if pass_in_mode else mode():
        y = checkpoint(lambda x: function(arrange(x)).square(), x, use_reentrant=False)
    with mode() if pass_in_mode else nullcontext():
        y.sum().backward()
    assert torch.equal(x.grad, expected)


def test_a_checkpoint_may_be_rerun_under_vmap():
    x = (4 * torch.randn(7)).requires_grad_()
    y = checkpoint(nonlin.relu6, x, use_reentrant=False)
    rows = torch.vmap(lambda v: torch.autograd.grad(y, x, v)[0])(torch.eye(7))
    assert torch.equal(rows, torch.diag(((x > 0) & (x < 6)).float()))


def test_second_derivative_through_a_mask_reaches_earlier_layers():
    weight = torch.randn(3, requires_grad=True)
    (first,) = torch.autograd.grad(nonlin.relu(weight * 2).sum(), weight, create_graph=True)
    assert torch.autograd.grad(first.sum(), weight)[0].tolist() == [0, 0, 0]


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64])
def test_integers_are_promoted_as_for_exp(dtype):
    x = torch.arange(4).to(dtype)
    assert_same_bits(nonlin.sigmoid(x), nonlin.sigmoid(x.to(torch.exp(x).dtype)))


@pytest.mark.parametrize("name", ["tanh", "leaky_relu"])
def test_a_batched_backward_keeps_its_graph(name):
    def penalty_gradient(function):
        weight = torch.tensor(2.0, requires_grad=True)
        jacobian = torch.autograd.functional.jacobian(
            lambda x: function(x * weight),
            torch.linspace(-1, 2, 3),
            create_graph=True,
            vectorize=True,
        )
        return torch.autograd.grad(jacobian.square().sum(), weight)

    torch.testing.assert_close(*map(penalty_gradient, (UNARY[name], UNARY[name].in_torch())))


@pytest.mark.parametrize("function", [nonlin.swiglu, nonlin.elu])
def test_in_place_beside_a_detached_alias(function):
    x = torch.tensor([-1.0, 1.0, 2.0], requires_grad=True)
    h = x * 1
    results = function(x, x.detach()), function(h, h.detach(), inplace=True)
    assert torch.equal(*(torch.autograd.grad(each.sum(), x)[0] for each in results))


def test_numpy_scalars_count_as_numbers():
    x = torch.randn(5, dtype=torch.bfloat16)
    assert_same_bits(nonlin.swiglu(x, np.float64(2)), nonlin.swiglu(x, 2.0))
    assert_same_bits(nonlin.elu(input=x, alpha=np.float32(2)), nonlin.elu(x, 2))
