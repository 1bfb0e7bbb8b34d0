"""Functions of a parameter times x. Rounding that product would cost a ULP for each unit of it."""

import math

from nonlin.approx import blocks
from nonlin.approx.blocks import FAR, HEADROOM, LOWER, RAISE, joined, over, polynomial, rounder
from nonlin.approx.coefficients import ATANH, EXPM1
from nonlin.approx.exponential import exp, expm1
from nonlin.approx.logarithm import log1p
from nonlin.approx.logistic import (
    raised_square,
    root_of_decay,
    sigmoid,
    softplus,
    tanh,
    tanh_derivative,
    tanh_parts,
    tanh_remainder,
)
from nonlin.dtypes import DType
from nonlin.ir.composite import Composite
from nonlin.ir.value import Value, clamp, fma, where


def _invertible(dtype: DType, divisor: Value) -> Value:
    """A subnormal one would give an infinite rate. What it scales is that small as well."""
    least = dtype.smallest_normal
    return where(abs(divisor) < least, where(divisor < 0, -least, least), divisor)


def _decay_limit(dtype: DType) -> float:
    return (dtype.bias + HEADROOM - 3) * math.log(2)


def _raised_decay(dtype: DType, x: Value, rate: tuple[Value, Value], u: Value) -> Value:
    """2^HEADROOM exp(-|u|), where `rate` is that of u = |x| times a negative factor."""
    raised = joined(blocks.exp2_parts(dtype, abs(x), rate, rounder(dtype, HEADROOM)))
    return where(abs(u) > _decay_limit(dtype), 0, raised)


def _decay_rate(dtype: DType, factor: Value) -> tuple[Value, Value]:
    size = where(abs(factor) > dtype.largest / 2, dtype.largest / 2, abs(factor))
    return blocks.rate_times(dtype, -size)


def _product_decay(dtype: DType, x: Value, factor: Value) -> Value:
    return _raised_decay(dtype, x, _decay_rate(dtype, factor), factor * x)


def _raised_log1p(dtype: DType, raised: Value) -> Value:
    s = over(raised, raised + 2 * RAISE)
    z = s * s
    series = polynomial(z, [coefficient * RAISE for coefficient in ATANH[dtype]])
    return fma(s, fma(z, series, -raised), raised)


def _lower_softplus(dtype: DType, x: Value, beta: Value, inverse: Value) -> Value:
    logarithm = _raised_log1p(dtype, _product_decay(dtype, x, beta))
    return fma(logarithm, inverse * LOWER, where(beta * x > 0, x, 0))


def _low_precision_softplus(dtype: DType, x: Value, beta: Value, inverse: Value) -> Value:
    raised = blocks.low_precision_exp2(dtype, abs(x), _decay_rate(dtype, beta), HEADROOM)
    line = where(beta * x <= 0, 0, x)
    curved = fma(_raised_log1p(dtype, raised), inverse * LOWER, line)
    # The product with 0 lets a NaN beta through.
    return where(abs(beta * x) < _decay_limit(dtype), curved, fma(inverse, 0, line))


def _softplus(x: Value, beta: Value, inverse: Value) -> Value:
    u = beta * x
    return where(u > 0, x, 0) + log1p(exp(where(u > 0, -u, u))) * inverse


def _softplus_partials(x: Value, beta: Value, inverse: Value) -> list[Value | float]:
    far = -abs(clamp(beta * x, -FAR, FAR))
    return [
        sigmoid_of_product(x, beta),
        (far * sigmoid(far) - softplus(far)) * inverse * inverse,
        0,
    ]


def _lower_sigmoid(dtype: DType, x: Value, factor: Value) -> Value:
    raised = _product_decay(dtype, x, factor)
    return over(where(factor * x > 0, RAISE, raised), raised + RAISE)


def _lower_gated(dtype: DType, x: Value, factor: Value) -> Value:
    raised = _product_decay(dtype, x, factor)
    tail = where(raised == 0, 0, x * raised)
    is_near, above = factor * x > -1, where(factor * x > 0, RAISE, raised)
    return where(is_near, x, 1) * over(where(is_near, above, tail), raised + RAISE)


