"""The few things in which one GPU language differs from the other."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from nonlin.dtypes import DType
from nonlin.ir.lower import Program


@dataclass(frozen=True)
class Dialect:
    """The spellings of one GPU language."""

    title: str
    preamble: str  # at file scope
    function: str  # the qualifiers of a helper function
    long_function: str  # and of one too long to copy into every lane
    memory: str  # the address space of an array, with a trailing space
    index: str  # a signed 64-bit integer
    # For each compute type that the language has: how to spell the operations that round, abs and
    # the reinterpretations, and the type of its bits.
    operations: Mapping[DType, Mapping[str, str]]
    helpers: Mapping[str, str]  # by operation, a function that its spelling calls
    # The bodies of the conversions between `bits` and a float `value`, where there is hardware.
    widen: Mapping[DType, str]
    narrow: Mapping[DType, str]
    # Defines `is_aligned(pointer)`, and whatever `wide` names.
    wide_support: str
    # For an element's type, the indexable type of one wide access and its number of lanes.
    wide: Mapping[str, tuple[str, int]]
    # The lines of the header that say how to launch, and the text of the entry points.
    instructions: Callable[[Program], list[str]]
    entry_points: Callable[[Program], str]
