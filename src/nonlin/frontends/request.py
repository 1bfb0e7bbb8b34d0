"""A public call, as every front end receives it."""

from enum import StrEnum
from typing import Any, NamedTuple

import numpy as np

from nonlin.ir.definition import Definition


class Action(StrEnum):
    """A kind of call. Its value names the `Frontend` method that serves it."""

    FORWARD = "forward"
    BACKWARD = "backward"
    QUANTIZED = "quantized"


class Request(NamedTuple):
    """A call's arguments, bound to their names and not yet checked."""

    action: Action
    definition: Definition
    arrays: tuple[Any, ...]  # the inputs, after the grad_output if there is one
    parameters: tuple[object, ...]
    out: Any = None
    inplace: object = False
    dim: int | None = None  # if set, the one input holds two, as its halves along this axis
    dtype: object = None
    where: object = True
    quantization: tuple[object, ...] = ()  # the input's scale and zero point, and the result's

    def destination(self) -> Any:
        name = self.definition.name
        if not isinstance(self.inplace, int | np.bool_):
            kind = type(self.inplace).__name__
            raise TypeError(f"{name}: inplace must be True or False, not {kind}")
        if self.inplace and self.out is not None:
            raise ValueError(f"{name}: give out or inplace=True, not both")
        return self.arrays[0] if self.inplace else self.out
