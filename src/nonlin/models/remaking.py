"""Recipes: one kernel that makes a dropped tensor again, from tensors that are kept anyway."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Sequence
from functools import lru_cache, partial
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nonlin.backends.layout import broadcast_shape
from nonlin.dtypes import DType
from nonlin.frontends.task import Task
from nonlin.frontends.torch import devices, memory, plans
from nonlin.frontends.torch import torch_private as private
from nonlin.frontends.torch.replay import replay
from nonlin.ir.formula import Formula
from nonlin.ir.graph import node, substitute
from nonlin.models import steps, stock

# What counts as cheap. The second keeps a chain of residual sums from reaching back for ever.
_MOST_STEPS, _MOST_READ = 24, 2
_LONG_RUN = 2048


class Place(NamedTuple):
    """Where a tensor lies in its storage."""

    dtype: torch.dtype
    shape: Any
    strides: tuple[int, ...]
    offset: Any

    @classmethod
    def of(cls, tensor: Tensor) -> Place:
        return cls(tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset())

    def within(self, whole: Tensor) -> Tensor:
        return whole.new_empty(0, dtype=self.dtype).set_(
            whole.untyped_storage(), self.offset, self.shape, self.strides
        )


class Witness:
    """Shares a tensor's version counter, but not its memory."""

    def __init__(self, tensor: Tensor) -> None:
        self.empty = tensor.detach()
        self.empty.data = tensor.new_empty(0)
        self.version = private.version_of(tensor)

    def is_current(self) -> bool:
        return private.version_of(self.empty) == self.version

    def check(self) -> None:
        if not self.is_current():
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                "inplace operation: a tensor that nonlin recomputes, or recomputes another from"
            )


class Pin:
    """A storage that recipes start from. Once it is a copy of our own, nothing can change it."""

    def __init__(self, source: Source) -> None:
        self.whole = source.witness.empty.new_empty(0, dtype=torch.uint8).set_(source.storage())
        self.witness: Witness | None = source.witness

    def copy(self) -> None:
        if self.witness and self.witness.is_current():
            self.whole, self.witness = self.whole.clone(), None

    def get(self) -> Tensor:
        if self.witness:
            self.witness.check()
        return self.whole


class Source:
    """What a storage holds between two writes. It does not keep the storage alive."""

    def __init__(self, tensor: Tensor) -> None:
        self.storage: Any = weakref.ref(storage := tensor.untyped_storage())
        self.nbytes, self.witness = storage.nbytes(), Witness(tensor)
        self.is_kept = False  # by autograd
        self.is_exposed = False  # to writes that change no version
        self.is_retired = False
        self.made: Made | None = None
        self.recipe: Remake | None = None
        self.pin: Pin | None = None

    def is_current(self) -> bool:
        return not self.is_retired and self.witness.is_current() and self.storage() is not None

    def retire(self) -> None:
        if self.pin:
            self.pin.copy()
        self.is_retired = True


class Use(NamedTuple):
    source: Source
    place: Place
    small: Tensor | None  # keeps a broadcast operand alive


class Made(NamedTuple):
    lines: tuple[steps.Line, ...]
    uses: Sequence[Use | Tensor]
    numbers: Sequence[float]
    place: Place
    pads: tuple[Sequence[int], float] | None = None
    is_activation: bool = False

    @property
    def is_usable(self) -> bool:
        return steps.formula_of(self.lines, len(self.uses)) is not None


class _Route(NamedTuple):
    """A way to an operand: from its storage, or else by the routes to its own operands."""

    use: Any
    operands: list[_Route] | None
    copied: frozenset[Source]
    read: frozenset[Any]
    length: int


def recipe_for(source: Source, *, may_copy: bool) -> Remake | None:
    """None unless it is cheap, and holds fewer new bytes than the tensor has."""
    if source.made is None or source.made.place.dtype not in steps.REALS:
        return None
    route = _route(Use(source, source.made.place, None), [4 * _MOST_STEPS], is_goal=True)
    if route is None or _cost(route) >= (source.nbytes if may_copy else 1):
        return None
    recipe = Remake(route)
    for each in route.copied:  # the model is free to overwrite what autograd does not keep
        if each.pin:
            each.pin.copy()
    return recipe