def _gated(x: Value, factor: Value) -> Value:
    root = root_of_decay(clamp(factor * x, -FAR, FAR))
    return where(factor * x > 0, x, where(factor * x < -FAR, 0, x) * root * root) / (
        1 + root * root
    )


def _gated_derivative(x: Value, factor: Value) -> Value:
    u = clamp(factor * x, -FAR, FAR)
    root = root_of_decay(u)
    e = root * root
    return where(u > 0, 1 + e * (1 + u), (e + (1 + u)) * root * root) / ((1 + e) * (1 + e))


def _lower_gated_derivative(dtype: DType, x: Value, factor: Value) -> Value:
    raised, v = _product_decay(dtype, x, factor), where(abs(factor * x) > FAR, 0, fma(factor, x, 1))
    numerator = where(factor * x < 0, raised * fma(raised, LOWER, v), fma(raised, v, RAISE))
    return over(numerator, raised_square(raised))


def _gated_partials(x: Value, factor: Value) -> list[Value]:
    held = where(abs(factor * x) > FAR, 0, x)
    return [
        _gated_derivative_of(x, factor),
        held * held * tanh_derivative(factor * held * 0.5) * 0.25,
    ]


def _lower_exp_of_ratio(dtype: DType, x: Value, divisor: Value) -> Value:
    divisor = _invertible(dtype, divisor)
    u = x * (1 / divisor)
    magic = where(u < 0, rounder(dtype, 64), rounder(dtype, -64))
    scaled = joined(blocks.exp2_parts(dtype, x, blocks.rate_over(dtype, divisor), magic))
    result = where(abs(u) > blocks.tail_limit(dtype), where(u < 0, 0, math.inf), scaled)
    return result * where(u < 0, 2.0**-64, 2.0**64)


def _lower_relaxed(dtype: DType, x: Value, alpha: Value) -> Value:
    u = x / alpha
    grown = expm1.lowering(dtype, u)  # type: ignore[misc]
    # What the division lost counts where the exponential is large, and all of it if u underflows.
    lost = where(abs(u) < FAR / 2, fma(-u, alpha, x), 0)
    return where(
        abs(u) < dtype.epsilon / 4,
        x,
        fma(alpha, grown, where(grown < math.inf, fma(grown, lost, lost), 0)),
    )


def _low_precision_relaxed(dtype: DType, x: Value, alpha: Value) -> Value:
    # At half size, since 2^n overflows before the result does.
    alpha = _invertible(dtype, alpha)
    u = x * (1 / alpha)
    s, q = blocks.exp2_parts(dtype, x, blocks.rate_over(dtype, alpha), rounder(dtype, -1))
    half = where(u > (dtype.bias + 1) * math.log(2), math.inf, fma(q, s, s - 0.5))
    curved = alpha * where(u < -blocks.saturation(dtype), -1, half + half)
    return where(abs(u) < dtype.epsilon / 4, x, curved)


def _relaxed_partials(x: Value, alpha: Value) -> list[Value]:
    u = clamp(x / alpha, -FAR, FAR)
    near = exp_remainder(u, 1, 0) - u * expm1(u)  # as written below, it would cancel
    return [exp_of_ratio(x, alpha), where(abs(u) < 1, near, expm1(u) - u * exp(u))]


def _ratio_decay(dtype: DType, x: Value, cap: Value) -> Value:
    """2^HEADROOM exp(-2 |x / cap|)."""
    cap = _invertible(dtype, cap)
    return _raised_decay(dtype, x, blocks.rate_over(dtype, abs(cap) * -0.5), x * (2 / cap))


def _lower_capped(dtype: DType, x: Value, cap: Value) -> Value:
    a, size = abs(x), abs(cap)
    end = blocks.at_most(size * (blocks.saturation(dtype) / 2), dtype.largest)
    s, r = blocks.reduced(
        dtype, a, blocks.rate_over(dtype, _invertible(dtype, size) * 0.5), rounder(dtype)
    )
    above, below = tanh_parts(dtype, s, r)
    # Near 0, `above` is a / size times a constant, with roundings and an underflow to be spared.
    curved = where(s == 1, a, size) * over(where(s == 1, float(2 * blocks.LOG2_E), above), below)
    return blocks.with_sign_of(dtype, where(a > end, size, curved), x)


