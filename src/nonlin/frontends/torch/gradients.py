"""Bookkeeping that every backward pass shares."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from nonlin.dtypes import DType
from nonlin.frontends.base import shape_of
from nonlin.frontends.task import Task
from nonlin.frontends.torch.context import FROM_TORCH


def wanted_by(needs: Sequence[bool]) -> tuple[int, ...]:
    return tuple([index for index, need in enumerate(needs) if need])


def gradient_dtypes(task: Task, tensors: Sequence[Tensor], wanted: Sequence[int]) -> list[DType]:
    """Autograd itself sums a gradient back to its input's shape, and then casts it."""
    shape = shape_of(task.formula.name, tensors)
    return [
        task.gradient_dtype(FROM_TORCH[tensors[i].dtype], is_broadcast=tensors[i].shape != shape)
        for i in wanted
    ]


def gradient_task(task: Task, tensors: Sequence[Tensor], needs: Sequence[bool]) -> Task:
    wanted = wanted_by(needs)
    return task.derive(task.formula.vjp(wanted), gradient_dtypes(task, tensors, wanted))


def spread(gradients: Sequence[Tensor], needs: Sequence[bool]) -> list[Tensor | None]:
    """One entry for each input, from one gradient for each input that needs it."""
    remaining = iter(gradients)
    return [next(remaining) if need else None for need in needs]
