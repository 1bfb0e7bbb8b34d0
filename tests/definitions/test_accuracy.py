"""The error bounds, for every built-in, against the audit's independent references."""

import mpmath
import numpy as np
import pytest
import torch
from support.arrays import all_values, every_dtype, sample, to_numpy, to_torch

import nonlin
from nonlin import ops
from nonlin.dtypes import FLOAT32, FLOATS
from nonlin.tools.audit.errors import Check, distance_and_unit
from nonlin.tools.audit.inputs import inputs_for, special_values
from nonlin.tools.audit.measure import measure
from nonlin.tools.audit.references import PRODUCTS, REFERENCES
from nonlin.tools.audit.subjects import Subject
from nonlin.tools.audit.truth import Truth
from nonlin.tools.catalog import TRIALS, VARIANTS

PIECEWISE_LINEAR = [name for name, each in VARIANTS.items() if each.record.gradient_bound == 1]


def test_every_builtin_has_a_reference():
    assert set(VARIANTS) == set(REFERENCES) | set(PRODUCTS)
    assert {each.activation for each in VARIANTS.values()} == set(nonlin.activations.values())


@pytest.mark.parametrize("variant", [*VARIANTS.values(), *TRIALS], ids=lambda each: each.name)
@every_dtype
@pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])
def test_within_bound(variant, dtype, backward, device):
    dtype = FLOATS[dtype]
    inputs = inputs_for(dtype, 1 << 18 if dtype is FLOAT32 else 512)
    finding = measure(Check(variant, dtype, backward), Subject("nonlin", device), inputs)
    assert finding.passed, finding


@pytest.mark.parametrize("name", PIECEWISE_LINEAR)
def test_piecewise_linear_float32_equals_pytorch(name):
    values = [special_values(FLOAT32), inputs_for(FLOAT32).block(0), all_values("float16")]
    x = to_torch(np.concatenate([each.astype(np.float32) for each in values]))
    x = x[x.isfinite()].requires_grad_()
    ours, theirs = VARIANTS[name](x), VARIANTS[name].in_torch()(x)
    assert torch.equal(ours, theirs)
    assert torch.equal(*(torch.autograd.grad(y.sum(), x)[0] for y in (ours, theirs)))


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("hardtanh", {"min_val": -2.5, "max_val": 0.25}),
        ("leaky_relu", {"negative_slope": -2.0}),
        ("threshold", {"threshold": -1.0, "value": 7.0}),
        ("hardshrink", {"lambd": 2.0}),
        ("hardshrink", {"lambd": -1.0}),
        ("softshrink", {"lambd": 0.0}),
        ("softplus", {"beta": 3.0, "threshold": 5.0}),
        ("softplus", {"beta": -0.5}),
        ("elu", {"alpha": 2.5}),
        ("celu", {"alpha": 0.375}),  # PyTorch's gradient rounds alpha to float32
        ("celu", {"alpha": -2.0}),
    ],
)
def test_other_parameters_match_pytorch_in_float64(name, parameters):
    x = to_torch(sample(2000, "float64")).requires_grad_()
    ours, theirs = (getattr(each, name)(x, **parameters) for each in (nonlin, torch.nn.functional))
    torch.testing.assert_close(ours, theirs, rtol=1e-13, atol=0)
    gradients = (torch.autograd.grad(y.sum(), x)[0] for y in (ours, theirs))
    torch.testing.assert_close(*gradients, rtol=1e-13, atol=0)


OPERATIONS = {
    "exp": (mpmath.exp, 1.5),
    "expm1": (mpmath.expm1, 2),
    "log": (mpmath.log, 2),
    "log1p": (mpmath.log1p, 2),
    "sqrt": (mpmath.sqrt, 0.5),
    "erf": (mpmath.erf, 2),
    "erfc": (mpmath.erfc, 5),
    "softplus": (lambda x: mpmath.log1p(mpmath.exp(x)), 4),
}


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_operations_are_accurate_through_their_whole_range(name, dtype):
    reference, bound = OPERATIONS[name]
    x = inputs_for(FLOATS[dtype], 512).block(1)
    x = np.concatenate([x, inputs_for(FLOATS[dtype], 512).block(2) * x.dtype.type(1.1)])
    if name in ("log", "sqrt", "log1p"):
        x = np.concatenate([np.abs(x), special_values(FLOATS[dtype]), np.tanh(x) * 0.999])
        x = x[np.isfinite(x) & (x > (-1 if name == "log1p" else 0))].astype(dtype)
    else:
        x = x[np.abs(x) < 1000]
    with mpmath.workprec(120):
        exact = [reference(mpmath.mpf(each)) for each in x.tolist()]
        nearest = np.array([float(each) for each in exact])
        rest = [float(each - near) for each, near in zip(exact, nearest.tolist(), strict=True)]
    result = nonlin.activation(lambda x: getattr(ops, name)(x))(x).astype(np.float64)
    with np.errstate(invalid="ignore"):
        truth = Truth(nearest, np.nan_to_num(rest, posinf=0, neginf=0))
        distance, unit = distance_and_unit(result, truth, FLOATS[dtype])
    judged = (nearest > FLOATS[dtype].smallest_normal) | (name != "softplus")
    assert (distance / unit)[judged].max() <= bound


@pytest.mark.parametrize("name", [*OPERATIONS, "tanh", "sigmoid", "abs"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_operations_at_special_values(name, dtype):
    x = to_torch(np.array([np.nan, np.inf, -np.inf, 0, -1, -2, 1, 1e30, -1e30], dtype))
    reference = torch.nn.functional.softplus if name == "softplus" else getattr(torch, name)
    result = nonlin.activation(lambda x: getattr(ops, name)(x))(x)
    np.testing.assert_allclose(to_numpy(result), to_numpy(reference(x)), rtol=1e-6)
