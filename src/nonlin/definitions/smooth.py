"""Activations built on exp. Their gradients are within 8 ULP, tails included."""

import math
from fractions import Fraction
from typing import Literal

from nonlin import ops
from nonlin.approx.blocks import SQRT_2PI
from nonlin.approx.exponential import decay, negative_expm1
from nonlin.approx.gaussian import x_times_normal_cdf
from nonlin.approx.logistic import tanh_remainder
from nonlin.approx.self_gated import x_times_sigmoid, x_times_tanh_softplus
from nonlin.definitions.registry import builtin
from nonlin.ir.definition import Scalar, Threshold
from nonlin.ir.value import Value

_SELU_SCALE = 1.0507009873554804934193349852946
_SELU_FLOOR = 1.7580993408473768599402175208123  # scale * alpha

_silu = x_times_sigmoid(1)
_quick_gelu = x_times_sigmoid(Fraction("1.702"))
# (1 + tanh(u)) / 2 is sigmoid(2 u), which does not cancel below 0.
_tanh_gelu = x_times_sigmoid(4 / SQRT_2PI, 4 / SQRT_2PI * Fraction("0.044715"))


@builtin(quantized_range=(1 / 256, 0))
def sigmoid(x: Value) -> Value:
    """1 / (1 + exp(-x)). Within 2.5 ULP, with a gradient that is right in both tails."""
    return ops.sigmoid(x)


@builtin(quantized_range=(1 / 128, 128))
def tanh(x: Value) -> Value:
    """The hyperbolic tangent. Within 4 ULP."""
    return ops.tanh(x)


@builtin(positional_inplace=True)
def silu(x: Value) -> Value:
    """x * sigmoid(x), also called swish. Within 4 ULP."""
    return _silu(x)


@builtin()
def gelu(x: Value, approximate: Literal["none", "tanh"] = "none") -> Value:
    """x * Phi(x), where Phi is the normal distribution function. Within 6 ULP.

    With approximate="tanh", x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x ** 3))).
    """
    return _tanh_gelu(x) if approximate == "tanh" else x_times_normal_cdf(x)


@builtin()
def quick_gelu(x: Value) -> Value:
    """x * sigmoid(1.702 * x). Within 6 ULP."""
    return _quick_gelu(x)


@builtin(positional_inplace=True)
def mish(x: Value) -> Value:
    """x * tanh(softplus(x)). Within 4 ULP."""
    return x_times_tanh_softplus(x)


def _divisor(label: str, value: float) -> str | None:
    return f"{label} must be finite and not 0" if value == 0 or math.isinf(value) else None


@builtin(
    complaint=lambda beta, threshold: _divisor("beta", beta),
    autocast=dict.fromkeys(("cuda", "mps", "xpu"), "float32"),
)
def softplus(x: Value, beta: Scalar = 1.0, threshold: Threshold = 20.0) -> Value:
    """log(1 + exp(beta * x)) / beta, and exactly x where beta * x > threshold. Within 4 ULP."""
    return ops.where(beta * x > threshold, x, ops.softplus(beta * x) * (1 / beta))


@softplus.derivative
def _(x: Value, beta: Value, threshold: Value) -> Value:
    return ops.where(beta * x > threshold, 1, ops.sigmoid(beta * x))


@builtin()
def logsigmoid(x: Value) -> Value:
    """log(sigmoid(x)). Within 4 ULP."""
    return -ops.softplus(-x)


@builtin(positional_inplace=True)
def elu(x: Value, alpha: Scalar = 1.0) -> Value:
    """x above 0, else alpha * (exp(x) - 1). Within 4 ULP. The gradient at 0 is alpha."""
    return ops.where(x > 0, x, ops.fma(alpha, negative_expm1(x), 0))  # +0 if alpha is 0


@elu.derivative
def _(x: Value, alpha: Value) -> Value:
    return ops.where(x > 0, 1, decay(alpha, x))


@builtin(positional_inplace=True, complaint=lambda alpha: _divisor("alpha", alpha))
def celu(x: Value, alpha: Scalar = 1.0) -> Value:
    """x above 0, else alpha * (exp(x / alpha) - 1). Within 4 ULP."""
    return ops.where(x > 0, x, alpha * ops.expm1(ops.where(x > 0, 0, x) / alpha))


@celu.derivative
def _(x: Value, alpha: Value) -> Value:
    return ops.where(x > 0, 1, ops.exp(x / alpha))


@builtin(positional_inplace=True)
def selu(x: Value) -> Value:
    """1.0507... * elu(x, 1.6732...). Within 4 ULP. The gradient at 0 is that from below."""
    return ops.where(x > 0, _SELU_SCALE * x, _SELU_FLOOR * negative_expm1(x))


@selu.derivative
def _(x: Value) -> Value:
    return ops.where(x > 0, _SELU_SCALE, decay(_SELU_FLOOR, x))


@builtin()
def softsign(x: Value) -> Value:
    """x / (1 + |x|). Within 4 ULP."""
    held = ops.clamp(x, -(2.0**60), 2.0**60)  # inf / inf would be NaN
    return held / (1 + abs(held))


@softsign.derivative
def _(x: Value) -> Value:
    return (1 / (1 + abs(x))) ** 2


@builtin()
def tanhshrink(x: Value) -> Value:
    """x - tanh(x). Within 4 ULP, near 0 too."""
    return tanh_remainder(x)
