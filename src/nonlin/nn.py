"""PyTorch modules. Each is a subclass of its namesake in torch.nn, where there is one."""

from __future__ import annotations

import functools
from typing import Any, TypeVar

from nonlin.extras import require

require("torch", extra="torch")

from torch import Tensor, nn  # noqa: E402
from torch.compiler import is_exporting  # noqa: E402
from torch.jit import is_tracing  # type: ignore[attr-defined]  # noqa: E402

from nonlin.core import Activation  # noqa: E402
from nonlin.definitions import gated, piecewise, smooth  # noqa: E402
from nonlin.modules import ActivationModule as ActivationModule  # noqa: E402

_Kind = TypeVar("_Kind", bound=type)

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


def _suits_namesake(module: nn.Module, x: Tensor) -> bool:
    held = vars(module)
    tensors = [
        each
        for each in (*held.values(), *module.parameters(), *module.buffers())
        if isinstance(each, Tensor)
    ]
    if isinstance(module, nn.PReLU):
        return module.weight.dtype == x.dtype
    is_reversed = held.get("inplace") and held.get("negative_slope", 0) < 0
    return (
        x.is_floating_point()
        and not tensors
        and not is_reversed
        and getattr(module, "_is_usual", True)
    )


def _exported_as_namesake(kind: _Kind) -> _Kind:
    """Exporters get torch.nn's own operator, which their back ends know by name."""
    ours, theirs = kind.forward, kind.__bases__[0].forward  # type: ignore[attr-defined]

    def forward(self: Any, input: Tensor) -> Any:
        is_exported = (is_exporting() or is_tracing()) and _suits_namesake(self, input)
        return (theirs if is_exported else ours)(self, input)

    # Dynamo limits the compilations of each code object, so classes must not share one.
    forward.__code__ = forward.__code__.replace()
    kind.forward = functools.wraps(ours)(forward)  # type: ignore[attr-defined]
    return kind


@_exported_as_namesake
class ReLU(nn.ReLU):
    """`nonlin.relu` as a module."""

    def forward(self, input: Tensor) -> Any:
        return piecewise.relu(input, inplace=self.inplace)


@_exported_as_namesake
class ReLU6(nn.ReLU6):
    """`nonlin.relu6` as a module."""

    def forward(self, input: Tensor) -> Any:
        return piecewise.hardtanh(input, self.min_val, self.max_val, inplace=self.inplace)


@_exported_as_namesake
class Hardtanh(nn.Hardtanh):
    """`nonlin.hardtanh` as a module."""

    def forward(self, input: Tensor) -> Any:
        return piecewise.hardtanh(input, self.min_val, self.max_val, inplace=self.inplace)


@_exported_as_namesake
class LeakyReLU(nn.LeakyReLU):
    """`nonlin.leaky_relu` as a module."""

    def forward(self, input: Tensor) -> Any:
        return piecewise.leaky_relu(input, self.negative_slope, inplace=self.inplace)


@_exported_as_namesake
class PReLU(nn.PReLU):
    """`nonlin.prelu` as a module that learns its weight."""

    def forward(self, input: Tensor) -> Any:
        return piecewise.prelu(input, self.weight)


@_exported_as_namesake
class Threshold(nn.Threshold):
    """`nonlin.threshold` as a module."""

    def forward(self, input: Tensor) -> Any:
        return piecewise.threshold(input, self.threshold, self.value, inplace=self.inplace)


@_exported_as_namesake
class Hardshrink(nn.Hardshrink):
    """`nonlin.hardshrink` as a module."""

    def forward(self, input: Tensor) -> Any:
        return piecewise.hardshrink(input, self.lambd)


@_exported_as_namesake
class Softshrink(nn.Softshrink):
    """`nonlin.softshrink` as a module."""

    def forward(self, input: Tensor) -> Any:
        return piecewise.softshrink(input, self.lambd)


@_exported_as_namesake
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
        return "" if self._is_usual else f"alpha={self.alpha}, beta={self.beta}"

    @property
    def _is_usual(self) -> bool:
        given = self.alpha, self.beta
        return not any(isinstance(each, Tensor) for each in given) and given == (1 / 6, 0.5)


@_exported_as_namesake
class Hardswish(nn.Hardswish):
    """`nonlin.hardswish` as a module."""

    def forward(self, input: Tensor) -> Any:
        return piecewise.hardswish(input, inplace=self.inplace)


class SquaredReLU(nn.Module):
    """`nonlin.squared_relu` as a module."""

    def forward(self, input: Tensor) -> Any:
        return piecewise.squared_relu(input)


@_exported_as_namesake
class Sigmoid(nn.Sigmoid):
    """`nonlin.sigmoid` as a module."""

    def forward(self, input: Tensor) -> Any:
        return smooth.sigmoid(input)


@_exported_as_namesake
class Tanh(nn.Tanh):
    """`nonlin.tanh` as a module."""

    def forward(self, input: Tensor) -> Any:
        return smooth.tanh(input)


@_exported_as_namesake
class SiLU(nn.SiLU):
    """`nonlin.silu` as a module."""

    def forward(self, input: Tensor) -> Any:
        return smooth.silu(input, inplace=self.inplace)


@_exported_as_namesake
class GELU(nn.GELU):
    """`nonlin.gelu` as a module."""

    def forward(self, input: Tensor) -> Any:
        return smooth.gelu(input, self.approximate)


class QuickGELU(nn.Module):
    """`nonlin.quick_gelu` as a module."""

    def forward(self, input: Tensor) -> Any:
        return smooth.quick_gelu(input)


@_exported_as_namesake
class Mish(nn.Mish):
    """`nonlin.mish` as a module."""

    def forward(self, input: Tensor) -> Any:
        return smooth.mish(input, inplace=self.inplace)


@_exported_as_namesake
class Softplus(nn.Softplus):
    """`nonlin.softplus` as a module."""

    def forward(self, input: Tensor) -> Any:
        return smooth.softplus(input, self.beta, self.threshold)


@_exported_as_namesake
class LogSigmoid(nn.LogSigmoid):
    """`nonlin.logsigmoid` as a module."""

    def forward(self, input: Tensor) -> Any:
        return smooth.logsigmoid(input)


@_exported_as_namesake
class ELU(nn.ELU):
    """`nonlin.elu` as a module."""

    def forward(self, input: Tensor) -> Any:
        return smooth.elu(input, self.alpha, inplace=self.inplace)


@_exported_as_namesake
class CELU(nn.CELU):
    """`nonlin.celu` as a module."""

    def forward(self, input: Tensor) -> Any:
        return smooth.celu(input, self.alpha, inplace=self.inplace)


@_exported_as_namesake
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


@_exported_as_namesake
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
