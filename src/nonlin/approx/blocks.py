"""Pieces that the approximations share: constants, polynomials and the reduction of 2^x."""

import math
from collections.abc import Sequence
from fractions import Fraction

from nonlin.approx.coefficients import EXP2, EXP2_DIVISOR, LOW_PRECISION_EXP2
from nonlin.dtypes import DType
from nonlin.ir.graph import node
from nonlin.ir.value import Operand, Value, apply, as_real, fma, where

LN2 = Fraction("0.693147180559945309417232121458176568075500134")
LOG2_E = 1 / LN2
SQRT_2 = Fraction("1.414213562373095048801688724209698078569671875")
SQRT_2PI = Fraction("2.506628274631000502415765284811045253006986741")
PI = Fraction("3.14159265358979323846264338327950288419716939937510582097494459")

# A tail such as x exp(x) is still normal where exp(x) is not, so it is carried 2^32 too large.
HEADROOM = 32
RAISE = 2.0**HEADROOM
LOWER = 1 / RAISE

# Beyond this every exponential tail is exactly 0 in float64. Plain formulas hold x here, so that
# an infinity gives the limit and not 0 times infinity.
FAR = 1000.0


def normal_limit(dtype: DType) -> float:
    """Just past the x at which exp(-x) stops being normal."""
    return (dtype.bias - 1) * math.log(2) + 0.1


def tail_limit(dtype: DType) -> float:
    """An x past which exp(-x) is not normal even when multiplied by 2^13."""
    return (dtype.bias + 12) * math.log(2)


def saturation(dtype: DType) -> float:
    """An x past which exp(-x) is lost beside 1, even when multiplied by 2^8."""
    return (dtype.digits + 9) * math.log(2)


def split(dtype: DType, constant: Fraction) -> tuple[float, float]:
    """An exact constant as the sum of two floats."""
    high = dtype.round(float(constant))
    return high, float(constant - Fraction(high))


def at_most(x: Value, limit: float) -> Value:
    return where(x > limit, limit, x)


def at_least(x: Value, limit: float) -> Value:
    return where(x < limit, limit, x)


def over(a: Operand, b: Value) -> Value:
    """a / b, where b and 1 / b are normal or the result is discarded. 16 bits round it twice."""
    return apply("over", a, b)


def two_product(a: Value, b: Operand) -> tuple[Value, Value]:
    product = a * b
    return product, fma(a, b, -product)


def rate_times(dtype: DType, factor: Value) -> tuple[Value, Value]:
    """The rate that makes `exp2_parts` give exp(factor x), with no rounding of the product."""
    high, low = split(dtype, LOG2_E)
    product, rest = two_product(factor, high)
    return product, fma(factor, low, rest)


def rate_over(dtype: DType, divisor: Value) -> tuple[Value, Value]:
    """The same for exp(x / divisor)."""
    high, low = split(dtype, LOG2_E)
    quotient = high / divisor
    return quotient, (fma(-quotient, divisor, high) + low) / divisor


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    result = Value(as_real(coefficients[-1]))
    for coefficient in reversed(coefficients[:-1]):
        result = fma(result, x, coefficient)
    return result


def bits(op: str, *operands: Value | int) -> Value:
    """An operation on bit patterns."""
    args = (
        operand.node if isinstance(operand, Value) else node("integer", attr=operand)
        for operand in operands
    )
    return Value(node(op, *args))


def with_sign_of(dtype: DType, magnitude: Value, x: Value) -> Value:
    sign = bits("iand", bits("to_bits", x), 1 << (dtype.bits - 1))
    return bits("from_bits", bits("ior", bits("to_bits", magnitude), sign))


def rounder(dtype: DType, shift: int = 0) -> float:
    """Adding this rounds to an integer n, with the exponent of 2^(n + shift) in the low bits."""
    return 1.5 * 2.0 ** (dtype.digits - 1) + dtype.bias + shift


def power_of_two(dtype: DType, rounded: Value) -> Value:
    """The power of two that a sum with `rounder` stands for."""
    return bits("from_bits", bits("shl", bits("to_bits", rounded), dtype.digits - 1))


def reduced(dtype: DType, x: Value, rate: Sequence[Operand], magic: Operand) -> tuple[Value, Value]:
    """(s, r) with s 2^r = 2^(x rate + shift), where `magic` is `rounder(dtype, shift)`.

    The rate is a sum of floats and the product is never rounded, which keeps the far tails
    accurate. The caller keeps s normal, or discards the result.
    """
    rounded, r = _rounded_and_rest(x, rate, magic)
    return power_of_two(dtype, rounded), r


def _rounded_and_rest(x: Value, rate: Sequence[Operand], magic: Operand) -> tuple[Value, Value]:
    rounded = fma(x, rate[0], magic)
    r = magic - rounded
    for part in rate:
        r = fma(x, part, r)
    return rounded, r


def low_precision_exp2(dtype: DType, x: Value, rate: Sequence[Operand], shift: int) -> Value:
    """2^(x rate + shift) within 3 ULP, if that is normal. A NaN does not come through."""
    rounded, r = _rounded_and_rest(x, rate, rounder(dtype, shift - dtype.bias))
    fraction = bits("to_bits", polynomial(r, [1, *LOW_PRECISION_EXP2[dtype]]))
    return bits(
        "from_bits", bits("iadd", fraction, bits("shl", bits("to_bits", rounded), dtype.digits - 1))
    )


def exp2_parts(
    dtype: DType, x: Value, rate: Sequence[Operand], magic: Operand
) -> tuple[Value, Value]:
    """What `reduced` gives, as (s, q) with 1 + q = 2^r."""
    s, r = reduced(dtype, x, rate, magic)
    return s, r * polynomial(r, EXP2[dtype])


def exp2_divisor(dtype: DType, r: Value, scale: float = 1) -> Value:
    """d scale, with 1 + r / d = 2^r. For a caller that divides anyway, it is the shorter way."""
    curve = polynomial(r * r, [coefficient * scale for coefficient in EXP2_DIVISOR[dtype]])
    return fma(r, fma(r, curve, -0.5 * scale), float(LOG2_E) * scale)


def exp_parts(
    dtype: DType, x: Value, rate: Fraction | int = 1, shift: int = 0
) -> tuple[Value, Value]:
    """(s, q) with s (1 + q) = 2^shift exp(rate x)."""
    return exp2_parts(dtype, x, split(dtype, rate * LOG2_E), rounder(dtype, shift))


def joined(parts: tuple[Value, Value]) -> Value:
    s, q = parts
    return fma(q, s, s)
