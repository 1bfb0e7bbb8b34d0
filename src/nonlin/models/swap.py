"""A swapped activation at run time: our kernel where it applies, and the original elsewhere."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NotRequired, TypedDict

import torch
from torch import Tensor, nn
from torch.compiler import is_exporting
from torch.jit import is_tracing  # type: ignore[attr-defined]

from nonlin.definitions import activations
from nonlin.dtypes import FLOATS
from nonlin.extras import MissingExtraError
from nonlin.frontends.torch import devices, torch_private
from nonlin.frontends.torch.plans import TO_TORCH
from nonlin.models import recompute

_FLOATS = tuple(TO_TORCH[each] for each in FLOATS.values())
_ACTIVATIONS = dict(activations)  # Dynamo cannot always read a mapping proxy
_unequipped: set[str] = set()  # types of device whose kernels need a package that is missing


class Swap(TypedDict):
    """What stands in for an activation. Pickles hold it, so it is plain data, and keys stay."""

    activation: str
    parameters: dict[str, Any]
    live: tuple[str, ...]  # more parameters, which are read from the module at each call
    inplace: bool
    # The original does not keep its input for backward, so the model is free to overwrite it.
    copies_input: bool
    # The module computed this function when its attributes had these values.
    attributes: dict[str, Any]
    # The original's result does not follow its input's layout as ours does.
    needs_contiguous: NotRequired[bool]


def _has_kernels(device: torch.device) -> bool:
    if device.type in _unequipped:
        return False
    try:
        return devices.backend_for(device) is not None
    except (MissingExtraError, RuntimeError) as error:  # the latter if NVRTC cannot be loaded
        _unequipped.add(device.type)
        message = f"patched models run their original code on {device.type}: {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return False


torch_private.mark_constant(_has_kernels)  # Dynamo cannot trace the probe


def supports(x: Any) -> bool:
    """Whether a kernel would run. Exporters get the original, which they know by name."""
    return (
        (type(x) is Tensor or type(x) is nn.Parameter)
        and x.dtype in _FLOATS
        and x.layout is torch.strided
        and not x.is_nested
        and (x.is_cpu or _has_kernels(x.device))
        and not is_tracing()
        and not is_exporting()
    )


def current_swap(holder: Any, x: Any) -> Swap | None:
    """Its swap, if that serves this input and no attribute has changed since it was recognised."""
    # A patched method that something has kept may be called after unpatch.
    swap: Swap | None = getattr(holder, "_nonlin_swap", None)
    if swap is not None:
        if not supports(x) or (swap.get("needs_contiguous") and not x.is_contiguous()):
            return None
        for name, then in swap["attributes"].items():
            now: Any = getattr(holder, name, None)
            if type(now) is not type(then):
                return None
            if isinstance(then, partial):  # Dynamo cannot compare these whole
                now, then = ((each.func, each.args, each.keywords) for each in (now, then))
            if now != then:
                return None
    return swap


def safe_to_keep(swap: Swap, x: Tensor) -> Tensor:
    return x.clone() if swap["copies_input"] and x.requires_grad and torch.is_grad_enabled() else x


def run_swapped(holder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The result of a call, or None if the original has to serve it."""
    if kwargs or len(args) != 1:
        return None
    swap = current_swap(holder, args[0])
    if swap is None:
        return None
    activation, parameters = _ACTIVATIONS[swap["activation"]], swap["parameters"]
    for name in swap["live"]:
        value = getattr(holder, name)
        if isinstance(value, Tensor) and not supports(value):
            return None
        parameters = {**parameters, name: value}
    try:
        y = activation(safe_to_keep(swap, args[0]), **parameters, inplace=swap["inplace"])
    except ValueError:  # such as a bound beyond this dtype's range; nothing has been written
        return None
    recompute.offer(y, activation, parameters)
    return y


class SwappedFunction:
    """Takes the place of an activation function that a module holds as an attribute."""

    def __init__(self, original: Callable[..., Any], swap: Swap) -> None:
        self.original = original
        self._nonlin_swap = swap

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        y = run_swapped(self, args, kwargs)
        return self.original(*args, **kwargs) if y is None else y

    def __getattr__(self, name: str) -> Any:
        # Copying asks for special methods, and does so before `original` is set.
        if name.startswith("__") or name == "original":
            raise AttributeError(name)
        return getattr(self.original, name)

    def __repr__(self) -> str:
        return f"<nonlin.{self._nonlin_swap['activation']} for {self.original!r}>"

    # A model may ask which function it holds.
    def __eq__(self, other: object) -> bool:
        return self.original == (other.original if isinstance(other, SwappedFunction) else other)

    def __hash__(self) -> int:
        return hash(self.original)

    @property
    def __name__(self) -> str:
        return self.original.__name__
