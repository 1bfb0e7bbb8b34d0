"""Kernels on CUDA and MPS tensors, once the device has passed its probe."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import torch
from torch import Tensor

from nonlin.backends.cuda import kernel as cuda
from nonlin.backends.cuda.compiler import OLDEST_ARCHITECTURE
from nonlin.backends.layout import Loops, plan_loops
from nonlin.backends.metal import kernel as metal
from nonlin.frontends import probe
from nonlin.frontends.numpy import FROM_NUMPY, TO_NUMPY, view_of
from nonlin.frontends.task import Task
from nonlin.frontends.torch.context import TO_TORCH
from nonlin.ir.lower import Program
from nonlin.locks import fork_safe_lock

_lock = fork_safe_lock()
# Why each device that has been met gets no kernels; None if it does.
_obstacles: dict[torch.device, str | None] = {}


def has_kernels(device: torch.device) -> bool:
    return obstacle(device) is None


def obstacle(device: torch.device) -> str | None:
    """Why graphs are replayed on this device, if they are. The first answer runs the probe."""
    if device not in _obstacles:
        with _lock:
            if device not in _obstacles:
                _examine(device)
    return _obstacles.get(device)


def bind(
    program: Program, loops: Loops, scalars: Sequence[float], device: torch.device
) -> Callable[[Sequence[Tensor]], None]:
    if device.type == "mps":
        return metal.Job(program, loops, scalars, torch.mps.compile_shader).run
    job, ordinal = cuda.Job(program, loops, scalars, device.index), device.index
    # torch.cuda.current_stream builds an object, which costs as much as the launch.
    stream = torch._C._cuda_getCurrentRawStream
    return lambda tensors: job.run(stream(ordinal), [each.data_ptr() for each in tensors])


def _examine(device: torch.device) -> None:
    if device.type not in ("cuda", "mps"):
        _obstacles[device] = f"there are no kernels for {device.type}"
    elif device.type == "cuda" and torch.version.hip:
        _obstacles[device] = "there are no kernels for ROCm"
    elif device.type == "cuda" and _architecture(device) < OLDEST_ARCHITECTURE:
        _obstacles[device] = f"sm_{_architecture(device)} is older than sm_{OLDEST_ARCHITECTURE}"
    elif not _is_capturing(device):  # the probe waits for its results, which a capture forbids
        # A new thread is free of the caller's tracers, transforms and modes.
        with ThreadPoolExecutor(1) as thread:
            fault = thread.submit(probe.find_fault, partial(_run_probe, device)).result()
        _obstacles[device] = fault and f"the kernels failed their check: {fault}"
        if fault:
            probe.warn_of(fault, str(device), "PyTorch")


def _architecture(device: torch.device) -> int:
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def _is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def _run_probe(
    device: torch.device, task: Task, arrays: Sequence[np.ndarray], columns: slice
) -> list[np.ndarray]:
    sliced = [each[:, columns] for each in arrays]
    results = [np.zeros(sliced[0].shape, TO_NUMPY[dtype]) for dtype in task.output_dtypes]
    views = [list(map(view_of, each)) for each in (sliced, results)]
    program = task.program([FROM_NUMPY[each.dtype] for each in arrays])
    outputs = [_upload(each, device) for each in results]
    inputs = [_upload(each, device)[:, columns] for each in arrays]
    bind(program, plan_loops(*views), task.scalars, device)([*inputs, *outputs])
    return [
        tensor.cpu().view(torch.uint8).numpy().view(result.dtype)
        for tensor, result in zip(outputs, results, strict=True)
    ]


def _upload(array: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(array.view(np.uint8)).view(TO_TORCH[FROM_NUMPY[array.dtype]]).to(device)
