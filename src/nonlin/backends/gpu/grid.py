"""How elements are shared among threads, and the arguments of one launch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from nonlin.backends.gpu import signature
from nonlin.backends.layout import Ints, Loops
from nonlin.ir.lower import Program

TILE = 256  # threads; a launch is a whole number of tiles
_ACCESS = 16  # bytes
_MAX_AXES = 40  # each has two elements or more, so no memory holds more
_MAX_WORDS = 448  # both APIs take 4 KiB of arguments


def width(program: Program) -> int:
    """Consecutive elements in a group: whole wide accesses, and a whole byte of a mask."""
    if any(each.is_mask for each in signature.operands(program)):
        return 8
    return _ACCESS // _narrowest(program)


def groups(program: Program) -> int:
    """Groups for each thread of the contiguous kernel: enough for two loads from every input."""
    return 2 if width(program) * _narrowest(program) == _ACCESS else 1


def elements_per_thread(program: Program, kernel: str) -> int:
    return width(program) * (groups(program) if kernel == "contiguous" else 1)


def thread_count(program: Program, kernel: str, count: int) -> int:
    return -(-count // (TILE * elements_per_thread(program, kernel))) * TILE


def layout_capacity(program: Program) -> int:
    """The most words that a layout can have."""
    return min(_MAX_AXES * (1 + len(signature.arrays(program))), _MAX_WORDS)


def _narrowest(program: Program) -> int:
    return min(each.dtype.size for each in signature.arrays(program))


class Plan(NamedTuple):
    """A launch that lacks only its arrays."""

    kernel: str
    elements: int
    layout: Ints  # empty for the contiguous kernel
    uniforms: list[float]
    batches: list[tuple[int, int]]  # (first thread, threads); none if there are no elements


def plan_launch(program: Program, loops: Loops, scalars: Sequence[float], max_threads: int) -> Plan:
    """`max_threads`, a multiple of TILE, is the size of the largest grid."""
    arrays = [index for index, size in enumerate(loops.sizes) if size]
    layout = []
    if loops.elements and not all(map(loops.is_dense, arrays)):
        for axis, extent in enumerate(loops.shape):
            layout += [extent, *(loops.strides[i][axis] // loops.sizes[i] for i in arrays)]
    if len(layout) > layout_capacity(program):
        raise ValueError(
            f"{program.name}: {len(arrays)} arrays with {len(loops.shape)} axes that cannot be "
            "merged are too many for a GPU kernel's arguments; make some of them contiguous"
        )
    kernel = "strided" if layout else "contiguous"
    threads = thread_count(program, kernel, loops.elements)
    batches = [(at, min(max_threads, threads - at)) for at in range(0, threads, max_threads)]
    return Plan(kernel, loops.elements, tuple(layout), program.uniforms(scalars), batches)
