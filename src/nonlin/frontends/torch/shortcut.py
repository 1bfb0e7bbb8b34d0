"""The commonest call: one contiguous CPU tensor, and parameters that were seen before.

Each check here costs a twentieth of PyTorch's whole call on a small tensor, so all that can be is
settled once per dtype and parameters. Anything unusual is left to the front end.
"""

from __future__ import annotations

from functools import cached_property
from typing import Any

import torch
from torch import Tensor, empty_like, is_grad_enabled
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from nonlin.backends import layout
from nonlin.backends.cpu import kernel
from nonlin.caching import remember
from nonlin.dtypes import MASK, DType
from nonlin.frontends.task import Task
from nonlin.frontends.torch import devices, eager
from nonlin.frontends.torch.context import FROM_TORCH, dispatch_modes, in_functorch, is_jit_tracing
from nonlin.frontends.torch.kernels import fresh
from nonlin.ir.definition import Definition

_SMALL = 1 << 19  # elements; no dtype needs huge pages for fewer
_has_torch_function = torch._C._has_torch_function_unary


class Prepared:
    """The jobs of one task on contiguous tensors, compiled as they are first needed."""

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


def shortcut(definition: Definition, x: Tensor, parameters: tuple[Any, ...]) -> Tensor | None:
    """The result, or None if this is not that call."""
    if is_dynamo_compiling() or not _is_contiguous(x):
        return None
    try:
        prepared = definition.recent[x.dtype, parameters]
    except KeyError:
        prepared = _prepare(definition, x.dtype, parameters)
        if prepared is None:
            return None
    except TypeError:  # an unhashable parameter
        return None
    if x.requires_grad and is_grad_enabled():
        return _apply_masked(x, prepared)[0] if prepared.masking else _apply(x, prepared)  # type: ignore[no-any-return]
    y, count, job = empty_like(x), x.numel(), prepared.forward
    if count >= _SMALL:
        fresh(y)
    team = devices.parallel_for or devices.cpu_team()
    return None if job.launch(team, job.words, count, x.data_ptr(), y.data_ptr()) else y


def _is_contiguous(x: Tensor) -> bool:
    """Whether this is contiguous CPU memory that nothing is tracing or transforming."""
    if dispatch_modes() or is_jit_tracing() or in_functorch() or forward_ad._current_level >= 0:
        return False
    if _has_torch_function(x):
        return False
    try:
        if not (x.is_cpu and x.is_contiguous()) or x.is_neg() or x.is_nested:
            return False
        # With its storage freed, a tensor's address is just its offset.
        return x.data_ptr() > 1 << 40 or x.data_ptr() > x.storage_offset() * 8
    except RuntimeError:  # it has no storage
        return False


def _prepare(definition: Definition, dtype: torch.dtype, parameters: tuple[Any, ...]) -> Any:
    simple = all(type(each) in (float, int, str, bool) for each in parameters)
    if (
        not (simple and dtype.is_floating_point and dtype in FROM_TORCH)
        or "cpu" in definition.autocast
    ):
        return None
    formula, _, scalars = definition.bind(parameters)
    task = Task(formula, scalars, FROM_TORCH[dtype], (FROM_TORCH[dtype],))
    return remember(definition.recent, (dtype, parameters), Prepared(task))


def _is_ordinary(incoming: Any, saved: Tensor) -> bool:
    return (
        type(incoming) is Tensor
        and not is_grad_enabled()
        and _is_contiguous(incoming)
        and type(saved) is Tensor
        and saved.is_cpu
        and saved.is_contiguous()
    )


class Activation(torch.autograd.Function):
    """`eager.Activation`, with nothing left to look up."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, prepared: Prepared) -> Tensor:
        y = fresh(empty_like(x))
        prepared.forward.run(devices.cpu_team(), x.numel(), (x.data_ptr(), y.data_ptr()))
        ctx.prepared = prepared
        ctx.save_for_backward(x)
        return y

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, None]:
        (x,), prepared = ctx.saved_tensors, ctx.prepared
        # A saved-tensor hook may give back something else than it was given.
        if not (
            _is_ordinary(incoming, x) and x.dtype is incoming.dtype and x.shape == incoming.shape
        ):
            return eager.input_gradients(prepared.task, [x], [True], incoming)[0], None
        dx = fresh(empty_like(x))
        addresses = x.data_ptr(), incoming.data_ptr(), dx.data_ptr()
        prepared.backward.run(devices.cpu_team(), x.numel(), addresses)
        return dx, None


class MaskedActivation(torch.autograd.Function):
    """`eager.MaskedActivation`, with nothing left to look up."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, prepared: Any) -> tuple[Tensor, Tensor]:
        y, count, link = fresh(empty_like(x)), x.numel(), x.new_empty(0)
        mask = fresh(x.new_empty((count + 7) >> 3, dtype=torch.uint8))
        prepared.masking.run(
            devices.cpu_team(), count, (x.data_ptr(), y.data_ptr(), mask.data_ptr())
        )
        ctx.prepared, ctx.shape = prepared, x.shape
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(mask, link)
        return y, link

    @staticmethod
    def backward(ctx: Any, incoming: Any, through_link: Any) -> tuple[Tensor | None, None]:
        prepared = ctx.prepared
        saved = () if incoming is None else ctx.saved_tensors
        if not (saved and _is_ordinary(incoming, saved[0])):
            strides = layout.dense_strides(ctx.shape, [0] * len(ctx.shape))
            task = prepared.masked_task
            return eager.masked_gradients(task, saved, ctx.shape, strides, incoming, through_link)[
                0
            ], None
        dx, count = fresh(empty_like(incoming)), incoming.numel()
        addresses = (
            eager.checked_mask(saved[0], count).data_ptr(),
            incoming.data_ptr(),
            dx.data_ptr(),
        )
        prepared.masked_backward.run(devices.cpu_team(), count, addresses)
        return dx, None


# Function.apply itself looks for torch.func's transforms, which `shortcut` has already done.
_apply = super(torch.autograd.Function, Activation).apply  # type: ignore[misc]
_apply_masked = super(torch.autograd.Function, MaskedActivation).apply  # type: ignore[misc]
