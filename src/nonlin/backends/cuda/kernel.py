"""Launching a program on device pointers. Nothing here allocates or synchronises."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Sequence
from typing import Any

from nonlin.backends.cuda.cuda_c import CUDA
from nonlin.backends.cuda.device import Device, get_device
from nonlin.backends.gpu import signature
from nonlin.backends.gpu.grid import TILE, layout_capacity, plan_launch
from nonlin.backends.gpu.printer import print_kernels
from nonlin.backends.layout import Loops
from nonlin.ir.lower import Program

MAX_THREADS = (2**31 - 1) * TILE


class Job:
    """A launch that lacks only its stream and addresses. Threads may share it."""

    def __init__(
        self, program: Program, loops: Loops, scalars: Sequence[float], ordinal: int
    ) -> None:
        self._plan = plan = plan_launch(program, loops, scalars, MAX_THREADS)
        self._device = get_device(ordinal)
        self._function = _functions(program, self._device)[plan.kernel]
        constants = list(map(program.compute.encode, plan.uniforms))
        if plan.layout:
            words = struct.pack(f"{len(plan.layout)}q", *plan.layout)
            constants.insert(0, words.ljust(8 * layout_capacity(program), b"\0"))
        self._constants = [ctypes.create_string_buffer(each) for each in constants]
        self._constant_addresses = list(map(ctypes.addressof, self._constants))
        self._varying = len(loops.sizes) + 2  # the pointers, count and first_thread
        self._Block = ctypes.c_uint64 * (2 * self._varying + len(constants))

    def run(self, stream: int, addresses: Sequence[int]) -> None:
        self._device.within(self._launch, stream, addresses)

    def _launch(self, stream: int, addresses: Sequence[int]) -> None:
        launch, varying = self._device.driver.cuLaunchKernel, self._varying
        for first_thread, threads in self._plan.batches:
            # The values that vary, then the address of every argument, as the driver wants them.
            block = self._Block()
            start = ctypes.addressof(block)
            table = start + 8 * varying
            values = (*addresses, self._plan.elements, first_thread)
            block[:] = [*values, *range(start, table, 8), *self._constant_addresses]
            launch(self._function, threads // TILE, 1, 1, TILE, 1, 1, 0, stream, table, 0)


def _functions(program: Program, device: Device) -> dict[str, Any]:
    if device not in program.compiled:
        names = [signature.kernel_name(program, kernel) for kernel in signature.KERNELS]
        found = device.load(print_kernels(program, CUDA), names)
        program.compiled[device] = dict(zip(signature.KERNELS, found, strict=True))
    functions: dict[str, Any] = program.compiled[device]
    return functions
