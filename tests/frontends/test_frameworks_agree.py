"""The same values through every framework give the same bits, forward and backward."""

import numpy as np
import pytest
import torch
from support.arrays import assert_same_bits, every_variant, sample, to_torch
from support.citizens import own
from support.tools import need_module

from nonlin.tools.catalog import Variant


def in_torch(function, arrays, dy):
    tensors = [to_torch(each).requires_grad_() for each in arrays]
    y = function(*tensors)
    return y, *torch.autograd.grad(y, tensors, to_torch(dy))


def in_jax(function, arrays, dy):
    jax = need_module("jax")

    def both(dy, *arrays):
        y, pull_back = jax.vjp(function, *arrays)
        return y, *pull_back(dy)

    with jax.enable_x64(dy.itemsize == 8):
        return jax.jit(both)(dy, *arrays)


def in_mlx(function, arrays, dy):
    mx, patterns = need_module("mlx.core"), f"uint{8 * dy.itemsize}"
    with mx.stream(mx.cpu):
        dy_and_arrays = [
            mx.array(a.view(patterns)).view(getattr(mx, a.dtype.name)) for a in (dy, *arrays)
        ]
        ys, gradients = mx.vjp(function, dy_and_arrays[1:], dy_and_arrays[:1])
        return [
            np.array(each.view(getattr(mx, patterns))).view(dy.dtype) for each in (*ys, *gradients)
        ]


def check(variant, dtype, framework):
    count = 1 if variant.is_halved else variant.arity
    arrays = [sample((10, 70), dtype, seed, specials=not seed) for seed in range(count)]
    y = variant(*arrays)
    dy = sample(y.shape, dtype, seed=5)
    gradients = variant.backward(dy, *arrays)
    expected = y, *(gradients if count > 1 else [gradients])
    for pair in zip(framework(variant, arrays, dy), expected, strict=True):
        assert_same_bits(*pair)


every_framework = pytest.mark.parametrize("framework", [in_torch, in_jax, in_mlx])


@every_variant
@every_framework
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_builtins(variant, dtype, framework):
    check(variant, dtype, framework)


@every_framework
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_a_users_own(dtype, framework):
    check(Variant("own", own, {}, {"gain": 0.3}), dtype, framework)
