"""Activations whose call arranges its arrays before the elementwise definition sees them."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from nonlin import frontends
from nonlin.core import Activation, given_options
from nonlin.frontends import Action


class _Packable(Activation):
    """An activation of two inputs, which may come as the halves of one array."""

    def _unpack(
        self,
        gate: object,
        up: object,
        dim: int | None,
        choices: dict[str, object],
        **options: object,
    ) -> Any:
        """A call with one packed array, or a mistake."""
        inputs, dim = self._pack(gate, up, dim)
        record = frontends.recorder(inputs)
        if record is not None:
            return record(self, inputs, {"dim": dim, **choices, **given_options(options)})
        return self._apply(inputs, tuple(choices.values()), dim=dim, **options)

    def _backward(
        self, dy: object, gate: object, up: object, dim: int | None, dtype: object, *choices: object
    ) -> Any:
        inputs, dim = self._pack(gate, up, dim)
        return frontends.dispatch(
            Action.BACKWARD, self._definition, (dy, *inputs), choices, dim=dim, dtype=dtype
        )

    def _pack(
        self, gate: object, up: object, dim: int | None
    ) -> tuple[tuple[object, ...], int | None]:
        if up is None:
            return (gate,), -1 if dim is None else dim
        if dim is not None:
            raise TypeError(f"{self.__name__}: dim goes with one packed array, not with two")
        if type(up) is int:
            raise TypeError(f"{self.__name__}: write dim={up} for an axis, or {up}.0 for a factor")
        return (gate, up), None


class Gated(_Packable):
    """A gated product, of two arrays or of one packed array."""

    def __call__(  # type: ignore[override]
        self,
        gate: object,
        up: object = None,
        *,
        dim: int | None = None,
        out: object = None,
        inplace: bool = False,
        dtype: object = None,
        where: object = True,
    ) -> Any:
        if up is None or dim is not None or type(up) is int:
            return self._unpack(
                gate, up, dim, {}, out=out, inplace=inplace, dtype=dtype, where=where
            )
        return self._elementwise(gate, up, out=out, inplace=inplace, dtype=dtype, where=where)

    def backward(
        self,
        dy: object,
        /,
        gate: object,
        up: object = None,
        *,
        dim: int | None = None,
        dtype: object = None,
    ) -> Any:
        """The gradients of gate and up, or the one gradient of a packed array."""
        return self._backward(dy, gate, up, dim, dtype)


class GatedWithChoice(_Packable):
    """A gated product that also takes `approximate`."""

    def __call__(  # type: ignore[override]
        self,
        gate: object,
        up: object = None,
        approximate: str = "none",
        *,
        dim: int | None = None,
        out: object = None,
        inplace: bool = False,
        dtype: object = None,
        where: object = True,
    ) -> Any:
        if up is None or dim is not None or type(up) is int:
            choices: dict[str, object] = {"approximate": approximate}
            return self._unpack(
                gate, up, dim, choices, out=out, inplace=inplace, dtype=dtype, where=where
            )
        return self._elementwise(
            gate, up, approximate, out=out, inplace=inplace, dtype=dtype, where=where
        )

    def backward(
        self,
        dy: object,
        /,
        gate: object,
        up: object = None,
        approximate: str = "none",
        *,
        dim: int | None = None,
        dtype: object = None,
    ) -> Any:
        """The gradients of gate and up, or the one gradient of a packed array."""
        return self._backward(dy, gate, up, dim, dtype, approximate)


class Halved(_Packable):
    """A gated product of one packed array only."""

    def __call__(  # type: ignore[override]
        self,
        input: object,
        dim: int = -1,
        *,
        out: object = None,
        inplace: bool = False,
        dtype: object = None,
        where: object = True,
    ) -> Any:
        return self._unpack(
            input, None, dim, {}, out=out, inplace=inplace, dtype=dtype, where=where
        )

    def backward(self, dy: object, /, input: object, dim: int = -1, *, dtype: object = None) -> Any:
        """The gradient of the whole input."""
        return self._backward(dy, input, None, dim, dtype)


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
        record = frontends.recorder((input, weight))
        if record is not None:
            options = given_options(
                {"out": out, "inplace": inplace, "dtype": dtype, "where": where}
            )
            return record(self, (input, weight), options)
        spread = self._along_channels(input, weight)
        return self._elementwise(input, spread, out=out, inplace=inplace, dtype=dtype, where=where)

    def backward(
        self, dy: object, /, input: object, weight: object, *, dtype: object = None
    ) -> Any:
        """The gradients of the input and, if it is an array, of the weight."""
        spread = self._along_channels(input, weight)
        found = frontends.dispatch(
            Action.BACKWARD, self._definition, (dy, input), (spread,), dtype=dtype
        )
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