def _cost(route: _Route) -> int:
    return sum(each.nbytes for each in route.copied)


def _route(use: Use | Tensor, fuel: list[int], is_goal: bool = False) -> _Route | None:
    if not isinstance(use, Use):
        return _Route(use, None, frozenset(), frozenset(), 0)
    source, direct = use.source, None
    fuel[0] -= 1
    is_there = source.is_current() and not source.is_exposed
    is_real = use.place.dtype in steps.REALS
    if not is_goal and is_real and (is_there or (source.pin and not source.is_exposed)):
        is_free = source.pin or source.is_kept
        own = frozenset([(source, use.place)] * (use.small is None))
        direct = _Route(use, None, frozenset([] if is_free else [source]), own, 0)
        if is_free or use.small is not None:
            return direct
    made = source.made
    if made is None or not made.is_usable or fuel[0] < 0 or use.place.dtype is not made.place.dtype:
        return direct
    if not is_real and (use.place != made.place or made.pads):  # a condition is never stored
        return None
    routes = []
    for each in made.uses:
        if (route := _route(each, fuel)) is None:
            return direct
        routes.append(route)
    copied = frozenset(each for route in routes for each in route.copied)
    route = _Route(
        use,
        routes,
        copied,
        read := frozenset(each for r in routes for each in r.read),
        len(made.lines) + sum(each.length for each in routes),
    )
    is_cheap = len(read) <= _MOST_READ and (
        route.length <= _MOST_STEPS or route.length == len(made.lines)
    )
    return route if is_cheap and (direct is None or _cost(route) < _cost(direct)) else direct


class Remake:
    def __init__(self, route: _Route) -> None:
        made: Any = route.use.source.made
        self.place, self.pads, self.dtype = made.place, made.pads, made.place.dtype
        self.leaves: list[tuple[Any, Place | None]] = []
        self.lines: list[steps.Line] = []
        self.numbers: list[float] = []
        self._add_steps(route, {})
        self.task: Any = steps.task_of(tuple(self.lines), len(self.leaves), self.numbers)
        names = dict.fromkeys(step.name for step, _, _ in self.lines if step.name != "cast")
        self.name = ", ".join([*names, *["pad"] * bool(self.pads)]) or "cast"
        # The tensor is made once for all the nodes that saved it.
        self.savers, self.waiting, self.made = 0, 0, None

    def _add_steps(self, route: _Route, places: dict[Any, int]) -> int:
        made: Any = route.use.source.made
        given = [self._add_operand(each, places) for each in route.operands or ()]
        start = len(self.lines)
        for step, dtype, operands in made.lines:
            self.lines.append(
                (step, dtype, tuple(given[~i] if i < 0 else start + i for i in operands))
            )
        self.numbers += made.numbers
        return len(self.lines) - 1

    def _add_operand(self, route: _Route, places: dict[Any, int]) -> int:
        if not isinstance(route.use, Use):
            self.leaves.append((route.use, None))
            return -len(self.leaves)
        source, place, _ = route.use
        made: Any = source.made
        if (source, place) not in places:
            if route.operands and place == made.place and not made.pads:
                return places.setdefault((source, place), self._add_steps(route, places))
            if route.operands:  # a view or a pad of it: that takes a pass of its own
                self.leaves.append((Remake(route), place))
            else:
                source.pin = source.pin or Pin(source)
                self.leaves.append((source.pin, place))
            places[source, place] = -len(self.leaves)
        return places[source, place]

    def shared(self) -> Tensor:
        made = self.get() if self.made is None else self.made
        self.waiting = (self.waiting or max(self.savers, 1)) - 1
        self.made = made if self.waiting else None  # type: ignore[assignment]
        return made

    def operands(self) -> list[Tensor]:
        tensors = [place.within(leaf.get()) if place else leaf for leaf, place in self.leaves]
        shape = broadcast_shape("recomputation", [each.shape for each in tensors])
        # The CPU's loops are slow on short runs of one value, as a channel's scale makes.
        if tensors[0].is_cpu and len(shape) > 2 and shape[0] > 2 and prod(shape[2:]) < _LONG_RUN:
            is_per_channel = [t.dim() == len(shape) - 1 and t.numel() == len(t) for t in tensors]
            if tensors[0].is_contiguous():
                pairs = zip(tensors, is_per_channel, strict=True)
                tensors = [t.expand(shape[1:]).contiguous() if is_one else t for t, is_one in pairs]
        return tensors

    def get(self) -> Tensor:
        tensors = self.operands()
        dtype, shape, strides, _ = self.place
        whole = inner = tensors[0].new_empty_strided(shape, strides, dtype=dtype)
        memory.prefer_huge_pages(whole)
        widths, value = self.pads or ((), 0)
        for axis, (before, after) in enumerate(zip(widths[::2], widths[1::2], strict=True), 1):
            size = inner.shape[-axis] - before - after
            for start, count in ((0, before), (before + size, after)):
                if count:
                    inner.narrow(-axis, start, count).fill_(value)
            inner = inner.narrow(-axis, before, size)
        if not (devices.is_equipped(whole.device) and plans.has_kernels([whole, *tensors])):
            inner.copy_(replay(self.task, tensors)[0])
        elif self.pads:  # a kernel that wrote between short rows would take longer than both
            inner.copy_(plans.run(self.task, tensors)[0])
        else:
            plans.run(self.task, tensors, [whole])
        return whole


