"""Kinks, infinities, NaN and ranges: the cases that other libraries have got wrong."""

import numpy as np
import pytest
import torch
from support.arrays import (
    all_values,
    assert_same_bits,
    every_dtype,
    every_unary,
    numpy_dtype,
    sample,
    to_numpy,
    to_torch,
)
from support.emulation import on_cpu
from support.emulation.programs import programs_of

import nonlin
from nonlin.dtypes import FLOAT32, FLOATS
from nonlin.tools.audit.inputs import special_values
from nonlin.tools.catalog import VARIANTS

NAN, INF = np.nan, np.inf
MOVED_BY_LOW_PRECISION_STEPS = {
    ("float16", n) for n in ("gelu", "gelu_tanh", "mish", "quick_gelu", "silu")
}
LARGEST = float(np.finfo(np.float32).max)


def both_gradients(function, x, incoming=1.0, device="cpu", **parameters):
    """From `backward` and from autograd, which may use a mask."""
    dy = np.full_like(x, incoming)
    tensor = to_torch(x, device).requires_grad_()
    function(tensor, **parameters).backward(to_torch(dy, device))
    return function.backward(dy, x, **parameters), to_numpy(tensor.grad)


@pytest.mark.parametrize(
    ("name", "dtype", "x", "expected"),
    [
        ("hardsigmoid", "float16", [8192, 16384, INF, NAN], [1, 1, 1, NAN]),
        ("hardshrink", "float32", [NAN] * 65, [NAN] * 65),
        ("sigmoid", "bfloat16", [5.75, 6], [0.99609375] * 2),
        ("gelu_tanh", "bfloat16", [10.5], [10.5]),
        ("softplus", "float32", [100], [100]),
        *[
            (name, "float32", [-INF, INF, LARGEST], [0, INF, LARGEST])
            for name in ("silu", "gelu", "gelu_tanh", "quick_gelu", "mish", "hardswish")
        ],
    ],
)
def test_exact_values(name, dtype, x, expected, device):
    x, expected = (np.array(each, numpy_dtype(dtype)) for each in (x, expected))
    assert_same_bits(VARIANTS[name](to_torch(x, device)), expected)


@pytest.mark.parametrize(
    ("function", "dtype", "x", "expected"),
    [
        (nonlin.sigmoid, "float32", -18, 1.5229980e-8),
        (nonlin.silu, "float32", -88, -5.328050e-37),
        (nonlin.gelu, "float32", -5.5, -1.0444259e-7),
        (nonlin.gelu, "float32", -6, -5.919526e-9),
        (lambda x: nonlin.sigmoid.backward(1, x), "float32", 17, 4.1399374e-8),
        (lambda x: nonlin.sigmoid.backward(1, x), "float32", -1000, 0),
        (lambda x: nonlin.sigmoid.backward(1, x), "float64", 40, 4.248354255291589e-18),
        (lambda x: nonlin.softplus.backward(1, x), "float32", 100, 1),
        (lambda x: nonlin.hardsigmoid(x, alpha=0.2), "float32", 1, 0.7),
        (lambda x: nonlin.hardsigmoid(x, alpha=0.2), "float32", 2.5, 1),
        (lambda x: nonlin.hardsigmoid(x, alpha=-0.25, beta=0.75), "float32", 1, 0.5),
        (lambda x: nonlin.hardsigmoid.backward(1, x, alpha=-0.25), "float32", 1, -0.25),
        (lambda x: nonlin.leaky_relu(x, 0), "float32", -INF, 0),
        (lambda x: nonlin.leaky_relu(x, 1e-50), "float32", -INF, -INF),
        (lambda x: np.signbit(nonlin.elu(x, 0)) | np.signbit(nonlin.prelu(x, 0)), "float32", -1, 0),
    ],
)
def test_tails_and_parameters(function, dtype, x, expected):
    result = function(np.array([x], dtype))
    np.testing.assert_allclose(result, [expected], rtol=4 * np.finfo(dtype).eps, atol=0)


@every_dtype
def test_hardsigmoid_gradient_at_and_inside_its_corners(dtype, device):
    inside = 3 - 2 * FLOATS[dtype].epsilon
    x = np.array([-3, 3, -inside, inside, NAN], numpy_dtype(dtype))
    for gradient in both_gradients(nonlin.hardsigmoid, x, device=device):
        assert_same_bits(gradient, np.array([0, 0, 1 / 6, 1 / 6, 0], x.dtype))


@every_dtype
@pytest.mark.parametrize(
    ("name", "x", "expected"),
    [
        ("hardshrink", [-0.5, 0.5, NAN], [0, 0, 1]),
        ("softshrink", [-0.5, 0.5, NAN], [0, 0, 1]),
        ("relu", [0, -0.0, NAN], [0, 0, 1]),
        ("relu6", [0, 6, NAN], [0, 0, 1]),
        ("hardtanh", [-1, 1, NAN], [0, 0, 1]),
        ("threshold", [0.5, NAN], [0, 1]),
        ("hardswish", [-3, 3, NAN], [0, 1, NAN]),
        ("leaky_relu", [0, NAN], [0.01, 0.01]),
        ("prelu", [0, NAN], [0.25, 0.25]),
        ("logsigmoid", [0, NAN], [0.5, NAN]),
    ],
)
def test_gradient_at_kinks(name, x, expected, dtype, device):
    x, expected = (np.array(each * 33, numpy_dtype(dtype)) for each in (x, expected))
    for gradient in both_gradients(VARIANTS[name], x, device=device):
        assert_same_bits(gradient, expected)


FLAT_AT = {
    **dict.fromkeys(["relu", "relu6", "hardsigmoid", "hardswish", "squared_relu"], -4),
    **dict.fromkeys(["hardshrink", "softshrink"], -0.25),
}


