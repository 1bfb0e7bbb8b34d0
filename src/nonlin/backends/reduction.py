"""How outputs that are broadcast are summed, on any back end, with no array of all their terms.

A launch is elementwise over its parallel axes, and for each of their elements takes a fixed number
of steps along its reduction axes. No two threads share a sum, so there are no atomics and the order
never varies. An output that this does not finish becomes a much smaller array of partial sums,
which the next stage takes in the same way. Each stage rounds once.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from nonlin.backends.layout import Ints, View, broadcast_strides, memory_order
from nonlin.backends.loops import Loops

# Steps in one launch. More would leave fewer threads. Every device takes as many, for equal bits.
_MOST = 128
_ENOUGH = 32  # steps, after which an array of partial sums is small beside the input
_ROW = 256  # parallel elements side by side, below which a row is slow to start
_SMALL = 1 << 14  # elements, of which any temporary array is harmless


class Axis(NamedTuple):
    """One loop of a reduction."""

    extent: int
    strides: dict[int, int]  # for each array, by its place in the schedule; 0 if it is left out


class Cut(NamedTuple):
    """A parallel axis that was cut from a reduction axis, and what does not divide evenly."""

    axis: int
    full: int  # its elements that take every step
    steps: int  # that the others take


class Stage(NamedTuple):
    """One pass of a reduction.

    Arrays are numbered: the inputs, the outputs, and then the arrays of partial sums.
    """

    results: Ints | None  # which of the formula's outputs it works out; None to add up its input
    inputs: Ints
    outputs: Ints
    sums: tuple[bool, ...]
    launches: list[Loops]  # with no addresses yet


class Schedule:
    """The stages that sum some outputs, found from shapes and strides alone.

    `partials` has the length of each array of partial sums, whose elements have `partial_size`.

    A mask's view has a size of 1, and strides in bits.
    """

    def __init__(
        self,
        shape: Ints,
        inputs: Sequence[View],
        outputs: Sequence[View],
        partial_size: int,
    ) -> None:
        self.stages: list[Stage] = []
        self.partials: list[int] = []
        views = [*inputs, *outputs]
        self._sizes, self._partial_size = [v.size for v in views], partial_size
        strides = [broadcast_strides(view, shape) for view in views]
        lead = next(
            (s for s, v in zip(strides, views, strict=True) if v.shape == shape), [0] * len(shape)
        )
        order = [axis for axis in reversed(memory_order(shape, lead)) if shape[axis] > 1]
        axes = _merged([Axis(shape[a], {i: s[a] for i, s in enumerate(strides)}) for a in order])

        first, places = len(inputs), range(len(inputs), len(views))
        spread = {place: _spread(axes, place) for place in places}
        whole = [place for place in places if not spread[place]]
        for group, common in _groups(axes, {p: s for p, s in spread.items() if s}):
            written, whole = sorted([*whole, *group]), []
            results = tuple(place - first for place in written)
            self._add(axes, common, results, tuple(range(first)), written)

    def _add(
        self,
        axes: list[Axis],
        common: set[int],
        results: Ints | None,
        inputs: Ints,
        outputs: list[int],
    ) -> None:
        reduced, parallel, cut = _choose_steps(axes, common)
        written, later = [], []
        for place in outputs:
            if _spread(parallel, place):
                partial = self._new_partial(parallel)
                later.append((partial, place))
            written.append(later[-1][0] if later and later[-1][1] == place else place)
        operands = (*inputs, *written)
        launches = [self._loops(operands, *piece) for piece in _pieces(reduced, parallel, cut)]
        sums = tuple(bool(_spread(axes, place)) for place in outputs)
        self.stages.append(Stage(results, inputs, tuple(written), sums, launches))
        for partial, place in later:
            rest = _merged(
                [
                    Axis(n, {operand: by[operand] for operand in (partial, place)})
                    for n, by in parallel
                ]
            )
            self._add(rest, _spread(rest, place), None, (partial,), [place])

    def _new_partial(self, parallel: list[Axis]) -> int:
        place, count = len(self._sizes), 1
        for axis in parallel:
            axis.strides[place] = count * self._partial_size
            count *= axis.extent
        self._sizes.append(self._partial_size)
        self.partials.append(count)
        return place

    def _loops(
        self, operands: Ints, reduced: list[Axis], parallel: list[Axis], start: dict[int, int]
    ) -> Loops:
        own = [Axis(n, {place: by.get(place, 0) for place in operands}) for n, by in parallel]
        axes = [Axis(len(reduced), start), *reduced, *(_merged(own) or [Axis(1, {})])]
        return Loops(
            tuple(axis.extent for axis in axes),
            tuple(tuple(axis.strides.get(place, 0) for axis in axes) for place in operands),
            tuple(self._sizes[place] for place in operands),
            (0,) * len(operands),
            math.prod(axis.extent for axis in reduced),
        )


def _spread(axes: list[Axis], place: int) -> set[int]:
    """The axes over which an output is summed."""
    return {index for index, axis in enumerate(axes) if not axis.strides[place]}


def _merged(axes: list[Axis]) -> list[Axis]:
    merged: list[Axis] = []
    for extent, strides in axes:
        if merged and all(
            strides[i] == step * merged[-1].extent for i, step in merged[-1].strides.items()
        ):
            merged[-1] = Axis(merged[-1].extent * extent, merged[-1].strides)
        elif extent > 1:
            merged.append(Axis(extent, dict(strides)))
    return merged


def _groups(axes: list[Axis], spread: dict[int, set[int]]) -> list[tuple[list[int], set[int]]]:
    """Outputs that one pass can serve, with the axes over which all of them are summed."""

    def size(chosen: set[int]) -> int:
        return math.prod(axes[index].extent for index in chosen)

    enough = _ENOUGH if size(set(range(len(axes)))) > _SMALL else 2
    groups: list[tuple[list[int], set[int]]] = []
    for place in sorted(spread, key=lambda place: size(spread[place])):
        own = spread[place]
        fitting = [group for group in groups if group[1] == own or size(group[1] & own) >= enough]
        if fitting:
            fitting[0][0].append(place)
            fitting[0][1].intersection_update(own)
        else:
            groups.append(([place], set(own)))
    return groups or [([], set())]


def _choose_steps(axes: list[Axis], common: set[int]) -> tuple[list[Axis], list[Axis], Cut | None]:
    """(reduction axes, parallel axes, cut), from the outside in.

    One axis may be cut in two: the first reduction axis, and a parallel one.
    """
    reduced, parallel, steps = [], [Axis(n, dict(by)) for n, by in axes], 1
    can_finish = math.prod(axes[index].extent for index in common) <= _MOST
    for index in sorted(common, reverse=True):
        extent, strides = axes[index]
        room = _MOST // steps
        if index == 0 and not can_finish:
            room = min(room, max(extent // _ROW, -(-_ENOUGH // steps)))
        if extent <= room:
            reduced.append(parallel.pop(index))
            steps *= extent
        elif room > 1 and index and parallel[0].extent >= _ROW and 0 not in common:
            # Whole rows stay parallel, so the steps can go through memory in order.
            reduced.append(Axis(room, strides))
            apart = {place: step * room for place, step in strides.items()}
            parallel[index] = Axis(-(-extent // room), apart)
            return reduced[::-1], parallel, Cut(index, *divmod(extent, room))
        elif room > 1:
            width = -(-extent // room)
            width += -width % 64 if width > 64 else 0
            count = -(-extent // width)
            reduced.append(Axis(count, {place: step * width for place, step in strides.items()}))
            parallel[index] = Axis(width, parallel[index].strides)
            return reduced[::-1], parallel, Cut(index, extent - (count - 1) * width, count - 1)
    return reduced[::-1], parallel, None


def _pieces(
    reduced: list[Axis], parallel: list[Axis], cut: Cut | None
) -> list[tuple[list[Axis], list[Axis], dict[int, int]]]:
    """(reduction axes, parallel axes, where each array starts) for each launch."""
    if cut is None or cut.full == parallel[cut.axis].extent:
        return [(reduced, parallel, {})]
    index, full, steps = cut
    width, strides = parallel[index]

    def with_extent(extent: int) -> list[Axis]:
        return [*parallel[:index], Axis(extent, strides), *parallel[index + 1 :]]

    fewer = [Axis(steps, reduced[0].strides), *reduced[1:]]
    start = {place: step * full for place, step in strides.items()}
    return [(reduced, with_extent(full), {}), (fewer, with_extent(width - full), start)]
