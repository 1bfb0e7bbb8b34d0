"""One activation of each kind that PyTorch's machinery must handle, beside PyTorch's own."""

import pytest
import torch
from torch.nn import functional

import nonlin
from nonlin import ops


@nonlin.activation
def own(x, gain=1.5):
    return gain * ops.tanh(x) * ops.where(x > 0, x, 0.5)


PAIRS = {
    "masked": (lambda x: nonlin.leaky_relu(x, 0.2), lambda x: functional.leaky_relu(x, 0.2)),
    "smooth": (nonlin.gelu, functional.gelu),
    "in_place": (lambda x: nonlin.silu(x * 1, True), lambda x: (x * 1).copy_(x * x.sigmoid())),
    "gated": (lambda x: nonlin.swiglu(x, x.flip(-1)), lambda x: x * x.sigmoid() * x.flip(-1)),
    "packed": (nonlin.glu, lambda x: x.chunk(2, -1)[0] * x.chunk(2, -1)[1].sigmoid()),
    "own": (lambda x: own(x, 2.0), lambda x: 2 * x.tanh() * torch.where(x > 0, x, 0.5)),
    "learned": (
        lambda x: own(x, x.mean()),
        lambda x: x.mean() * x.tanh() * torch.where(x > 0, x, 0.5),
    ),
}
every_kind = pytest.mark.parametrize(("ours", "theirs"), PAIRS.values(), ids=list(PAIRS))


def everything(side):
    """All kinds in one function, for machinery that is slow to start. Side 0 is ours."""
    return lambda x: torch.cat([pair[side](x) for pair in PAIRS.values()], -1)


class Wrapped(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def assert_same_training(ours, theirs, x):
    x = x.detach().requires_grad_()
    results = ours(x), theirs(x)
    weights = torch.randn_like(results[1])
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(each, x, weights) for each in results))
