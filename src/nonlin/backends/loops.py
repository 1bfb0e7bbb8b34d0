"""The words that tell any back end where a launch's elements lie, and the code that works them out.

header     the fields of `LoopsField`
shape      ROOM words: one extent per loop, innermost first. There is at least one loop
operands   for each input and then each output: the fields of `OperandField`, with ROOM strides

Strides are in bytes. A mask has a size and strides of 0: its bits follow the loops. A back end may
overwrite the words, and two more loops than there are always fit.

In a reduction (see `reduction.py`) the first loop is not one: its extent is the number of reduction
axes, which come next, and its strides say where each operand starts. The parallel axes follow, and
COUNT is theirs alone. A mask there has a size of 1, and strides in bits.
"""

from __future__ import annotations

import ctypes
import math
from enum import IntEnum
from typing import NamedTuple, TypeAlias

from llvmlite import ir

from nonlin.backends.layout import Ints
from nonlin.native.builder import Function, Number, Word

SPARE_LOOPS = 2

Words: TypeAlias = "ctypes.Array[ctypes.c_int64]"


class LoopsField(IntEnum):
    """The words at the head of a launch's loops."""

    COUNT = 0  # of elements; never 0
    DEPTH = 1  # the number of loops
    OPERANDS = 2
    ROOM = 3
    STEPS = 4  # 0, unless it is a summing launch
    SHAPE = 5


class OperandField(IntEnum):
    """The words of one operand in a launch's loops."""

    ADDRESS = 0
    SIZE = 1  # of an element
    DENSE = 2  # whether the loops visit its elements one after another
    STRIDES = 3


class ViewField(IntEnum):
    """An array, as its library describes it."""

    ADDRESS = 0
    RANK = 1
    SHAPE = 2  # the address of its extents, outermost first
    STRIDES = 3  # the address of its strides
    SCALE = 4  # the bytes that a stride of 1 stands for
    OWN = 5  # words from here on are the reader's


def operand_of(loops: Word, index: Number) -> Word:
    room = loops[LoopsField.ROOM]
    return loops.slot(room + LoopsField.SHAPE + (room + OperandField.STRIDES) * index)


def new_loops(f: Function, operands: Word, rank: Word) -> Word:
    """Space on the stack."""
    room = rank + (1 + SPARE_LOOPS)
    loops = f.stack(room + LoopsField.SHAPE + (room + OperandField.STRIDES) * operands)
    loops[LoopsField.OPERANDS], loops[LoopsField.ROOM] = operands, room
    loops[LoopsField.STEPS] = 0
    return loops


def elements_of(f: Function, view: Word) -> Word:
    count = f.variable(1)
    with f.count(0, view[ViewField.RANK]) as axis:
        count.set(count * view[ViewField.SHAPE][axis])
    return count


def has_no_gaps(f: Function, view: Word) -> Word:
    """Whether its strides, in elements, are those of a contiguous array with its axes reordered."""
    shape, strides, answer = view[ViewField.SHAPE], view[ViewField.STRIDES], f.variable(1)
    with f.count(0, view[ViewField.RANK]) as axis, f.when(shape[axis].differs(1)):
        inside = f.variable(1)
        with f.count(0, view[ViewField.RANK]) as other:
            is_tie = strides[other].equals(strides[axis]) & (other > axis)
            inside.set(
                inside * f.choose((strides[other] < strides[axis]) | is_tie, shape[other], 1)
            )
        answer.set(answer & strides[axis].equals(inside) & shape[axis].differs(0))
    return answer


def define_fits(module: ir.Module) -> Function:
    """fits(view, other): whether the first broadcasts to the shape of the second."""
    f = Function(module, "fits", 2)
    view, other = f.args
    missing = other[ViewField.RANK] - view[ViewField.RANK]
    f.leave_if(missing < 0)
    with f.count(0, view[ViewField.RANK]) as axis:
        extent = view[ViewField.SHAPE][axis]
        f.leave_if(extent.differs(1) & extent.differs(other[ViewField.SHAPE][axis + missing]))
    f.leave(1)
    return f


