"""log, log1p, log2 and log10."""

import math
import sys
from fractions import Fraction

from nonlin.approx.blocks import LN2, LOG2_E, bits, over, polynomial, split, two_product
from nonlin.approx.coefficients import ATANH, ATANH_TAIL
from nonlin.dtypes import DType
from nonlin.ir.composite import Composite
from nonlin.ir.value import Value, fma, two_sum, where

_LOG10_2 = Fraction("0.301029995663981195213738894724493026768189881")


def log1p_near_zero(dtype: DType, f: Value) -> Value:
    """log(1 + f) for f in [-1/2, 1], as 2 atanh(s) with the exact f as its leading term."""
    s = over(f, f + 2)
    z = s * s
    return fma(s, fma(z, polynomial(z, ATANH[dtype]), -f), f)


def _pattern(dtype: DType, value: float) -> int:
    return int.from_bytes(dtype.encode(dtype.round(value)), sys.byteorder)


def _biased_exponent(dtype: DType, moved: Value) -> Value:
    """The exponent field of a bit pattern, plus 2^(digits - 1)."""
    carrier = _pattern(dtype, 1 / dtype.epsilon)
    return bits("from_bits", bits("ior", bits("shr", moved, dtype.digits - 1), carrier))


def exponent_and_fraction(dtype: DType, x: Value) -> tuple[Value, Value]:
    """(k, m) with x = 2^k m and m in [1/sqrt(2), sqrt(2)), for a positive, finite x."""
    subnormal = x < dtype.smallest_normal
    start, fraction = _pattern(dtype, math.sqrt(0.5)), (1 << dtype.digits - 1) - 1
    normal = bits("to_bits", where(subnormal, x * 2.0**64, x))
    moved = bits("iadd", normal, _pattern(dtype, 1) - start)
    m = bits("from_bits", bits("iadd", bits("iand", moved, fraction), start))
    offset = 1 / dtype.epsilon + dtype.bias
    return _biased_exponent(dtype, moved) - where(subnormal, offset + 64, offset), m


def _from_parts(dtype: DType, k: Value, f: Value) -> Value:
    """log(2^k (1 + f))."""
    high, low = split(dtype, LN2)
    return fma(k, high, fma(k, low, log1p_near_zero(dtype, f)))


def double_length_log2(dtype: DType, x: Value) -> tuple[Value, Value]:
    """As a sum of two floats, since an exponent can magnify its error a thousandfold."""
    k, m = exponent_and_fraction(dtype, x)
    # log(m) = 2 s + 2 s^3 / 3 + ..., with s = (m - 1) / (m + 1).
    f, (d, d_low) = m - 1, two_sum(m, 1)
    inverse = 1 / d
    s = f * inverse
    s_low = fma(-s, d_low, fma(-s, d, f)) * inverse
    z, z_low = two_product(s, s)
    cube, cube_low = two_product(z, s)
    third, third_low = split(dtype, Fraction(2, 3))
    term, term_low = two_product(cube, third)
    term_low = fma(fma(z_low, s, cube_low), third, term_low)
    term_low = fma(cube, fma(z, polynomial(z, ATANH_TAIL[dtype]), third_low), term_low)
    high = fma(s, 2, term)
    low = (term - fma(s, -2, high)) + fma(s_low, fma(z, fma(z, 2, 2), 2), term_low)
    rate, rate_low = split(dtype, LOG2_E)
    scaled, scaled_low = two_product(high, rate)
    total, total_low = two_sum(k, scaled)
    rest = total_low + fma(low, rate, fma(high, rate_low, scaled_low))
    whole = total + rest
    return whole, rest - (whole - total)


def _where_defined(x: Value, logarithm: Value) -> Value:
    special = where(x == 0, -math.inf, where(x < 0, math.nan, x))
    return where((x > 0) & (x < math.inf), logarithm, special)


def _lower_log(dtype: DType, x: Value) -> Value:
    k, m = exponent_and_fraction(dtype, x)
    return _where_defined(x, _from_parts(dtype, k, m - 1))


# These two must be exact at the powers of their base, since quantizers take their floor.
def _lower_log2(dtype: DType, x: Value) -> Value:
    k, m = exponent_and_fraction(dtype, x)
    return _where_defined(x, fma(log1p_near_zero(dtype, m - 1), float(LOG2_E), k))


def _lower_log10(dtype: DType, x: Value) -> Value:
    (high, low), (rate, rate_low) = double_length_log2(dtype, x), split(dtype, _LOG10_2)
    return _where_defined(x, fma(high, rate, fma(low, rate, high * rate_low)))


def _lower_log1p(dtype: DType, x: Value) -> Value:
    # x + 1 only picks k. Then 2^-k x and 2^-k - 1 are exact, or too small to matter.
    moved = bits("isub", bits("to_bits", x + 1), _pattern(dtype, math.sqrt(0.5)))
    shift = bits("iand", moved, (1 << dtype.bits) - (1 << dtype.digits - 1))
    scaled = bits("from_bits", bits("isub", bits("to_bits", x), shift))
    four = bits("from_bits", bits("isub", _pattern(dtype, 4), shift))  # 2^-k may be subnormal
    k = _biased_exponent(dtype, bits("iadd", moved, _pattern(dtype, 1)))
    result = _from_parts(dtype, k - (1 / dtype.epsilon + dtype.bias), scaled + fma(four, 0.25, -1))
    return where((x > -1) & (x < math.inf), result, where(x < -1, math.nan, x * math.inf))


log = Composite("log", partials=lambda x: [1 / x], lowering=_lower_log)
log1p = Composite("log1p", partials=lambda x: [1 / (1 + x)], lowering=_lower_log1p)
log2 = Composite("log2", partials=lambda x: [float(LOG2_E) / x], lowering=_lower_log2)
log10 = Composite("log10", partials=lambda x: [1 / math.log(10) / x], lowering=_lower_log10)
