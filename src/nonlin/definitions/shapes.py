"""Activations whose call arranges its arrays before the elementwise definition sees them."""

from __future__ import annotations

import math
from inspect import Parameter
from typing import Any

import numpy as np

from nonlin import frontends
from nonlin.core import Activation, Values, given_options


class Gated(Activation):
    """A gated product, of two arrays or of the halves of one packed array."""

    @staticmethod
    def _declare(own: list[Parameter]) -> list[Parameter]:
        dim = Parameter("dim", Parameter.KEYWORD_ONLY, default=None)
        return [own[0], own[1].replace(default=None), *own[2:], dim]

    def _pack(self, inputs: Values, dim: int | None) -> tuple[Values, int | None]:
        if len(inputs) == 1 or (up := inputs[1]) is None:
            return inputs[:1], -1 if dim is None else dim
        if dim is not None:
            raise TypeError(f"{self.__name__}: dim goes with one packed array, not with two")
        if type(up) is int:
            raise TypeError(f"{self.__name__}: write dim={up} for an axis, or {up}.0 for a factor")
        return inputs, None


class Halved(Gated):
    """A gated product of one packed array only."""

    @staticmethod
    def _declare(own: list[Parameter]) -> list[Parameter]:
        return [own[0], Parameter("dim", Parameter.POSITIONAL_OR_KEYWORD, default=-1)]


class PerChannel(Activation):
    """An activation whose weight lies along axis 1."""

    def __call__(  # type: ignore[override]
        self,
        input: object,
        weight: object,
        *,
        out: object = None,
        inplace: bool = False,
        dtype: object = None,
        where: object = True,
    ) -> Any:
        is_bare = out is None and inplace is False and dtype is None and where is True
        if is_bare and type(weight) is float and hasattr(type(input), "__dlpack__"):
            return self._elementwise(input, weight)  # nothing to arrange, and no tracer's proxy
        if record := frontends.recorder((input, weight)):
            options = {"out": out, "inplace": inplace, "dtype": dtype, "where": where}
            return record(self, (input, weight), given_options(options))
        spread = self._along_channels(input, weight)
        return self._elementwise(input, spread, out=out, inplace=inplace, dtype=dtype, where=where)

    def backward(
        self, dy: object, /, input: object, weight: object, *, dtype: object = None
    ) -> Any:
        """The gradients of the input and, if it is an array, of the weight."""
        spread = self._along_channels(input, weight)
        found = self._elementwise.backward(dy, input, spread, dtype=dtype)
        if type(found) is not tuple or spread is weight:
            return found
        return found[0], found[1].reshape(_shape(weight))

    def _along_channels(self, x: object, weight: Any) -> Any:
        if isinstance(weight, list | tuple):
            return self._along_channels(x, np.asarray(weight)).tolist()
        if not getattr(weight, "ndim", 0) or (hasattr(weight, "dims") and hasattr(x, "dims")):
            return weight  # a number, or an array whose axes have names to go by
        if not hasattr(weight, "reshape"):
            raise TypeError(
                f"{self.__name__}: weights go by position, so a {type(weight).__name__}'s labels "
                "would be ignored; pass its values"
            )
        shape, count = _shape(x), math.prod(weight.shape)
        channels = shape[1] if len(shape) > 1 else 1
        if weight.ndim > 1 or count not in (1, channels):
            raise ValueError(
                f"{self.__name__}: an input of shape {shape} takes 1 weight or {channels} in a "
                f"row, not shape {tuple(weight.shape)}"
            )
        if len(shape) in (1, 2):
            return weight
        return weight.reshape((count, *[1] * (len(shape) - 2)) if shape else ())


def _shape(array: Any) -> tuple[int, ...]:
    return tuple(array.shape) if hasattr(array, "shape") else np.shape(array)
