"""sigmoid, tanh and softplus, with derivatives that are right in both tails."""

import math
from collections.abc import Sequence

from nonlin.approx import blocks
from nonlin.approx.blocks import HEADROOM, LOG2_E, at_most, exp_parts, joined, rounder, saturation
from nonlin.approx.coefficients import TANH_REMAINDER
from nonlin.approx.exponential import exp
from nonlin.approx.logarithm import log1p, log1p_near_zero
from nonlin.dtypes import FLOAT64, DType
from nonlin.ir.composite import Composite
from nonlin.ir.value import Operand, Value, fma, maximum, where


def _sigmoid_parts(dtype: DType, x: Value, rate: Sequence[Operand]) -> tuple[Value, Value]:
    """The numerator and denominator of 1 / (1 + 2^(x rate))."""
    # Both are halved, so that they last as long as 2^(x rate) does in the formula as written.
    s, r = blocks.reduced(dtype, x, rate, rounder(dtype, -1))
    half = blocks.exp2_divisor(dtype, r, 0.5)
    return half, fma(s, fma(half, 2, r), half)


def _lower_sigmoid(dtype: DType, x: Value) -> Value:
    rate = blocks.split(dtype, -LOG2_E)
    above, below = _sigmoid_parts(dtype, at_most(x, saturation(dtype)), rate)
    return where(x < -(dtype.bias + 1.25) * math.log(2), 0, above / below)


def raised_square(raised: Value) -> Value:
    """2^HEADROOM (1 + e)^2, from 2^HEADROOM e."""
    return fma(raised, fma(raised, blocks.LOWER, 2), blocks.RAISE)


def _square(x: Value) -> Value:
    return x * x


def root_of_decay(x: Value) -> Value:
    """exp(-|x| / 2), for plain formulas: it is normal wherever a product with its square is."""
    # Not with abs(x), which a framework would differentiate to 0 at 0.
    return exp(where(x > 0, -x, x) * 0.5)


def _bell(rate: int) -> Composite:
    """rate^2 sigmoid'(rate x). From the output, as y (1 - y), the upper tail would be lost."""

    def lowering(dtype: DType, x: Value) -> Value:
        raised = joined(exp_parts(dtype, abs(x), -rate, HEADROOM))
        result = raised * rate**2 / raised_square(raised)
        return where(abs(x) > blocks.tail_limit(dtype) / rate, 0, result)

    def decomposition(x: Value) -> Value:
        root = root_of_decay(rate * x)
        return _square(rate * root / (1 + root * root))

    bell: Composite = Composite(
        f"bell({rate})",
        decomposition=decomposition,
        partials=lambda x: [bell(x) * tanh(x * (rate / 2)) * -rate],
        lowering=lowering,
    )
    return bell


def tanh_parts(dtype: DType, s: Value, r: Value) -> tuple[Value, Value]:
    """e - 1 and e + 1, times a factor that is 1 / ln 2 at r = 0, where e = s 2^r is at least 1."""
    d = blocks.exp2_divisor(dtype, r)
    grown = fma(d, s - 1, s * r)
    return grown, fma(d, 2, grown)


def _lower_tanh(dtype: DType, x: Value) -> Value:
    a = at_most(abs(x), saturation(dtype) / 2)
    above, below = tanh_parts(dtype, *blocks.reduced(dtype, a, [float(2 * LOG2_E)], rounder(dtype)))
    return blocks.with_sign_of(dtype, above / below, x)


def _tanh_remainder(x: Value) -> Value:
    small = where(abs(x) < 1, x, 0)
    z = small * small
    return where(abs(x) < 1, z * small * blocks.polynomial(z, TANH_REMAINDER[FLOAT64]), x - tanh(x))


def _lower_tanh_remainder(dtype: DType, x: Value) -> Value:
    a = abs(x)
    z = a * a
    small = z * a * blocks.polynomial(z, TANH_REMAINDER[dtype])
    gap = blocks.over(*_sigmoid_parts(dtype, at_most(a, saturation(dtype)), [float(2 * LOG2_E)]))
    large = fma(gap, 2, a - 1)
    return blocks.with_sign_of(dtype, where(a < 1, small, large), x)


def _lower_softplus(dtype: DType, x: Value) -> Value:
    e = where(abs(x) > blocks.normal_limit(dtype), 0, joined(exp_parts(dtype, abs(x), -1)))
    return blocks.at_least(x, 0) + log1p_near_zero(dtype, e)


def _low_precision_softplus(dtype: DType, x: Value) -> Value:
    e = blocks.low_precision_exp2(dtype, abs(x), blocks.split(dtype, -LOG2_E), 0)
    line = blocks.at_least(x, 0)
    return where(abs(x) < blocks.normal_limit(dtype) - 0.1, line + log1p_near_zero(dtype, e), line)


_sigmoid_derivative = _bell(1)
tanh_derivative = _bell(2)

sigmoid = Composite("sigmoid", partials=lambda x: [_sigmoid_derivative(x)], lowering=_lower_sigmoid)
tanh = Composite("tanh", partials=lambda x: [tanh_derivative(x)], lowering=_lower_tanh)
softplus = Composite(
    "softplus",
    # Not with abs(x), which a framework would differentiate to 0 at 0.
    decomposition=lambda x: maximum(x, 0) + log1p(exp(where(x > 0, -x, x))),
    partials=lambda x: [sigmoid(x)],
    lowering=_lower_softplus,
    low_precision=_low_precision_softplus,
)
# x - tanh(x), which as written loses every digit near 0.
tanh_remainder = Composite(
    "tanh_remainder",
    decomposition=_tanh_remainder,
    partials=lambda x: [_square(tanh(x))],
    lowering=_lower_tanh_remainder,
)
