"""erf, and then erfc and x Phi(x) from one fit of the normal distribution's tail."""

import math
from fractions import Fraction

from nonlin.approx import blocks
from nonlin.approx.blocks import FAR, HEADROOM, LOWER, SQRT_2, SQRT_2PI, at_most, polynomial
from nonlin.approx.coefficients import ERF, ERFC_ROOT, LOW_PRECISION_MILLS, MILLS
from nonlin.approx.exponential import exp
from nonlin.dtypes import FLOAT64, DType
from nonlin.ir.composite import Composite
from nonlin.ir.value import Value, clamp, fma, maximum, where

_DENSITY = float(1 / SQRT_2PI)
_ERF_DERIVATIVE = float(2 * SQRT_2 / SQRT_2PI)


def _gauss_parts(dtype: DType, a: Value, rate: Fraction, shift: int) -> tuple[Value, Value]:
    """(s, q) with s (1 + q) = 2^shift exp(-rate a^2). Rounding a^2 would cost a^2 ULPs."""
    high, low = blocks.split(dtype, -rate * blocks.LOG2_E)
    product = a * high
    rest = fma(a, low, fma(a, high, -product))
    return blocks.exp2_parts(dtype, a, (product, rest), blocks.rounder(dtype, shift))


def _mills_parts(dtype: DType, a: Value, scale: float = 1) -> tuple[Value, Value]:
    """(t, g) with t g = Phi(-b) exp(b^2 / 2) scale, at b = scale a.

    What rounding takes from t, g mostly gives back.
    """
    t = blocks.over(1, a + 4 / scale)
    return t, polynomial(fma(a, t, -0.375), MILLS[dtype])


def _reach(dtype: DType) -> float:
    return math.sqrt(2 * blocks.tail_limit(dtype))


def _bell_parts(dtype: DType, x: Value) -> tuple[Value, Value, Value]:
    """|x|, held where exp(-x^2) has underflowed, and the parts of 2^64 times that."""
    a = at_most(abs(x), math.sqrt((dtype.bias + dtype.digits) * math.log(2)))
    return a, *_gauss_parts(dtype, a, Fraction(1), 64)


def _lower_erf_derivative(dtype: DType, x: Value) -> Value:
    _, s, q = _bell_parts(dtype, x)
    return fma(q, _ERF_DERIVATIVE, _ERF_DERIVATIVE) * s * 2.0**-64


def _upper_tail(dtype: DType, x: Value) -> Value:
    """erfc(|x|), down through the subnormals."""
    a, s, q = _bell_parts(dtype, x)
    t, g = _mills_parts(dtype, a, float(SQRT_2))
    return blocks.joined((t * g, q)) * s * (float(SQRT_2) * 2.0**-64)


def _lower_erfc(dtype: DType, x: Value) -> Value:
    tail = _upper_tail(dtype, x)
    return where(abs(x) < 0.25, 1 - _erf_near_zero(dtype, x), where(x < 0, 2 - tail, tail))


def _erf_near_zero(dtype: DType, x: Value) -> Value:
    return fma(x, polynomial(x * x, ERF[dtype]), x)


def _lower_erf(dtype: DType, x: Value) -> Value:
    root = polynomial(at_most(abs(x), 6 if dtype is FLOAT64 else 4) - 1, ERFC_ROOT[dtype])
    far = blocks.with_sign_of(dtype, fma(root * root, -(root * root), 1), x)
    return where(abs(x) < 1, _erf_near_zero(dtype, x), far)


def _lower_product(dtype: DType, x: Value) -> Value:
    a = abs(x)
    s, q = _gauss_parts(dtype, a, Fraction(1, 2), HEADROOM)
    t, g = _mills_parts(dtype, a)
    # Raised first, or a tiny x would pass through the subnormals.
    tail = where(a > _reach(dtype), 0, blocks.joined((a * s * t * g, q)))
    return fma(tail, -LOWER, blocks.at_least(x, 0))


def _low_precision_product(dtype: DType, x: Value) -> Value:
    # The square of a 16-bit value is exact.
    a, line = abs(x), blocks.at_least(x, 0)
    raised = blocks.low_precision_exp2(dtype, x * x, [float(-blocks.LOG2_E / 2)], HEADROOM)
    t = blocks.over(1, a + 4)
    g = polynomial(fma(a, t, -0.375), [-LOWER * term for term in LOW_PRECISION_MILLS[dtype]])
    return where(a > _reach(dtype), line, fma(a * raised * t, g, line))


def _lower_product_derivative(dtype: DType, x: Value) -> Value:
    a = abs(x)
    raised = blocks.joined(_gauss_parts(dtype, a, Fraction(1, 2), HEADROOM))
    t, g = _mills_parts(dtype, a)
    tail = where(a > _reach(dtype), 0, fma(a, -_DENSITY, t * g) * raised)
    return where(x < 0, tail * LOWER, fma(tail, -LOWER, 1))


def _cdf(x: Value) -> Value:
    return 0.5 * erfc(x * -math.sqrt(0.5))


def _product_derivative(x: Value) -> Value:
    x = clamp(x, -FAR, FAR)
    return _cdf(x) + x * exp(x * x * -0.5) * _DENSITY


_erf_derivative = Composite(
    "erf_derivative",
    decomposition=lambda x: exp(-(x * x)) * _ERF_DERIVATIVE,
    lowering=_lower_erf_derivative,
)
erf = Composite("erf", partials=lambda x: [_erf_derivative(x)], lowering=_lower_erf)
erfc = Composite("erfc", partials=lambda x: [-_erf_derivative(x)], lowering=_lower_erfc)

_derivative = Composite(
    "x_times_cdf_derivative", decomposition=_product_derivative, lowering=_lower_product_derivative
)
x_times_normal_cdf = Composite(
    "x_times_normal_cdf",
    decomposition=lambda x: maximum(x, -FAR) * _cdf(x),
    partials=lambda x: [_derivative(x)],
    lowering=_lower_product,
    low_precision=_low_precision_product,
)
