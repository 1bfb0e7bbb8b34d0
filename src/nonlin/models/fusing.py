"""Elementwise steps as one kernel each way, where that keeps no more than PyTorch would."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from nonlin.frontends.recipe import wanted_by
from nonlin.frontends.torch import FRONTEND, autograd, plans
from nonlin.frontends.torch import torch_private as private
from nonlin.models import ledger, stock
from nonlin.models.report import KEEPS_OUTPUT, LeftAlone
from nonlin.spellings.chains import Chain, as_term
from nonlin.spellings.steps import REALS, Term, cast


class Kernel:
    """Making one changes nothing, and raises LeftAlone if PyTorch should run the steps."""

    def __init__(self, chain: Chain, shape: Any, device: torch.device) -> None:
        if chain.task is None or any(each.dtype not in REALS for each in chain.leaves):
            raise LeftAlone("it takes booleans, or uses an option that nonlin lacks")
        if any(name.startswith("cl") for name in chain.names) and not stock.clamps_as_we_do():
            raise LeftAlone("this PyTorch's clamp has another gradient")
        self.chain, self.habits = chain, stock.habits(chain, shape, device)
        wanted = wanted_by(self.habits.reached)
        self.is_masked = bool(wanted) and chain.task.formula.masked(wanted) is not None
        self.full = [index for index, each in enumerate(chain.leaves) if each.shape == shape]
        ours = 0 if self.is_masked else sum(chain.leaves[i].dtype.itemsize for i in self.full)
        if not self.habits.held:
            raise LeftAlone(KEEPS_OUTPUT)
        if ours > self.habits.held or not self.full:
            raise LeftAlone("PyTorch keeps less for backward than one kernel would")

    def run(self, tensors: list[Tensor], *, inplace: bool = False) -> Tensor | None:
        """None if PyTorch's result would have another layout. Function modes must be off."""
        habits, task, book = self.habits, self.chain.task, ledger.current()
        is_alike = habits.keeps_layout and len({tensors[i].stride() for i in self.full}) == 1
        if not (is_alike or all(tensors[i].is_contiguous() for i in self.full)):
            return None
        if book and any(term.may_tie for term in self.chain.terms):
            for each in tensors:
                book.keep_exact(each)
        for index, each in enumerate(tensors if plans.needs_gradient(tensors) else ()):
            if not habits.reached[index]:
                tensors[index] = each = each.detach()
            # The model is free to overwrite what PyTorch would not have kept.
            if not (inplace or self.is_masked or habits.kept[index]):
                tensors[index] = each.clone()
                if book and book.chains:
                    book.note(tensors[index], book.hold(cast(each, each.dtype)))
        first = private.next_node_number()
        held = book and book.hold(whole := as_term(task, self.chain.name, tensors))
        if inplace:
            if ledger.thread.ledger:
                ledger.thread.ledger.before_write(tensors[0])
            FRONTEND.evaluate_into(task, tensors, result := tensors[0], inplace=True)
        else:
            result = autograd.evaluate(task, tensors)[0]
        if book and held:
            is_copied = inplace and not self.is_masked  # then backward reads a copy of the input
            if is_copied and (copies := getattr(result.grad_fn, "saved_tensors", ())):
                book.note(copies[0], cast(copies[0], result.dtype).over(held.operands))
                held = book.hold(whole.over(copies))
            book.note(result, held)
            book.settle([result], first, (), ledger.OWN_KERNEL)
        return result


def one_step(term: Term, *, inplace: bool) -> tuple[Tensor | None, Chain | None]:
    """An activation function on real tensors. The result is None if PyTorch should run it."""
    x = term.operands[0]
    is_leaf = x.requires_grad and private.base_of(x).is_leaf
    is_fixed = inplace and (is_leaf or x.is_inference() or 0 in x.stride())
    if is_fixed or not plans.has_kernels(term.operands) or term.operands[-1].device != x.device:
        return None, None
    term.dtype = stock.result_dtype(term, x.device)
    if term.dtype not in REALS:
        return None, None
    chain = Chain(term)
    made = Kernel(chain, x.shape, x.device).run(list(chain.leaves), inplace=inplace)
    return made, None if made is None else chain
