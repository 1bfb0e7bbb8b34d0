"""The words that describe a CPU launch to the native runtime, beside its loops."""

import struct
from enum import IntEnum

UNIT = 1024  # threads share out whole units, so no two write the same byte of a mask


class JobField(IntEnum):
    """The words that describe a compiled loop to the runtime."""

    LOOP = 0  # the address of the loop function
    GRAIN = 1  # the fewest units that are worth a thread
    INPUTS = 2
    # The rest are 0 unless the loop sums.
    WALK = 3  # the address of `sum_walk`
    FINISH = 4  # the address of the function that turns running sums into results
    MARKS = 5  # the address of a word for each operand: 1 for a mask or a summed output
    WORDS = 6


class FrameField(IntEnum):
    """One launch, on the caller's stack."""

    JOB = 0
    LOOPS = 1
    ARGUMENTS = 2  # the address of the bytes that the loop function takes
    WORDS = 3


def pack_job(
    loop: int, grain: int, inputs: int, summing: tuple[int, int, int] = (0, 0, 0)
) -> bytes:
    return struct.pack("6Q", loop, grain, inputs, *summing)
