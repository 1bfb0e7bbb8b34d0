"""Recipes: one kernel that makes a dropped tensor again, from tensors that are kept anyway."""

from __future__ import annotations

import copy
import weakref
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nonlin.frontends.torch import memory, plans
from nonlin.frontends.torch import torch_private as private
from nonlin.frontends.torch.replay import replay
from nonlin.models import stock
from nonlin.models.sources import Place, Source, Use
from nonlin.spellings.chains import Chain, as_term
from nonlin.spellings.steps import REALS

# What counts as cheap. The second keeps a chain of residual sums from reaching back for ever.
_MOST_STEPS, _MOST_READ = 24, 2


class _Route(NamedTuple):
    """A way to an operand: a term, or a leaf that holds it."""

    end: Any
    starts: frozenset[Use] = frozenset()
    length: int = 0

    @property
    def cost(self) -> int:
        return sum(each.nbytes for each in {use.source for use in self.starts} if not each.is_free)


def recipe_for(source: Source, *, may_copy: bool) -> Remake | None:
    """None unless it is cheap, and holds fewer new bytes than the tensor has."""
    route = _through(source, {}, 0) if source.made and source.made.dtype in REALS else None
    if route is None or route.cost >= (source.nbytes if may_copy else 1):
        return None
    recipe = Remake(source, route.end)
    for use in route.starts if recipe.chain.task else ():
        use.source.pin()
        use.alive = None
    return recipe if recipe.chain.task else None


def _through(source: Source, known: dict[Any, Any], depth: int) -> _Route | None:
    """The best route whose last step is the one that made it."""
    routes = []
    for use in source.made.operands:
        if isinstance(use, Use) and (key := (use.source, use.place)) not in known:
            known[key] = _to(use, known, depth + 1)
        routes.append(known[key] if isinstance(use, Use) else _Route(use))
    if any(each is None for each in routes):
        return None
    starts, length = frozenset().union(*[r.starts for r in routes]), sum(r.length for r in routes)
    is_cheap = length < _MOST_STEPS and sum(not each.is_small for each in starts) <= _MOST_READ
    term = source.made.over([each.end for each in routes])
    return _Route(term, starts, length + 1) if is_cheap else None


def _to(use: Use, known: dict[Any, Any], depth: int) -> _Route | None:
    source, is_real = use.source, use.place.dtype in REALS  # a condition is never stored
    is_there = is_real and not source.is_exposed and (source.is_pinned or source.is_current())
    direct = _Route(use, frozenset([use])) if is_there else None
    if direct and (source.is_free or use.is_small):
        return direct
    if not source.made or use.place.dtype is not source.made.dtype or depth > _MOST_STEPS:
        return direct
    route = _through(source, known, depth)
    if route is None or (direct and route.cost >= direct.cost):
        return direct
    if use.place == source.place and not source.pads:
        return route
    inner = is_real and Remake(source, route.end)  # a view or a pad takes a pass of its own
    return route._replace(end=Use(inner, use.place)) if inner and inner.chain.task else direct


class Remake:
    def __init__(self, source: Source, term: Any) -> None:
        self.place, self.pads, self.term, self.chain = source.place, source.pads, term, Chain(term)
        # The tensor is made once for all the nodes that saved it.
        self.savers = self.waiting = 0
        self.made: Tensor | None = None

    def shared(self) -> Tensor:
        made = self.get() if self.made is None else self.made
        self.waiting = (self.waiting or max(self.savers, 1)) - 1
        self.made = made if self.waiting else None
        return made

    def get(self) -> Tensor:
        tensors, (dtype, shape, strides, _) = _tensors(self.chain.leaves), self.place
        whole = inner = tensors[0].new_empty_strided(shape, strides, dtype=dtype)
        memory.prefer_huge_pages(whole)
        widths, value = self.pads or ((), 0)
        for axis, (before, after) in enumerate(zip(widths[::2], widths[1::2], strict=True), 1):
            size = inner.shape[-axis] - before - after
            start, inner, end = inner.split([before, size, after], -axis)
            start.fill_(value)
            end.fill_(value)
        if plans.has_kernels([whole, *tensors]):
            plans.run(self.chain.task, tensors, [inner])
        else:
            inner.copy_(replay(self.chain.task, tensors)[0])
        return whole


def _tensors(leaves: list[Any]) -> list[Tensor]:
    return [t.place.within(t.source.get()) if isinstance(t, Use) else t for t in leaves]


class Stub:
    """What autograd holds in place of a dropped tensor."""

    def __init__(self, source: Source, place: Place) -> None:
        self.source, self.recipe, self.place = source, source.recipe, place
        self.recipe.savers += 1

    def unpack(self) -> Tensor:
        self.source.check()
        with stock.unseen(), private.without_autocast(), torch.no_grad():
            whole: Tensor = self.recipe.shared()
            return whole if self.place == self.recipe.place else self.place.within(whole)

    def read_through(self, saver: Any) -> None:
        """Have an activation's backward kernel run this recipe too, which saves a pass."""
        recipe, backward = self.recipe, saver.recipe.backward
        if backward.formula.arity == 2 and self.place == recipe.place and not recipe.pads:
            self.chain = Chain(as_term(backward, "backward", [recipe.term, None]))
            # The node outlives its backward pass, and the saved tensor does not.
            saver.recipe = copy.copy(saver.recipe)
            saver.recipe.shortcut = partial(Stub._gradient, weakref.ref(self))
            recipe.savers -= 1

    @staticmethod
    def _gradient(stub: weakref.ref[Stub], incoming: Tensor) -> list[Tensor] | None:
        self = stub()
        is_plain = not torch.is_grad_enabled() and plans.may_run([incoming])
        if not (self and self.chain.task and is_plain and incoming.stride() == self.place.strides):
            return None
        self.source.check()
        with stock.unseen():
            tensors = _tensors([*self.chain.leaves[:-1], incoming])
            return plans.run(self.chain.task, tensors, [memory.empty_like(incoming)])
