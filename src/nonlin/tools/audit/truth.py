"""A reference's true values: in float64 for the narrower types, and by mpmath for float64."""

from collections.abc import Callable, Sequence
from functools import cache
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from nonlin.dtypes import FLOAT64, DType
from nonlin.tools.audit.references import Real
from nonlin.utils.extras import require


class Truth(NamedTuple):
    """True values, as the nearest float64 and what that leaves."""

    nearest: np.ndarray
    rest: np.ndarray | float = 0


def true_values(
    formula: Callable[..., Real],
    arrays: Sequence[np.ndarray],
    dtype: DType,
    given: dict[str, float],
) -> Truth:
    """`formula(m, *arrays)` for float64 arrays with no NaN. An infinity stands for the limit."""
    if dtype is not FLOAT64:
        m = SimpleNamespace(**vars(_numpy()), **given)
        values = formula(m, *(np.clip(array, -1e60, 1e60) for array in arrays))
        return Truth(np.array(np.broadcast_to(values, arrays[0].shape), np.float64))
    real = _mpmath().real
    m = SimpleNamespace(**vars(_mpmath()), **{name: real(value) for name, value in given.items()})
    far = real("1e1000")
    rows = zip(*(array.tolist() for array in arrays), strict=True)
    return split([real(formula(m, *(m.clip(real(x), -far, far) for x in row))) for row in rows])


def split(exact: Sequence[Real]) -> Truth:
    nearest = [float(value) for value in exact]
    rest = [float(value - near) for value, near in zip(exact, nearest, strict=True)]
    return Truth(np.array(nearest), np.nan_to_num(rest, posinf=0, neginf=0))


@cache
def _numpy() -> SimpleNamespace:
    special = require("scipy.special", extra="audit")
    names = ("expm1", "log1p", "tanh", "sin", "sqrt", "where", "clip", "pi")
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

    def clip(x: Real, low: Real, high: Real) -> Real:
        return mp.mpf(max(low, x if high is None else min(x, high)))

    def held(function: Callable[[Real], Real]) -> Callable[[Real], Real]:
        return lambda x: function(clip(x, -1e5, 1e5))

    return SimpleNamespace(
        **{name: held(getattr(mp, name)) for name in ("exp", "expm1", "tanh", "erfc")},
        log1p=mp.log1p,
        sin=mp.sin,
        sqrt=mp.sqrt,
        pi=mp.pi,
        real=mp.mpf,
        clip=clip,
        where=lambda condition, chosen, other: chosen if condition else other,
    )
