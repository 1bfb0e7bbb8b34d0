"""What a training step runs and keeps, for a library whose backward pass is eager."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from nonlin.dtypes import MASK, DType
from nonlin.frontends.task import Task
from nonlin.utils.caching import remember


class Recipe:
    """`needs` says which inputs want a gradient. With an axis, they are the halves of one array."""

    def __init__(
        self, task: Task, dtypes: tuple[DType, ...], needs: tuple[bool, ...], axis: int | None
    ) -> None:
        self.needs, self.axis = needs, axis
        self.needs_all, self.wanted = all(needs), wanted_by(needs)
        pair = task.formula.masked(self.wanted) if axis is None else None
        self.is_masked = pair is not None
        self.forward = task.derive(pair.forward, (*task.output_dtypes, MASK)) if pair else task
        # From the inputs or the mask, and then the incoming gradient.
        self.backward = backward = task.gradient(self.wanted, dtypes)
        if pair or axis is not None:
            self.backward = task.derive(
                pair.backward if pair else backward.formula, backward.output_dtypes
            )

    @classmethod
    def of(cls, task: Task, *kinds: Any) -> Recipe:
        found: Recipe = task.plans.get(kinds) or remember(task.plans, kinds, cls(task, *kinds))
        return found


def wanted_by(needs: Sequence[bool]) -> tuple[int, ...]:
    return tuple([index for index, need in enumerate(needs) if need])


def spread(gradients: Sequence[Any], needs: Sequence[bool]) -> Sequence[Any]:
    """One entry for each input, from one gradient for each input that needs it."""
    remaining = iter(gradients)
    return [next(remaining) if need else None for need in needs]
