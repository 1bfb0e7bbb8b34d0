"""Powers: a few products for a small whole exponent, and else exp2 of a double-length logarithm."""

import math
from functools import cache

from nonlin.approx import blocks
from nonlin.approx.blocks import rounder
from nonlin.approx.logarithm import double_length_log2, log
from nonlin.dtypes import DType
from nonlin.ir.composite import Composite
from nonlin.ir.graph import ONE
from nonlin.ir.value import Operand, Value, as_real, fma, rint, sqrt, two_sum, where

_MOST_FACTORS = 16  # each can add half a ULP


def as_written(x: Operand, y: Operand) -> Value:
    """`x ** y`."""
    exponent = as_real(y)
    if exponent.op == "real" and exponent.attr % 1 == 0 and abs(exponent.attr) <= _MOST_FACTORS:
        return _whole(int(exponent.attr))(x)
    return sqrt(x) if exponent.op == "real" and exponent.attr == 0.5 else real_power(x, y)


def accurate(x: Operand, y: Operand) -> Value:
    exponent = as_real(y)
    is_short = exponent.op == "real" and exponent.attr in (-1, 0, 1, 2, 3)
    return as_written(x, y) if is_short else real_power(x, y)


@cache
def _whole(n: int) -> Composite:
    def decomposition(x: Value) -> Value:
        result = Value(ONE)
        for bit in f"{abs(n):b}":
            result = result * result * x if bit == "1" else result * result
        return 1 / result if n < 0 else result

    def partials(x: Value) -> list[Operand]:
        # The chain rule would meet 0 times infinity wherever one of the products overflows.
        return [n * _whole(n)(x) / x if n < 0 else n and n * _whole(n - 1)(x)]

    return Composite(f"power {n}", decomposition=decomposition, partials=partials)


def _raised(dtype: DType, x: Value, y: Value, y_low: Value | None = None) -> Value:
    """x to the power y + y_low, with the special cases of C's pow."""
    a = abs(x)
    high, low = double_length_log2(dtype, a)
    size = y * where(a == 0, -math.inf, where(a < math.inf, high, a))
    # The last product rounds once into the subnormals, or overflows, as the true value does.
    magic = where(size < 0, rounder(dtype, 64), rounder(dtype, -64))
    s, q = blocks.exp2_parts(dtype, y, (high, low), magic)
    if y_low is not None:
        q = fma(y_low * high * math.log(2), q + 1, q)
    result = fma(q, s, s) * where(size < 0, 2.0**-64, 2.0**64)
    result = where(
        size > dtype.bias + 2, math.inf, where(size < -dtype.bias - dtype.digits - 2, 0, result)
    )
    result = where(a == 1, where(y == y, 1, y), where(a == a, result, a))
    is_whole = rint(y) == y if y_low is None else (rint(y) == y) & (rint(y_low) == y_low)
    is_odd = is_whole & (rint(y * 0.5) != y * 0.5)
    result = where(is_odd, blocks.with_sign_of(dtype, result, x), result)
    result = where((x < 0) & (x > -math.inf) & ~is_whole, math.nan, result)
    return where((y == 0) | (x == 1), 1, result)


def _lower_derivative(dtype: DType, x: Value, y: Value) -> Value:
    less, rest = two_sum(y, -1)
    return where(y == 0, 0, y * _raised(dtype, x, less, where(abs(y) < math.inf, rest, 0)))


def _partials(x: Value, y: Value) -> list[Value]:
    return [_derivative(x, y), where((x == 0) & (y >= 0), 0, real_power(x, y) * log(x))]


real_power: Composite = Composite("pow", arity=2, partials=_partials, lowering=_raised)
_derivative = Composite(
    "pow_derivative",
    arity=2,
    decomposition=lambda x, y: where(y == 0, 0, y * real_power(x, y - 1)),
    lowering=_lower_derivative,
)
