# Written by scripts/write_stub.py.
# mypy: disable-error-code="override"
from collections.abc import Mapping
from typing import Literal, TypeVar

from nonlin.core import Activation

_Array = TypeVar("_Array")

activations: Mapping[str, Activation]

class _Celu(Activation):
    def __call__(
        self,
        input: _Array,
        alpha: float | _Array = 1.0,
        inplace: bool = False,
        *,
        out: _Array | None = None,
        where: object = True,
    ) -> _Array:
        """x above 0, else alpha * (exp(x / alpha) - 1). Within 4 ULP."""

celu: _Celu

class _Elu(Activation):
    def __call__(
        self,
        input: _Array,
        alpha: float | _Array = 1.0,
        inplace: bool = False,
        *,
        out: _Array | None = None,
        where: object = True,
    ) -> _Array:
        """x above 0, else alpha * (exp(x) - 1). Within 4 ULP. The gradient at 0 is alpha."""

elu: _Elu

class _Geglu(Activation):
    def __call__(
        self,
        gate: _Array,
        up: float | _Array | None = None,
        approximate: Literal["none", "tanh"] = "none",
        *,
        dim: int | None = None,
        out: _Array | None = None,
        inplace: bool = False,
        where: object = True,
    ) -> _Array:
        """gelu(gate) * up. Given one array, its first half along `dim` gates its second."""

geglu: _Geglu

class _Gelu(Activation):
    def __call__(
        self,
        input: _Array,
        approximate: Literal["none", "tanh"] = "none",
        *,
        out: _Array | None = None,
        inplace: bool = False,
        where: object = True,
    ) -> _Array:
        """x * Phi(x), where Phi is the normal distribution function. Within 6 ULP.

        With approximate="tanh", x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x ** 3))).
        """

gelu: _Gelu

class _Glu(Activation):
    def __call__(
        self,
        input: _Array,
        dim: int = -1,
        *,
        out: _Array | None = None,
        inplace: bool = False,
        where: object = True,
    ) -> _Array:
        """The first half of x along `dim`, times the sigmoid of the second half."""

glu: _Glu

class _Hardshrink(Activation):
    def __call__(
        self,
        input: _Array,
        lambd: float | _Array = 0.5,
        *,
        out: _Array | None = None,
        inplace: bool = False,
        where: object = True,
    ) -> _Array:
        """0 where |x| <= lambd, else x. Exact. The gradient is 0 at -lambd and lambd."""

hardshrink: _Hardshrink

class _Hardsigmoid(Activation):
    def __call__(
        self,
        input: _Array,
        inplace: bool = False,
        *,
        alpha: float | _Array = 0.16666666666666666,
        beta: float | _Array = 0.5,
        out: _Array | None = None,
        where: object = True,
    ) -> _Array:
        """alpha * x + beta, clamped to [0, 1]. Within 1 ULP; in float32, PyTorch's bits.

        The defaults are PyTorch's; alpha=0.2 gives the function of Keras 2 and ONNX. The gradient
        is 0 at both corners and at NaN.
        """

hardsigmoid: _Hardsigmoid

class _Hardswish(Activation):
    def __call__(
        self,
        input: _Array,
        inplace: bool = False,
        *,
        out: _Array | None = None,
        where: object = True,
    ) -> _Array:
        """x * hardsigmoid(x). Within 4 ULP. The gradient is 0 at -3 and 1 at 3."""

hardswish: _Hardswish

class _Hardtanh(Activation):
    def __call__(
        self,
        input: _Array,
        min_val: float | _Array = -1.0,
        max_val: float | _Array = 1.0,
        inplace: bool = False,
        *,
        out: _Array | None = None,
        where: object = True,
    ) -> _Array:
        """x clamped to [min_val, max_val]. Exact. The gradient is 0 at both bounds."""

hardtanh: _Hardtanh

class _LeakyRelu(Activation):
    def __call__(
        self,
        input: _Array,
        negative_slope: float | _Array = 0.01,
        inplace: bool = False,
        *,
        out: _Array | None = None,
        where: object = True,
    ) -> _Array:
        """x above 0, else negative_slope * x. Within 1 ULP. The gradient at 0 is the slope."""

leaky_relu: _LeakyRelu

class _Logsigmoid(Activation):
    def __call__(
        self,
        input: _Array,
        *,
        out: _Array | None = None,
        inplace: bool = False,
        where: object = True,
    ) -> _Array:
        """log(sigmoid(x)). Within 4 ULP."""

logsigmoid: _Logsigmoid

class _Mish(Activation):
    def __call__(
        self,
        input: _Array,
        inplace: bool = False,
        *,
        out: _Array | None = None,
        where: object = True,
    ) -> _Array:
        """x * tanh(softplus(x)). Within 4 ULP."""

mish: _Mish

class _Prelu(Activation):
    def __call__(
        self,
        input: _Array,
        weight: float | _Array,
        *,
        out: _Array | None = None,
        inplace: bool = False,
        where: object = True,
    ) -> _Array:
        """leaky_relu with a learned slope: one in all, or one for each channel along axis 1."""

prelu: _Prelu

class _QuickGelu(Activation):
    def __call__(
        self,
        input: _Array,
        *,
        out: _Array | None = None,
        inplace: bool = False,
        where: object = True,
    ) -> _Array:
        """x * sigmoid(1.702 * x). Within 6 ULP."""

