"""One task on contiguous CPU tensors of any size, with nothing left to look up."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import torch
from torch import Tensor, empty_like, is_grad_enabled
from torch.autograd import forward_ad

from nonlin.backends import layout
from nonlin.backends.cpu import kernel
from nonlin.dtypes import MASK, DType
from nonlin.frontends.task import Task
from nonlin.frontends.torch import eager
from nonlin.frontends.torch.context import dispatch_modes, in_functorch, is_jit_tracing
from nonlin.frontends.torch.devices import cpu_team
from nonlin.frontends.torch.kernels import fresh


class Prepared:
    """The jobs of a one-input task, compiled as they are first needed."""

    def __init__(self, task: Task) -> None:
        self.task = task

    def _job(self, task: Task, *inputs: DType) -> kernel.Job:
        loops = layout.Loops.contiguous([*inputs, *task.output_dtypes])
        return kernel.prepare(task.program(inputs), loops, task.scalars)

    @cached_property
    def forward(self) -> kernel.Job:
        return self._job(self.task, self.task.dtype)

    @cached_property
    def backward(self) -> kernel.Job:
        dtype = self.task.dtype
        return self._job(self.task.derive(self.task.formula.vjp((0,)), [dtype]), dtype, dtype)

    @cached_property
    def masking(self) -> kernel.Job | None:
        pair, dtype = self.task.formula.masked((0,)), self.task.dtype
        return pair and self._job(self.task.derive(pair.forward, [dtype, MASK]), dtype)

    @cached_property
    def masked_task(self) -> Task:
        pair = self.task.formula.masked((0,))
        assert pair is not None
        return self.task.derive(pair.backward, [self.task.dtype])

    @cached_property
    def masked_backward(self) -> kernel.Job:
        return self._job(self.masked_task, MASK, self.task.dtype)


def address_of(x: Any) -> int:
    """Its address, if it is plain, contiguous CPU memory and nothing is watching. Otherwise 0."""
    if type(x) is not Tensor or dispatch_modes() or is_jit_tracing() or in_functorch():
        return 0
    try:
        if forward_ad._current_level < 0 and x.is_cpu and x.is_contiguous():
            address = x.data_ptr()
            # With its storage freed, a tensor's address is just its offset.
            has_memory = address > 1 << 40 or address > x.storage_offset() * 8
            return address if has_memory and not (x.is_neg() or x.is_nested) else 0
    except RuntimeError:  # it has no storage
        pass
    return 0


class Activation(torch.autograd.Function):
    """As `eager.Activation`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, prepared: Prepared) -> Tensor:
        y = fresh(empty_like(x))
        prepared.forward.run(cpu_team(), x.numel(), (x.data_ptr(), y.data_ptr()))
        ctx.prepared = prepared
        ctx.save_for_backward(x)
        return y

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, None]:
        (x,), prepared = ctx.saved_tensors, ctx.prepared
        inputs = address_of(x), address_of(incoming)
        # A saved-tensor hook may give back something else than it was given.
        if (
            is_grad_enabled()
            or 0 in inputs
            or (x.dtype, x.shape) != (incoming.dtype, incoming.shape)
        ):
            return eager.input_gradients(prepared.task, [x], [True], incoming)[0], None
        dx = fresh(empty_like(x))
        prepared.backward.run(cpu_team(), x.numel(), (*inputs, dx.data_ptr()))
        return dx, None


class MaskedActivation(torch.autograd.Function):
    """As `eager.MaskedActivation`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, prepared: Any) -> tuple[Tensor, Tensor]:
        y, count, link = fresh(empty_like(x)), x.numel(), x.new_empty(0)
        mask = fresh(x.new_empty((count + 7) >> 3, dtype=torch.uint8))
        prepared.masking.run(cpu_team(), count, (x.data_ptr(), y.data_ptr(), mask.data_ptr()))
        ctx.prepared, ctx.shape = prepared, x.shape
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(mask, link)
        return y, link

    @staticmethod
    def backward(ctx: Any, incoming: Any, through_link: Any) -> tuple[Tensor | None, None]:
        prepared, shape = ctx.prepared, ctx.shape
        saved: Any = () if incoming is None else ctx.saved_tensors
        inputs = (address_of(saved[0]), address_of(incoming)) if saved else (0, 0)
        if is_grad_enabled() or 0 in inputs:
            strides, task = layout.dense_strides(shape, [0] * len(shape)), prepared.masked_task
            (dx,) = eager.masked_gradients(task, saved, shape, strides, incoming, through_link)
            return dx, None
        dx, count = fresh(empty_like(incoming)), incoming.numel()
        eager.checked_mask(saved[0], count)
        prepared.masked_backward.run(cpu_team(), count, (*inputs, dx.data_ptr()))
        return dx, None


# Function.apply itself looks for torch.func's transforms, which `address_of` has already done.
apply = super(torch.autograd.Function, Activation).apply  # type: ignore[misc]
apply_masked = super(torch.autograd.Function, MaskedActivation).apply  # type: ignore[misc]
