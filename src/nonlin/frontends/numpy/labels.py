"""Where pandas and xarray need more than their ufunc overrides do, to pair elements by label."""

from typing import Any

import numpy as np

from nonlin.backends.layout import broadcast_axes, broadcasts_to
from nonlin.frontends.base import halves


def is_table(value: object) -> bool:
    return hasattr(type(value), "iloc")


def is_named(value: object) -> bool:
    return hasattr(type(value), "dims")


def paired(arrays: tuple[Any, ...], lead: int) -> tuple[Any, ...]:
    """Operands that pandas will align as it does for arithmetic, with `lead` tried first.

    Labels with nothing in common could only give NaN, so those pair up by position.
    """
    tables = [array for array in (*arrays[lead:], *arrays[:lead]) if is_table(array)]
    labelled = tables or [array for array in arrays if is_named(array) and hasattr(array, "shape")]
    if len(labelled) == 1:
        plain = [array.shape for array in arrays if isinstance(array, np.ndarray)]
        if not all(broadcasts_to(shape, labelled[0].shape) for shape in plain):
            return tuple(map(np.asanyarray, arrays))  # its labels would not fit the result
    if not tables:
        return arrays
    first = max(tables, key=lambda table: table.ndim)
    return tuple(_beside(first, array) if is_table(array) else array for array in arrays)


def _beside(first: Any, table: Any) -> Any:
    if table.ndim == 2 and all(isinstance(dtype, np.dtype) for dtype in table.dtypes):
        # On its own, a column of small integers would be computed in float16.
        whole = {name: kind for name, kind in table.dtypes.items() if kind.kind in "biu"}
        if whole and table.columns.is_unique:
            table = table.astype(dict.fromkeys(whole, np.result_type(*table.dtypes)))
    for axis, wanted in enumerate(first.axes[-table.ndim :]):
        own = table.axes[axis]
        if len(own) == len(wanted) and not own.equals(wanted) and not own.isin(wanted).any():
            table = table.set_axis(wanted, axis=axis)
    if table.ndim == first.ndim:
        return table
    return (table if table.index.equals(first.columns) else table.reindex(first.columns)).to_numpy()


def laid_like(value: Any, model: Any, fill: object = np.nan) -> Any:
    """`value` with its elements in the order of the model's labels, if both have labels."""
    if is_table(value) and is_table(model) and value.ndim == model.ndim:
        value = _beside(model, value)
        if not all(a.equals(b) for a, b in zip(value.axes, model.axes, strict=True)):
            axes = dict(zip(("index", "columns"), model.axes, strict=False))
            return value.reindex(**axes, fill_value=fill)
    elif is_named(value) and is_named(model) and hasattr(model, "shape"):
        return (
            value.reindex_like(model, fill_value=fill).broadcast_like(model).transpose(*model.dims)
        )
    return value


def split(packed: Any, axis: int) -> tuple[Any, Any]:
    """Two halves that both have the labels of the first, so that they pair up by position."""
    if is_table(packed):
        middle = packed.shape[axis] // 2
        first, second = (packed.take(range(at, at + middle), axis) for at in (0, middle))
        return first, second.set_axis(first.axes[axis], axis=axis)
    first, second = halves(packed, axis)
    return first, first.copy(data=second.data) if is_named(packed) else second


def join(parts: Any, first: Any, packed: Any, axis: int) -> Any:
    """The inverse of `split`, for results that go with its `first` half."""
    parts = [laid_like(part, first) for part in parts]
    if is_named(packed):
        return packed.copy(data=np.concatenate([part.data for part in parts], axis))
    if is_table(packed):
        return type(packed)(np.concatenate(parts, axis), *packed.axes)
    return (np.ma if hasattr(packed, "mask") else np).concatenate(parts, axis)


def sum_to(terms: Any, array: Any) -> Any:
    """An array's gradient, from its terms over the whole result."""
    if is_named(terms) and is_named(array):
        spread = [dim for dim in terms.dims if dim not in array.dims]
        return terms.sum(spread, skipna=False) if spread else terms
    shape = np.shape(array)
    if shape == terms.shape or not broadcasts_to(shape, terms.shape):
        return terms  # aligning labels may have lengthened it
    if is_table(terms) and is_table(array) and array.ndim < terms.ndim:
        return paired((terms.sum(skipna=False), array), 1)[0]
    if not hasattr(terms, "dask") and not isinstance(terms, np.ma.MaskedArray):
        terms = np.asarray(terms)
    axes = broadcast_axes(shape, terms.ndim)
    return terms.sum(axes, np.float64, keepdims=True).astype(terms.dtype).reshape(shape)
