"""What makes a call a ufunc's: `where`, scalars, subclasses, and other libraries' overrides.

NumPy's own ufunc type would feed a kernel one row at a time, on one core, and cannot be pickled
with its parameters. So we speak its two protocols, `__array_ufunc__` and `__array_wrap__`.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from nonlin.backends.layout import broadcasts_to
from nonlin.frontends.base import Frontend, destination, dtype_name, halves, packed_axis
from nonlin.ir.definition import Definition, Role


@dataclass(frozen=True, eq=False)
class Ufunc:
    """A call with its arrays left open, as pandas, xarray and Dask expect to be handed one."""

    frontend: Frontend
    action: str
    definition: Definition
    values: tuple[Any, ...]  # the action's arrays, then the parameters
    slots: tuple[int, ...]  # the places among them that each call fills
    options: dict[str, Any] = field(default_factory=dict)
    pick: int | None = None  # for backward, the array whose gradient this is, not yet summed

    nout = 1
    signature = None

    @property
    def nin(self) -> int:
        return len(self.slots)

    @property
    def types(self) -> list[str]:
        return [f"{code * self.nin}->{code}" for code in "fd"]

    @property
    def __name__(self) -> str:
        return f"nonlin_{self.definition.name}"  # pandas takes some plain names for its operators

    def __call__(self, *arrays: Any, out: Any = None, where: Any = True, dtype: Any = None) -> Any:
        if dtype is not None:
            arrays = tuple(np.asarray(each, dtype) for each in arrays)
        return self.apply(arrays, out[0] if isinstance(out, tuple) else out, where)

    def apply(self, arrays: tuple[Any, ...], out: Any = None, where: Any = True) -> Any:
        if out is not None and _overrides(out):
            options = {"out": (out,)} if where is True else {"out": (out,), "where": where}
            if self._hand_over(arrays, **options) is NotImplemented:
                raise TypeError(f"{self.definition.name}: a {type(out).__name__} cannot be written")
            return out
        result = self._hand_over(arrays)
        if result is NotImplemented:
            if where is True:
                return self._wrap(self._compute(arrays, out), arrays, out)
            result = self._wrap(self._compute(arrays, None), arrays, None)
        return result if where is True and out is None else self._store(result, out, where)

    def _hand_over(self, arrays: tuple[Any, ...], **options: Any) -> Any:
        """What the first library that takes the call makes of it. Subclasses are asked first."""
        asked = list(filter(_overrides, (*arrays, *options.get("out", ()))))
        for each in sorted(asked, key=lambda a: -sum(isinstance(a, type(b)) for b in asked)):
            # Some libraries know only a list of ufuncs. Their arrays are read as plain ones.
            with suppress(TypeError):
                result = type(each).__array_ufunc__(each, self, "__call__", *arrays, **options)
                if result is not NotImplemented:
                    return result
        return NotImplemented

    def _compute(self, arrays: tuple[Any, ...], out: Any) -> Any:
        values = list(self.values)
        if self.pick is not None:
            arrays = np.broadcast_arrays(*arrays)
        for slot, array in zip(self.slots, arrays, strict=True):
            values[slot] = array
        count = len(values) - len(self.definition.parameters)
        options = self.options if out is None else {**self.options, "out": out}
        action = getattr(self.frontend, self.action)
        result = action(self.definition, values[:count], values[count:], **options)
        if self.pick is not None and isinstance(result, tuple):
            return result[self.pick]
        if out is not None or not all(map(np.isscalar, values[:count])):
            return result
        return tuple(each[()] for each in result) if isinstance(result, tuple) else result[()]

    def _wrap(self, result: Any, arrays: tuple[Any, ...], out: Any) -> Any:
        """Give the result the class, and so the mask, that a ufunc's would have."""
        kinds = list(filter(_is_subclass, arrays if out is None else [out]))
        if not kinds:
            return result
        chosen = max(kinds, key=lambda each: each.__array_priority__)
        return chosen.__array_wrap__(result, (self, arrays, 0))

    def _store(self, result: Any, out: Any, where: Any) -> Any:
        """With no destination, the elements that a ufunc would leave unset get their results."""
        name, mask = self.definition.name, np.asarray(where)
        if mask.dtype != bool:
            raise TypeError(f"{name}: where must hold booleans, not {mask.dtype}")
        target = result if out is None else out
        if not broadcasts_to(mask.shape, np.shape(target)):
            raise ValueError(
                f"{name}: where has shape {mask.shape}, but the result has {np.shape(target)}"
            )
        if out is None:
            return result
        values = np.asarray(result)
        self.frontend.require_destination(name, out, [], values.shape, dtype_name(values))
        np.copyto(np.asarray(out), values, where=mask)
        if hasattr(out, "mask"):
            out.mask = np.where(mask, np.ma.getmaskarray(result), np.ma.getmaskarray(out))
        return out


