"""Elementwise steps as one kernel each way, where that keeps no more than PyTorch would."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nonlin.frontends.recipe import wanted_by
from nonlin.frontends.task import Task
from nonlin.frontends.torch import FRONTEND, autograd, devices
from nonlin.frontends.torch import torch_private as private
from nonlin.models import ledger, stock
from nonlin.models.report import LeftAlone
from nonlin.models.steps import REALS, Applied, Line, can_give, cast, task_of


class Kernel:
    """Making one changes nothing, and raises LeftAlone if PyTorch should run the steps."""

    def __init__(
        self, lines: tuple[Line, ...], tensors: Sequence[Tensor], numbers: list[float], shape: Any
    ) -> None:
        self.lines, self.numbers = lines, numbers
        if not all(each.dtype in REALS for each in tensors) or lines[-1][1] not in REALS:
            raise LeftAlone("it takes or gives booleans")
        task = task_of(lines, len(tensors), numbers)
        if task is None:
            raise LeftAlone("it uses an option that nonlin lacks")
        if any(s.name.startswith("cl") for s, _, _ in lines) and not stock.clamps_as_we_do():
            raise LeftAlone("this PyTorch's clamp has another gradient")
        self.task: Task = task
        self.habits = habits = stock.habits(lines, tensors, numbers, shape)
        wanted = wanted_by(habits.reached)
        self.is_masked = bool(wanted) and task.formula.masked(wanted) is not None
        self.full = [index for index, each in enumerate(tensors) if each.shape == shape]
        ours = 0 if self.is_masked else sum(tensors[index].itemsize for index in self.full)
        if not habits.held:
            raise LeftAlone("PyTorch keeps only its output, which the next layer can share")
        if ours > habits.held or not self.full:
            raise LeftAlone("PyTorch keeps less for backward than one kernel would")

    def suits(self, tensors: Sequence[Tensor]) -> bool:
        """Whether the result would have the layout that PyTorch gives it."""
        full = [tensors[index] for index in self.full]
        is_alike = self.habits.keeps_layout and len({each.stride() for each in full}) == 1
        return is_alike or all(each.is_contiguous() for each in full)

    def run(self, tensors: Sequence[Tensor], *, inplace: bool = False) -> Tensor:
        """The caller has switched function modes off."""
        is_training = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
        tensors, book, count = list(tensors), ledger.current(), tensors[self.full[0]].numel()
        for index, each in enumerate(tensors if is_training and not inplace else ()):
            if not self.habits.reached[index]:
                tensors[index] = each = each.detach()
            # The model is free to overwrite what PyTorch would not have kept.
            if not (self.is_masked or self.habits.kept[index]):
                tensors[index] = each.clone()
                if book and book.chains:
                    book.note_step(tensors[index], cast(each, each.dtype), book.uses([each], 0))
        first, uses = private.next_node_number(), book and book.uses(tensors, count)
        if inplace:
            if ledger.thread.ledger:
                ledger.thread.ledger.before_write(tensors[0])
            FRONTEND.evaluate_into(self.task, tensors, result := tensors[0], inplace=True)
        else:
            result = autograd.evaluate(self.task, tensors)[0]
        if book and uses:
            if inplace and not self.is_masked:  # backward reads a copy of the input
                for copy in getattr(result.grad_fn, "saved_tensors", ()):
                    book.note_step(copy, cast(copy, copy.dtype), uses)
                    uses = book.uses([copy], count)
            book.note(result, self.lines, uses, self.numbers, is_activation=True)
            book.settle([result], first, (), ledger.OWN_KERNEL)
        return result


def one_step(applied: Applied, *, inplace: bool) -> Tensor | None:
    """The result of an activation function on real tensors, or None if PyTorch should run it."""
    step, tensors, numbers = applied
    x = tensors[0]
    if any(each.device != x.device for each in tensors) or not devices.is_equipped(x.device):
        return None
    if inplace and (
        x.is_inference() or 0 in x.stride() or (x.requires_grad and private.base_of(x).is_leaf)
    ):
        return None
    dtype = stock.result_dtype(applied, x.device)
    if not can_give(step, dtype):
        return None
    line = step, dtype, tuple(~index for index in range(len(tensors)))
    kernel = Kernel((line,), tensors, numbers, x.shape)
    return kernel.run(tensors, inplace=inplace) if kernel.suits(tensors) else None
