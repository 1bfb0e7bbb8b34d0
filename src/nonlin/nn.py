"""PyTorch modules. Each is a subclass of its namesake in torch.nn, where there is one."""

from __future__ import annotations

from typing import Any

from nonlin.extras import require

require("torch", extra="torch")

from torch import Tensor, nn  # noqa: E402

from nonlin.core import Activation  # noqa: E402
from nonlin.definitions import gated, piecewise, smooth  # noqa: E402
from nonlin.frontends.torch.module import ActivationModule as ActivationModule  # noqa: E402

__all__ = [
    "CELU",
    "ELU",
    "GELU",
    "GLU",
    "SELU",
    "GeGLU",
    "Hardshrink",
    "Hardsigmoid",
    "Hardswish",
    "Hardtanh",
    "LeakyReLU",
    "LogSigmoid",
    "Mish",
    "PReLU",
    "QuickGELU",
    "ReGLU",
    "ReLU",
    "ReLU6",
    "SiLU",
    "Sigmoid",
    "Softplus",
    "Softshrink",
    "Softsign",
    "SquaredReLU",
    "SwiGLU",
    "Tanh",
    "Tanhshrink",
    "Threshold",
]


class ReLU(nn.ReLU):
    """`nonlin.relu` as a module."""

    def forward(self, input: Tensor) -> Any:
        return piecewise.relu(input, inplace=self.inplace)


class ReLU6(nn.ReLU6):
    """`nonlin.relu6` as a module."""

    def forward(self, input: Tensor) -> Any:
        return piecewise.hardtanh(input, self.min_val, self.max_val, inplace=self.inplace)


class Hardtanh(nn.Hardtanh):
    """`nonlin.hardtanh` as a module."""

    def forward(self, input: Tensor) -> Any:
        return piecewise.hardtanh(input, self.min_val, self.max_val, inplace=self.inplace)


class LeakyReLU(nn.LeakyReLU):
    """`nonlin.leaky_relu` as a module."""

    def forward(self, input: Tensor) -> Any:
        return piecewise.leaky_relu(input, self.negative_slope, inplace=self.inplace)


class PReLU(nn.PReLU):
    """`nonlin.prelu` as a module that learns its weight."""

    def forward(self, input: Tensor) -> Any:
        return piecewise.prelu(input, self.weight)


class Threshold(nn.Threshold):
    """`nonlin.threshold` as a module."""

    def forward(self, input: Tensor) -> Any:
        return piecewise.threshold(input, self.threshold, self.value, inplace=self.inplace)


class Hardshrink(nn.Hardshrink):
    """`nonlin.hardshrink` as a module."""

    def forward(self, input: Tensor) -> Any:
        return piecewise.hardshrink(input, self.lambd)


class Softshrink(nn.Softshrink):
    """`nonlin.softshrink` as a module."""

    def forward(self, input: Tensor) -> Any:
        return piecewise.softshrink(input, self.lambd)


class Hardsigmoid(nn.Hardsigmoid):
    """`nonlin.hardsigmoid` as a module."""

    # Also here, for an instance that began as torch.nn's.
    alpha = 1 / 6
    beta = 0.5

    def __init__(self, inplace: bool = False, *, alpha: float = alpha, beta: float = beta) -> None:
        super().__init__(inplace)
        self.alpha = alpha
        self.beta = beta

    def forward(self, input: Tensor) -> Any:
        return piecewise.hardsigmoid(input, inplace=self.inplace, alpha=self.alpha, beta=self.beta)

    def extra_repr(self) -> str:
        usual = (self.alpha, self.beta) == (Hardsigmoid.alpha, Hardsigmoid.beta)
        return "" if usual else f"alpha={self.alpha}, beta={self.beta}"


class Hardswish(nn.Hardswish):
    """`nonlin.hardswish` as a module."""

    def forward(self, input: Tensor) -> Any:
        return piecewise.hardswish(input, inplace=self.inplace)