def define_arrange(module: ir.Module) -> Function:
    """arrange(loops, views, sizes, lead): the fewest loops that visit `lead` in memory order.

    Every view but a mask's must fit `lead`.
    """
    f = Function(module, "arrange", 4)
    loops, views, sizes, lead = f.args
    operands, shape = loops[LoopsField.OPERANDS], loops.slot(LoopsField.SHAPE)
    order, axes = _innermost_first(f, lead)

    def strides_of(index: Word) -> Word:
        return operand_of(loops, index).slot(OperandField.STRIDES)

    depth = f.variable(0)
    with f.count(0, axes) as place:
        axis, previous = order[place], f.choose(depth, depth - 1, 0)
        merges = f.variable(depth > 0)
        with f.count(0, operands) as index:
            view, stride = views[index], f.variable(0)
            own = axis + view[ViewField.RANK] - lead[ViewField.RANK]
            with f.when((own >= 0) & (sizes[index] > 0)):
                step = view[ViewField.STRIDES][own] * view[ViewField.SCALE]
                stride.set(f.choose(view[ViewField.SHAPE][own].equals(1), 0, step))
            strides_of(index)[depth] = stride
            with f.when(merges):
                merges.set(stride.equals(strides_of(index)[previous] * shape[previous]))
        shape[depth] = lead[ViewField.SHAPE][axis]
        with f.when(merges):
            shape[previous] = shape[previous] * shape[depth]
        depth.set(depth + merges.equals(0))
    with f.when(depth.equals(0)):
        shape[0] = 1
        depth.set(1)
        with f.count(0, operands) as index:
            strides_of(index)[0] = sizes[index]

    with f.count(0, operands) as index:
        operand = operand_of(loops, index)
        expected = f.variable(sizes[index])
        is_dense = f.variable(1)
        with f.count(0, depth) as axis:
            is_dense.set(is_dense & strides_of(index)[axis].equals(expected))
            expected.set(expected * shape[axis])
        operand[OperandField.ADDRESS] = views[index][ViewField.ADDRESS]
        operand[OperandField.SIZE], operand[OperandField.DENSE] = sizes[index], is_dense
    loops[LoopsField.COUNT], loops[LoopsField.DEPTH] = elements_of(f, lead), depth
    f.leave()
    return f


def _innermost_first(f: Function, view: Word) -> tuple[Word, Word]:
    """(the axes whose extent is not 1, sorted by stride; how many they are)."""
    rank, strides = view[ViewField.RANK], view[ViewField.STRIDES]
    order, axes = f.stack(rank + 1), f.variable(0)
    with f.count(0, rank) as from_end:
        axis = rank - 1 - from_end
        with f.when(view[ViewField.SHAPE][axis].differs(1)):
            place = f.variable(0)
            order[axes] = axis  # which ends the search
            with f.repeat(lambda: f.magnitude(strides[order[place]]) < f.magnitude(strides[axis])):
                place.set(place + 1)
            with f.count(0, axes - place) as moved:
                order[axes - moved] = order[axes - moved - 1]
            order[place] = axis
            axes.set(axes + 1)
    return order, axes


class Loops(NamedTuple):
    """The same words, for Python."""

    shape: Ints
    strides: tuple[Ints, ...]
    sizes: Ints
    addresses: Ints
    steps: int = 0

    @classmethod
    def at(cls, address: int) -> Loops:
        words = ctypes.cast(address, ctypes.POINTER(ctypes.c_int64))
        _, depth, operands, room, steps = words[: LoopsField.SHAPE]
        first, width = LoopsField.SHAPE + room, OperandField.STRIDES + room
        starts = range(first, first + operands * width, width)
        records = [words[at : at + OperandField.STRIDES + depth] for at in starts]
        return cls(
            tuple(words[LoopsField.SHAPE : LoopsField.SHAPE + depth]),
            tuple(tuple(record[OperandField.STRIDES :]) for record in records),
            tuple(record[OperandField.SIZE] for record in records),
            tuple(record[OperandField.ADDRESS] for record in records),
            steps,
        )

    @property
    def elements(self) -> int:
        return math.prod(self.shape[1 + self.shape[0] :] if self.steps else self.shape)

    def is_dense(self, operand: int) -> bool:
        expected = self.sizes[operand]
        for extent, stride in zip(self.shape, self.strides[operand], strict=True):
            if stride != expected:
                return False
            expected *= extent
        return not self.steps

    def address_slots(self) -> range:
        """Where in `words` the addresses are."""
        room = len(self.shape) + SPARE_LOOPS
        first, width = LoopsField.SHAPE + room, OperandField.STRIDES + room
        return range(first, first + len(self.sizes) * width, width)

    def words(self) -> Words:
        """A ctypes array that serves one launch."""
        depth, spare = len(self.shape), (0,) * SPARE_LOOPS
        words = [self.elements, depth, len(self.sizes), depth + SPARE_LOOPS, self.steps]
        words += [*self.shape, *spare]
        for index, (address, size) in enumerate(zip(self.addresses, self.sizes, strict=True)):
            words += [address, size, self.is_dense(index), *self.strides[index], *spare]
        return (ctypes.c_int64 * len(words))(*words)
