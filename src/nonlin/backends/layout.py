"""Shapes and strides: broadcasting, memory order, and which buffers may be written."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

Ints = tuple[int, ...]


class View(NamedTuple):
    """An array's layout in memory. Strides are in bytes, and `size` is that of an element."""

    shape: Ints
    strides: Ints
    size: int

    @classmethod
    def of(cls, shape: Sequence[int], strides_in_elements: Sequence[int], size: int) -> View:
        return cls(tuple(shape), tuple([stride * size for stride in strides_in_elements]), size)


def memory_order(shape: Sequence[int], strides: Sequence[int]) -> list[int]:
    """The axes from outermost to innermost. A broadcast axis keeps its place."""
    placed = [axis for axis, stride in enumerate(strides) if stride]
    by_stride = iter(sorted(placed, key=lambda axis: (-abs(strides[axis]), shape[axis] == 1)))
    return [next(by_stride) if stride else axis for axis, stride in enumerate(strides)]


def dense_strides(shape: Sequence[int], model: Sequence[int]) -> Ints:
    """Strides in elements that leave no gaps, in the memory order of the `model` strides."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(memory_order(shape, model)):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return tuple(strides)


def broadcast_shape(name: str, shapes: Sequence[Sequence[int]]) -> Ints:
    if shapes.count(shapes[0]) == len(shapes):
        return tuple(shapes[0])
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, extent in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = extent
            elif extent not in (1, result[axis]):
                listed = " and ".join(str(tuple(shape)) for shape in shapes)
                raise ValueError(f"{name}: the shapes {listed} do not broadcast")
    return tuple(result)


def broadcast_axes(shape: Sequence[int], rank: int) -> Ints:
    """The axes over which an array of this shape may be spread, among `rank` of them."""
    padded = (1,) * (rank - len(shape)) + tuple(shape)
    return tuple(axis for axis, extent in enumerate(padded) if extent == 1)


def broadcasts_to(shape: Sequence[int], full: Sequence[int]) -> bool:
    pairs = zip(reversed(shape), reversed(full), strict=False)
    return len(shape) <= len(full) and all(own in (1, other) for own, other in pairs)


def broadcast_strides(view: View, shape: Ints) -> Ints:
    own = (s if extent != 1 else 0 for extent, s in zip(view.shape, view.strides, strict=True))
    return (0,) * (len(shape) - len(view.shape)) + tuple(own)


def check_destination(name: str, out: tuple[int, View], inputs: Sequence[tuple[int, View]]) -> None:
    """Refuse a destination, given as (address, view), whose result would depend on the order."""
    address, view = out
    if 0 in view.shape:
        return
    if _overlaps_itself(view):
        raise ValueError(
            f"{name}: the destination overlaps itself (it may be broadcast or expanded); "
            "write to a copy"
        )
    strides = broadcast_strides(view, view.shape)
    for other_address, other in inputs:
        same = other.size == view.size and broadcast_strides(other, view.shape) == strides
        if not (same and other_address == address) and _share_memory(out, (other_address, other)):
            raise ValueError(
                f"{name}: the destination partly overlaps an input; pass the very same array, "
                "or separate memory"
            )


def _overlaps_itself(view: View) -> bool:
    axes = sorted((abs(s), n) for n, s in zip(view.shape, view.strides, strict=True) if n > 1)
    reach = view.size
    for stride, extent in axes:
        if stride < reach:
            return True
        reach += stride * (extent - 1)
    return False


def _share_memory(*placed: tuple[int, View]) -> bool:
    # NumPy solves this exactly from the addresses alone, and reads nothing.
    first, second = (
        np.asarray(
            SimpleNamespace(
                __array_interface__={
                    "version": 3,
                    "data": (address, True),
                    "shape": view.shape,
                    "strides": view.strides,
                    "typestr": f"|V{view.size}",
                }
            )
        )
        for address, view in placed
    )
    try:
        return np.shares_memory(first, second, max_work=100_000)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True
