"""torch.func and forward mode. The danger is a silent zero, so all is compared with PyTorch."""

import pytest
import torch
from support.citizens import every_kind, own
from torch import func
from torch.autograd import forward_ad, functional


def total(f):
    return lambda x: f(x).square().sum()


def dual(f):
    def tangent(x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(f(forward_ad.make_dual(x, x.cos()))).tangent

    return tangent


TRANSFORMS = {
    "grad": lambda f: func.grad(total(f)),
    "vmap": lambda f: func.vmap(f),
    "vmap_last": lambda f: func.vmap(f, in_dims=1, out_dims=1),
    "vmap_grad": lambda f: func.vmap(func.grad(total(f))),
    "grad_vmap": lambda f: func.grad(total(func.vmap(f))),
    "jvp": lambda f: lambda x: func.jvp(f, (x,), (x.cos(),)),
    "jacrev": func.jacrev,
    "jacfwd": func.jacfwd,
    "hessian": lambda f: func.hessian(total(f)),
    "jacfwd_jacfwd": lambda f: func.jacfwd(func.jacfwd(f)),
    "jacrev_jacfwd": lambda f: func.jacrev(func.jacfwd(f)),
    "jacrev_jacrev": lambda f: func.jacrev(func.jacrev(f)),
    "third_forward": lambda f: func.jacfwd(func.jacfwd(func.jacfwd(total(f)))),
    "functionalize": func.functionalize,
    "linearize": lambda f: lambda x: func.linearize(f, x)[1](x.cos()),
    "dual": dual,
    "vectorized_jacobian": lambda f: lambda x: functional.jacobian(f, x, vectorize=True),
    "double_backward": lambda f: lambda x: functional.hessian(total(f), x),
}


@every_kind
@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=list(TRANSFORMS))
@pytest.mark.filterwarnings("ignore:Attempted to insert a get_attr")
def test_transform(transform, ours, theirs):
    x = torch.randn(2, 4, dtype=torch.float64)
    ours(x)  # so that every shortcut is ready to be taken by mistake
    try:
        expected = transform(theirs)(x)
    except RuntimeError as error:  # PyTorch cannot nest forward mode over a write in place
        with pytest.raises(RuntimeError, match=str(error)[:20]):
            transform(ours)(x)
    else:
        torch.testing.assert_close(transform(ours)(x), expected)


def test_vmap_over_a_parameter_alone():
    x, gains = torch.randn(3, 4), torch.tensor([1.0, 2.0])
    expected = torch.stack([own(x, 1.0), own(x, 2.0)])
    assert torch.equal(func.vmap(own, in_dims=(None, 0))(x, gains), expected)
