"""What each of PyTorch's and NumPy's elementwise functions is, in nonlin's operations.

Each has its library's values at NaN, and PyTorch's gradients at ties and kinks. Arguments have
PyTorch's names, and numbers given by position arrive as traced constants.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

from nonlin import ops
from nonlin.approx import hyperbolic, power
from nonlin.definitions import activations
from nonlin.ir.composite import Composite
from nonlin.ir.graph import Kind
from nonlin.ir.value import Value, as_real

Table = dict[str, Callable[..., Any]]


class _OwnDtype:
    """`x.dtype`, which is good for casting back and nothing else."""

    def __eq__(self, other: object) -> bool:
        if other is not self:
            raise TypeError("a definition serves every dtype, so it cannot ask which one x has")
        return True

    __hash__ = None  # type: ignore[assignment]


OWN_DTYPE = _OwnDtype()


def _value(x: Any) -> Value:
    return Value(as_real(x))


def _truth(x: Any) -> Any:
    return x if isinstance(x, bool) or x.node.kind is Kind.BOOL else x != 0


def _cast(x: Value, *kinds: Any, **options: Any) -> Value:
    """Arithmetic is in float32 or wider already, and the result is rounded once, at the end."""
    for kind in (*kinds, options.get("dtype", OWN_DTYPE)):
        name = str(getattr(kind, "__name__", kind)).rpartition(".")[2]
        is_real = isinstance(kind, Value) and kind.node.kind is not Kind.BOOL
        if not (is_real or kind is OWN_DTYPE or name in ("float32", "cpu")):
            raise TypeError(
                f"a definition can cast only to float32 and back to x.dtype, not to {kind}; "
                "for the result's dtype, call the activation with dtype="
            )
    return _value(x)


def _clamp(x: Value, min: Any = None, max: Any = None) -> Value:
    """At a bound the gradient passes to x."""
    if min is not None:
        x = ops.where((x < min) | (_value(min) != min), min, x)
    return _value(x) if max is None else ops.where((x > max) | (_value(max) != max), max, x)


def _extreme(pick: Callable[..., Value], loses: Callable[..., Any]) -> Callable[..., Value]:
    """At a tie each gets half of the gradient."""

    def share(own: Value, other: Value) -> Value:
        return ops.where(loses(own, other), 0, ops.where(own == other, 0.5, 1))

    shared = Composite(
        pick.__name__,
        arity=2,
        meaning=pick,
        partials=lambda a, b: [share(a, b), share(b, a)],
        overrides=True,
    )
    return lambda x, other: shared(x, other)


_maximum, _minimum = _extreme(ops.maximum, operator.lt), _extreme(ops.minimum, operator.gt)
_detach = Composite("detach", meaning=lambda x: x, partials=lambda x: [0], overrides=True)


def _of_two(name: str, pick: Callable[..., Value]) -> Callable[..., Value]:
    def call(x: Value, other: Any = None, **options: Any) -> Value:
        if other is None or options:
            raise TypeError(f"{name} of one array is a reduction, and a definition is elementwise")
        return pick(x, other)

    return call


def _round(x: Value, decimals: Any = 0) -> Value:
    if decimals is not None and as_real(decimals) is not as_real(0):
        raise TypeError("a definition can round only to whole numbers; scale x first")
    return ops.round(x)


def _trunc(x: Value) -> Value:
    return ops.where(x < 0, -ops.floor(-x), ops.floor(x))


def _divide(x: Value, other: Any, rounding_mode: None = None) -> Any:
    if rounding_mode is not None:
        raise TypeError("div takes no rounding_mode in a definition; write floor(a / b)")
    return x / other


def _logaddexp(a: Value, other: Any) -> Value:
    b = _value(other)
    gap = ops.where(a == b, 0, -abs(a - b))
    return _maximum(a, b) + ops.log1p(ops.exp(gap))


def _nan_to_num(x: Value, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Value:
    if posinf is None or neginf is None:
        raise TypeError("nan_to_num needs posinf and neginf, as a definition serves every dtype")
    return ops.where(
        x != x, nan, ops.where(x == math.inf, posinf, ops.where(x == -math.inf, neginf, x))
    )


def _lerp(x: Value, end: Any, weight: Any) -> Value:
    near = abs(_value(weight)) < 0.5
    return ops.where(near, x + weight * (end - x), end - (end - x) * (1 - weight))


def _logit(x: Value, eps: Any = None) -> Value:
    x = x if eps is None else _clamp(x, eps, 1 - eps)
    return ops.where(abs(x - 0.5) < 0.25, ops.log1p((2 * x - 1) / (1 - x)), ops.log(x / (1 - x)))


def _filled(value: Any) -> Callable[..., Value]:
    return lambda x, **options: _cast(_value(value), dtype=options.get("dtype") or OWN_DTYPE)


def _binary(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda x, other: function(x, other)


def _with_aliases(table: Table, **aliases: str) -> Table:
    return table | {alias: table[name] for name, text in aliases.items() for alias in text.split()}


_SAME = (
    "abs",
    "sqrt",
    "exp",
    "expm1",
    "log",
    "log1p",
    "tanh",
    "erf",
    "erfc",
    "sin",
    "cos",
    "atan",
    "floor",
)
_COMMON: Table = _with_aliases(
    {
        **{name: getattr(ops, name) for name in _SAME},
        **{
            name: _binary(getattr(operator, name))
            for name in ("mul", "lt", "le", "gt", "ge", "eq", "ne")
        },
        "add": lambda x, other, alpha=1: x + alpha * other,
        "sub": lambda x, other, alpha=1: x - alpha * other,
        "div": _divide,
        "pow": lambda x, exponent: power.as_written(x, exponent),
        "neg": operator.neg,
        "positive": _value,
        "square": lambda x: x * x,
        "reciprocal": lambda x: 1 / x,
        "exp2": lambda x: ops.pow(2, x),
        "log2": lambda x: ops.log(x) * (1 / math.log(2)),
        "log10": lambda x: ops.log(x) * (1 / math.log(10)),
        "logaddexp": _logaddexp,
        "tan": lambda x: ops.sin(x) / ops.cos(x),
        "sinc": lambda x: ops.where(x == 0, 1, ops.sin(math.pi * x) / (math.pi * x)),
        "sinh": hyperbolic.sinh,
        "cosh": hyperbolic.cosh,
        "asinh": hyperbolic.asinh,
        "atanh": hyperbolic.atanh,
        "ceil": lambda x: -ops.floor(-x),
        "trunc": _trunc,
        "round": _round,
        "maximum": _maximum,
        "minimum": _minimum,
        "where": lambda condition, input, other: ops.where(_truth(condition), input, other),
        "expit": ops.sigmoid,
        "logit": _logit,
        "ndtr": lambda x: 0.5 * ops.erfc(x * -math.sqrt(0.5)),
        "isnan": lambda x: x != x,
        "isinf": lambda x: abs(x) == math.inf,
        "isfinite": lambda x: abs(x) < math.inf,
        "logical_and": lambda x, other: _truth(x) & _truth(other),
        "logical_or": lambda x, other: _truth(x) | _truth(other),
        "logical_xor": lambda x, other: _truth(x) ^ _truth(other),
        "logical_not": lambda x: ~_truth(x),
        "bitwise_and": _binary(operator.and_),
        "bitwise_or": _binary(operator.or_),
        "zeros_like": _filled(0),
        "ones_like": _filled(1),
        "full_like": lambda x, fill_value, **options: _filled(fill_value)(x, **options),
    },
    abs="absolute",
    sub="subtract",
    mul="multiply",
    div="divide true_divide",
    neg="negative",
    atan="arctan",
    asinh="arcsinh",
    atanh="arctanh",
    lt="less",
    le="less_equal",
    gt="greater",
    ge="greater_equal",
    ne="not_equal",
)

NUMPY: Table = _with_aliases(
    {
        **_COMMON,
        "sign": ops.sign,
        "clip": lambda a, a_min=None, a_max=None, *, min=None, max=None: _clamp(
            a, min if a_min is None else a_min, max if a_max is None else a_max
        ),
        "where": lambda condition, x, y: ops.where(_truth(condition), x, y),
        "heaviside": lambda x, at_zero: ops.where(x == 0, at_zero, ops.maximum(ops.sign(x), 0)),
        "log_expit": activations["logsigmoid"],
        "nan_to_num": lambda x, *, nan=0.0, **ends: _nan_to_num(x, nan, **ends),
        "invert": operator.invert,
    },
    abs="fabs",
    eq="equal",
    pow="power",
    round="rint around",
)

_FUNCTIONAL = [
    *("relu", "relu6", "hardtanh", "leaky_relu", "threshold", "hardshrink", "softshrink"),
    *("hardsigmoid", "hardswish", "sigmoid", "silu", "gelu", "mish", "softplus", "logsigmoid"),
    *("elu", "celu", "selu", "softsign", "tanhshrink"),
]
TORCH: Table = _with_aliases(
    {
        **_COMMON,
        **{name: activations[name] for name in _FUNCTIONAL},
        "clamp": _clamp,
        "clamp_min": lambda x, min: _clamp(x, min),
        "clamp_max": lambda x, max: _clamp(x, None, max),
        "max": _of_two("max", _maximum),
        "min": _of_two("min", _minimum),
        "sign": lambda x: ops.where(x > 0, 1, ops.where(x < 0, -1, 0)),
        "heaviside": lambda x, values: ops.where(x == 0, values, x > 0),
        "rsqrt": lambda x: 1 / ops.sqrt(x),
        "rsub": lambda x, other, alpha=1: other - alpha * x,
        "frac": lambda x: x - _trunc(x),
        "lerp": _lerp,
        "addcmul": lambda x, tensor1, tensor2, value=1: x + value * tensor1 * tensor2,
        "addcdiv": lambda x, tensor1, tensor2, value=1: x + value * tensor1 / tensor2,
        "masked_fill": lambda x, mask, value: ops.where(_truth(mask), value, x),
        "nan_to_num": _nan_to_num,
        "bitwise_not": operator.invert,
        "clone": lambda x: Value(x.node),
        "detach": _detach,
    },
    clamp="clip",
    sign="sgn",
    logsigmoid="log_sigmoid",
    div="truediv",
    bitwise_and="and",
    bitwise_or="or",
)
METHODS: Table = {
    **dict.fromkeys(("to", "type", "type_as", "astype"), _cast),
    "float": _value,
    "new_tensor": lambda x, data: _value(data),
    "contiguous": lambda x: x,
}