class Stub:
    """What autograd holds in place of a dropped tensor."""

    def __init__(self, source: Source, place: Place) -> None:
        assert source.recipe is not None
        self.recipe, self.witness, self.place = source.recipe, source.witness, place
        self.recipe.savers += 1

    def unpack(self) -> Tensor:
        self.witness.check()
        with stock.unseen(), private.without_autocast(), torch.no_grad():
            whole = self.recipe.shared()
            return whole if self.place == self.recipe.place else self.place.within(whole)

    def read_through(self, saver: Any) -> None:
        """Have an activation's backward kernel run this recipe too, which saves a pass."""
        recipe, backward = self.recipe, saver.recipe.backward
        is_alike = backward.dtype is recipe.task.dtype and self.place == recipe.place
        if backward.formula.arity == 2 and is_alike and not recipe.pads:
            formula = _joined(
                backward.formula, recipe.task.formula, recipe.task.output_dtypes[0], backward.dtype
            )
            scalars = recipe.task.scalars + backward.scalars
            self.task = Task(formula, scalars, backward.dtype, backward.output_dtypes)
            # The node outlives its backward pass, and the saved tensor does not.
            saver.recipe = copy.copy(saver.recipe)
            saver.recipe.shortcut = partial(Stub._gradient, weakref.ref(self))
            recipe.savers -= 1

    @staticmethod
    def _gradient(stub: weakref.ref[Stub], incoming: Tensor) -> list[Tensor] | None:
        self = stub()
        if self is None or torch.is_grad_enabled() or not plans.may_run([incoming]):
            return None
        if incoming.stride() != self.place.strides:
            return None
        self.witness.check()
        with stock.unseen():
            tensors = [*self.recipe.operands(), incoming]
            return plans.run(self.task, tensors, [memory.empty_like(incoming)])


@lru_cache(maxsize=256)
def _joined(outer: Formula, inner: Formula, dtype: DType, compute: DType) -> Formula:
    """`outer`, whose first input `inner` makes. The arrays and numbers of `inner` come first."""
    made, count = inner.outputs[0], len(inner.scalar_names)
    moved = {
        node("input", attr=0): made if dtype is compute else node("round", made, attr=dtype),
        node("input", attr=1): node("input", attr=inner.arity),
    }
    for index in range(len(outer.scalar_names)):
        moved[node("parameter", attr=index)] = node("parameter", attr=count + index)
    names = [*inner.scalar_names, *outer.scalar_names]
    return Formula(outer.name, inner.arity + 1, substitute(outer.outputs, moved), names)
