"""Running a task's kernel on plain tensors, out of autograd's sight."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from nonlin.backends import layout
from nonlin.backends.cpu import pages
from nonlin.backends.layout import MASK_VIEW, Ints, View
from nonlin.caching import remember
from nonlin.frontends.task import Task
from nonlin.frontends.torch import context, devices
from nonlin.frontends.torch.context import FROM_TORCH, TO_TORCH


def can_run(tensors: Sequence[Tensor]) -> bool:
    """Whether kernels may be given these tensors' pointers, now."""
    return (
        all(map(context.is_plain, tensors))
        and not context.is_watched()
        and not context.is_transformed()
        and devices.has_kernels(tensors[0].device)
    )


def view_of(tensor: Tensor) -> View:
    size = tensor.element_size()
    return View(tuple(tensor.shape), tuple(stride * size for stride in tensor.stride()), size)


def fresh(tensor: Tensor) -> Tensor:
    """A tensor that was just allocated, made cheap to touch for the first time."""
    if tensor.nbytes >= pages.WORTHWHILE and tensor.is_cpu:
        pages.advise_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return tensor


def empty_outputs(task: Task, tensors: Sequence[Tensor], shape: Ints) -> list[Tensor]:
    """In the memory order of the first tensor that has the full shape."""
    dtypes = [TO_TORCH[dtype] for dtype in task.output_dtypes]
    for model in tensors:
        if model.shape == shape:
            return [torch.empty_like(model, dtype=dtype) for dtype in dtypes]
    return [tensors[0].new_empty(shape, dtype=dtype) for dtype in dtypes]


def evaluate(task: Task, tensors: Sequence[Tensor], shape: Ints) -> list[Tensor]:
    outputs = list(map(fresh, empty_outputs(task, tensors, shape)))
    launch(task, tensors, outputs)
    return outputs


def launch(task: Task, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    """A uint8 operand is a mask: one bit for each element of the first output, in memory order."""
    operands = [*inputs, *outputs]
    key = (task.scalars, task.dtype, *[(t.shape, t.stride(), t.dtype, t.device) for t in operands])
    launcher = task.formula.recent.get(key)
    if launcher is None:
        device = outputs[0].device
        if any(each.device != device for each in inputs):
            raise RuntimeError(f"{task.formula.name}: its tensors are not all on {device}")
        views = [MASK_VIEW if each.dtype is torch.uint8 else view_of(each) for each in operands]
        loops = layout.plan_loops(views[: len(inputs)], views[len(inputs) :])
        program = task.program([FROM_TORCH[each.dtype] for each in inputs])
        launcher = devices.bind(program, loops, task.scalars, device)
        remember(task.formula.recent, key, launcher)
    for each in operands:
        if each.data_ptr() == each.storage_offset() * each.itemsize and each.numel():
            raise RuntimeError(
                f"{task.formula.name}: a tensor's storage was freed: it has no memory"
            )
    launcher(operands)
