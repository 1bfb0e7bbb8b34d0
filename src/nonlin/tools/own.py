"""A user's own definition in the tools: finding it, and running it as plain PyTorch."""

from __future__ import annotations

import importlib
import os
import runpy
import sys
import warnings
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from functools import reduce
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from nonlin.core import Activation
from nonlin.dtypes import FLOATS
from nonlin.ir.formula import Formula
from nonlin.tools.catalog import Variant, find_variant
from nonlin.utils.extras import require

if TYPE_CHECKING:
    from torch import Tensor

_EXAMPLE = 0.5  # for a parameter with no default; the variant's name shows it


def find(spelling: str) -> Variant:
    """A built-in's name, `package.module:name` or `file.py:name`."""
    place, colon, name = spelling.rpartition(":")
    if not colon:
        return find_variant(spelling)
    is_file = place.endswith(".py")
    if is_file and not Path(place).is_file():
        raise ValueError(f"there is no file {place!r}")
    folder = str(Path(place).parent) if is_file else os.getcwd()
    sys.path.insert(0, folder)  # as Python itself would, for a script or for -m
    try:
        with redirect_stdout(sys.stderr):  # or its prints would spoil JSON and kernel sources
            if is_file:
                scope: Any = SimpleNamespace(**runpy.run_path(place, run_name=Path(place).stem))
            else:
                scope = importlib.import_module(place)
    except Exception as error:
        raise ValueError(f"{place} does not load: {type(error).__name__}: {error}") from error
    finally:
        sys.path.remove(folder)
    try:
        return variant_of(reduce(getattr, name.split("."), scope))
    except AttributeError:
        there = [key for key, value in vars(scope).items() if isinstance(value, Activation)]
        raise ValueError(f"{place} has no {name!r}; its activations are {there}") from None
    except TypeError as error:
        raise ValueError(f"{spelling}: {error}") from error


def variant_of(activation: object) -> Variant:
    if not isinstance(activation, Activation):
        raise TypeError(f"{activation!r} is no activation; decorate it with @nonlin.activation")
    definition = activation._definition
    if definition.is_builtin:
        return find_variant(definition.name)
    required = [param for param in definition.parameters if param.is_required]
    choices = {param.name: param.choices[0] for param in required if param.choices}
    name = "_".join([definition.name, *map(str, choices.values())])
    variant = Variant(name, activation, choices, choices)
    variant = variant.with_values({param.name: _EXAMPLE for param in required if not param.choices})
    variant.bound()  # traces it, so that a mistake shows before any work
    return variant


def in_torch(variant: Variant) -> Callable[..., Any]:
    """The same formula, one PyTorch operation at a time."""
    if variant.record:
        return variant.in_torch()
    torch = require("torch", extra="torch")
    definition, values = variant.activation._definition, variant.values
    function, names = definition.function, [param.name for param in definition.inputs]
    formula, scalars = variant.bound()

    def as_written(*tensors: Tensor) -> object:
        return function(**dict(zip(names, tensors, strict=True)), **values)

    # One that is spelled for PyTorch runs as it is. Any other runs as the fallback would.
    if not formula.overrides_derivative:
        with suppress(TypeError, RuntimeError, ValueError), warnings.catch_warnings(action="error"):
            trial = as_written(*(torch.ones(2, requires_grad=True) for _ in names))
            if isinstance(trial, torch.Tensor) and trial.requires_grad and _is_plain(trial.grad_fn):
                return as_written
    return _as_fallback(torch, formula, scalars)


def _is_plain(last: Any) -> bool:
    """Whether an autograd graph has none of our kernels, which a peer must not borrow."""
    nodes = [] if last is None else [last]
    for node in nodes:
        nodes += {earlier for earlier, _ in node.next_functions if earlier and earlier not in nodes}
    return not any("Activation" in node.name() for node in nodes)


def _as_fallback(torch: Any, formula: Formula, scalars: tuple[float, ...]) -> Callable[..., Any]:
    from nonlin.frontends.torch.fallback import library_for
    from nonlin.frontends.torch.memory import FROM_TORCH

    def prepared(part: Formula) -> Callable[..., Any]:
        constants = {dtype: part.constants(scalars, dtype) for dtype in FLOATS.values()}

        def run(*tensors: Tensor) -> object:
            like, dtype = tensors[0], FROM_TORCH[tensors[0].dtype]
            results = part.evaluate_with(library_for(like), tensors, constants[dtype], dtype)
            return tuple(result.expand_as(like) for result in results)

        return run

    forward = prepared(formula)
    if not formula.overrides_derivative:
        return lambda *tensors: forward(*tensors)[0]
    backward = prepared(formula.vjp(tuple(range(formula.arity))))

    class Supplied(torch.autograd.Function):  # type: ignore[misc]
        """The fallback, with the derivative that the user gave."""

        @staticmethod
        def forward(ctx: Any, *tensors: Tensor) -> object:
            ctx.save_for_backward(*tensors)
            return forward(*tensors)[0]

        @staticmethod
        def backward(ctx: Any, grad_output: Tensor) -> object:
            return backward(*ctx.saved_tensors, grad_output)

    return lambda *tensors: Supplied.apply(*tensors)
