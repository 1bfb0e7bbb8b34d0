"""PyTorch's and NumPy's own spellings on traced values. Importing this teaches them to `Value`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from nonlin import ops
from nonlin.approx import power
from nonlin.ir.value import Value, as_real
from nonlin.spellings.table import METHODS, NUMPY, OWN_DTYPE, TORCH

_REFLECTED = {"r" + name for name in ("add", "sub", "mul", "div", "truediv", "pow", "and", "or")}


def translate(name: str, *args: Any, **kwargs: Any) -> Value:
    """What PyTorch's function, method or operator of this name makes of traced values."""
    is_operator = name.startswith("__")
    is_inplace = kwargs.pop("inplace", False) or (name.endswith("_") and not is_operator)
    plain = name.strip("_").removeprefix("special_")
    if is_operator and plain in _REFLECTED:
        plain, args = plain[1:], args[::-1]
    if "input" in kwargs:
        args = (kwargs.pop("input"), *args)
    if plain in ("max", "min") and isinstance(args[-1], int):
        raise TypeError(f"{plain} along a dimension is a reduction; for a bound, write clamp")
    result = _apply("PyTorch", {**TORCH, **METHODS}, plain, args, kwargs)
    if not is_inplace:
        return result
    if not isinstance(args[0], Value):
        raise TypeError(f"{name} would write a traced value into a real array; use its result")
    args[0].node = result.node  # another name for this same value sees the change
    return args[0]


def _apply(
    library: str, table: Mapping[str, Callable[..., Any]], name: str, args: Any, kwargs: Any
) -> Value:
    if name not in table:
        raise TypeError(_unknown(f"{library}'s {name}", table))
    if kwargs.pop("out", None) is not None:
        raise TypeError(f"{library}'s {name} cannot take out= inside a definition; use its result")
    values = [Value(as_real(each)) if _is_constant(each) else each for each in args]
    try:
        result = table[name](*values, **kwargs)
    except TypeError as error:
        error.add_note(f"This is {library}'s {name}, on one element at a time; see nonlin.ops.")
        raise
    return result if isinstance(result, Value) else Value(as_real(result))


def _is_constant(value: Any) -> bool:
    return (isinstance(value, float | int) and not isinstance(value, bool)) or (
        not isinstance(value, Value | type) and hasattr(value, "item")
    )


def _unknown(what: str, table: Mapping[str, Any]) -> str:
    return (
        f"{what} cannot be used in a definition, which sees one element at a time. There is "
        f"nonlin.ops, and from that library: {', '.join(sorted(table))}"
    )


def _torch_function(
    cls: type, function: Any, types: Any, args: Any = (), kwargs: Any = None
) -> Any:
    return translate(function.__name__, *args, **(kwargs or {}))


def _array_ufunc(self: Value, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Value:
    name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
    return _apply("NumPy", NUMPY, name, args, kwargs)


def _array_function(self: Value, function: Any, types: Any, args: Any, kwargs: Any) -> Value:
    return _apply("NumPy", NUMPY, function.__name__, args, dict(kwargs))


def _array(self: Value, *args: Any, **kwargs: Any) -> Any:
    raise TypeError(_unknown("Converting to an array", NUMPY))


def _attribute(self: Value, name: str) -> Any:
    if name in ("dtype", "device"):
        return OWN_DTYPE if name == "dtype" else "cpu"
    if name.startswith("_") or name.rstrip("_") not in TORCH.keys() | METHODS.keys():
        raise AttributeError(_unknown(f"The attribute {name!r}", {**TORCH, **METHODS}))
    if name == "where":  # the method takes its arguments in another order
        return lambda condition, other: translate(name, condition, self, other)
    return partial(translate, name, self)


def _assign(self: Value, condition: Any, value: Any) -> None:
    self.node = ops.where(condition, value, self).node


def _refusal(what: str) -> Callable[..., Any]:
    def refuse(*args: Any) -> Any:
        raise TypeError(_unknown(f"The operator {what}", TORCH))

    return refuse


for _name, _member in {
    **dict.fromkeys(("__mod__", "__rmod__"), _refusal("%")),
    **dict.fromkeys(("__floordiv__", "__rfloordiv__"), _refusal("//")),
    "__setitem__": _assign,
    "__torch_function__": classmethod(_torch_function),
    "__array_ufunc__": _array_ufunc,
    "__array_function__": _array_function,
    "__array__": _array,
    "__getattr__": _attribute,
    "__pow__": power.as_written,
    "__rpow__": lambda self, base: power.as_written(base, self),
    "__round__": TORCH["round"],
    "__floor__": ops.floor,
    "__ceil__": TORCH["ceil"],
    "__trunc__": TORCH["trunc"],
}.items():
    setattr(Value, _name, _member)
