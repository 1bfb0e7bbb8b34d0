"""Calls into NVRTC and the driver, with every status checked."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

from nonlin.backends.protocol import KernelError
from nonlin.extras import require


class Checked:
    """A module of cuda-bindings whose functions return their result, or raise."""

    def __init__(self, name: str) -> None:
        self.raw = require(f"cuda.bindings.{name}", extra="cuda")

    def __getattr__(self, name: str) -> Callable[..., Any]:
        function = getattr(self.raw, name)

        def checked(*args: Any) -> Any:
            status, *results = function(*args)
            if status != 0:
                raise KernelError(f"{name} failed: {getattr(status, 'name', status)}")
            return results[0] if results else None

        setattr(self, name, checked)
        return checked


@cache
def api(name: str) -> Checked:
    """Either "nvrtc" or "driver"."""
    return Checked(name)
