"""Gated products and prelu: several arrays in one call."""

import numpy as np
import pytest
import torch
from support.arrays import assert_same_bits, every_dtype, sample, to_numpy, to_torch
from support.autograd import saved_tensors

import nonlin
from nonlin.definitions.shapes import Gated
from nonlin.tools.catalog import VARIANTS

GATED = {name: each for name, each in VARIANTS.items() if each.arity == 2 and not each.is_halved}
PACKED = {name: each for name, each in GATED.items() if isinstance(each.activation, Gated)}
every_gated = pytest.mark.parametrize("variant", GATED.values(), ids=list(GATED))


@pytest.mark.parametrize("variant", PACKED.values(), ids=list(PACKED))
@every_dtype
@pytest.mark.parametrize("dim", [0, -1])
def test_packed_is_the_two_halves(variant, dtype, dim, device):
    packed = sample((6, 5, 140), dtype)
    halves = [each.copy() for each in np.split(packed, 2, dim)]
    dy = sample(halves[0].shape, dtype, seed=1)
    expected = np.concatenate(variant.backward(dy, *halves), dim)
    assert_same_bits(variant(packed, dim=dim), variant(*halves))
    assert_same_bits(variant.activation.backward(dy, packed, dim=dim, **variant.choices), expected)

    tensor = to_torch(packed, device).requires_grad_()
    with saved_tensors() as saved:
        y = variant(tensor, dim=dim)
    with torch.profiler.profile() as profile:
        y.backward(to_torch(dy, device))
    assert [each.data_ptr() for each in saved] == [tensor.data_ptr()]
    assert not {"aten::cat", "aten::add", "aten::copy_"} & {each.name for each in profile.events()}
    assert_same_bits(y, variant(*halves))
    assert_same_bits(tensor.grad, expected)
    assert_same_bits(tensor, packed)


@every_gated
def test_only_the_inputs_are_saved_and_they_are_left_alone(variant, device):
    arrays = sample((4, 9)), sample((4, 9), seed=1)
    gate, up = (to_torch(each, device).requires_grad_() for each in arrays)
    with saved_tensors() as saved:
        variant(gate, up).sum().backward()
    assert [each.data_ptr() for each in saved] == [gate.data_ptr(), up.data_ptr()]
    for tensor, array, gradient in zip(
        (gate, up), arrays, variant.backward(1, *arrays), strict=True
    ):
        assert_same_bits(tensor, array)
        assert_same_bits(tensor.grad, gradient)


@every_gated
@pytest.mark.parametrize("shapes", [((3, 1, 4), (5, 1)), ((), (2, 3)), ((2, 3), (3,))])
def test_gradients_are_summed_back(variant, shapes):
    arrays = [sample(shape, "float64", seed) for seed, shape in enumerate(shapes)]
    tensors = [to_torch(each).requires_grad_() for each in arrays]
    expected = torch.autograd.grad(variant.in_torch()(*tensors).sum(), tensors)
    torch.testing.assert_close(torch.autograd.grad(variant(*tensors).sum(), tensors), expected)
    torch.testing.assert_close(tuple(map(to_torch, variant.backward(1, *arrays))), expected)


@pytest.mark.parametrize(
    "dtypes", [("float16", "bfloat16"), ("bfloat16", "float32"), ("float64", "float16")]
)
def test_two_dtypes_are_promoted(dtypes):
    gate, up = (
        to_torch(sample(70, each, seed)).requires_grad_() for seed, each in enumerate(dtypes)
    )
    wide = torch.result_type(gate, up)
    y, expected = nonlin.swiglu(gate, up), nonlin.swiglu(gate.to(wide), up.to(wide))
    assert_same_bits(y, expected)
    assert_same_bits(nonlin.swiglu(to_numpy(gate), to_numpy(up)), expected)
    for pair in zip(
        *(torch.autograd.grad(r.sum(), (gate, up)) for r in (y, expected)), strict=True
    ):
        assert_same_bits(*pair)
    assert nonlin.swiglu(gate, up[0]).dtype == torch.result_type(gate, up[0])


def test_glu_gates_with_the_second_half():
    x = torch.randn(4, 6, dtype=torch.float64)
    for dim in (0, 1, -1):
        torch.testing.assert_close(nonlin.glu(x, dim), torch.nn.functional.glu(x, dim))


@pytest.mark.parametrize(
    ("shape", "weights"), [((2, 3, 4, 5), 3), ((2, 3), 3), ((2, 3, 4), 1), ((5,), 1), ((), 1)]
)
def test_prelu_is_per_channel(shape, weights):
    x = torch.randn(shape, dtype=torch.float64, requires_grad=True)
    weight = torch.tensor([0.0, -0.5, 2.0][:weights], dtype=torch.float64, requires_grad=True)
    ours, theirs = nonlin.prelu(x, weight), torch.nn.functional.prelu(x, weight)
    expected = torch.autograd.grad(theirs.sum(), (x, weight))
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(torch.autograd.grad(ours.sum(), (x, weight)), expected)
    in_numpy = nonlin.prelu.backward(1, to_numpy(x), to_numpy(weight))
    torch.testing.assert_close(tuple(map(to_torch, in_numpy)), expected)
