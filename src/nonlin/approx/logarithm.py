"""log and log1p."""

from __future__ import annotations

import math
import sys

from nonlin.approx.blocks import LN2, bits, over, polynomial, split
from nonlin.approx.coefficients import ATANH
from nonlin.dtypes import DType
from nonlin.ir.composite import Composite
from nonlin.ir.value import Value, fma, where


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


def _lower_log(dtype: DType, x: Value) -> Value:
    k, m = exponent_and_fraction(dtype, x)
    special = where(x == 0, -math.inf, where(x < 0, math.nan, x))
    return where((x > 0) & (x < math.inf), _from_parts(dtype, k, m - 1), special)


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