def _lower_capped_derivative(dtype: DType, x: Value, cap: Value) -> Value:
    raised = _ratio_decay(dtype, x, cap)
    return 4 * raised / raised_square(raised)


def _capped_partials(x: Value, cap: Value) -> list[Value]:
    u = clamp(x / cap, -FAR, FAR)
    near = u * tanh(u) * tanh(u) - tanh_remainder(u)  # as written below, it would cancel
    return [
        _capped_derivative(x, cap),
        where(abs(u) < 1, near, tanh(u) - u * _capped_derivative(x, cap)),
    ]


def _lower_exp_remainder(dtype: DType, x: Value, gain: Value, slope: Value) -> Value:
    # With exp(x) = s (1 + r + r^2 p), the terms that can cancel are joined first and exactly.
    held = blocks.at_least(x, -blocks.saturation(dtype) * 2)
    rounded = fma(held, float(blocks.LOG2_E), rounder(dtype))
    n, (high, low) = rounded - rounder(dtype), blocks.split(dtype, -blocks.LN2)
    r, scale = fma(n, low, fma(n, high, held)), gain * blocks.power_of_two(dtype, rounded)
    line = where(slope == gain, -gain, fma(slope - gain, x, -gain))
    linear = where(n == 0, slope * x, fma(scale, r, line + scale))
    return fma(scale * r * polynomial(r, EXPM1[dtype]), r, linear)


def _exp_remainder(x: Value, gain: Value, slope: Value) -> Value:
    return gain * expm1(x) + where(slope == gain, 0, (slope - gain) * x)


# a / b, given 1 / b too
quotient = Composite(
    "quotient",
    arity=3,
    decomposition=lambda a, b, inverse: a / b,
    lowering=lambda dtype, a, b, inverse: a / b,
    low_precision=lambda dtype, a, b, inverse: a * inverse,
)
sigmoid_of_product = Composite(
    "sigmoid_of_product",
    arity=2,
    decomposition=lambda x, k: sigmoid(k * x),
    lowering=_lower_sigmoid,
)
# log(1 + exp(beta x)) / beta. The third argument is 1 / beta, and the second's partial covers it.
softplus_of_product = Composite(
    "softplus_of_product",
    arity=3,
    decomposition=_softplus,
    partials=_softplus_partials,
    lowering=_lower_softplus,
    low_precision=_low_precision_softplus,
)
_gated_derivative_of = Composite(
    "gated_derivative", arity=2, decomposition=_gated_derivative, lowering=_lower_gated_derivative
)
# x sigmoid(factor x)
gated = Composite(
    "gated", arity=2, decomposition=_gated, partials=_gated_partials, lowering=_lower_gated
)
exp_of_ratio = Composite(
    "exp_of_ratio", arity=2, decomposition=lambda x, d: exp(x / d), lowering=_lower_exp_of_ratio
)
# alpha expm1(x / alpha)
relaxed = Composite(
    "relaxed",
    arity=2,
    decomposition=lambda x, alpha: alpha * expm1(x / alpha),
    partials=_relaxed_partials,
    lowering=_lower_relaxed,
    low_precision=_low_precision_relaxed,
)
_capped_derivative = Composite(
    "capped_derivative",
    arity=2,
    decomposition=lambda x, cap: tanh_derivative(x / cap),
    lowering=_lower_capped_derivative,
)
capped = Composite(
    "capped",
    arity=2,
    decomposition=lambda x, cap: cap * tanh(x / cap),
    partials=_capped_partials,
    lowering=_lower_capped,
)
# gain (expm1(x) - x) + slope x, for x < 1
exp_remainder: Composite = Composite(
    "exp_remainder",
    arity=3,
    decomposition=_exp_remainder,
    partials=lambda x, gain, slope: [gain * expm1(x) + slope, exp_remainder(x, 1, 0), x],
    lowering=_lower_exp_remainder,
)
