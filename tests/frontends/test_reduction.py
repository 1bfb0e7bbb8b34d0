"""Gradients of broadcast inputs, which are summed inside the kernel."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.arrays import assert_same_bits, every_dtype, sample, to_numpy, to_torch

import nonlin
from nonlin.dtypes import FLOATS
from nonlin.tools.bench.allocator import allocations


@nonlin.activation
def affine(x, scale, shift):
    return x * scale + shift


def summed_to(terms, shape):
    return torch.from_numpy(np.array(terms, np.float64)).sum_to_size(shape).numpy()


@settings(max_examples=150)
@given(st.lists(st.sampled_from([1, 2, 3, 7, 64, 65, 129, 300, 1100]), max_size=4), st.data())
def test_any_pattern_and_layout_counts_each_term_once(shape, data):
    """Small integers add up exactly, so a term that is missed or repeated shows."""
    while math.prod(shape) > 500_000:
        shape.pop(0)
    random = np.random.default_rng(len(shape))

    def draw(is_full):
        own = [n if is_full or data.draw(st.booleans()) else 1 for n in shape]
        order, step = data.draw(st.permutations(range(len(own)))), data.draw(st.integers(1, 2))
        stored = random.integers(-3, 4, [*(own[axis] for axis in order), step]).astype(np.float32)
        return stored[..., 0].transpose(np.argsort(order).astype(int))

    x, scale, shift, dy = draw(False), draw(False), draw(True), draw(True)
    right = [summed_to(dy * scale, x.shape), summed_to(dy * x, scale.shape), dy]
    tensors = [torch.from_numpy(each).requires_grad_() for each in (x, scale, shift)]
    for _ in range(2):  # the second call finds its launches prepared
        ours = torch.autograd.grad(affine(*tensors), tensors, torch.from_numpy(dy))
        for got in (ours, affine.backward(dy, x, scale, shift)):
            for pair in zip(map(to_numpy, got), right, strict=True):
                np.testing.assert_array_equal(*pair)


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy], ids=["numpy", "torch"])
def test_millions_of_equal_terms_do_not_stall(wrap):
    x, weight = np.full((2_000_000, 2), -0.1, np.float32), np.ones(2, np.float32)
    assert nonlin.prelu.backward(1.0, wrap(x), wrap(weight))[1].tolist() == [-200000, -200000]


@every_dtype
@pytest.mark.parametrize("shape", [(), (700,), (1500, 1)])
def test_a_sum_is_rounded_once_and_is_the_same_for_any_thread_count(dtype, shape, monkeypatch):
    x, dy = sample((1500, 700), dtype), np.ones((1500, 700), sample(1, dtype).dtype)
    scale, found = np.ones(shape, x.dtype), []
    for threads in (1, 2, 5):
        monkeypatch.setattr("nonlin.backends.threads.cell.value", threads)
        found.append(affine.backward(dy, x, scale, scale)[1])
        assert_same_bits(found[-1], found[0])
    wide = x.astype(np.longdouble if dtype == "float64" else np.float64)
    axes = {(): None, (700,): 0, (1500, 1): 1}[shape]
    right, size = (each.sum(axes).reshape(shape) for each in (wide, abs(wide)))
    kind = FLOATS[dtype]
    allowed = 4 * kind.compute.epsilon * size + kind.epsilon / 2 * abs(right)
    assert (abs(found[0].astype(wide.dtype) - right) <= allowed).all()


def test_infinities_and_nans_stay_in_their_own_sums():
    x = np.ones((500, 4), np.float32)
    x[3, 0], x[499, 1], x[0, 2], x[300, 2] = np.inf, np.nan, np.inf, -np.inf
    scale = np.ones(4, np.float32)
    got = affine.backward(1.0, x, scale, scale)[1]
    np.testing.assert_array_equal(got, [np.inf, np.nan, np.nan, 500])


def test_a_value_for_each_long_row_is_not_left_over_from_the_last():
    x, scale = sample((7, 3, 1100)), sample((3, 1), seed=1)
    assert_same_bits(affine(x, scale, scale[:1]), x * scale + scale[:1])


def test_an_empty_sum_is_zero(device):
    scale = torch.ones(3, device=device, requires_grad=True)
    affine(torch.ones(0, 3, device=device), scale, scale).sum().backward()
    assert scale.grad.tolist() == [0, 0, 0]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("shape", [(1,), (256,), (1024, 1)])
def test_no_temporary_has_the_inputs_size(dtype, shape):
    x, dy = (to_torch(sample((1024, 256), dtype, seed)) for seed in (0, 1))
    tensors = [x.requires_grad_(), *(torch.ones(shape, requires_grad=True) for _ in range(2))]
    tensors = [each.detach().to(x.dtype).requires_grad_() for each in tensors]
    y = affine(*tensors)
    assert allocations(lambda: torch.autograd.grad(y, tensors, dy))[2] < 1.25 * x.nbytes


def test_sums_have_derivatives_of_every_kind():
    curved = nonlin.activation(lambda x, a, b: b * torch.tanh(a * x))
    shapes = (3, 4), (4,), (3, 1)
    tensors = [torch.randn(each, dtype=torch.float64, requires_grad=True) for each in shapes]
    assert torch.autograd.gradcheck(curved, tensors, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(curved, tensors, check_fwd_over_rev=True)


@pytest.mark.parametrize("name", ["prelu", "leaky_relu"])
def test_an_overflowed_input_shows_in_its_slopes_gradient(name):
    x, slope = np.float32([-np.inf, -1]), np.float32([0.25])
    assert getattr(nonlin, name).backward(1.0, x, slope)[1] == -np.inf


def test_a_summing_kernel_may_have_more_than_64_operands():
    def formula(x, a, b, c, d, e, f, g, h, i, j, k, m, n, o, p):
        return sum(x * x * w * w for w in (a, b, c, d, e, f, g, h, i, j, k, m, n, o, p))

    def third_derivatives(function):
        tensors = [torch.full((5, 3), 0.5), *torch.linspace(0.1, 1, 45).view(15, 3)]
        leaves = [each.double().requires_grad_() for each in tensors]
        results = [function(*leaves)]
        for _ in range(3):
            total = sum(each.square().sum() for each in results)
            results = torch.autograd.grad(total, leaves, create_graph=True)
        return results

    found = third_derivatives(nonlin.activation(formula))
    torch.testing.assert_close(found, third_derivatives(formula))
