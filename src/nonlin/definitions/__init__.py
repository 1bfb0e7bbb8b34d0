"""The built-in activations. Error bounds in their docstrings are for float32 and float64."""

from types import MappingProxyType

from nonlin.definitions import gated, piecewise, smooth
from nonlin.definitions.registry import BUILTINS, seal

seal()
activations = MappingProxyType(dict(sorted(BUILTINS.items())))

__all__ = ["activations", "gated", "piecewise", "smooth"]