class SquaredReLU(nn.Module):
    """`nonlin.squared_relu` as a module."""

    def forward(self, input: Tensor) -> Any:
        return piecewise.squared_relu(input)


class Sigmoid(nn.Sigmoid):
    """`nonlin.sigmoid` as a module."""

    def forward(self, input: Tensor) -> Any:
        return smooth.sigmoid(input)


class Tanh(nn.Tanh):
    """`nonlin.tanh` as a module."""

    def forward(self, input: Tensor) -> Any:
        return smooth.tanh(input)


class SiLU(nn.SiLU):
    """`nonlin.silu` as a module."""

    def forward(self, input: Tensor) -> Any:
        return smooth.silu(input, inplace=self.inplace)


class GELU(nn.GELU):
    """`nonlin.gelu` as a module."""

    def forward(self, input: Tensor) -> Any:
        return smooth.gelu(input, self.approximate)


class QuickGELU(nn.Module):
    """`nonlin.quick_gelu` as a module."""

    def forward(self, input: Tensor) -> Any:
        return smooth.quick_gelu(input)


class Mish(nn.Mish):
    """`nonlin.mish` as a module."""

    def forward(self, input: Tensor) -> Any:
        return smooth.mish(input, inplace=self.inplace)


class Softplus(nn.Softplus):
    """`nonlin.softplus` as a module."""

    def forward(self, input: Tensor) -> Any:
        return smooth.softplus(input, self.beta, self.threshold)


class LogSigmoid(nn.LogSigmoid):
    """`nonlin.logsigmoid` as a module."""

    def forward(self, input: Tensor) -> Any:
        return smooth.logsigmoid(input)


class ELU(nn.ELU):
    """`nonlin.elu` as a module."""

    def forward(self, input: Tensor) -> Any:
        return smooth.elu(input, self.alpha, inplace=self.inplace)


class CELU(nn.CELU):
    """`nonlin.celu` as a module."""

    def forward(self, input: Tensor) -> Any:
        return smooth.celu(input, self.alpha, inplace=self.inplace)


class SELU(nn.SELU):
    """`nonlin.selu` as a module."""

    def forward(self, input: Tensor) -> Any:
        return smooth.selu(input, inplace=self.inplace)


class Softsign(nn.Softsign):
    """`nonlin.softsign` as a module."""

    def forward(self, input: Tensor) -> Any:
        return smooth.softsign(input)


class Tanhshrink(nn.Tanhshrink):
    """`nonlin.tanhshrink` as a module."""

    def forward(self, input: Tensor) -> Any:
        return smooth.tanhshrink(input)


class GLU(nn.GLU):
    """`nonlin.glu` as a module."""

    def forward(self, input: Tensor) -> Any:
        return gated.glu(input, self.dim)


class _Gated(nn.Module):
    def __init__(self, dim: int = -1) -> None:
        super().__init__()
        self.dim = dim

    def extra_repr(self) -> str:
        return f"dim={self.dim}"

    def _gate(self, activation: Activation, gate: Tensor, up: Tensor | None, *choices: str) -> Any:
        return activation(gate, up, *choices, dim=self.dim if up is None else None)


class SwiGLU(_Gated):
    """`nonlin.swiglu` as a module, on two tensors or on one that is packed along `dim`."""

    def forward(self, gate: Tensor, up: Tensor | None = None) -> Any:
        return self._gate(gated.swiglu, gate, up)


class ReGLU(_Gated):
    """`nonlin.reglu` as a module, on two tensors or on one that is packed along `dim`."""

    def forward(self, gate: Tensor, up: Tensor | None = None) -> Any:
        return self._gate(gated.reglu, gate, up)


class GeGLU(_Gated):
    """`nonlin.geglu` as a module, on two tensors or on one that is packed along `dim`."""

    def __init__(self, dim: int = -1, approximate: str = "none") -> None:
        super().__init__(dim)
        self.approximate = approximate

    def forward(self, gate: Tensor, up: Tensor | None = None) -> Any:
        return self._gate(gated.geglu, gate, up, self.approximate)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, approximate={self.approximate!r}"
