"""sin, cos and atan. Huge angles take a long way round, which ordinary ones do not pay for."""

import math
from fractions import Fraction
from functools import cache

from nonlin.approx.blocks import PI, bits, polynomial, split, two_product, with_sign_of
from nonlin.approx.coefficients import ARCTANGENT, SINE, SINE_SQUARED
from nonlin.dtypes import FLOAT64, DType
from nonlin.ir.composite import Composite
from nonlin.ir.graph import Routine, fold, inputs, node, real, rebuild
from nonlin.ir.value import Value, as_condition, fma, rint, two_sum, where

_PIECES = 5  # of 1 / pi, which leave enough digits at the float nearest to a multiple of pi


def _huge(dtype: DType) -> float:
    return 2.0**36 if dtype is FLOAT64 else 2.0**15


@cache
def _inverse_pi(digits: int) -> int:
    """2^digits / pi, by Machin's formula."""
    unit = 1 << (digits + 32)

    def arccot(n: int) -> int:
        return sum(
            (-1) ** k * (unit // n ** (2 * k + 1) // (2 * k + 1)) for k in range(digits // 4)
        )

    return (unit << digits) // (16 * arccot(5) - 4 * arccot(239))


def _half_turns(dtype: DType, x: Value) -> tuple[Value, Value, Value]:
    """x / pi modulo 2, as a sum of three floats, for a huge x.

    The digits of 1 / pi that x would make into an even integer are skipped.
    """
    width, windows = dtype.digits, (dtype.bias - 1) // dtype.digits
    count = windows + _PIECES
    digits = _inverse_pi(width * count)
    words = [(digits >> width * (count - 1 - k)) % (1 << width) for k in range(count)]

    def by_size(options: list[float]) -> Value:
        chosen = Value(real(options[0]))
        for window, option in enumerate(options[1:], 1):
            chosen = where(abs(x) >= 2.0 ** (width * (window + 1)), option, chosen)
        return chosen

    def wrapped(turns: Value) -> Value:
        return fma(rint(turns * 0.5), -2, turns)

    scaled = x * by_size([2.0 ** (-width * window) for window in range(windows)])
    high = middle = low = Value(real(0))
    for k in range(_PIECES):
        piece = by_size([math.ldexp(word, -width * (k + 1)) for word in words[k : k + windows]])
        for term in two_product(scaled, piece):
            high, carry = two_sum(high, wrapped(term) if k < 2 else term)
            middle, carry = two_sum(middle, carry)
            low = low + carry
    return high, middle, low


@cache
def _far_reduction(dtype: DType, kind: str) -> Routine:
    """An r within pi / 2 of 0 whose sine is x's "sin" or "cos", or that is x modulo "pi"."""
    (symbol,) = inputs(1)
    x = Value(symbol)
    high, middle, low = _half_turns(dtype, x)
    n = rint(high + 0.5) if kind == "cos" else rint(high)
    part, carry = two_sum(high - (n - 0.5 if kind == "cos" else n), middle)
    pi, pi_low = split(dtype, PI)
    r = fma(part, pi, fma(part, pi_low, (carry + low) * pi))
    # An infinite angle has no sine. Where only its square counts, any will do.
    r = where(abs(x) < math.inf, r, 0) if kind == "pi" else where(rint(n * 0.5) == n * 0.5, r, -r)
    (result,) = fold(
        [r.node], lambda n, args: real(dtype.round(n.attr)) if n.op == "real" else rebuild(n, args)
    )
    return Routine(f"reduce_{kind}", [symbol], result)


def _or_far(dtype: DType, kind: str, x: Value, near: Value) -> Value:
    is_far = as_condition(abs(x) >= _huge(dtype))
    return Value(node("cold", is_far, near.node, x.node, attr=_far_reduction(dtype, kind)))


def _minus(dtype: DType, x: Value, n: Value, period: Fraction, parts: int = 3) -> Value:
    """x - n period, with the period in several floats."""
    for _ in range(parts):
        piece = dtype.round(float(period))
        x, period = fma(n, -piece, x), period - Fraction(piece)
    return x


def _magic(dtype: DType) -> float:
    """Adding this rounds to an integer, whose parity is then the lowest bit."""
    return 1.5 * 2.0 ** (dtype.digits - 1)


def _negated_if_odd(dtype: DType, x: Value, rounded: Value) -> Value:
    flip = bits("shl", bits("to_bits", rounded), dtype.bits - 1)
    return bits("from_bits", bits("iadd", bits("to_bits", x), flip))


def _sine_near_zero(dtype: DType, r: Value) -> Value:
    z = r * r
    return fma(z * polynomial(z, SINE[dtype]), r, r)


def _within_one(y: Value) -> Value:
    return where(y > 1, 1, where(y < -1, -1, y))


def _lower_sin(dtype: DType, x: Value) -> Value:
    rounded = fma(x, float(1 / PI), _magic(dtype))
    r = _negated_if_odd(dtype, _minus(dtype, x, rounded - _magic(dtype), PI), rounded)
    y = _within_one(_sine_near_zero(dtype, _or_far(dtype, "sin", x, r)))
    return where(x == 0, x, y)


def _lower_cos(dtype: DType, x: Value) -> Value:
    # cos(x) = sin(x + pi / 2)
    rounded = fma(x, float(1 / PI), 0.5) + _magic(dtype)
    r = _negated_if_odd(dtype, _minus(dtype, x, rounded - _magic(dtype) - 0.5, PI), rounded)
    return where(
        abs(x) < 2.0 ** (-dtype.digits / 2),
        1,
        _within_one(_sine_near_zero(dtype, _or_far(dtype, "cos", x, r))),
    )


def _lower_atan(dtype: DType, x: Value) -> Value:
    a = abs(x)
    t = where(a > 1, 1 / a, a)
    z = t * t
    tail = z * polynomial(z, ARCTANGENT[dtype])
    high, low = split(dtype, PI / 2)
    return with_sign_of(dtype, where(a > 1, fma(-t, tail, low) - t + high, fma(t, tail, t)), x)


def _quarter_turns(dtype: DType, angle: Value) -> tuple[Value, Value]:
    """(t, an integer with `_magic` added) for angle = t + that integer times pi / 2."""
    angle = _or_far(dtype, "pi", angle, angle)
    rounded = fma(angle, float(2 / PI), _magic(dtype))
    return _minus(dtype, angle, rounded - _magic(dtype), PI / 2, 2), rounded


def _lower_ripple(dtype: DType, x: Value, gain: Value, angle: Value) -> Value:
    # At an odd quarter turn it is x + gain - gain sin(t)^2, and the first sum is nearly exact.
    t, rounded = _quarter_turns(dtype, angle)
    z = t * t
    square = fma(z * polynomial(z, SINE_SQUARED[dtype]), z, z)
    sign = _negated_if_odd(dtype, Value(real(1)), rounded)
    return fma(square, gain * sign, where(sign < 0, x + gain, x))


def _lower_double_sine(dtype: DType, angle: Value) -> Value:
    t, rounded = _quarter_turns(dtype, angle)
    return _negated_if_odd(dtype, _sine_near_zero(dtype, t + t), rounded)


def _finite(angle: Value) -> Value:
    return where(abs(angle) == math.inf, 0, angle)


sin: Composite = Composite("sin", partials=lambda x: [cos(x)], lowering=_lower_sin)
cos: Composite = Composite("cos", partials=lambda x: [-sin(x)], lowering=_lower_cos)
atan = Composite("atan", partials=lambda x: [1 / (1 + x * x)], lowering=_lower_atan)

# These two have small absolute errors, and take an infinite angle for 0.
double_sine: Composite = Composite(
    "double_sine",
    decomposition=lambda angle: 2 * sin(_finite(angle)) * cos(_finite(angle)),
    partials=lambda angle: [ripple(2, -4, angle)],
    lowering=_lower_double_sine,
)
ripple: Composite = Composite(
    "ripple",
    arity=3,
    decomposition=lambda x, gain, angle: x + gain * (sin(_finite(angle)) * sin(_finite(angle))),
    partials=lambda x, gain, angle: [1, ripple(0, 1, angle), gain * double_sine(angle)],
    lowering=_lower_ripple,
)
