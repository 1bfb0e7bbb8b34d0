"""Running a task whose outputs are smaller than its inputs' broadcast, and so are sums."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from itertools import repeat
from typing import Any

from nonlin.backends.layout import Ints, View
from nonlin.backends.protocol import Backend, Launch
from nonlin.backends.reduction import Schedule
from nonlin.dtypes import DType
from nonlin.frontends.task import Task
from nonlin.ir.formula import Formula
from nonlin.ir.graph import inputs as symbols
from nonlin.utils.caching import remember

_IDENTITY = Formula("sum", 1, symbols(1), ())


class Summation:
    """The launches for operands of certain views and dtypes: the inputs, and then the outputs.

    `shape` is the broadcast of the inputs, and has at least one element.
    """

    def __init__(
        self,
        task: Task,
        backend: Backend,
        shape: Ints,
        views: Sequence[View],
        dtypes: Sequence[DType],
    ) -> None:
        arity, compute = task.formula.arity, task.dtype.compute
        schedule = Schedule(shape, views[:arity], views[arity:], compute.size)
        dtypes = [*dtypes, *[compute] * len(schedule.partials)]
        self._partials, self._compute = schedule.partials, compute
        self._launches: list[tuple[Launch, Ints, Any, range]] = []
        for results, inputs, outputs, sums, pieces in schedule.stages:
            given, made = (tuple(dtypes[place] for place in side) for side in (inputs, outputs))
            if results is None:
                launch = backend.load(_IDENTITY.program(compute, given, made, sums), ())
            else:
                formula = task.formula.only(results)
                launch = backend.load(formula.program(task.dtype, given, made, sums), task.scalars)
            self._launches += [
                (launch, inputs + outputs, each.words(), each.address_slots()) for each in pieces
            ]

    def run(
        self,
        operands: Sequence[Any],
        address_of: Callable[[Any], int],
        empty: Callable[[int, DType], Any],
    ) -> None:
        """`empty` gives a new array of so many elements."""
        arrays = [*operands, *map(empty, self._partials, repeat(self._compute))]
        addresses = list(map(address_of, arrays))
        for launch, places, template, slots in self._launches:
            words = type(template).from_buffer_copy(template)
            for place, slot in zip(places, slots, strict=True):
                words[slot] = addresses[place]
            launch(ctypes.addressof(words), *map(arrays.__getitem__, places))


def summation(task: Task, *key: Any) -> Summation:
    """The same, kept with the task."""
    found: Summation = task.plans.get(key) or remember(task.plans, key, Summation(task, *key))
    return found
