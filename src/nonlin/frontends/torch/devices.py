"""Which devices have kernels, and how a program is bound to each."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from nonlin.backends.cpu import kernel
from nonlin.backends.layout import Loops
from nonlin.frontends.torch import gpus
from nonlin.ir.lower import Program

Launcher = Callable[[Sequence[Tensor]], None]


def _find_parallel_for() -> int:
    """PyTorch's own threads: a second pool would spin against them."""
    for name in ("libtorch_cpu.so", "libtorch_cpu.dylib", "torch_cpu.dll"):
        try:
            library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / name))
            return ctypes.cast(library.torch_parallel_for, ctypes.c_void_p).value or 0
        except (OSError, AttributeError):
            continue
    return 0


parallel_for = _find_parallel_for()


def _leave_openmp() -> None:
    # OpenMP hangs in the child of a process that has used it.
    global parallel_for
    parallel_for = 0


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_openmp)


def cpu_team() -> int:
    return parallel_for or torch.get_num_threads()


def has_kernels(device: torch.device) -> bool:
    return device.type == "cpu" or gpus.has_kernels(device)


def bind(
    program: Program, loops: Loops, scalars: Sequence[float], device: torch.device
) -> Launcher:
    """A function that runs the program on its inputs, then outputs, laid out as `loops` says."""
    if device.type != "cpu":
        return gpus.bind(program, loops, scalars, device)
    return bind_cpu_job(kernel.prepare(program, loops, scalars), loops.elements)


def bind_cpu_job(job: kernel.Job, elements: int) -> Launcher:
    return lambda tensors: job.run(cpu_team(), elements, [each.data_ptr() for each in tensors])
