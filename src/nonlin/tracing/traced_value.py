"""The class of every traced value: `Value`, with a tensor's methods and other libraries' hooks."""

from collections.abc import Callable, Mapping, Sequence
from functools import partialmethod
from typing import NoReturn

import numpy as np

from nonlin import ops
from nonlin.approx import power
from nonlin.ir.graph import Node
from nonlin.ir.value import Operand, Value
from nonlin.tracing import grad_modes, tracer
from nonlin.tracing.binding import FUNCTIONS, TENSOR_METHODS, call_entry, translate, unknown
from nonlin.tracing.spellings import NUMPY, OWN_DTYPE, TORCH


class TracedValue(Value):
    """A `Value` that answers to PyTorch's and NumPy's spellings."""

    __slots__ = ()

    trace_user_code = staticmethod(tracer.trace_user_code)

    def as_operand(self) -> Node:
        return grad_modes.detached(self.node) if grad_modes.is_unrecorded(self) else self.node

    def __getattr__(self, name: str) -> object:
        if name in ("dtype", "device"):
            return OWN_DTYPE if name == "dtype" else "cpu"
        if name == "data":
            return grad_modes.detached_alias(self)
        if name not in TENSOR_METHODS and name.removesuffix("_") not in TENSOR_METHODS:
            raise AttributeError(unknown(f"The attribute {name!r}", TENSOR_METHODS))
        return lambda *args, **kwargs: translate(TENSOR_METHODS, name, (self, *args), kwargs)

    def __setitem__(self, condition: Value, value: Operand) -> None:
        grad_modes.overwrite(self, ops.where(condition, value, self))

    def __pow__(self, exponent: Operand) -> Value:
        return power.as_written(self, exponent)

    def __rpow__(self, base: Operand) -> Value:
        return power.as_written(base, self)

    def _augment(self, operator: str, other: Operand) -> Value:
        """`x += y` makes a new value, as for a number, unless autograd would miss the write."""
        result: Value = getattr(self, operator)(other)
        is_missed = grad_modes.is_unrecorded(self) or grad_modes.has_alias(self)
        return grad_modes.overwrite(self, result) if is_missed else result

    def _refuse(self, operator: str, other: object) -> NoReturn:
        raise TypeError(unknown(f"The operator {operator}", TORCH))

    __iadd__ = partialmethod(_augment, "__add__")
    __isub__ = partialmethod(_augment, "__sub__")
    __imul__ = partialmethod(_augment, "__mul__")
    __itruediv__ = partialmethod(_augment, "__truediv__")
    __ipow__ = partialmethod(_augment, "__pow__")
    __mod__ = __rmod__ = partialmethod(_refuse, "%")
    __floordiv__ = __rfloordiv__ = partialmethod(_refuse, "//")
    __round__, __floor__ = TORCH["round"], TORCH["floor"]
    __ceil__, __trunc__ = TORCH["ceil"], TORCH["trunc"]

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> Value:
        is_method = getattr(function, "__qualname__", "").startswith("Tensor")
        table = TENSOR_METHODS if is_method else FUNCTIONS
        return translate(table, function.__name__, args, kwargs or {})

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, /, *args: object, **kwargs: object
    ) -> Value:
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        return call_entry("NumPy", NUMPY, name, args, kwargs)

    def __array_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: Sequence[object],
        kwargs: Mapping[str, object],
    ) -> Value:
        return call_entry("NumPy", NUMPY, function.__name__, args, kwargs)

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(unknown("Converting to an array", NUMPY))
