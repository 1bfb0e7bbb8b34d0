"""The operations of a definition under `@nonlin.activation`, in nonlin's own spelling.

Arithmetic, powers, comparisons, `&`, `|`, `^` and `~` work as operators.
"""

from typing import TYPE_CHECKING, NoReturn

from nonlin.approx import circular, exponential, gaussian, logarithm, logistic, power
from nonlin.ir.value import Operand, Value, clamp, floor, fma, maximum, minimum, sign, sqrt, where
from nonlin.ir.value import absolute as abs
from nonlin.ir.value import rint as round

__all__ = [
    "abs",
    "atan",
    "clamp",
    "cos",
    "erf",
    "erfc",
    "exp",
    "expm1",
    "floor",
    "fma",
    "log",
    "log1p",
    "maximum",
    "minimum",
    "pow",
    "round",
    "sigmoid",
    "sign",
    "sin",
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


def sin(x: Operand) -> Value:
    """The sine. Within 2.5 ULP, however large x is."""
    return circular.sin(x)


def cos(x: Operand) -> Value:
    """The cosine. Within 2.5 ULP, however large x is."""
    return circular.cos(x)


def atan(x: Operand) -> Value:
    """The arctangent. Within 2.5 ULP."""
    return circular.atan(x)


def pow(x: Operand, y: Operand) -> Value:
    """x to the power y, with C's special cases. Within 4 ULP."""
    return power.accurate(x, y)


if not TYPE_CHECKING:

    def __getattr__(name: str) -> NoReturn:
        raise AttributeError(f"nonlin.ops has no {name!r}; it has {', '.join(__all__)}")
