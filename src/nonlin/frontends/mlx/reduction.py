"""Broadcasting whose gradient is summed accurately. MLX's own sum stalls on millions of terms."""

from __future__ import annotations

import math
from typing import Any

import mlx.core as mx

from nonlin.backends.layout import Ints, broadcast_axes

_PLAIN = 4  # terms that are first added as they are, which shrinks the rest of the work


def broadcast(array: mx.array, shape: Ints) -> mx.array:
    function: Any = mx.custom_function(lambda x: mx.broadcast_to(x, shape))
    function.vjp(lambda primal, cotangent, output: sum_to(cotangent, tuple(primal.shape)))
    result: mx.array = function(array)
    return result


def sum_to(terms: mx.array, shape: Ints) -> mx.array:
    """By halves, gathering what each addition rounds away."""
    summed = broadcast_axes(shape, terms.ndim)
    if not terms.size:
        return terms.sum(summed).reshape(shape)
    parallel = [axis for axis in range(terms.ndim) if axis not in summed]
    rows = terms.transpose(*summed, *parallel).reshape(-1, math.prod(shape))
    high = _in_parts(rows, _PLAIN).sum(0)
    lost = mx.zeros(high.shape[1], high.dtype)
    while len(high) > 1:
        a, b = _in_parts(high, 2)
        high = a + b
        from_b = high - a
        lost = lost + ((a - (high - from_b)) + (b - from_b)).sum(0)
    return (high[0] + mx.stop_gradient(mx.where(mx.isfinite(lost), lost, 0))).reshape(shape)


def _in_parts(rows: mx.array, count: int) -> mx.array:
    extra = -len(rows) % count
    padded = mx.pad(rows, [(0, extra), (0, 0)]) if extra else rows
    return padded.reshape(count, -1, rows.shape[1])