@every_dtype
@pytest.mark.parametrize("name", [*FLAT_AT, "hardtanh", "threshold"])
@pytest.mark.parametrize("incoming", [NAN, INF, -1])
def test_a_flat_piece_gives_positive_zero(name, incoming, dtype, device):
    x = np.full(70, FLAT_AT.get(name, -4), numpy_dtype(dtype))
    for gradient in both_gradients(VARIANTS[name], x, incoming, device):
        assert_same_bits(gradient, np.zeros_like(x))
    if name in FLAT_AT:
        assert_same_bits(VARIANTS[name](x), np.zeros_like(x))


@every_dtype
def test_thresholds_are_rounded_to_the_dtype(dtype, device):
    x = to_torch(np.array([0.3, -0.3], numpy_dtype(dtype)), device)
    for result in (
        nonlin.hardshrink(x, 0.3),
        nonlin.softshrink(x, 0.3),
        nonlin.threshold(x, 0.3, 0),
        nonlin.hardtanh.backward(1, x, -0.3, 0.3),
        nonlin.hardshrink(x, to_torch(np.array([0.3], np.float32), device)).to(x.dtype),
    ):
        assert result.tolist() == [0, 0]


RANGES = {
    **dict.fromkeys(["sigmoid", "hardsigmoid"], (0, 1)),
    **dict.fromkeys(["tanh", "softsign"], (-1, 1)),
    **dict.fromkeys(["elu", "celu"], (-1, INF)),
    "softplus": (0, INF),
    "logsigmoid": (-INF, 0),
}


@every_dtype
@pytest.mark.parametrize("name", RANGES)
def test_results_stay_in_range(name, dtype):
    with np.errstate(all="ignore"):
        x = np.concatenate([all_values("bfloat16").astype("f8"), np.linspace(-50, 50, 100_001)])
        y = VARIANTS[name](x[~np.isnan(x)].astype(numpy_dtype(dtype))).astype("f8")
    assert RANGES[name][0] <= y.min() and y.max() <= RANGES[name][1]


@every_unary
@every_dtype
def test_only_nan_gives_nan(variant, dtype):
    x = special_values(FLOATS[dtype])
    assert (np.isnan(variant(x)) == np.isnan(x)).all()
    assert not np.isnan(variant.backward(1, x)[~np.isnan(x)]).any()


@every_unary
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_is_float32_rounded_once(variant, dtype):
    """Its steps are the float32 kernel's, but for low-precision ones, which the audit bounds."""
    x, dy = all_values(dtype), sample(1 << 16, dtype, specials=True)
    formula, scalars = variant.bound()
    passes = (variant, [x], [x]), (variant.backward, [dy, x], [x, dy])
    for program, (call, given, inputs) in zip(
        programs_of(formula, FLOATS[dtype])[:2], passes, strict=True
    ):
        with np.errstate(all="ignore"):
            (unrounded,) = on_cpu().evaluate(
                program.giving(program.results, [FLOAT32]), inputs, scalars
            )
            assert_same_bits(call(*given), unrounded.astype(x.dtype))
            if (dtype, variant.name) not in MOVED_BY_LOW_PRECISION_STEPS:
                wide = call(*(each.astype(np.float32) for each in given))
                assert_same_bits(call(*given), wide.astype(x.dtype))


@pytest.mark.parametrize(
    ("dtype", "start", "end"),
    [("bfloat16", 85, 88.6), ("float32", 85, 88.7), ("float64", 705, 709.7)],
)
def test_sigmoid_and_its_slope_last_as_long_as_pytorchs(dtype, start, end):
    """A logarithm, or a scaled loss, makes much of a subnormal."""
    x = np.linspace(-start, -end, 200).astype(numpy_dtype(dtype))
    logarithm = nonlin.activation(lambda x: torch.log(torch.sigmoid(x)))
    found = [each.astype(float) for each in (logarithm(x), logarithm.backward(1.0, x))]
    np.testing.assert_allclose(found, [x.astype(float), np.ones(200)], rtol=1e-5)
    for side in (x, -x):
        slope = nonlin.sigmoid.backward(np.full_like(x, 65536), side).astype(float)
        rtol = max(FLOATS[dtype].epsilon, 1e-5)
        np.testing.assert_allclose(slope, 65536 * np.exp(x.astype(float)), rtol=rtol)


def test_second_derivatives_at_awkward_points():
    for function, at, expected in ((nonlin.logsigmoid, 0.0, -0.25), (nonlin.hardsigmoid, 1.0, 0)):
        x = torch.tensor([at], requires_grad=True)
        (first,) = torch.autograd.grad(function(x).sum(), x, create_graph=True)
        assert torch.autograd.grad(first.sum(), x)[0].item() == expected


@pytest.mark.parametrize("function", [nonlin.softcap, nonlin.celu], ids=["softcap", "celu"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_subnormal_scale_gives_no_nan(function, dtype):
    x = np.array([0, -1e-40, -1], numpy_dtype(dtype))
    assert (abs(function(x, 1e-40).astype(float)) < 2.0**-125).all()
    slopes = function.backward(np.ones_like(x), x, 1e-40).astype(float)
    assert slopes[0] == 1 and 0 < slopes[1] <= 1 and slopes[2] == 0


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", ["softplus", "celu", "softcap", "elu", "snake", "xielu"])
def test_a_learned_parameter_that_is_nan_shows_in_16_bits_as_in_float32(name, dtype):
    function, x = getattr(nonlin, name), np.float32([-200, -2, 0, 2, 15, 200])
    learned = np.full_like(x, np.nan)
    right = np.isnan(function(x, learned))
    assert right.any()
    assert (np.isnan(function(x.astype(numpy_dtype(dtype)), learned)) == right).all()
