"""Summing the gradient of a broadcast tensor inside its backward kernel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from nonlin.backends.layout import Ints, View
from nonlin.backends.protocol import Backend
from nonlin.dtypes import DType
from nonlin.frontends.reduction import Reduction
from nonlin.frontends.task import Task
from nonlin.frontends.torch import devices, torch_private
from nonlin.frontends.torch.memory import FROM_TORCH, TO_TORCH
from nonlin.utils.caching import cached_on_owner

Layout: TypeAlias = tuple[Ints, Ints, torch.dtype]  # a shape, and strides in elements


def sum_into(
    task: Task,
    shape: Ints,
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    mask_strides: Ints | None = None,
) -> Sequence[Tensor]:
    """Write outputs that broadcast to `shape`. With `mask_strides`, the first input is a mask."""
    if 0 in shape:
        return [output.zero_() for output in outputs]
    operands, backend = [*inputs, *outputs], devices.backend_for(inputs[0].device)
    layouts: list[Layout] = [(tensor.shape, tensor.stride(), tensor.dtype) for tensor in operands]
    if mask_strides is not None:
        layouts[0] = shape, mask_strides, torch.uint8

    def empty(count: int, dtype: DType) -> Tensor:
        return outputs[0].new_empty(count, dtype=TO_TORCH[dtype])

    assert backend is not None
    with torch_private.without_function_modes():
        _reduction(task, backend, shape, tuple(layouts)).run(operands, Tensor.data_ptr, empty)
    return outputs


@cached_on_owner
def _reduction(task: Task, backend: Backend, shape: Ints, layouts: tuple[Layout, ...]) -> Reduction:
    views = [View.of(own, strides, dtype.itemsize) for own, strides, dtype in layouts]
    return Reduction(task, backend, shape, views, [FROM_TORCH[dtype] for *_, dtype in layouts])
