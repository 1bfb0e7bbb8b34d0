"""What each built-in is, written apart from its definition.

Each formula takes `m`, a source of elementary functions (NumPy and SciPy in float64, or mpmath),
and is arranged so that it cancels nothing that matters at that precision. `m` also has the call's
parameters by name, as the compute type holds them.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

Library: TypeAlias = Any  # the `m` above
Real: TypeAlias = Any  # a float64 array, or one of mpmath's numbers
Expression = Callable[[Library, Real], Real]


class Reference(NamedTuple):
    """A built-in's value and derivative."""

    value: Expression
    derivative: Expression
    root: float | None = None  # of the derivative
    derivative_at_nan: float = float("nan")
    value_root: float | None = None  # away from 0, where two terms cancel


def _piecewise(
    value: Expression, derivative: Expression, derivative_at_nan: float = 1
) -> Reference:
    return Reference(value, derivative, None, derivative_at_nan)


def _clamp(low: float, high: float) -> Reference:
    return _piecewise(
        lambda m, x: m.clip(x, low, high), lambda m, x: m.where((x > low) & (x < high), 1.0, 0.0)
    )


def _leaky(slope: str) -> Reference:
    return _piecewise(
        lambda m, x: m.where(x > 0, x, x * m.real(slope)),
        lambda m, x: m.where(x > 0, 1.0, m.real(slope)),
        float(slope),
    )


def _outside_half(m: Library, x: Real) -> Real:
    return m.where(abs(x) > 0.5, 1.0, 0.0)


def _sigmoid(m: Library, x: Real) -> Real:
    return 1 / (1 + m.exp(-x))


def _sigmoid_derivative(m: Library, x: Real) -> Real:
    e = m.exp(-abs(x))
    return e / (1 + e) ** 2


def _softplus(m: Library, x: Real) -> Real:
    return m.clip(x, 0, None) + m.log1p(m.exp(-abs(x)))


def _self_gated(argument: Expression, rate: Expression, root: float) -> Reference:
    def derivative(m: Library, x: Real) -> Real:
        u = argument(m, x)
        return _sigmoid(m, u) + x * rate(m, x) * _sigmoid_derivative(m, u)

    return Reference(lambda m, x: x * _sigmoid(m, argument(m, x)), derivative, root=root)


def _normal_cdf(m: Library, x: Real) -> Real:
    return m.erfc(-x / m.sqrt(2)) / 2


def _mish_derivative(m: Library, x: Real) -> Real:
    soft = _softplus(m, x)
    return m.tanh(soft) + x * _sigmoid(m, x) * 4 * _sigmoid_derivative(m, 2 * soft)


def _exponential(scale: str, alpha: str) -> Reference:
    def value(m: Library, x: Real) -> Real:
        return m.real(scale) * m.where(x > 0, x, m.real(alpha) * m.expm1(-abs(x)))

    def derivative(m: Library, x: Real) -> Real:
        return m.real(scale) * m.where(x > 0, 1.0, m.real(alpha) * m.exp(-abs(x)))

    return Reference(value, derivative)


def _tanhshrink(m: Library, x: Real) -> Real:
    z = x * x
    series = x * z * (945 - z * (378 - z * (153 - z * 62))) / 2835
    return m.where(abs(x) < 0.004, series, x - m.tanh(x))


def _bend(m: Library, x: Real) -> Real:
    return m.expm1(x) - x


