"""x times a logistic gate of x.

As written, these products fail three ways: the gate is subnormal while the product is not, an
infinite x meets a zero gate, and the rounding of the gate's argument grows with its size.
"""

from fractions import Fraction

from nonlin.approx import blocks
from nonlin.approx.blocks import FAR, HEADROOM, LOWER, RAISE, at_most, exp_parts, joined, over
from nonlin.approx.exponential import exp
from nonlin.approx.logistic import raised_square, root_of_decay
from nonlin.dtypes import DType
from nonlin.ir.composite import Composite
from nonlin.ir.value import Operand, Value, clamp, fma, where

_SATURATED = 21.0  # exp(-2 x) is lost beside 1 from here on, and exp(4 x) is still a float32


class _SigmoidGate:
    """A gate of the form sigmoid(u), with u = linear x + cubic x^3."""

    def __init__(self, linear: Fraction, cubic: Fraction) -> None:
        self.linear = linear
        self.cubic = cubic

    def _rate(self, x: Value, power: int = 1) -> Operand:
        """u / x, or with `power` 3 the derivative of u."""
        linear = float(self.linear)
        return fma(x * x, float(power * self.cubic), linear) if self.cubic else linear

    def _reaching(self, u: float) -> float:
        """The x at which the argument is u, by Newton's method."""
        linear, cubic, x = float(self.linear), float(self.cubic), u
        for _ in range(40):
            x -= (linear * x + cubic * x**3 - u) / (linear + 3 * cubic * x**2)
        return x

    def _exp_parts(self, dtype: DType, x: Value, shift: int) -> tuple[Value, Value]:
        """2^shift exp(-u), with u / x carried as a sum of two floats."""
        if not self.cubic:
            return exp_parts(dtype, x, -self.linear, shift)
        linear = -self.linear * blocks.LOG2_E
        # So short that subtracting `high` from it, below, is exact.
        grid = 2 ** (dtype.digits - 8)
        coarse = Fraction(round(linear * grid), grid)
        cubic, cubic_low = blocks.split(dtype, -self.cubic * blocks.LOG2_E)
        z = x * x
        high = fma(z, cubic, float(coarse))
        low = fma(z, cubic, float(coarse) - high) + fma(z, cubic_low, float(linear - coarse))
        low = fma(fma(x, x, -z), cubic, low)
        return blocks.exp2_parts(dtype, x, (high, low), blocks.rounder(dtype, shift))

    def product(self, x: Value) -> Value:
        held = clamp(x, -FAR, FAR)
        root = root_of_decay(held * self._rate(held))
        return where(x > 0, x, held * root * root) / (1 + root * root)

    def derivative(self, x: Value) -> Value:
        x = clamp(x, -FAR, FAR)
        root, v = root_of_decay(x * self._rate(x)), 1 + x * self._rate(x, 3)
        e = root * root
        return where(x > 0, 1 + e * v, (e + v) * root * root) / ((1 + e) * (1 + e))

    def lower_product(self, dtype: DType, x: Value) -> Value:
        s, q = self._exp_parts(dtype, x, -HEADROOM)
        result = over(x, fma(q, s, s + LOWER)) * LOWER
        result = where(x < -self._reaching(blocks.tail_limit(dtype)), 0, result)
        return where(x > self._reaching(blocks.saturation(dtype)), x, result)

    def lower_derivative(self, dtype: DType, x: Value) -> Value:
        # With e = exp(-|u|) and v = 1 + x u': e (e + v) / (1 + e)^2 below 0, else (1 + e v) / ...
        x = at_most(x, self._reaching(blocks.saturation(dtype)))
        raised = joined(self._exp_parts(dtype, abs(x), HEADROOM))
        v = fma(x, self._rate(x, 3), 1)
        numerator = where(x < 0, raised * fma(raised, LOWER, v), fma(raised, v, RAISE))
        result = over(numerator, raised_square(raised))
        return where(x < -self._reaching(blocks.tail_limit(dtype)), 0, result)


def x_times_sigmoid(linear: Fraction | int, cubic: Fraction | int = 0) -> Composite:
    """x sigmoid(linear x + cubic x^3), for exact positive constants."""
    gate = _SigmoidGate(Fraction(linear), Fraction(cubic))
    name = f"x_times_sigmoid({float(linear)}, {float(cubic)})"
    derivative = Composite(
        f"derivative of {name}", decomposition=gate.derivative, lowering=gate.lower_derivative
    )
    return Composite(
        name,
        decomposition=gate.product,
        partials=lambda x: [derivative(x)],
        lowering=gate.lower_product,
    )


def _lower_tanh_softplus(dtype: DType, x: Value) -> Value:
    # With E = exp(-x), 1 / tanh(softplus(x)) = E + 1/2 + 1 / (4 E + 2): nothing cancels.
    s, q = exp_parts(dtype, x, -1, -HEADROOM)
    shifted = fma(q, s, s + LOWER / 2)
    result = over(x, shifted + over(LOWER**2 / 4, shifted)) * LOWER
    result = where(x < -blocks.tail_limit(dtype), 0, result)
    return where(x > blocks.saturation(dtype), x, result)


def _tanh_softplus(x: Value) -> Value:
    # With e = exp(x) and n = e (e + 2), tanh(softplus(x)) = n / (n + 2).
    held = clamp(x, -FAR, _SATURATED)
    root = exp(held * 0.5)
    e = root * root
    return where(x > _SATURATED, x, held * root * ((e + 2) / (e * (e + 2) + 2)) * root)


def _tanh_softplus_derivative(x: Value) -> Value:
    x = clamp(x, -FAR, _SATURATED)
    root = exp(x * 0.5)
    e = root * root
    w, d = ((e + 4) * e + (4 * x + 6)) * e + (4 * x + 4), e * (e + 2) + 2
    return where(x >= _SATURATED, 1, root * (w / (d * d)) * root)


def _lower_tanh_softplus_derivative(dtype: DType, x: Value) -> Value:
    # With e = exp(x) and n = e (e + 2): e (e^3 + 4 e^2 + (4 x + 6) e + 4 x + 4) / (n + 2)^2.
    x = at_most(x, blocks.saturation(dtype) / 2)
    raised = joined(exp_parts(dtype, x, 1, HEADROOM))
    e = raised * LOWER
    n = fma(e, e, e + e)
    w = fma(fma(e + 4, e, fma(x, 4, 6)), e, fma(x, 4, 4))
    result = raised * w / fma(n, n + 4, 4) * LOWER
    return where(x < -blocks.tail_limit(dtype), 0, result)


_derivative = Composite(
    "x_times_tanh_softplus_derivative",
    decomposition=_tanh_softplus_derivative,
    lowering=_lower_tanh_softplus_derivative,
)
x_times_tanh_softplus = Composite(
    "x_times_tanh_softplus",
    decomposition=_tanh_softplus,
    partials=lambda x: [_derivative(x)],
    lowering=_lower_tanh_softplus,
)
