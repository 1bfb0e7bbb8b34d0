"""What a training step runs and keeps, for a library whose backward pass is eager."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

from nonlin.caching import remember
from nonlin.dtypes import MASK, DType
from nonlin.frontends.base import shape_of
from nonlin.frontends.task import Task


class Recipe:
    """`needs` says which inputs want a gradient. With an axis, they are the halves of one array."""

    def __init__(
        self, task: Task, dtypes: tuple[DType, ...], needs: tuple[bool, ...], axis: int | None
    ) -> None:
        self.needs, self.axis, self._dtypes = needs, axis, dtypes
        self.needs_all, wanted = all(needs), wanted_by(needs)
        pair = task.formula.masked(wanted) if axis is None else None
        self.is_masked = pair is not None
        self.forward = task.derive(pair.forward, (task.dtype, MASK)) if pair else task
        formula = pair.backward if pair else task.formula.vjp(wanted)
        # From the inputs or the mask, and then the incoming gradient.
        self.backward = task.derive(formula, [dtypes[index] for index in wanted])

    @classmethod
    def of(cls, task: Task, *kinds: Any) -> Recipe:
        found: Recipe = task.plans.get(kinds) or remember(task.plans, kinds, cls(task, *kinds))
        return found

    def for_shapes(self, inputs: Sequence[Any]) -> Recipe:
        """The same, unless a gradient that is to be summed must be wider than its input."""
        task = self.backward
        if set(task.output_dtypes) == {task.dtype.compute}:
            return self
        if all(each.shape == inputs[0].shape for each in inputs):
            return self
        widened = copy.copy(self)
        dtypes = _gradient_dtypes(task, inputs, self._dtypes, self.needs)
        widened.backward = task.derive(task.formula, dtypes)
        return widened


def gradient_task(
    task: Task, arrays: Sequence[Any], dtypes: Sequence[DType], needs: Sequence[bool]
) -> Task:
    formula = task.formula.vjp(wanted_by(needs))
    return task.derive(formula, _gradient_dtypes(task, arrays, dtypes, needs))


def wanted_by(needs: Sequence[bool]) -> tuple[int, ...]:
    return tuple([index for index, need in enumerate(needs) if need])


def spread(gradients: Sequence[Any], needs: Sequence[bool]) -> Sequence[Any]:
    """One entry for each input, from one gradient for each input that needs it."""
    remaining = iter(gradients)
    return [next(remaining) if need else None for need in needs]


def _gradient_dtypes(
    task: Task, arrays: Sequence[Any], dtypes: Sequence[DType], needs: Sequence[bool]
) -> list[DType]:
    """The library itself sums a gradient back to its input's shape, and then casts it."""
    shape = shape_of(task.formula.name, arrays)
    return [
        task.gradient_dtype(dtypes[index], is_broadcast=arrays[index].shape != shape)
        for index in wanted_by(needs)
    ]
