"""What a differentiable call saves, and the tasks of its forward and backward passes."""

from collections.abc import Iterable, Sequence

from torch import Tensor

from nonlin.dtypes import MASK, DType
from nonlin.frontends.task import Task
from nonlin.frontends.torch.memory import FROM_TORCH
from nonlin.utils.caching import cached_on_owner, cached_property


class AutogradPlan:
    """The two passes of a task whose inputs have these dtypes, and these `needs` of a gradient.

    With an axis, the two inputs are the halves of one tensor.
    """

    def __init__(
        self,
        task: Task,
        dtypes: tuple[DType, ...],
        needs: tuple[bool, ...],
        axis: int | None,
        may_mask: bool,
    ) -> None:
        self.task, self.dtypes, self.needs, self.axis = task, dtypes, needs, axis
        self.needs_all, self.wanted = all(needs), indices_of(needs)
        self.masked = task.formula.masked(self.wanted) if may_mask else None
        self.forward = task
        if self.masked:
            self.forward = task.derive(self.masked.forward, (*task.output_dtypes, MASK))

    @cached_property
    def backward(self) -> Task:
        """Its inputs are what was saved, and then the grad_outputs."""
        task = self.task.gradient(self.wanted, self.dtypes)
        if self.masked:
            return task.derive(self.masked.backward, task.output_dtypes)
        return task if self.axis is None else task.derive(task.formula, task.output_dtypes)

    def spread(self, gradients: Iterable[Tensor | None]) -> list[Tensor | None]:
        """One entry for each input, from one gradient for each input that needs it."""
        remaining = iter(gradients)
        return [next(remaining) if need else None for need in self.needs]


_cached_plan = cached_on_owner(AutogradPlan)


def autograd_plan(
    task: Task,
    tensors: Sequence[Tensor],
    needs: Sequence[bool],
    *,
    axis: int | None = None,
    may_mask: bool = False,
) -> AutogradPlan:
    dtypes = tuple([FROM_TORCH[tensor.dtype] for tensor in tensors])
    return _cached_plan(task, dtypes, tuple(needs), axis, may_mask)


def indices_of(flags: Sequence[bool]) -> tuple[int, ...]:
    return tuple([index for index, flag in enumerate(flags) if flag])
