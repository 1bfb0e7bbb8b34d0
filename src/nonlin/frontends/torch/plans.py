"""The plan of a task on tensors of certain dtypes and one device, out of autograd's sight."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nonlin.backends.cpu import pages
from nonlin.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, MASK
from nonlin.frontends.base import shape_of
from nonlin.frontends.direct.entry import Depth, Entry, Plan, make_entry
from nonlin.frontends.task import Task
from nonlin.frontends.torch import devices, memory

TO_TORCH = {
    FLOAT16: torch.float16,
    BFLOAT16: torch.bfloat16,
    FLOAT32: torch.float32,
    FLOAT64: torch.float64,
    MASK: torch.uint8,
}
FROM_TORCH = {theirs: ours for ours, theirs in TO_TORCH.items()}


class Entries(NamedTuple):
    """Each takes `(task, outputs or None, False, *tensors)`, and gives the outputs or None."""

    try_run: Entry  # declines if anyone is watching, or a gradient is needed
    run: Entry  # for a caller who has seen to both


@cache
def entries() -> Entries:
    def learn(task: Task, out: Any, inplace: bool, *tensors: Tensor) -> Plan | None:
        return plan(task, tensors)

    def learn_idle(task: Task, out: Any, inplace: bool, *tensors: Tensor) -> Plan | None:
        return None if needs_gradient(tensors) else plan(task, tensors)

    reader = memory.native().reader
    return Entries(
        make_entry(reader, learn_idle, depth=Depth.GRADIENT),
        make_entry(reader._replace(is_unwatched=0), learn),
    )


def needs_gradient(tensors: Sequence[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(each.requires_grad for each in tensors)


def has_kernels(tensors: Sequence[Tensor]) -> bool:
    is_plain = memory.native().is_plain
    return all(map(is_plain, tensors)) and devices.backend_for(tensors[0].device) is not None


def may_run(tensors: Sequence[Tensor]) -> bool:
    return has_kernels(tensors) and memory.native().is_unwatched()


def plan(task: Task, tensors: Sequence[Tensor]) -> Plan | None:
    """A uint8 tensor is a mask: one bit for each element of the first output, in memory order."""
    device = tensors[0].device
    if any(each.device != device for each in tensors):
        raise RuntimeError(f"{task.formula.name}: its tensors are not all on {device}")
    backend, dtypes = devices.backend_for(device), [FROM_TORCH[each.dtype] for each in tensors]
    if backend is None:
        return None
    first = int(dtypes[0] is MASK)
    model = first if set(task.output_dtypes) <= {dtypes[first], MASK} else -1
    launch = backend.load(task.program(dtypes), task.scalars)
    return Plan.of(launch, dtypes, task.output_dtypes, partial(_allocate, task, first), model)


def empty_outputs(task: Task, tensors: Sequence[Tensor]) -> list[Tensor]:
    """In the memory order of the first tensor that has the full shape."""
    shape = shape_of(task.formula.name, tensors)
    full = [each for each in tensors if each.shape == shape]
    model = full[0] if full else tensors[0].new_empty(()).expand(shape)
    return [
        memory.empty_mask(model)
        if dtype is MASK
        else torch.empty_like(model, dtype=TO_TORCH[dtype])
        for dtype in task.output_dtypes
    ]


def fresh(tensor: Tensor) -> Tensor:
    """A tensor that was just allocated, made cheap to touch for the first time."""
    if tensor.nbytes >= pages.WORTHWHILE and tensor.is_cpu:
        pages.advise_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return tensor


def _allocate(task: Task, first: int, *tensors: Tensor) -> tuple[Tensor, ...]:
    return tuple(map(fresh, empty_outputs(task, tensors[first:])))
