"""Calls into NVRTC and the driver, with every status checked."""

import ctypes
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

from nonlin.utils.errors import KernelError
from nonlin.utils.extras import require


class Checked:
    """A module of cuda-bindings whose functions return their result, or raise."""

    def __init__(self, name: str) -> None:
        self.raw = require(f"cuda.bindings.{name}", extra="cuda")

    def __getattr__(self, name: str) -> Callable[..., Any]:
        function = getattr(self.raw, name)

        def checked(*args: object) -> object:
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


def driver_error(name: str, status: int) -> KernelError:
    """The error for a status that native code got."""
    known = {result.value: result.name for result in api("driver").raw.CUresult}
    return KernelError(f"{name} failed: {known.get(status, status)}")


def driver_function(name: str) -> int:
    """The address of one of the driver's functions, for native code to call."""
    address, legacy_stream = ctypes.c_void_p(), ctypes.c_uint64(1)
    with suppress(OSError, AttributeError):
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
        driver.cuGetProcAddress_v2(name.encode(), ctypes.byref(address), 12000, legacy_stream, None)
    if not address.value:
        raise KernelError(f"the CUDA driver has no {name}")
    return address.value
