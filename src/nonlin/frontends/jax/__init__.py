"""JAX arrays: one primitive, which is our kernel on the CPU and a replay elsewhere."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nonlin.backends.layout import Ints
from nonlin.dtypes import FLOAT64, FLOATS, DType
from nonlin.frontends.base import Frontend
from nonlin.frontends.jax.lowering import describe_path
from nonlin.frontends.jax.primitive import evaluate_p, made_alike
from nonlin.frontends.task import Task

__all__ = ["FRONTEND", "describe_path"]


class JaxFrontend(Frontend):
    library = "JAX"

    def as_float(self, name: str, value: Any, like: Any = None) -> Any:
        if like is not None and not isinstance(value, complex):
            return jnp.asarray(value, self.dtype_of(like).compute.name)
        array = jnp.asarray(value)
        if array.dtype.name in FLOATS:
            return array
        if not jnp.isdtype(array.dtype, ("bool", "integral")):
            raise TypeError(f"{name}: expected {', '.join(FLOATS)} or integers, got {array.dtype}")
        return array.astype(jax.eval_shape(jnp.exp, array).dtype)

    def giving(self, task: Task, dtype: Any) -> Task:
        task = super().giving(task, dtype)
        if task.output_dtypes == (FLOAT64,) and not jax.config.jax_enable_x64:  # type: ignore[attr-defined]
            raise ValueError(f"{task.formula.name}: JAX has no float64 until jax_enable_x64 is set")
        return task

    def dtype_of(self, array: Any) -> DType:
        return FLOATS[array.dtype.name]

    def is_weak(self, array: Any) -> bool:
        return bool(jax.typeof(array).weak_type)

    def cast(self, array: Any, dtype: DType) -> Any:
        return array.astype(dtype.name)

    def concatenate(self, arrays: Sequence[Any], axis: int) -> Any:
        return jnp.concatenate(arrays, axis)

    def split(self, packed: Any, axis: int) -> Sequence[Any]:
        return jnp.split(packed, 2, axis)

    def evaluate(self, task: Task, arrays: Sequence[Any], shape: Ints) -> Sequence[Any]:
        outputs: Sequence[Any] = evaluate_p.bind(*made_alike(arrays), task=task)
        return outputs

    def look_up(self, table: np.ndarray, codes: Any, out: None) -> Any:
        return jnp.asarray(table)[codes.view(jnp.uint8)]


FRONTEND = JaxFrontend()