def serve(
    frontend: Frontend,
    action: str,
    definition: Definition,
    given: tuple[Any, ...],
    parameters: tuple[Any, ...],
    *,
    where: Any = True,
    **options: Any,
) -> Any:
    values, out = (*given, *parameters), options.pop("out", None)
    if isinstance(out, tuple) and len(out) == 1:
        (out,) = out
    is_special = any(_overrides(each) or _is_subclass(each) for each in values)
    if is_special and options.get("dim") is not None and not options.get("inplace"):
        return _packed(frontend, action, definition, given, parameters, options["dim"], out, where)
    if options.get("dim") is None:
        out = destination(definition.name, given[0], out, options.pop("inplace", False))
    elif options.get("inplace"):
        return frontend.forward(definition, given, parameters, out=out, **options)  # to be refused

    roles = [*[Role.INPUT] * len(given), *(each.role for each in definition.parameters)]
    slots = tuple(
        slot
        for slot, (value, role) in enumerate(zip(values, roles, strict=True))
        if role is not Role.CHOICE and not np.isscalar(value) and value is not None
    )
    fixed = tuple(None if slot in slots else value for slot, value in enumerate(values))
    arrays = tuple(values[slot] for slot in slots)
    call = Ufunc(frontend, action, definition, fixed, slots, options)
    if not is_special:
        return call.apply(arrays, out, where)
    arrays = tuple(np.asarray(each) if isinstance(each, list | tuple) else each for each in arrays)
    if action != "backward":
        return call.apply(arrays, out, where)
    wanted = [*given[1:], *(values[slot] for slot in slots if slot >= len(given))]
    gradients = tuple(
        _sum_to(replace(call, pick=index).apply(arrays), each) for index, each in enumerate(wanted)
    )
    return gradients if len(gradients) > 1 else gradients[0]


def _packed(
    frontend: Frontend,
    action: str,
    definition: Definition,
    given: tuple[Any, ...],
    parameters: tuple[Any, ...],
    dim: int,
    out: Any,
    where: Any,
) -> Any:
    """The halves pair up by position, and the result has the labels of the first."""
    *incoming, packed = given
    axis = packed_axis(definition.name, packed, dim)
    middle, before = packed.shape[axis] // 2, (slice(None),) * axis
    if hasattr(packed, "iloc"):
        cuts = [(*before, slice(None, middle)), (*before, slice(middle, None))]
        first, other = (packed.iloc[cut if axis else cut[0]] for cut in cuts)
        second = other.set_axis(first.axes[axis], axis=axis)
    else:
        first, other = halves(packed, axis)
        second = first.copy(data=other.data) if hasattr(packed, "dims") else other
    arrays = *incoming, first, second
    result = serve(frontend, action, definition, arrays, parameters, out=out, where=where)
    if action == "forward":
        return result
    if hasattr(packed, "dims"):
        ordered = [each.transpose(*packed.dims).data for each in result]
        return packed.copy(data=np.concatenate(ordered, axis))
    if hasattr(packed, "iloc"):
        joined = np.concatenate([each.reindex_like(first) for each in result], axis)
        return type(packed)(joined, *packed.axes)
    return (np.ma if isinstance(packed, np.ma.MaskedArray) else np).concatenate(result, axis)


def _sum_to(terms: Any, array: Any) -> Any:
    if hasattr(terms, "dims") and hasattr(array, "dims"):
        spread = [each for each in terms.dims if each not in array.dims]
        return terms.sum(spread, skipna=False) if spread else terms
    shape = np.shape(array)
    if shape == terms.shape or not broadcasts_to(shape, terms.shape):
        return terms  # aligning labels may have lengthened it
    if hasattr(terms, "iloc") or hasattr(terms, "dims"):
        terms = terms.to_numpy()
    padded = (1,) * (terms.ndim - len(shape)) + shape
    axes = tuple(axis for axis, extent in enumerate(padded) if extent == 1)
    return terms.sum(axes, np.float64, keepdims=True).astype(terms.dtype).reshape(shape)


def _overrides(value: Any) -> bool:
    own = getattr(type(value), "__array_ufunc__", None)
    return own is not None and own is not np.ndarray.__array_ufunc__


def _is_subclass(value: Any) -> bool:
    return isinstance(value, np.ndarray) and type(value) is not np.ndarray
