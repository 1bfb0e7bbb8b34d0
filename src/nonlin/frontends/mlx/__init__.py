"""MLX arrays, under `grad`, `jvp`, `vmap` and `compile`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from nonlin.backends.layout import Ints
from nonlin.dtypes import DType
from nonlin.frontends.base import Frontend, shape_of
from nonlin.frontends.mlx import reduction
from nonlin.frontends.mlx.routing import FROM_MLX, TO_MLX, values
from nonlin.frontends.task import Task


class MlxFrontend(Frontend):
    library = "MLX"

    def as_float(self, name: str, value: Any, like: Any = None) -> mx.array:
        if not isinstance(value, mx.array):
            if like is None or not isinstance(value, int | float | np.floating | np.integer):
                raise TypeError(f"{name}: expected an MLX array, got {type(value).__name__}")
            return mx.array(float(value), TO_MLX[self.dtype_of(like).compute])
        if mx.issubdtype(value.dtype, mx.complexfloating):
            raise TypeError(f"{name}: expected real numbers, got {value.dtype}")
        return value if value.dtype in FROM_MLX else value.astype(mx.float32)

    def dtype_of(self, array: mx.array) -> DType:
        return FROM_MLX[array.dtype]

    def cast(self, array: mx.array, dtype: DType) -> mx.array:
        return array.astype(TO_MLX[dtype])

    def sum_to(self, terms: mx.array, shape: Ints) -> mx.array:
        return reduction.sum_to(terms, shape)

    def concatenate(self, arrays: Sequence[mx.array], axis: int) -> mx.array:
        return mx.concatenate(list(arrays), axis)

    def split(self, packed: mx.array, axis: int) -> Sequence[mx.array]:
        return list(mx.split(packed, 2, axis))

    def look_up(self, table: np.ndarray, codes: mx.array, out: None) -> mx.array:
        return mx.array(table)[codes.view(mx.uint8)]

    def evaluate(self, task: Task, arrays: Sequence[mx.array], shape: Ints) -> Sequence[mx.array]:
        # Widened first, so that MLX sums a broadcast array's gradient before it is rounded.
        full = [
            x if x.shape == shape else reduction.broadcast(self.cast(x, task.dtype.compute), shape)
            for x in arrays
        ]
        return _listed(_differentiable(task)(*full))


def _differentiable(task: Task) -> Any:
    """A function of arrays of one shape, whose rules are tasks in their turn."""
    # Before 0.32.5, mx.jvp would go on into the kernel, which has no rule.
    function: Any = mx.custom_function(
        lambda *arrays: tuple(values(task, list(map(mx.stop_gradient, arrays))))
    )

    def derived(task: Task, arrays: list[mx.array]) -> tuple[mx.array, ...]:
        return tuple(FRONTEND.evaluate(task, arrays, shape_of(task.formula.name, arrays)))

    def vjp(primals: Any, cotangents: Any, outputs: Any) -> Any:
        arrays = _listed(primals)
        formula = task.formula.vjp(tuple(range(len(arrays))))
        backward = task.derive(formula, [FROM_MLX[each.dtype] for each in arrays])
        return derived(backward, [*arrays, *_listed(cotangents)])

    def jvp(primals: Any, tangents: Any) -> Any:
        given = {index: each for index, each in enumerate(_listed(tangents)) if each is not None}
        forward = task.derive(task.formula.jvp(tuple(given)), task.output_dtypes)
        return derived(forward, [*_listed(primals), *given.values()])

    def vmap(inputs: Any, axes: Any) -> Any:
        pairs = zip(_listed(inputs), _listed(axes), strict=True)
        outputs = derived(
            task, [x if axis is None else mx.moveaxis(x, axis, 0) for x, axis in pairs]
        )
        return outputs, (0,) * len(outputs)

    function.vjp(vjp)
    function.jvp(jvp)
    function.vmap(vmap)
    return function


def _listed(value: Any) -> list[Any]:
    """MLX hands over a lone argument unwrapped."""
    return list(value) if isinstance(value, tuple | list) else [value]


FRONTEND = MlxFrontend()
