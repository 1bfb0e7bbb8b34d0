"""The built-in activations. Error bounds in their docstrings are for float32 and float64."""

from types import MappingProxyType

from nonlin.definitions import gated, periodic, piecewise, smooth  # noqa: F401  (they fill BUILTINS)
from nonlin.definitions.registry import BUILTINS, seal

seal()
activations = MappingProxyType(dict(sorted(BUILTINS.items())))
globals().update(activations)

__all__ = ["activations", *activations]
