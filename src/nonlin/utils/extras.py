"""Optional dependencies."""

import importlib
from typing import Any

from nonlin.utils.errors import MissingExtraError


def require(module: str, *, extra: str) -> Any:
    """Import a module, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f'this needs {error.name or module}: in a clone of nonlin, run pip install ".[{extra}]"'
        ) from error
