"""log and log1p."""

from __future__ import annotations

import math
import sys

from nonlin.approx.blocks import LN2, bits, polynomial, split
from nonlin.approx.coefficients import ATANH
from nonlin.dtypes import DType
from nonlin.ir.composite import Composite
from nonlin.ir.value import Operand, Value, fma, where


def log1p_near_zero(dtype: DType, f: Value) -> Value:
    """log(1 + f) for f in [-1/2, 1], as 2 atanh(s) with the exact f as its leading term."""
    s = f / (f + 2)
    z = s * s
    return fma(s, fma(z, polynomial(z, ATANH[dtype]), -f), f)


def exponent_and_fraction(dtype: DType, x: Value) -> tuple[Value, Value]:
    """(k, m) with x = 2^k m and m in [1/sqrt(2), sqrt(2)), for a positive, finite x."""

    def pattern(value: float) -> int:
        return int.from_bytes(dtype.encode(value), sys.byteorder)

    fraction_bits = dtype.digits - 1
    subnormal = x < dtype.smallest_normal
    normal = where(subnormal, x * 2.0**64, x)
    start = pattern(dtype.round(math.sqrt(0.5)))
    moved = bits("iadd", bits("to_bits", normal), pattern(1) - start)
    m = bits("from_bits", bits("iadd", bits("iand", moved, (1 << fraction_bits) - 1), start))
    carrier = 2.0**fraction_bits
    biased = bits("from_bits", bits("ior", bits("shr", moved, fraction_bits), pattern(carrier)))
    return biased - where(subnormal, carrier + dtype.bias + 64, carrier + dtype.bias), m


def _lower_log(dtype: DType, x: Value, correction: Operand = 0) -> Value:
    k, m = exponent_and_fraction(dtype, x)
    high, low = split(dtype, LN2)
    result = fma(k, high, log1p_near_zero(dtype, m - 1) + fma(k, low, correction))
    special = where(x == 0, -math.inf, where(x < 0, math.nan, x))
    return where((x > 0) & (x < math.inf), result, special)


def _lower_log1p(dtype: DType, x: Value) -> Value:
    whole = x + 1
    return _lower_log(dtype, whole, (x - (whole - 1)) / whole)


log = Composite("log", partials=lambda x: [1 / x], lowering=_lower_log)
log1p = Composite("log1p", partials=lambda x: [1 / (1 + x)], lowering=_lower_log1p)
