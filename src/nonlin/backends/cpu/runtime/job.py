"""The words that describe a launch to the native runtime: everything but the addresses.

header     the fields of `Field`
shape      one extent per loop, innermost first
operands   for each: its element size (0 for a mask), whether it is dense, a stride per loop
arguments  the bytes that the loop function takes
"""

from __future__ import annotations

import struct
from enum import IntEnum

from nonlin.backends.layout import Loops

UNIT = 1024  # threads share out whole units, so no two write the same byte of a mask
ENDLESS = 1 << 62


class Field(IntEnum):
    LOOP = 0  # the address of the loop function
    GRAIN = 1  # the fewest units that are worth a thread
    INPUTS = 2
    OPERANDS = 3
    DEPTH = 4  # the number of loops
    STAGED = 5  # whether some operand's innermost stride is not its element size
    MASKED = 6  # whether some operand is a mask
    SHAPE = 7


class OperandField(IntEnum):
    SIZE = 0
    DENSE = 1
    STRIDES = 2


class FrameField(IntEnum):
    """One launch, on the caller's stack."""

    JOB = 0
    COUNT = 1
    ADDRESSES = 2


def pack_job(loop: int, grain: int, inputs: int, loops: Loops, arguments: bytes) -> bytes:
    """The outermost extent is left open, since the count of elements ends the walk."""
    staged = any(each[0] != size for each, size in zip(loops.strides, loops.sizes, strict=True))
    words = [loop, grain, inputs, len(loops.sizes), len(loops.shape), staged, 0 in loops.sizes]
    words += [*loops.shape[:-1], ENDLESS]
    for operand, size in enumerate(loops.sizes):
        words += [size, loops.is_dense(operand), *loops.strides[operand]]
    return struct.pack(f"{len(words)}q", *words) + arguments
