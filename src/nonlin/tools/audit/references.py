"""What each built-in is, and how far from it a result may be.

Each formula takes `m`, a source of elementary functions (NumPy and SciPy in float64, or mpmath),
and is arranged so that it cancels nothing that matters at that precision.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

Expression = Callable[[Any, Any], Any]


class Reference(NamedTuple):
    value: Expression
    slope: Expression
    bound: float = 4  # ULPs in float32 and float64
    slope_bound: float = 8
    root: float | None = None  # of the slope
    slope_at_nan: float = float("nan")


def _piecewise(value: Expression, slope: Expression, slope_at_nan: float = 1) -> Reference:
    return Reference(value, slope, 1, 1, None, slope_at_nan)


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


def _outside_half(m: Any, x: Any) -> Any:
    return m.where(abs(x) > 0.5, 1.0, 0.0)


def _sigmoid(m: Any, x: Any) -> Any:
    return 1 / (1 + m.exp(-x))


def _sigmoid_slope(m: Any, x: Any) -> Any:
    e = m.exp(-abs(x))
    return e / (1 + e) ** 2


def _softplus(m: Any, x: Any) -> Any:
    return m.clip(x, 0, None) + m.log1p(m.exp(-abs(x)))


def _self_gated(argument: Expression, rate: Expression, bound: float, root: float) -> Reference:
    def slope(m: Any, x: Any) -> Any:
        u = argument(m, x)
        return _sigmoid(m, u) + x * rate(m, x) * _sigmoid_slope(m, u)

    return Reference(lambda m, x: x * _sigmoid(m, argument(m, x)), slope, bound, root=root)


def _normal_cdf(m: Any, x: Any) -> Any:
    return m.erfc(-x / m.sqrt(2)) / 2


def _mish_slope(m: Any, x: Any) -> Any:
    soft = _softplus(m, x)
    return m.tanh(soft) + x * _sigmoid(m, x) * 4 * _sigmoid_slope(m, 2 * soft)


def _exponential(scale: str = "1", alpha: str = "1") -> Reference:
    def value(m: Any, x: Any) -> Any:
        return m.real(scale) * m.where(x > 0, x, m.real(alpha) * m.expm1(-abs(x)))

    def slope(m: Any, x: Any) -> Any:
        return m.real(scale) * m.where(x > 0, 1.0, m.real(alpha) * m.exp(-abs(x)))

    return Reference(value, slope)


def _tanhshrink(m: Any, x: Any) -> Any:
    z = x * x
    series = x * z * (945 - z * (378 - z * (153 - z * 62))) / 2835
    return m.where(abs(x) < 0.004, series, x - m.tanh(x))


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
        slope_at_nan=0,
    ),
    "hardswish": Reference(
        lambda m, x: x * m.clip(x + 3, 0, 6) / 6,
        lambda m, x: m.where(x <= -3, 0.0, m.where(x >= 3, 1.0, (2 * x + 3) / 6)),
        root=-1.5,
    ),
    "squared_relu": Reference(
        lambda m, x: m.clip(x, 0, None) ** 2, lambda m, x: 2 * m.clip(x, 0, None)
    ),
    "sigmoid": Reference(_sigmoid, _sigmoid_slope, 2.5),
    "tanh": Reference(lambda m, x: m.tanh(x), lambda m, x: 4 * _sigmoid_slope(m, 2 * x)),
    "silu": _self_gated(lambda m, x: x, lambda m, x: 1, 4, -1.278464),
    "quick_gelu": _self_gated(
        lambda m, x: m.real("1.702") * x, lambda m, x: m.real("1.702"), 6, -0.751154
    ),
    "gelu_tanh": _self_gated(
        lambda m, x: m.sqrt(8 / m.pi) * (x + m.real("0.044715") * x * x * x),
        lambda m, x: m.sqrt(8 / m.pi) * (1 + 3 * m.real("0.044715") * x * x),
        6,
        -0.752461,
    ),
    "gelu": Reference(
        lambda m, x: x * _normal_cdf(m, x),
        lambda m, x: _normal_cdf(m, x) + x * m.exp(-x * x / 2) / m.sqrt(2 * m.pi),
        6,
        root=-0.751792,
    ),
    "mish": Reference(lambda m, x: x * m.tanh(_softplus(m, x)), _mish_slope, root=-1.192431),
    "softplus": Reference(
        lambda m, x: m.where(x > 20, x, _softplus(m, x)),
        lambda m, x: m.where(x > 20, 1.0, _sigmoid(m, x)),
    ),
    "logsigmoid": Reference(lambda m, x: -_softplus(m, -x), lambda m, x: _sigmoid(m, -x)),
    "elu": _exponential(),
    "celu": _exponential(),
    "selu": _exponential("1.0507009873554804934193349852946", "1.6732632423543772848170429916717"),
    "softsign": Reference(lambda m, x: x / (1 + abs(x)), lambda m, x: 1 / (1 + abs(x)) ** 2),
    "tanhshrink": Reference(_tanhshrink, lambda m, x: m.tanh(x) ** 2),
}

# A gated product is another array times one of the functions above.
FACTORS = {
    "swiglu": "silu",
    "geglu": "gelu",
    "geglu_tanh": "gelu_tanh",
    "reglu": "relu",
    "glu": "sigmoid",
}
