"""Arrays in, arrays out: one front end for each array library, imported at its first array."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from nonlin.frontends.request import Request

if TYPE_CHECKING:
    from nonlin.frontends.base import Frontend

_LIBRARIES = {"torch": "torch", "jax": "jax", "jaxlib": "jax", "mlx": "mlx"}


def dispatch(request: Request) -> Any:
    """Hand a call to the front end of its arrays' library."""
    found = None
    for value in (*request.arrays, *request.parameters, request.out):
        library = library_of(value)
        if library and found and library != found:
            name = request.definition.name
            raise TypeError(f"{name}: got arrays of both {found} and {library}; convert one")
        found = found or library
    return _frontend(found or "numpy").serve(request)


def recorder(values: tuple[object, ...]) -> Callable[..., object] | None:
    """If a value is a symbolic tracer's, what records `(function, args, kwargs)` as one step."""
    for value in values:
        library = library_of(value)
        if library is not None:
            return _frontend(library).recorder(values)
    return None


def library_of(value: object) -> str | None:
    """The library that an array belongs to. Numbers and lists belong to none."""
    if value is None or isinstance(value, int | float | str | list | tuple):
        return None
    if isinstance(value, np.ndarray):
        return "numpy" if value.ndim else None
    if "torch" in sys.modules and isinstance(value, getattr(sys.modules["torch"], "Tensor", ())):
        return "torch"  # Dynamo cannot tell a parameter's classes
    for kind in type(value).__mro__:
        library = _LIBRARIES.get(kind.__module__.partition(".")[0])
        if library:
            return library
    return None


def _frontend(library: str) -> Frontend[Any]:
    if library == "torch":  # Dynamo can follow this form of import only
        from nonlin.frontends.torch import FRONTEND

        return FRONTEND
    return _imported_frontend(library)


@cache
def _imported_frontend(library: str) -> Frontend[Any]:
    frontend: Frontend[Any] = importlib.import_module(f"{__name__}.{library}").FRONTEND
    return frontend
