"""Running a task whose outputs are smaller than its inputs' broadcast, and so are sums."""

import ctypes
from collections.abc import Callable, Sequence
from itertools import repeat
from typing import TypeVar

from nonlin.backends.layout import Ints, View
from nonlin.backends.loops import Words
from nonlin.backends.protocol import Backend, Launch
from nonlin.backends.reduction import Schedule
from nonlin.dtypes import DType
from nonlin.frontends.task import Task
from nonlin.ir.formula import Formula
from nonlin.ir.graph import inputs as symbols

A = TypeVar("A")

_IDENTITY = Formula("sum", 1, symbols(1), ())


class Reduction:
    """The launches that sum a task's outputs, for operands of certain views and dtypes.

    The operands are the inputs and then the outputs. `shape` is the broadcast of the inputs.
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
        self._launches: list[tuple[Launch, Ints, Words, range]] = []
        for results, inputs, outputs, sums, pieces in schedule.stages:
            given, made = (tuple(dtypes[place] for place in side) for side in (inputs, outputs))
            if results is None:
                launch = backend.load(_IDENTITY.program(compute, given, made, sums), ())
            else:
                formula = task.formula.only(results)
                launch = backend.load(formula.program(task.dtype, given, made, sums), task.scalars)
            self._launches += [
                (launch, inputs + outputs, loops.words(), loops.address_slots()) for loops in pieces
            ]

    def run(
        self,
        operands: Sequence[A],
        address_of: Callable[[A], int],
        empty: Callable[[int, DType], A],
    ) -> None:
        """`empty` gives a new array of so many elements."""
        arrays = [*operands, *map(empty, self._partials, repeat(self._compute))]
        addresses = list(map(address_of, arrays))
        for launch, places, template, slots in self._launches:
            words = type(template).from_buffer_copy(template)
            for place, slot in zip(places, slots, strict=True):
                words[slot] = addresses[place]
            launch(ctypes.addressof(words), *map(arrays.__getitem__, places))
