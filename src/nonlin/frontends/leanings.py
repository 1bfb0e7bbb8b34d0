"""Names that a library does not promise to keep, each with what we do without it."""

from __future__ import annotations

import pkgutil
import warnings
from typing import Any


class Leanings:
    """`missing` maps each name that this version of the library lacks to what that costs."""

    def __init__(self, library: str) -> None:
        self.library = library
        self.missing: dict[str, str] = {}

    def find(self, name: str, otherwise: Any, cost: str) -> Any:
        """What a dotted name stands for."""
        try:
            return pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            self.lacks(name, cost)
            return otherwise

    def lacks(self, name: str, cost: str) -> None:
        if name not in self.missing:
            self.missing[name] = cost
            message = f"nonlin: this {self.library} lacks {name}, so {cost}"
            warnings.warn(message, RuntimeWarning, stacklevel=3)
