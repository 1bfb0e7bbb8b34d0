"""sinh, cosh and two inverses, in terms that neither cancel nor overflow early."""

import math
from functools import partial

from nonlin.approx.exponential import exp, expm1
from nonlin.approx.logarithm import log, log1p
from nonlin.ir.composite import Composite
from nonlin.ir.value import Value, sqrt, where

_LARGE = 20.0  # exp(-2 x) is lost beside 1 from here on
_HUGE = 2.0**30  # and 1 beside x^2


def _half_exp(a: Value) -> Value:
    root = exp(a * 0.5)
    return root * 0.5 * root


def _odd(x: Value, magnitude: Value) -> Value:
    return where(x < 0, -magnitude, where(x == 0, x, magnitude))


def _sinh(x: Value) -> Value:
    grown = expm1(abs(x))
    return _odd(x, where(abs(x) > _LARGE, _half_exp(abs(x)), 0.5 * (grown + grown / (grown + 1))))


def _cosh(x: Value) -> Value:
    grown = exp(abs(x))
    return where(abs(x) > _LARGE, _half_exp(abs(x)), 0.5 * (grown + 1 / grown))


def _asinh(x: Value) -> Value:
    a = abs(x)
    return _odd(x, where(a > _HUGE, log(a) + math.log(2), log1p(a + a * a / (1 + sqrt(1 + a * a)))))


def _atanh(x: Value) -> Value:
    return _odd(x, where(abs(x) > 1, math.nan, 0.5 * log1p(2 * abs(x) / (1 - abs(x)))))


_overriding = partial(Composite, overrides=True)
sinh: Composite = _overriding("sinh", decomposition=_sinh, partials=lambda x: [cosh(x)])
cosh: Composite = _overriding("cosh", decomposition=_cosh, partials=lambda x: [sinh(x)])
asinh = Composite(
    "asinh",
    decomposition=_asinh,
    partials=lambda x: [1 / where(abs(x) > _HUGE, abs(x), sqrt(1 + x * x))],
    overrides=True,
)
atanh = _overriding("atanh", decomposition=_atanh, partials=lambda x: [1 / ((1 - x) * (1 + x))])
