"""A module is patched by moving it to a subclass of its own class.

The object stays the same, and with it its parameters, its hooks and every reference to it. The
subclass has the original's name, since libraries choose how to treat a module by that.
"""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn
from torch.nn.utils.parametrize import is_parametrized

import nonlin.nn
from nonlin.models import bytecode, recompute
from nonlin.models.report import LeftAlone
from nonlin.models.rewrite import fused_methods
from nonlin.models.swap import run_swapped


class Changes(NamedTuple):
    """Pickles hold these in order: add a field only at the end, with a default."""

    is_swapped: bool = False
    gates: tuple[str, ...] = ()  # the attributes whose activations are fused
    recomputes: bool = False


class Patched:
    _nonlin_original: type[nn.Module]
    _nonlin_changes: Changes

    def __init_subclass__(cls) -> None:
        """Does nothing, so that a registry of subclasses never learns of ours."""

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        state = super().__reduce_ex__(2)[2:]
        return revive, (self._nonlin_original, *self._nonlin_changes), *state

    def __prepare_scriptable__(self) -> None:
        raise RuntimeError("torch.jit.script cannot compile nonlin: call nonlin.unpatch first")


def revive(original: type[nn.Module], *changes: Any) -> nn.Module:
    """An empty patched module, for pickle and deepcopy to fill."""
    module: nn.Module = object.__new__(patched_class(original, Changes(*changes)))
    return module


def check_movable(module: nn.Module) -> None:
    kind = type(module)
    if "forward" in vars(module):
        raise LeftAlone("its forward has been replaced on the instance")
    if not inspect.isfunction(inspect.getattr_static(kind, "forward")):
        raise LeftAlone("its forward is not an ordinary method")
    bytecode.check_super_calls(kind)
    has_own_pickling = (kind.__reduce__, kind.__reduce_ex__) != (
        object.__reduce__,
        object.__reduce_ex__,
    )
    if has_own_pickling or is_parametrized(module):
        raise LeftAlone("it depends on having its exact class")


def patched_class(original: Any, changes: Changes) -> Any:
    fused = fused_methods(original, changes.gates)[0] if changes.gates else {}
    return _subclass(original, changes, original.forward, tuple(fused.items()))


@functools.cache  # modules that share a class also share what Dynamo compiles for it
def _subclass(
    original: Any, changes: Changes, stock: Callable[..., Any], fused: tuple[tuple[str, Any], ...]
) -> Any:
    members: dict[str, Any] = {
        "__module__": original.__module__,
        "__qualname__": original.__qualname__,
        "__doc__": original.__doc__,
        "_nonlin_original": original,
        "_nonlin_changes": changes,
        **dict(fused),
    }
    base = original
    if changes.is_swapped:
        members.update(_swapped_members(original))
        namesake = getattr(nonlin.nn, original.__name__, object)
        base = namesake if namesake.__base__ is original else original
    if changes.recomputes:
        members["forward"] = _recomputing(members.get("forward", stock))
    return types.new_class(original.__name__, (Patched, base), {}, lambda ns: ns.update(members))


def stock_class(kind: Any) -> Any:
    """The class without our changes, even if another library has since put its own on top."""
    if not issubclass(kind, Patched):
        return kind
    if "_nonlin_original" in vars(kind):
        return kind._nonlin_original
    bases = tuple(map(stock_class, kind.__bases__))
    return types.new_class(kind.__name__, bases, {}, lambda ns: ns.update(vars(kind)))


def _swapped_members(original: type[nn.Module]) -> dict[str, Any]:
    stock = original.forward

    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        y = run_swapped(self, args, kwargs)
        return stock(self, *args, **kwargs) if y is None else y

    def _get_name(self: Any) -> str:
        return f"nonlin:{original._get_name(self)}"

    return {"forward": _in_place_of(stock, forward), "_get_name": _get_name}


def _recomputing(stock: Callable[..., Any]) -> Callable[..., Any]:
    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return recompute.run(stock, self, *args, **kwargs)

    return _in_place_of(stock, forward)


def _in_place_of(stock: Callable[..., Any], forward: Any) -> Callable[..., Any]:
    # Dynamo limits the compilations of each code object, so classes must not share one.
    forward.__code__ = forward.__code__.replace()
    return functools.wraps(stock)(forward)
