"""Activations on 8-bit codes."""

import numpy as np
import pytest
import torch
from support.arrays import every_unary

import nonlin
from nonlin.dtypes import FLOAT32
from nonlin.tools.audit.references import REFERENCES
from nonlin.tools.audit.truth import true_values

pytestmark = pytest.mark.filterwarnings("ignore:.*quantize")
either_dtype = pytest.mark.parametrize("dtype", ["uint8", "int8"])


def every_code(dtype):
    return np.random.default_rng(0).permutation(np.arange(1280) % 256).astype("u1").view(dtype)


@every_unary
@either_dtype
def test_against_the_reference(variant, dtype, device):
    q, limits = every_code(dtype), np.iinfo(dtype)
    values = true_values(
        REFERENCES[variant.name].value, [(q - 100.0) * 0.0517], FLOAT32, variant.values
    ).nearest
    expected = np.clip(np.rint(values / 0.0193) + 20, limits.min, limits.max).astype(dtype)
    options = {"out_scale": 0.0193, "out_zero_point": 20, **variant.parameters}
    for codes in (q, torch.from_numpy(q).to(device)):
        result = variant.activation.quantized(codes, 0.0517, 100, **options)
        assert result.dtype == codes.dtype
        assert result.tolist() == expected.tolist()


@either_dtype
def test_default_output_ranges(dtype):
    low = np.iinfo(dtype).min
    q = np.array([low, low + 128, low + 255], dtype)
    for function in (nonlin.sigmoid, nonlin.hardsigmoid, nonlin.tanh):
        assert function.quantized(q, 1.0, low + 128).tolist() == [low, low + 128, low + 255]
    assert nonlin.relu.quantized(q, 0.1, low + 128).tolist() == [low + 128] * 2 + [low + 255]


def test_ties_round_to_even_and_large_scales_do_not_overflow():
    q = np.arange(6, dtype=np.uint8)
    assert nonlin.relu.quantized(q, 1, 0, out_scale=2).tolist() == [0, 0, 1, 2, 2, 2]
    assert nonlin.sigmoid.quantized(np.full(65, 255, "u1"), 1028.02, 255).tolist() == [128] * 65


def test_layouts_and_destinations():
    q = every_code("uint8").reshape(40, 32)
    expected = nonlin.gelu.quantized(q, 0.05, 128)
    assert (nonlin.gelu.quantized(q.T[::-2], 0.05, 128) == expected.T[::-2]).all()
    out = np.zeros((40, 64), np.uint8)
    nonlin.gelu.quantized(q, 0.05, 128, out=out[:, ::2])
    assert (out[:, ::2] == expected).all() and not out[:, 1::2].any()
    assert (nonlin.gelu.quantized(q, 0.05, 128, inplace=True) == expected).all()


@pytest.mark.parametrize("dtype", [torch.quint8, torch.qint8])
@pytest.mark.parametrize("name", ["sigmoid", "hardsigmoid", "tanh", "relu"])
def test_pytorchs_quantized_tensors(name, dtype):
    x = torch.quantize_per_tensor(torch.randn(2, 5, 6, 7) * 3, 0.05, 10, dtype)
    x = x.contiguous(memory_format=torch.channels_last)[:, 1:]
    ours, theirs = getattr(nonlin, name)(x), getattr(torch.nn.functional, name)(x)
    assert (ours.q_scale(), ours.q_zero_point()) == (theirs.q_scale(), theirs.q_zero_point())
    assert ours.is_contiguous(memory_format=torch.channels_last)
    exact = getattr(nonlin, name).quantized(x.int_repr(), x.q_scale(), x.q_zero_point())
    assert torch.equal(ours.int_repr(), exact)
    assert (exact.int() - theirs.int_repr().int()).abs().max() <= 1
    assert torch.equal(getattr(nonlin, name)(x.clone(), inplace=True), ours)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda q: nonlin.relu.quantized(q.astype("i2"), 1, 0), TypeError, "int8 or uint8"),
        (lambda q: nonlin.relu.quantized(q, 0, 0), ValueError, "scale must be"),
        (lambda q: nonlin.relu.quantized(q, 1, 256), ValueError, "zero_point must be"),
        (lambda q: nonlin.relu.quantized(q, 1, 0, out_zero_point=0.5), ValueError, "out_zero"),
        (lambda q: nonlin.relu.quantized(q, 1, None), ValueError, "zero_point must be"),
        (lambda q: nonlin.swiglu.quantized(q, 1, 0), TypeError, "one array"),
        (lambda q: nonlin.elu.quantized(q, 1, 0, beta=1), TypeError, "no parameter 'beta'"),
        (lambda q: nonlin.threshold.quantized(q, 1, 0), TypeError, "needs a value"),
        (
            lambda q: nonlin.relu(torch.quantize_per_tensor(torch.ones(2), 1.0, 0, torch.qint32)),
            TypeError,
            "quint8 or qint8",
        ),
    ],
)
def test_mistakes(call, error, message):
    with pytest.raises(error, match=message):
        call(np.zeros(4, np.uint8))
