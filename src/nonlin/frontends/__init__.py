"""Arrays in, arrays out: one front end for each array library, imported at its first array."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from nonlin.frontends import torch as torch
    from nonlin.frontends.base import Frontend
    from nonlin.ir.definition import Definition

_LIBRARIES = {"torch": "torch", "jax": "jax", "jaxlib": "jax", "mlx": "mlx"}


def __getattr__(name: str) -> Any:
    if name in ("numpy", *_LIBRARIES.values()):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def library_of(value: object) -> str | None:
    """The library that an array belongs to. Numbers and lists belong to none."""
    if value is None or isinstance(value, int | float | str | list | tuple):
        return None
    if isinstance(value, np.ndarray):
        return "numpy" if value.ndim else None
    for kind in type(value).__mro__:
        library = _LIBRARIES.get(kind.__module__.partition(".")[0])
        if library:
            return library
    return None


def common_library(name: str, values: tuple[Any, ...]) -> str:
    found = None
    for value in values:
        library = library_of(value)
        if library and found and library != found:
            raise TypeError(f"{name}: got arrays of both {found} and {library}; convert one")
        found = found or library
    return found or "numpy"


def dispatch(
    action: str,
    definition: Definition,
    arrays: tuple[Any, ...],
    parameters: tuple[Any, ...],
    **options: Any,
) -> Any:
    """Call the `Frontend` method named `action`, on the front end of the arrays' library."""
    library = common_library(definition.name, (*arrays, *parameters, options.get("out")))
    if library == "torch":
        from nonlin.frontends import torch

        return torch.enter(action, definition, arrays, parameters, options)
    frontend: Frontend = (globals().get(library) or __getattr__(library)).FRONTEND
    return getattr(frontend, action)(definition, arrays, parameters, **options)