quick_gelu: _QuickGelu

class _Reglu(Activation):
    def __call__(
        self,
        gate: _Array,
        up: float | _Array | None = None,
        *,
        dim: int | None = None,
        out: _Array | None = None,
        inplace: bool = False,
        where: object = True,
    ) -> _Array:
        """relu(gate) * up. Given one array, its first half along `dim` gates its second."""

reglu: _Reglu

class _Relu(Activation):
    def __call__(
        self,
        input: _Array,
        inplace: bool = False,
        *,
        out: _Array | None = None,
        where: object = True,
    ) -> _Array:
        """max(x, 0). Exact. The gradient is 0 at 0."""

relu: _Relu

class _Relu6(Activation):
    def __call__(
        self,
        input: _Array,
        inplace: bool = False,
        *,
        out: _Array | None = None,
        where: object = True,
    ) -> _Array:
        """x clamped to [0, 6]. Exact. The gradient is 0 at 0 and at 6."""

relu6: _Relu6

class _Selu(Activation):
    def __call__(
        self,
        input: _Array,
        inplace: bool = False,
        *,
        out: _Array | None = None,
        where: object = True,
    ) -> _Array:
        """1.0507... * elu(x, 1.6732...). Within 4 ULP. The gradient at 0 is that from below."""

selu: _Selu

class _Sigmoid(Activation):
    def __call__(
        self,
        input: _Array,
        *,
        out: _Array | None = None,
        inplace: bool = False,
        where: object = True,
    ) -> _Array:
        """1 / (1 + exp(-x)). Within 2.5 ULP, with a gradient that is right in both tails."""

sigmoid: _Sigmoid

class _Silu(Activation):
    def __call__(
        self,
        input: _Array,
        inplace: bool = False,
        *,
        out: _Array | None = None,
        where: object = True,
    ) -> _Array:
        """x * sigmoid(x), also called swish. Within 4 ULP."""

silu: _Silu

class _Softplus(Activation):
    def __call__(
        self,
        input: _Array,
        beta: float | _Array = 1.0,
        threshold: float | _Array = 20.0,
        *,
        out: _Array | None = None,
        inplace: bool = False,
        where: object = True,
    ) -> _Array:
        """log(1 + exp(beta * x)) / beta, and exactly x where beta * x > threshold. Within 4 ULP."""

softplus: _Softplus

class _Softshrink(Activation):
    def __call__(
        self,
        input: _Array,
        lambd: float | _Array = 0.5,
        *,
        out: _Array | None = None,
        inplace: bool = False,
        where: object = True,
    ) -> _Array:
        """x moved lambd toward 0, stopping there. Within 1 ULP. The gradient is 0 at +-lambd."""

softshrink: _Softshrink

class _Softsign(Activation):
    def __call__(
        self,
        input: _Array,
        *,
        out: _Array | None = None,
        inplace: bool = False,
        where: object = True,
    ) -> _Array:
        """x / (1 + |x|). Within 4 ULP."""

softsign: _Softsign

class _SquaredRelu(Activation):
    def __call__(
        self,
        input: _Array,
        *,
        out: _Array | None = None,
        inplace: bool = False,
        where: object = True,
    ) -> _Array:
        """relu(x) ** 2. Correctly rounded."""

squared_relu: _SquaredRelu

class _Swiglu(Activation):
    def __call__(
        self,
        gate: _Array,
        up: float | _Array | None = None,
        *,
        dim: int | None = None,
        out: _Array | None = None,
        inplace: bool = False,
        where: object = True,
    ) -> _Array:
        """silu(gate) * up. Given one array, its first half along `dim` gates its second."""

swiglu: _Swiglu

class _Tanh(Activation):
    def __call__(
        self,
        input: _Array,
        *,
        out: _Array | None = None,
        inplace: bool = False,
        where: object = True,
    ) -> _Array:
        """The hyperbolic tangent. Within 4 ULP."""

tanh: _Tanh

class _Tanhshrink(Activation):
    def __call__(
        self,
        input: _Array,
        *,
        out: _Array | None = None,
        inplace: bool = False,
        where: object = True,
    ) -> _Array:
        """x - tanh(x). Within 4 ULP, near 0 too."""

tanhshrink: _Tanhshrink

class _Threshold(Activation):
    def __call__(
        self,
        input: _Array,
        threshold: float | _Array,
        value: float | _Array,
        inplace: bool = False,
        *,
        out: _Array | None = None,
        where: object = True,
    ) -> _Array:
        """x above the threshold, else value. Exact. The gradient is 0 at the threshold."""

threshold: _Threshold

__all__ = [
    "activations",
    "celu",
    "elu",
    "geglu",
    "gelu",
    "glu",
    "hardshrink",
    "hardsigmoid",
    "hardswish",
    "hardtanh",
    "leaky_relu",
    "logsigmoid",
    "mish",
    "prelu",
    "quick_gelu",
    "reglu",
    "relu",
    "relu6",
    "selu",
    "sigmoid",
    "silu",
    "softplus",
    "softshrink",
    "softsign",
    "squared_relu",
    "swiglu",
    "tanh",
    "tanhshrink",
    "threshold",
]