REFERENCES = {
    "relu": _clamp(0, float("inf")),
    "relu6": _clamp(0, 6),
    "hardtanh": _clamp(-1, 1),
    "leaky_relu": _leaky("0.01"),
    "prelu": _leaky("0.25"),
    "threshold": _piecewise(
        lambda m, x: m.where(x > 0.5, x, -2.0), lambda m, x: m.where(x > 0.5, 1.0, 0.0)
    ),
    "hardshrink": _piecewise(lambda m, x: x * _outside_half(m, x), _outside_half),
    "softshrink": _piecewise(lambda m, x: x - m.clip(x, -0.5, 0.5), _outside_half),
    "hardsigmoid": _piecewise(
        lambda m, x: m.clip(x + 3, 0, 6) / 6,
        lambda m, x: m.where(abs(x) < 3, m.real("1") / 6, 0.0),
        derivative_at_nan=0,
    ),
    "hardswish": Reference(
        lambda m, x: x * m.clip(x + 3, 0, 6) / 6,
        lambda m, x: m.where(x <= -3, 0.0, m.where(x >= 3, 1.0, (2 * x + 3) / 6)),
        root=-1.5,
    ),
    "squared_relu": Reference(
        lambda m, x: m.clip(x, 0, None) ** 2, lambda m, x: 2 * m.clip(x, 0, None)
    ),
    "sigmoid": Reference(_sigmoid, _sigmoid_derivative),
    "tanh": Reference(lambda m, x: m.tanh(x), lambda m, x: 4 * _sigmoid_derivative(m, 2 * x)),
    "silu": _self_gated(lambda m, x: x, lambda m, x: 1, -1.278464),
    "quick_gelu": _self_gated(
        lambda m, x: m.real("1.702") * x, lambda m, x: m.real("1.702"), -0.751154
    ),
    "gelu_tanh": _self_gated(
        lambda m, x: m.sqrt(8 / m.pi) * (x + m.real("0.044715") * x * x * x),
        lambda m, x: m.sqrt(8 / m.pi) * (1 + 3 * m.real("0.044715") * x * x),
        -0.752461,
    ),
    "gelu": Reference(
        lambda m, x: x * _normal_cdf(m, x),
        lambda m, x: _normal_cdf(m, x) + x * m.exp(-x * x / 2) / m.sqrt(2 * m.pi),
        root=-0.751792,
    ),
    "mish": Reference(lambda m, x: x * m.tanh(_softplus(m, x)), _mish_derivative, root=-1.192431),
    "softplus": Reference(
        lambda m, x: m.where(m.beta * x > m.threshold, x, _softplus(m, m.beta * x) / m.beta),
        lambda m, x: m.where(m.beta * x > m.threshold, 1.0, _sigmoid(m, m.beta * x)),
    ),
    "logsigmoid": Reference(lambda m, x: -_softplus(m, -x), lambda m, x: _sigmoid(m, -x)),
    "elu": Reference(
        lambda m, x: m.where(x > 0, x, m.alpha * m.expm1(-abs(x))),
        lambda m, x: m.where(x > 0, 1.0, m.alpha * m.exp(-abs(x))),
    ),
    "celu": Reference(
        lambda m, x: m.where(x > 0, x, m.alpha * m.expm1(-abs(x) / m.alpha)),
        lambda m, x: m.where(x > 0, 1.0, m.exp(-abs(x) / m.alpha)),
    ),
    "selu": _exponential("1.0507009873554804934193349852946", "1.6732632423543772848170429916717"),
    "softsign": Reference(lambda m, x: x / (1 + abs(x)), lambda m, x: 1 / (1 + abs(x)) ** 2),
    "tanhshrink": Reference(_tanhshrink, lambda m, x: m.tanh(x) ** 2),
    "softcap": Reference(
        lambda m, x: m.cap * m.tanh(x / m.cap),
        lambda m, x: 4 * _sigmoid_derivative(m, 2 * x / m.cap),
    ),
    "snake": Reference(
        lambda m, x: x + m.sin(m.alpha * x) ** 2 / m.alpha, lambda m, x: 1 + m.sin(2 * m.alpha * x)
    ),
    "snake_beta": Reference(
        lambda m, x: x + m.sin(m.alpha * x) ** 2 / m.beta,
        lambda m, x: 1 + m.sin(2 * m.alpha * x) * m.alpha / m.beta,
    ),
    "xielu": Reference(
        lambda m, x: m.beta * x + m.where(x > 0, m.alpha_p * x * x, m.alpha_n * _bend(m, -abs(x))),
        lambda m, x: m.beta + m.where(x > 0, 2 * m.alpha_p * x, m.alpha_n * m.expm1(-abs(x))),
        root=-0.980829,
        value_root=-2.432484,
    ),
}


class GatedReference(NamedTuple):
    """A function of the gate, times one of the other input."""

    gate: Reference
    other: Reference = Reference(lambda m, up: up, lambda m, up: 1)


def _clamped_swiglu() -> GatedReference:
    free = _self_gated(lambda m, x: m.alpha * x, lambda m, x: m.alpha, -0.751154)
    gate = free._replace(
        value=lambda m, x: free.value(m, m.where(x > m.limit, m.limit, x)),
        derivative=lambda m, x: m.where(x > m.limit, 0.0, free.derivative(m, x)),
    )
    other = Reference(
        lambda m, up: m.clip(up, -m.limit, m.limit) + m.offset,
        lambda m, up: m.where(abs(up) > m.limit, 0.0, 1.0),
    )
    return GatedReference(gate, other)


PRODUCTS = {
    "swiglu": GatedReference(REFERENCES["silu"]),
    "geglu": GatedReference(REFERENCES["gelu"]),
    "geglu_tanh": GatedReference(REFERENCES["gelu_tanh"]),
    "reglu": GatedReference(REFERENCES["relu"]),
    "glu": GatedReference(REFERENCES["sigmoid"]),
    "clamped_swiglu": _clamped_swiglu(),
}
