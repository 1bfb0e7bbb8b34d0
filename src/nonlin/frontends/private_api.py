"""Names that a library does not promise to keep, each with what it costs to go without."""

import ctypes
import pkgutil
import warnings
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any


class PrivateApi:
    """One library's private names. `missing` has those that this version lacks, and the costs."""

    def __init__(self, library: str, package: str = "") -> None:
        self.library, self._package = library, package
        self.missing: dict[str, str] = {}

    def find(self, name: str, cost: str) -> Any:
        """What a dotted name within the package stands for, or None."""
        try:
            return pkgutil.resolve_name(f"{self._package}.{name}")
        except (ImportError, AttributeError):
            self.lacks(f"{self._package}.{name}", cost)
            return None

    def symbol(self, folder: Path, library: str, cost: str, *spellings: str) -> int:
        """The address of a function in a shared library, or 0."""
        files = f"lib{library}.so", f"lib{library}.dylib", f"{library}.dll"
        for file, name in product(files, spellings):
            with suppress(OSError, AttributeError):
                function = getattr(ctypes.CDLL(str(folder / file)), name)
                return ctypes.cast(function, ctypes.c_void_p).value or 0
        self.lacks(spellings[0], cost)
        return 0

    def lacks(self, name: str, cost: str) -> None:
        if name not in self.missing:
            self.missing[name] = cost
            message = f"nonlin: this {self.library} lacks {name}, so {cost}"
            warnings.warn(message, RuntimeWarning, stacklevel=3)
