"""A reference's true values: in float64 for the narrower types, and by mpmath for float64."""

from __future__ import annotations

from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from nonlin.dtypes import FLOAT64, DType
from nonlin.extras import require
from nonlin.tools.audit.references import Expression


class Truth(NamedTuple):
    """True values, as the nearest float64 and what that leaves."""

    nearest: np.ndarray
    rest: np.ndarray | float = 0


def true_values(formula: Expression, x: np.ndarray, dtype: DType, factor: Any = None) -> Truth:
    """`factor * formula(x)` for float64 arrays with no NaN. An infinity stands for the limit."""
    if dtype is not FLOAT64:
        values = formula(_numpy(), np.clip(x, -1e60, 1e60))
        return Truth(values if factor is None else values * factor)
    m = _mpmath()
    far = m.real("1e1000")
    exact = [formula(m, m.clip(m.real(each), -far, far)) * m.real(1) for each in x.tolist()]
    if factor is not None:
        exact = [each * other for each, other in zip(exact, factor.tolist(), strict=True)]
    nearest = [float(each) for each in exact]
    rest = [float(each - near) for each, near in zip(exact, nearest, strict=True)]
    return Truth(np.array(nearest), np.nan_to_num(rest, posinf=0, neginf=0))


@cache
def _numpy() -> SimpleNamespace:
    special = require("scipy.special", extra="audit")
    names = ("expm1", "log1p", "tanh", "sqrt", "where", "clip", "pi")
    return SimpleNamespace(
        **{name: getattr(np, name) for name in names},
        real=float,
        # Nothing this far out shows in float32, and overflow and underflow are slow.
        exp=lambda x: np.exp(np.clip(x, -700, 700)) * (x > -700),
        erfc=special.erfc,
    )


@cache
def _mpmath() -> SimpleNamespace:
    mp = require("mpmath", extra="audit").mp.clone()
    mp.prec = 120

    def clip(x: Any, low: Any, high: Any) -> Any:
        return mp.mpf(max(low, x if high is None else min(x, high)))

    def held(function: Any) -> Any:
        return lambda x: function(clip(x, -1e5, 1e5))

    return SimpleNamespace(
        **{name: held(getattr(mp, name)) for name in ("exp", "expm1", "tanh", "erfc")},
        log1p=mp.log1p,
        sqrt=mp.sqrt,
        pi=mp.pi,
        real=mp.mpf,
        clip=clip,
        where=lambda condition, chosen, other: chosen if condition else other,
    )
