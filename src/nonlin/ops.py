"""The operations that a definition under `@nonlin.activation` may use.

Arithmetic, comparisons, `&`, `|`, `~` and integer powers work as operators.
"""

from nonlin.approx import exponential, gaussian, logarithm, logistic
from nonlin.ir.value import Operand, Value, clamp, fma, maximum, minimum, sign, sqrt, where
from nonlin.ir.value import absolute as abs

__all__ = [
    "abs",
    "clamp",
    "erf",
    "erfc",
    "exp",
    "expm1",
    "fma",
    "log",
    "log1p",
    "maximum",
    "minimum",
    "sigmoid",
    "sign",
    "softplus",
    "sqrt",
    "tanh",
    "where",
]


def exp(x: Operand) -> Value:
    """e to the power x."""
    return exponential.exp(x)


def expm1(x: Operand) -> Value:
    """exp(x) - 1, accurate near 0."""
    return exponential.expm1(x)


def log(x: Operand) -> Value:
    """The natural logarithm: -inf at 0 and NaN below."""
    return logarithm.log(x)


def log1p(x: Operand) -> Value:
    """log(1 + x), accurate near 0."""
    return logarithm.log1p(x)


def tanh(x: Operand) -> Value:
    """The hyperbolic tangent."""
    return logistic.tanh(x)


def sigmoid(x: Operand) -> Value:
    """1 / (1 + exp(-x)), with a gradient that is right in both tails."""
    return logistic.sigmoid(x)


def softplus(x: Operand) -> Value:
    """log(1 + exp(x)), without overflow."""
    return logistic.softplus(x)


def erf(x: Operand) -> Value:
    """The error function."""
    return gaussian.erf(x)


def erfc(x: Operand) -> Value:
    """1 - erf(x), accurate for large x."""
    return gaussian.erfc(x)
